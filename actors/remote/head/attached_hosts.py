"""Holds what the gateway knows of each attached host."""

import collections
import time
from typing import NamedTuple

from repertory.actors.protocol.link import ActorState, Beat, Join
from repertory.actors.protocol.messages import HostReport

_RATE_BEATS = 5  # A host's rates are taken over so many of the gateway's beats.
_LAG_SMOOTHING = 0.2  # the weight of the newest fragment in a host's mean lag


class _Totals(NamedTuple):
    """How much a host had sent by some time."""

    time: float
    env_steps: int
    bytes_received: int


class AttachedHost:
    """One attached host, for as long as one connection to it lasts.

    Attributes:
        connection: The name by which the `ServerSocket` knows it.
        id: Names its attach process, and stays the same when that rejoins.
        name: The machine's name, for the user.
        collectors: How many collectors it said that it has.
        shard: Its number as a shard, or 0 if it only collects.
        channels: The numbers of the channels that it has borrowed, by its own tickets.
        members: The states of its actors, from its last beat.
        sent_versions: The last version that it was sent of each versioned buffer, by the buffer's index.
        grants_since_weights: How many grants it has had since it was last brought up to date.
        noticed: How many of its notices have been shown.
        env_steps: Those that it had sent when it joined, and those received from it since.
        lag: The recent mean age of its steps, in versions of the weights.
    """

    def __init__(self, connection: bytes, join: Join, shard: int = 0) -> None:
        self.connection = connection
        self.id = join.id
        self.name = join.host
        self.collectors = join.collectors
        self.shard = shard
        self.channels: dict[int, int] = {}
        self.members: list[ActorState] = []
        self.sent_versions: dict[int, int] = {}
        self.grants_since_weights = 0
        self.noticed = 0
        self.env_steps = join.env_steps
        self.lag = 0.0
        self._heard_at = time.monotonic()
        self._bytes_received = 0
        at_joining = _Totals(self._heard_at, self.env_steps, self._bytes_received)
        self._recent_totals = collections.deque([at_joining], maxlen=_RATE_BEATS)

    def heard(self, size: int) -> None:
        """Notes that a frame of `size` bytes has just come from the host."""
        self._heard_at = time.monotonic()
        self._bytes_received += size

    @property
    def silence(self) -> float:
        """The seconds since the last frame came from the host."""
        return time.monotonic() - self._heard_at

    def new_notices(self, beat: Beat) -> list[str]:
        """Returns those of a beat's notices that have not come before, and counts them as shown."""
        repeated = max(self.noticed - beat.noticed, 0)
        self.noticed = max(self.noticed, beat.noticed + len(beat.notices))
        return beat.notices[repeated:]

    def note_lag(self, lag: float) -> None:
        """Counts in the mean age of one more fragment's steps."""
        self.lag += _LAG_SMOOTHING * (lag - self.lag)

    def report(self) -> HostReport:
        """Returns the host's entry in the run's status. Call it once at each beat."""
        now = _Totals(time.monotonic(), self.env_steps, self._bytes_received)
        then = self._recent_totals[0]
        self._recent_totals.append(now)
        seconds = now.time - then.time
        return HostReport(
            host=self.name,
            collectors=self.collectors,
            env_steps=self.env_steps,
            env_steps_per_second=round((now.env_steps - then.env_steps) / seconds, 1),
            bytes_per_second=round((now.bytes_received - then.bytes_received) / seconds),
            shard=bool(self.shard),
            lag=round(self.lag, 2),
            members=self.members,
        )
