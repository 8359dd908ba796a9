"""Holds what the gateway knows of each attached host, and of each of its groups of environments."""

import collections
import time
from typing import NamedTuple

import numpy as np

from repertory.actors.planning.plan import Plan
from repertory.actors.planning.shared_layout import SharedViews
from repertory.actors.protocol import wire
from repertory.actors.protocol.messages import Grant, HostReport
from repertory.actors.protocol.wire import WireError
from repertory.actors.remote.head.validation import check_segments, check_values
from repertory.actors.remote.packing import Packer, unpack
from repertory.core.data import columns
from repertory.core.data.fragments import lineage_start
from repertory.native import STEP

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
        groups: Its groups of environments, by ticket.
        members: The states of its collectors, from its last beat.
        sent_versions: The last version that it was sent of each versioned buffer, by the buffer's index.
        grants_since_weights: How many grants it has had since it was last brought up to date.
        noticed: How many of its notices have been shown.
        env_steps: Those that it had sent when it joined, and those received from it since.
        lag: The recent mean age of its steps, in versions of the weights.
    """

    def __init__(self, connection: bytes, join: wire.Join) -> None:
        self.connection = connection
        self.id = join.id
        self.name = join.host
        self.collectors = join.collectors
        self.groups: dict[int, RemoteEnvGroup] = {}
        self.members: list[wire.CollectorState] = []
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

    def new_notices(self, beat: wire.Beat) -> list[str]:
        """Returns those of a beat's notices that have not come before, and counts them as shown."""
        repeated = max(self.noticed - beat.noticed, 0)
        self.noticed = max(self.noticed, beat.noticed + len(beat.notices))
        return beat.notices[repeated:]

    def group_with(self, ticket: int) -> "RemoteEnvGroup":
        """Returns the group that has a ticket. Raises `WireError` if none has."""
        if ticket not in self.groups:
            raise WireError(f"it has no ticket {ticket}")
        return self.groups[ticket]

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
            lag=round(self.lag, 2),
            members=self.members,
        )


class RemoteEnvGroup:
    """One group of environments of an attached collector, which has a channel in the head's shared memory.

    Attributes:
        host: The host that it runs on.
        ticket: The number by which that host knows it.
        number: The number by which replay knows it, as one of the gateway's groups.
        channel: The channel that its fragments and observations are written to.
        grants: The grants that it has yet to answer, oldest first.
        asking: Whether it has sent observations for inference, and has not been answered.
    """

    def __init__(
        self, host: AttachedHost, ticket: int, number: int, channel: int, plan: Plan, shared: SharedViews
    ) -> None:
        self.host = host
        self.ticket = ticket
        self.number = number
        self.channel = channel
        self.grants: collections.deque[Grant] = collections.deque()
        self.asking = False
        self._plan = plan
        self._fragment_slots = shared.fragments(channel)  # [slot][policy]
        self._weights = [shared.buffer("weights", policy.name) for policy in plan.policies]
        self._inference_slots = shared.inference_slots(channel) if plan.inference == "learner" else []
        # Observations are unpacked into arrays of the group's own, since inference may still be reading
        # what the channel's previous group wrote to the inference slots.
        self._observations = [_zeros_like(slot.observation) for slot in self._inference_slots]
        self._output_packer = Packer()

    def receive_steps(self, steps: wire.Steps) -> tuple[int, list[int]]:
        """Checks a fragment, and writes it to the slot of the oldest grant.

        Returns:
            That slot, and how many rows each policy has in it.

        Raises:
            WireError: The fragment was not granted, or is not one that a collector could have written.
        """
        plan, host = self._plan, self.host
        if not self.grants:
            raise WireError("it sent steps without a grant")
        if len(steps.blocks) != len(plan.policies):
            raise WireError("it sent steps for another number of policies")
        most_env_steps = plan.fragment * plan.envs
        most_agent_steps = sum(policy.log_rows * (policy.spaces.team or 1) for policy in plan.policies)
        if steps.env_steps > most_env_steps or steps.agent_steps > most_agent_steps:
            raise WireError("it counts more steps than a fragment can hold")
        slot = self.grants[0].slot
        for index, (policy, block) in enumerate(zip(plan.policies, steps.blocks, strict=True)):
            slot_columns = self._fragment_slots[slot][index]
            unpack(block, slot_columns)
            fragment = columns.first(slot_columns, block.rows)
            newest = self._weights[index].version
            check_values(fragment, policy.limits)
            step_count = check_segments(fragment, policy.stored_lanes, newest)
            if step_count:
                versions = fragment["version"][fragment["mark"] == STEP]
                if versions.min() >= lineage_start(newest):  # An earlier learner's versions give no age.
                    lag = float((newest - versions).mean())
                    host.lag += _LAG_SMOOTHING * (lag - host.lag)
        self.grants.popleft()
        host.env_steps += steps.env_steps
        return slot, [block.rows for block in steps.blocks]

    def receive_observations(self, ask: wire.Ask) -> None:
        """Checks the observations that need inference, and keeps them until the inference slots are free."""
        if self.asking or not self._inference_slots or len(ask.blocks) != len(self._inference_slots):
            raise WireError("it asked for inference out of turn")
        by_policy = zip(self._plan.policies, ask.blocks, self._observations, strict=True)
        for policy, block, observation in by_policy:
            unpack(block, observation, policy.stacked)
            check_values(observation, policy.limits)
        self.asking = True

    def fill_inference_slots(self) -> None:
        """Copies the observations that were received to the channel's inference slots."""
        for observation, slot in zip(self._observations, self._inference_slots, strict=True):
            for name, column in observation.items():
                np.copyto(slot.observation[name], column)

    def answer(self, versions: list[int]) -> wire.Answer:
        """Returns the packet with the outputs in the inference slots, and lets the group ask again."""
        self.asking = False
        by_policy = zip(self._inference_slots, self._plan.policies, strict=True)
        blocks = [self._output_packer.pack(slot.outputs, policy.lanes) for slot, policy in by_policy]
        return wire.Answer(self.ticket, versions, blocks)


def _zeros_like(template: columns.Columns) -> columns.Columns:
    return {name: np.zeros_like(column) for name, column in template.items()}
