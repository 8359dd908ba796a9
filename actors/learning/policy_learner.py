"""Trains one policy in one learner."""

import dataclasses
import itertools
import json
import logging
from collections.abc import Callable, Generator, Iterator

import msgspec
import numpy as np
import safetensors.numpy

from repertory.actors.learning.whole_batch import Exchange
from repertory.actors.planning.plan import Plan, PolicyPlan
from repertory.actors.planning.shared_layout import SharedViews
from repertory.actors.protocol.training import Batch
from repertory.core.algorithms import context
from repertory.core.backends.all_reduce import SHARD, AllReduce
from repertory.core.checkpoints.file_format import PolicyState
from repertory.core.data import columns
from repertory.core.data.columns import Array, Columns, Data
from repertory.core.seeds import Seeds
from repertory.core.settings.config import Config
from repertory.native.sumtree import MAX_PRIORITY

log = logging.getLogger(__name__)

_UNFILLED = -1  # the priority of a row that is in another learner's share of the batch


class PolicyLearner:
    """Trains one policy: it runs the algorithm's updates on the batches in the policy's slots.

    Args:
        slots: The policy's batch slots, which replay fills.
        slot_memory: The shared memory in which those slots lie.
        all_reduce: What joins this learner to the others, whenever there are any.
        notify: Tells the user something.
        timed: Whether to measure the time of each native operation.

    Attributes:
        batches: How many batches the policy has trained on.
        first_version: The version of its weights when `batches` is 0.
        skipped: Whether it made no update on the last batch, because some shard lacked its part.
        device: The device that it trains on.
    """

    def __init__(
        self,
        plan: PolicyPlan,
        seeds: Seeds,
        *,
        slots: list[Columns],
        slot_memory: Array,
        all_reduce: AllReduce,
        notify: Callable[[str], None],
        timed: bool = False,
    ) -> None:
        self.plan = plan
        self.algorithm = plan.algorithm()
        backend = dataclasses.replace(plan.training, timed=timed)
        if all_reduce.local_size > 1 and backend.device != "cpu":
            first_gpu = int(backend.device.partition(":")[2] or 0)
            backend = dataclasses.replace(backend, device=f"cuda:{first_gpu + all_reduce.local_rank}")
        self.device = backend.device
        self.trainer = self.algorithm.trainer(backend, seeds, all_reduce)
        self.trainer.pin(slot_memory)
        self.trainer.notify = notify if not plan.programs.optimizer_obstacle else log.warning
        self.batches = 0
        self.first_version = 0
        self.skipped = False
        self._trained_at: int | None = None  # the env steps of the last update, until they are reported
        self._slots = slots
        self._all_reduce = all_reduce
        self._exchange: Exchange | None = None  # of the next batch, if that has begun
        self._comparison: Callable[[], bool] | None = None  # says whether the learners' weights were alike
        self._told_of_drift = False
        self._notify = notify
        # A user's own loss may give no priorities, which the first batch will show.
        prioritized = plan.table.settings.sampler == "prioritized"
        self._doubts_priorities = prioritized and self.algorithm.wiring.overrides("loss")

    @property
    def version(self) -> int:
        """The version of the weights as they stand."""
        return self.first_version + self.batches

    def state(self) -> PolicyState:
        """Returns a copy of all that a checkpoint keeps of this policy."""
        return PolicyState(
            spaces=self.plan.spaces,
            agents=self.plan.agents,
            updates=self.trainer.updates,
            batches=self.batches,
            random=dict(self.trainer.rng.bit_generator.state),
            arrays=self.trainer.state(),
        )

    def restore(self, state: PolicyState) -> None:
        """Puts the policy back as it was when `state` was taken."""
        self.batches = state.batches
        self.trainer.rng.bit_generator.state = state.random
        self.trainer.load_state(state.arrays, state.updates)

    def take_first_state(self) -> None:
        """Has every learner of the group take over the first one's state. It waits for the others.

        Each keeps PyTorch's random numbers as its own, so that dropout differs between their rows.
        """
        connection = self._all_reduce.connection
        assert connection
        sent = b""
        if not connection.rank:
            state = self.state()
            arrays = {
                name: np.array(array, order="C")
                for name, array in state.arrays.items()
                if not name.startswith("random/")
            }
            counts = (self.first_version, state.batches, state.updates)
            sent = msgspec.msgpack.encode((*counts, json.dumps(state.random), safetensors.numpy.save(arrays)))
        # The first learner loads it too, so that all are alike even in what a state leaves out.
        received = msgspec.msgpack.decode(connection.broadcast(sent), type=tuple[int, int, int, str, bytes])
        self.first_version, self.batches, updates, random, data = received
        self.trainer.rng.bit_generator.state = json.loads(random)
        self.trainer.load_state(safetensors.numpy.load(data), updates)

    def follow(self, config: Config) -> None:
        """Takes up the settings of the live config."""
        self.algorithm.wiring.change_settings(config.entry(self.plan.name).settings)

    def load(self, weights: bytes) -> None:
        """Takes the weights in a safetensors file, as a new version. The optimizers keep their state."""
        self.trainer.load_weights(safetensors.numpy.load(weights))
        self.batches += 1

    def scheduled_values(self, config: Config) -> dict[str, float]:
        """Returns the value of each schedule at the last update, if there was one since the last call."""
        env_steps, self._trained_at = self._trained_at, None
        if env_steps is None:
            return {}
        settings = self.algorithm.settings
        schedules = {name: getattr(settings, name) for name in settings.scheduled_keys()}
        if self.plan.table.settings.sampler == "prioritized":
            schedules["beta"] = config.entry(self.plan.name).replay.beta
        at = context.Batch({}, {}, env_steps, self.trainer.updates).at
        return {
            name: at(schedule)
            for name, schedule in schedules.items()
            if schedule is not None and getattr(schedule, "schedule", None) != "per_collector"
        }

    def train_on(self, message: Batch) -> Generator[None, None, None]:
        """Starts copying a batch to the device, and returns an iterator that trains on it.

        Each `next` makes one update, or up to `trainer.most_steps`. Once the iterator is exhausted, the slot
        holds the new priorities and is free.
        """
        slot = columns.first(self._slots[message.slot], message.rows)
        if message.parts:
            return self._updates_with_shards(slot, message)
        host = slot | self._private_priorities(message.rows) if self._all_reduce.connection else slot
        return self._updates(host, self.trainer.put_ahead(host), slot, slice(None), message)

    def take_steps(self, updates: Iterator[None], steps: int) -> int:
        """Takes so many steps of `train_on`, of one update each. Returns how many: fewer at its end."""
        self.trainer.most_steps = 1
        with self.trainer.computing():
            return sum(1 for _ in itertools.islice(updates, steps))

    def _private_priorities(self, rows: int) -> Columns:
        """Returns the column in which this learner fills in its own rows' priorities, if there are any."""
        return {"priority": np.full(rows, _UNFILLED, np.float32)} if "priority" in self._slots[0] else {}

    def start_exchange(self, message: Batch) -> None:
        """Begins to put the next batch together with the other shards, unless that has been begun."""
        if not self._exchange:
            part, memory = columns.first(self._slots[message.slot], message.rows), self.algorithm.model.memory
            self._exchange = Exchange(
                self._all_reduce, message, part, self.plan.table.wants, self.plan.batch, memory
            )

    def forget_group(self) -> None:
        """Drops all that was under way with a group that has ended."""
        self._exchange = self._comparison = None
        self.skipped = False

    def _updates_with_shards(self, slot: Columns, message: Batch) -> Generator[None, None, None]:
        self.start_exchange(message)
        assert self._exchange
        whole, self._exchange = self._exchange.whole_batch(), None
        self.skipped = whole is None
        if whole is None:
            self.batches += message.batches
            return
        host = whole.columns | self._private_priorities(len(whole.columns[SHARD]))
        yield from self._updates(host, lambda: self.trainer.put(host), slot, whole.ours, message)

    def _updates(
        self, host: Columns, arrived: Callable[[], Data], slot: Columns, ours: slice | Array, message: Batch
    ) -> Generator[None, None, None]:
        """Yields after each update. At the end, it writes the new priorities of the rows `ours` to `slot`."""
        self._mend_drift()
        batch = context.Batch(host, arrived(), message.env_steps, self.trainer.updates)
        for _ in self.algorithm.learn(self.trainer, batch):
            self._trained_at = batch.env_steps
            yield  # never what a user's `update` yielded, which the learner could take for the end
        has_priorities = "priority" in slot
        priorities = self.trainer.fetch(batch.data["priority"]) if has_priorities else np.zeros(1, np.float32)
        if self._all_reduce.connection:
            self._start_comparison()
        if self._all_reduce.local_size > 1:
            priorities = self._gathered(priorities)
        elif message.parts:  # Only this shard's rows are filled, and only they are needed.
            priorities = priorities * (priorities != _UNFILLED)
        self.batches += message.batches
        # They are checked here and not in replay, so that the error comes from where its cause is.
        if not (priorities.min() >= 0 and priorities.max() <= MAX_PRIORITY):
            raise FloatingPointError(
                f"the loss of policy {self.plan.name} gave priorities from {priorities.min():g} to"
                f" {priorities.max():g}; they must lie between 0 and {MAX_PRIORITY:g}"
            )
        if has_priorities and self._doubts_priorities:
            self._doubts_priorities = False
            if not priorities.any() and message.rows:
                self._notify(
                    f"the loss of policy {self.plan.name} gives no priority, so replay.sampler prioritized"
                    " has nothing to go by; return one for each row, or set replay.sampler: uniform"
                )
        if has_priorities and not self._all_reduce.local_rank:
            slot["priority"][:] = priorities[ours]

    def _gathered(self, priorities: Array) -> Array:
        """Returns the priorities that all the learners gave.

        It also tells each host's first learner that nobody there is still reading the slot.
        """
        filled = priorities != _UNFILLED
        sums = np.array([priorities * filled, filled], np.float32)
        self._all_reduce.add_up(sums)
        means: Array = sums[0] / np.maximum(sums[1], 1)
        return means

    def _start_comparison(self) -> None:
        """Begins to find out whether all the learners have the same weights, to the bit."""
        connection = self._all_reduce.connection
        assert connection
        checksums = np.zeros(connection.size, np.uint64)
        checksums[connection.rank] = _checksum(self.trainer.weights().bytes)
        wait = connection.start_adding(checksums.view(np.int64))

        def alike() -> bool:
            wait()
            return bool((checksums == checksums[0]).all())

        self._comparison = alike

    def _mend_drift(self) -> None:
        """Has all take the first learner's state, if their weights differed after the last batch."""
        alike, self._comparison = self._comparison, None
        if not alike or alike():
            return
        self.take_first_state()
        if not (self._told_of_drift or self._all_reduce.shard or self._all_reduce.local_rank):
            self._told_of_drift = True
            self._notify(
                f"the learners' weights of policy {self.plan.name} came to differ, as they do if a hook"
                " changes them or the hosts' processors round differently. Whenever that happens, all take"
                " the first learner's before the next batch, which costs time"
            )


def _checksum(data: Array) -> np.uint64:
    """Returns a number that changes with any one word of these bytes, as fast as they can be read."""
    whole = len(data) // 8 * 8
    return np.uint64((int(data[:whole].view(np.uint64).sum()) + int(data[whole:].sum())) % 2**64)


def make_policy_learners(
    plan: Plan, shared: SharedViews, all_reduce: AllReduce, notify: Callable[[str], None]
) -> list[PolicyLearner]:
    """Builds a `PolicyLearner` for each policy, in the plan's order."""
    return [
        PolicyLearner(
            policy,
            plan.seeds.child("policy", policy.name),
            slots=shared.batches(policy.name),
            slot_memory=shared.memory("batches", policy.name),
            all_reduce=all_reduce,
            notify=notify,
            timed=plan.profiled,
        )
        for policy in plan.policies
    ]
