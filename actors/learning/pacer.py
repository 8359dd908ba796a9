"""Decides which group of environments may step next and how far, and which batches are drawn.

It counts over all the shards of a run, and touches no table and no socket.
"""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np

from repertory.actors.planning.plan import Plan
from repertory.actors.planning.shared_layout import SLOTS, Counters
from repertory.actors.protocol.channel import ChannelOpened, Grant
from repertory.actors.protocol.training import DrawBatch, Holding, Stored
from repertory.core.replay.pace import Pace, Stock

HEAD = 0  # the number of the head's own shard
_EVEN_ENOUGH = 0.02  # Tables whose sizes differ by less than this share count as equally full.


@dataclass(eq=False)
class _Group:
    """One group of environments, as the pacer knows it."""

    shard: int  # whose tables get its steps
    channel: int  # its ticket there
    collector: tuple[int, int]  # that shard, and the number of its collector there
    granted: dict[int, int] = field(default_factory=dict)  # the ticks of each unanswered grant, by slot


class Pacer:
    """Makes grants and orders batches, as far as every policy's pace and the budget of env steps allow.

    A group holds at most one grant for each of its fragment slots. The next grant goes to the group
    that holds the fewest, and among equals to the one that has waited longest.

    Args:
        paces: Each policy's pace, in the plan's order. The owner keeps the head's stock in them up to date.
        rng: Rounds the shards' parts of a batch.

    Attributes:
        promised: The ticks of all the grants that the `shards` have not answered.
        shards: Those that train together, starting with the head. No other gets grants.
    """

    def __init__(
        self, plan: Plan, paces: Sequence[Pace], counters: Counters, rng: np.random.Generator
    ) -> None:
        self._plan = plan
        self._paces = paces
        self._counters = counters
        self._rng = rng
        self.promised = 0
        self.shards = [HEAD]
        self._generation = 0
        self._silent: set[int] = set()  # those of the shards that have yet to say what they hold, or are gone
        self._last_news: dict[int, Holding] = {}  # by shard
        self._groups: dict[tuple[int, int], _Group] = {}  # by shard and channel
        # Queue n has the groups that hold n grants, in their order of arrival there.
        self._queues: list[collections.OrderedDict[_Group, None]]
        self._queues = [collections.OrderedDict() for _ in range(SLOTS + 1)]
        self._must_recount = True
        self._evening_out = False  # as the last grant was
        self._places: dict[tuple[int, int], int] = {}  # each collector's place among those that are there
        self._most_ticks = plan.fragment  # in one grant
        # For each policy: the batches in each slot that the learner has, the orders of this generation, and
        # the shards whose stock is from before the last of those.
        self._in_slots: list[dict[int, int]] = [{} for _ in paces]
        self._orders = [0] * len(paces)
        self._behind: list[set[int]] = [set() for _ in paces]
        self._drawn_to = 0  # what an offline run's env steps will be, once every batch has been trained on
        self.allow(0 if plan.controlled else math.inf)

    def allow(self, env_steps: float) -> None:
        """Lets the run's count of env steps go this far, or to `stop.env_steps` if that comes first."""
        self._most_env_steps = min(self._plan.config.stop.env_steps or math.inf, env_steps)

    def budget(self) -> float:
        """Returns the env steps that may still be granted."""
        return self._most_env_steps - self._counters.env_steps - self.promised * self._plan.envs

    @property
    def exhausted(self) -> bool:
        """Whether every step allowed has been collected and trained on."""
        if self.promised or self.budget() > 0 or self._silent:
            return False
        return not any(pace.training_owed for pace in self._paces)

    # Shards, and their groups of environments.

    def serve(self, generation: int, shards: list[int]) -> None:
        """Starts over with learners that hold no batch. What the earlier ones held is written off."""
        self._generation = generation
        self.shards = shards
        self._silent = set(shards) - {HEAD}
        self._drawn_to = self._counters.env_steps
        for policy, pace in enumerate(self._paces):
            pace.counts.untrained = 0
            pace.stocks[1:] = [Stock()] * len(self._silent)
            self._in_slots[policy].clear()
            self._orders[policy] = 0
            self._behind[policy].clear()
        for group in self._groups.values():
            if group.shard in shards:
                self._queues[len(group.granted)].setdefault(group)
            else:
                self._queues[len(group.granted)].pop(group, None)
        self.promised = 0
        self._promise(sum(sum(group.granted.values()) for queue in self._queues for group in queue))
        self._must_recount = True
        for shard in shards:  # Its learner may have been ready before the head's.
            self._take_stocks(shard)

    def lose(self, shard: int) -> None:
        """Forgets a shard's groups. If it was training, all waits until the learners have formed anew."""
        for group in [group for group in self._groups.values() if group.shard == shard]:
            self.remove(shard, group.channel)
        self._last_news.pop(shard, None)
        if shard in self.shards:
            self._silent.add(shard)

    def lose_all_but_head(self) -> None:
        """Forgets the groups of every other shard."""
        for shard in {*self.shards, *self._last_news, *(shard for shard, _ in self._groups)} - {HEAD}:
            self.lose(shard)

    def add(self, shard: int, opened: ChannelOpened) -> None:
        """Starts granting to a group."""
        group = _Group(shard, opened.channel, (shard, opened.collector))
        self._groups[shard, opened.channel] = group
        if shard in self.shards:
            self._queues[0][group] = None
        self._must_recount = True

    def remove(self, shard: int, channel: int) -> None:
        """Stops granting to a group. The ticks of its unanswered grants can then be granted to others."""
        group = self._groups.pop((shard, channel))
        if shard in self.shards:
            del self._queues[len(group.granted)][group]
            self._promise(-sum(group.granted.values()))
        self._must_recount = True

    def stored(self, shard: int, fragment: Stored) -> None:
        """Counts the fragment that answers one of a group's grants, which frees that slot."""
        group = self._groups[shard, fragment.channel]
        held = len(group.granted)
        ticks = group.granted.pop(fragment.slot)
        if shard in self.shards:
            self._promise(-ticks)
            del self._queues[held][group]
            self._queues[held - 1][group] = None
        for pace, (steps, episodes) in zip(self._paces, fragment.inserted, strict=True):
            pace.inserted(steps, episodes)
        self._counters.agent_steps += fragment.agent_steps
        self._counters.env_steps += fragment.env_steps

    def hear(self, shard: int, holding: Holding) -> None:
        """Takes in the news from another shard's tables."""
        for fragment in holding.stored:
            self.stored(shard, fragment)
        self._last_news[shard] = holding
        self._take_stocks(shard)

    def _take_stocks(self, shard: int) -> None:
        holding = self._last_news.get(shard)
        if not holding or holding.generation != self._generation or shard not in self.shards:
            return
        self._silent.discard(shard)
        for policy, pace in enumerate(self._paces):
            pace.stocks[self.shards.index(shard)] = Stock(*holding.stocks[policy])
            if holding.draws[policy] == self._orders[policy]:
                self._behind[policy].discard(shard)

    # Grants.

    def grants(self) -> Iterator[tuple[int, Grant]]:
        """Yields each grant that can be made now, with the shard to which it must be sent."""
        if self._silent:
            return
        if self._must_recount:
            self._recount()
        for held in range(SLOTS):
            queue = self._queues[held]
            while queue:
                ticks = self._next_ticks()
                if ticks <= 0:
                    return
                group = self._next_group(queue)
                del queue[group]
                self._queues[held + 1][group] = None
                slot = 0
                while slot in group.granted:
                    slot += 1
                group.granted[slot] = ticks
                self._promise(ticks)
                env_steps, updates = self._counters.env_steps, self._counters.updates
                place, collectors = self._places[group.collector], len(self._places)
                yield group.shard, Grant(group.channel, slot, ticks, env_steps, place, collectors, updates)

    def _next_group(self, queue: Iterable[_Group]) -> _Group:
        """Returns the group that has waited longest, or at every other grant one of the emptiest shard.

        A shard's work in each update goes by what its tables hold, and all wait for the one with the most. So
        when grants are scarce, they even the tables out, though without ever starving a shard.
        """
        first = next(iter(queue))
        if len(self.shards) == 1 or not (kept := [pace for pace in self._paces if pace.spec.wants.replayed]):
            return first
        self._evening_out = not self._evening_out
        sizes = [sum(pace.stocks[place].size for pace in kept) for place in range(len(self.shards))]
        if not self._evening_out or max(sizes) - min(sizes) <= _EVEN_ENOUGH * max(sizes):
            return first
        emptiest = self.shards[sizes.index(min(sizes))]
        return next((group for group in queue if group.shard == emptiest), first)

    def _next_ticks(self) -> int:
        """Returns the ticks of the next grant: as many as the budget and every pace admit.

        A tick is taken to fill each lane, though it may not.
        """
        ticks = min(self._most_ticks, self.budget() / self._plan.envs)
        for pace, policy in zip(self._paces, self._plan.policies, strict=True):
            lanes = policy.stored_lanes
            admitted = pace.admits(self.promised * lanes, self._most_ticks * lanes)
            ticks = min(ticks, admitted / lanes)
        return math.ceil(ticks)

    def _promise(self, ticks: int) -> None:
        """Adds to the ticks that are promised, or takes from them if `ticks` is negative."""
        self.promised += ticks
        # A policy may hold its sampling back while grants are out, but only if it is the only one.
        # Otherwise another might keep the collectors busy for ever.
        if len(self._paces) == 1:
            self._paces[0].counts.collecting = self.promised > 0

    def _recount(self) -> None:
        """Works out all that depends on which groups are there."""
        self._must_recount = False
        plan = self._plan
        groups = [group for queue in self._queues for group in queue]
        # One of the head's own collectors keeps its place while it is being restarted.
        own = {(HEAD, number) for number in range(plan.collectors)}
        collectors = own | {group.collector for group in groups}
        self._places = {collector: place for place, collector in enumerate(sorted(collectors))}
        attached_groups = sum(group.collector not in own for group in groups)
        for pace in self._paces:
            pace.counts.attached_groups = attached_groups
        self._most_ticks = plan.fragment
        if plan.config.collector.fragment == "auto":
            # Grants are kept short enough for every group to have a share of each round.
            for policy in plan.policies:
                wants = policy.table.wants
                if wants.most_lag is not None:
                    lanes = policy.stored_lanes * plan.groups * max(len(collectors), 1)
                    self._most_ticks = min(self._most_ticks, math.ceil(wants.steps / lanes))

    # Batches.

    def next_draw(self, policy: int) -> list[DrawBatch]:
        """Returns an order for each of the `shards`, or none unless a batch is to be drawn now.

        An offline run's env steps are the steps that the learner trains on, so batches use up its budget.
        """
        pace, in_slots = self._paces[policy], self._in_slots[policy]
        if len(in_slots) == SLOTS or self._silent or self._behind[policy]:
            return []
        batches, env_steps = pace.servable(), self._counters.env_steps
        if self._plan.config.data.offline:
            env_steps, steps = self._drawn_to, pace.spec.wants.steps * pace.spec.wants.span
            batches = max(math.ceil(min(batches, (self._most_env_steps - env_steps) / steps)), 0)
            self._drawn_to += batches * steps
        if not batches:
            return []
        slot = next(slot for slot in range(SLOTS) if slot not in in_slots)
        in_slots[slot] = batches
        pace.drawn(batches)
        order = DrawBatch(self._generation, policy, slot, batches, env_steps)
        if len(self.shards) == 1:
            return [order]

        self._orders[policy] += 1
        self._behind[policy].update(self.shards[1:])
        parts = pace.parts(batches, self._rng)
        second, highest = sorted(stock.peak for stock in pace.stocks)[-2:]
        peaks = [second if stock.peak == highest else highest for stock in pace.stocks]
        return [
            msgspec.structs.replace(order, parts=parts, place=place, peak=peak)
            for place, peak in enumerate(peaks)
        ]

    def trained(self, policy: int, slot: int) -> None:
        """Notes that the learners have trained on the batches in a slot."""
        self._paces[policy].trained(self._in_slots[policy].pop(slot))
