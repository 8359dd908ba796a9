"""Decides which shards make up each group of learners."""

import collections
import math
from collections.abc import Callable

from repertory.actors.protocol.training import Present

ANSWER_SECONDS = 2  # A shard that takes longer over a roll call is left out, until it does answer.
_TRIES = (
    2  # The same shards may fail so many times running to finish a batch, before one is looked for to blame.
)
_MOST_DOUBLINGS = 5  # of the time for which a shard is set aside


class Roster:
    """What the first learner knows of the shards. It sends nothing, and says what is to be done.

    Each group begins with a roll call, which is over when every shard has answered or time is up. Those
    that have answered then form the group, if they are enough.

    If a group keeps failing, nothing says whose fault that is. So the shards are then taken in one at a time,
    and one that makes a working group fail is set aside for a while.

    Args:
        generation: A number above that of any earlier first learner's groups.
        first: How many shards besides the head the first group needs.
        least: How many each later one needs.
        most: How many a group may have. Any others are spares.
        rest_seconds: For how long a shard is set aside the first time.
        clock: Gives the time in seconds.

    Attributes:
        generation: That of the present roll call, or of the group that came of it.
        shards: The last word of each shard that is thought to be there.
        members: Those in the group that is forming or has formed, or None during a roll call.
    """

    def __init__(
        self,
        generation: int,
        *,
        first: int,
        least: int,
        most: int,
        rest_seconds: float,
        clock: Callable[[], float],
    ) -> None:
        self.generation = generation
        self.shards: dict[int, Present] = {}
        self.members: list[int] | None = None
        self._needed, self._least, self._most = first, least, most
        self._rest_seconds = rest_seconds
        self._clock = clock
        self._deadline = 0.0  # of the roll call
        self._resting: dict[int, float] = {}  # until when
        self._rests: collections.Counter[int] = collections.Counter()
        self._failed: list[list[int]] = []  # the members of each group that has failed since one worked
        self._proven: set[int] = set()  # those of the last group that worked
        self._careful = False  # Only one more is taken in at a time.

    def call(self) -> list[int]:
        """Ends the group, and begins a roll call. Returns the shards that are to be called."""
        self.generation += 1
        self.members = None
        self._deadline = self._clock() + ANSWER_SECONDS
        return list(self.shards)

    def hear(self, shard: int, present: Present) -> bool:
        """Takes a shard's word that it is in no group. Returns whether the present group has so lost it."""
        self.shards[shard] = present
        return shard in (self.members or ()) and present.generation == self.generation

    def lose(self, shard: int) -> bool:
        """Forgets a shard. Returns whether it was in the present group."""
        self.shards.pop(shard, None)
        self._resting.pop(shard, None)
        self._rests.pop(shard, None)
        return shard in (self.members or ())

    def _willing(self) -> list[int]:
        now = self._clock()
        willing = [shard for shard in self.shards if self._resting.get(shard, -math.inf) <= now]
        willing.sort(key=lambda shard: (shard not in self._proven, shard))
        if self._careful:
            return willing[: max(len(self._proven & set(willing)) + 1, self._needed)]
        return willing

    @property
    def missing(self) -> int:
        """How many more shards must come, before a group can form."""
        return max(self._needed - len(self._willing()), 0)

    @property
    def can_grow(self) -> bool:
        """Whether a new group would take in a shard that the present one lacks."""
        return self.members is not None and len(self.members) < min(len(self._willing()), self._most)

    def close_call(self) -> list[int] | None:
        """Returns the members of the new group, once the roll call is over and they are enough."""
        if self.members is not None:
            return None
        if late := [shard for shard, present in self.shards.items() if present.generation != self.generation]:
            if self._clock() < self._deadline:
                return None
            for shard in late:  # It still has the call to answer, which will bring it back.
                del self.shards[shard]
        if not self.missing:
            self.members = self._willing()[: self._most]
        return self.members

    def formed(self) -> None:
        """Notes that the members have connected."""
        self._needed = self._least

    def worked(self) -> None:
        """Notes that the members have finished a batch."""
        self._failed.clear()
        self._proven = set(self.members or ())
        self._careful &= bool(self.shards.keys() - self._proven)

    def failed(self) -> Present | None:
        """Notes that the members could not connect, or lost each other. Returns any that is set aside."""
        members = self.members or []
        self._failed = [*self._failed[1 - _TRIES :], members]
        if not members or self._failed.count(members) < _TRIES:
            return None
        self._failed.clear()
        if self._proven.issuperset(members):  # What worked works no more.
            self._proven.clear()
        suspects = [shard for shard in members if shard not in self._proven]
        was_careful, self._careful = self._careful, True
        if len(suspects) > 1 and not (was_careful and len(members) <= self._needed):
            return None
        blamed = suspects[-1]
        self._resting[blamed] = self._clock() + self._rest_seconds * 2 ** min(
            self._rests[blamed], _MOST_DOUBLINGS
        )
        self._rests[blamed] += 1
        return self.shards.get(blamed)
