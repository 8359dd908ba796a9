"""Decides which group of environments may step next, and how far."""

import collections
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from repertory.actors.planning.plan import Plan
from repertory.actors.planning.shared_layout import SLOTS, Counters
from repertory.actors.protocol.messages import Grant
from repertory.actors.runtime.messages import Address
from repertory.core.replay.base_table import BaseTable


@dataclass(eq=False)
class PacedGroup:
    """One group of environments, as the pacer knows it."""

    address: Address  # of its collector, or of the gateway if its collector is attached
    index: int  # among the groups at that address
    collector: int  # the number of its collector, among all of the run's
    granted: dict[int, int] = field(default_factory=dict)  # the ticks of each unanswered grant, by slot


class Pacer:
    """Makes grants, as far as every table and the budget of env steps allow. Replay sends them.

    A group holds at most one grant for each of its fragment slots. The next grant goes to the group
    that holds the fewest, and among equals to the one that has waited longest.

    Args:
        tables: Each policy's table, in the plan's order.

    Attributes:
        promised: The ticks of all the grants that have not been answered.
    """

    def __init__(self, plan: Plan, tables: Sequence[BaseTable], counters: Counters) -> None:
        self._plan = plan
        self._tables = tables
        self._counters = counters
        self.promised = 0
        self._drawn_to = 0  # what an offline run's env steps will be, once every batch has been trained on
        # Queue n has the groups that hold n grants, in their order of arrival there.
        self._queues: list[collections.OrderedDict[PacedGroup, None]]
        self._queues = [collections.OrderedDict() for _ in range(SLOTS + 1)]
        self._places: dict[int, int] = {}  # by number, each collector's place among those that are there
        self._most_ticks = plan.fragment  # in one grant
        # A table may hold its sampling back while grants are out, but only if it is the only table.
        # Otherwise another table might keep the collectors busy for ever.
        self._only_table = tables[0] if len(tables) == 1 else None
        self.allow(0 if plan.controlled else math.inf)

    def allow(self, env_steps: float) -> None:
        """Lets the run's count of env steps go this far, or to `stop.env_steps` if that comes first."""
        self._most_env_steps = min(self._plan.config.stop.env_steps or math.inf, env_steps)

    def budget(self) -> float:
        """Returns the env steps that may still be granted."""
        return self._most_env_steps - self._counters.env_steps - self.promised * self._plan.envs

    def add(self, address: Address, index: int, channel: int) -> PacedGroup:
        """Starts granting to a group, and returns the record by which the other methods know it."""
        group = PacedGroup(address, index, collector=self._plan.collector_at(channel))
        self._queues[0][group] = None
        self._recount()
        return group

    def remove(self, group: PacedGroup) -> None:
        """Stops granting to a group. The ticks of its unanswered grants can then be granted to others."""
        del self._queues[len(group.granted)][group]
        self._promise(-sum(group.granted.values()))
        self._recount()

    def answered(self, group: PacedGroup, slot: int) -> None:
        """Notes that the fragment for one of a group's grants has come, which frees that slot."""
        held = len(group.granted)
        self._promise(-group.granted.pop(slot))
        del self._queues[held][group]
        self._queues[held - 1][group] = None

    def grants(self) -> Iterator[tuple[Address, Grant]]:
        """Yields each grant that can be made now, with the address to which it must be sent."""
        for held in range(SLOTS):
            queue = self._queues[held]
            while queue:
                ticks = self._next_ticks()
                if ticks <= 0:
                    return
                group, _ = queue.popitem(last=False)
                self._queues[held + 1][group] = None
                slot = 0
                while slot in group.granted:
                    slot += 1
                group.granted[slot] = ticks
                self._promise(ticks)
                env_steps = self._counters.env_steps
                updates = self._counters.updates
                place = self._places[group.collector]
                collectors = len(self._places)
                yield group.address, Grant(group.index, slot, ticks, env_steps, place, collectors, updates)

    def batches(self, table: BaseTable) -> tuple[int, int]:
        """Returns how many batches are to be drawn from a table now, and the env steps that they come at.

        An offline run's env steps are the steps that the learner trains on, so batches use up its budget.
        """
        if not self._plan.config.data.offline:
            return table.servable(), self._counters.env_steps
        before, steps = self._drawn_to, table.spec.wants.steps * table.spec.wants.span
        batches = max(math.ceil(min(table.servable(), (self._most_env_steps - before) / steps)), 0)
        self._drawn_to += batches * steps
        return batches, before

    def write_off_batches(self) -> None:
        """Notes that the learner holds no batch, so that those it never trained on can be drawn again."""
        self._drawn_to = self._counters.env_steps

    def _next_ticks(self) -> int:
        """Returns the ticks of the next grant: as many as the budget and every table admit.

        A tick is taken to fill each lane, though it may not.
        """
        ticks = min(self._most_ticks, self.budget() / self._plan.envs)
        for table, policy in zip(self._tables, self._plan.policies, strict=True):
            lanes = policy.stored_lanes
            admitted = table.admits(self.promised * lanes, self._most_ticks * lanes)
            ticks = min(ticks, admitted / lanes)
        return math.ceil(ticks)

    def _promise(self, ticks: int) -> None:
        """Adds to the ticks that are promised, or takes from them if `ticks` is negative."""
        self.promised += ticks
        if self._only_table is not None:
            self._only_table.counts.collecting = self.promised > 0

    def _recount(self) -> None:
        """Works out all that depends on which groups are there."""
        plan = self._plan
        groups = [group for queue in self._queues for group in queue]
        # A local collector keeps its place while it is being restarted.
        collectors = set(range(plan.collectors)) | {group.collector for group in groups}
        self._places = {number: place for place, number in enumerate(sorted(collectors))}
        attached_groups = sum(group.address.role == "gateway" for group in groups)
        for table in self._tables:
            table.counts.attached_groups = attached_groups
        self._most_ticks = plan.fragment
        if plan.config.collector.fragment == "auto":
            # Grants are kept short enough for every group to have a share of each round.
            for policy in plan.policies:
                wants = policy.table.wants
                if wants.most_lag is not None:
                    lanes = policy.stored_lanes * plan.groups * max(len(collectors), 1)
                    self._most_ticks = min(self._most_ticks, math.ceil(wants.steps / lanes))
