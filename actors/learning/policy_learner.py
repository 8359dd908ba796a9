"""Trains one policy in one learner, and finds the state from which a learner's policies start."""

import dataclasses
import json
import logging
from collections.abc import Callable, Iterator

import numpy as np
import safetensors.numpy

from repertory.actors.planning.plan import Plan, PolicyPlan
from repertory.actors.planning.shared_layout import SharedViews
from repertory.actors.protocol.messages import Batch
from repertory.actors.runtime.messages import Address
from repertory.core.algorithms import context
from repertory.core.backends.all_reduce import AllReduce
from repertory.core.checkpoints.file_format import Checkpoint, CheckpointFolder, PolicyState
from repertory.core.checkpoints.initial_weights import starting_weights
from repertory.core.config.changes import without_live_values
from repertory.core.data import columns
from repertory.core.data.columns import Array, Columns, Data
from repertory.core.errors import CheckpointError
from repertory.core.models.weights import Weights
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
        all_reduce: What joins this learner to the others, if there are several.
        notify: Tells the user something.
        timed: Whether to measure the time of each native operation.

    Attributes:
        batches: How many batches the policy has trained on. It numbers the versions of the weights.
    """

    def __init__(
        self,
        plan: PolicyPlan,
        seeds: Seeds,
        *,
        slots: list[Columns],
        slot_memory: Array,
        all_reduce: AllReduce | None,
        notify: Callable[[str], None],
        timed: bool = False,
    ) -> None:
        self.plan = plan
        self.algorithm = plan.algorithm()
        backend = dataclasses.replace(plan.training, timed=timed)
        if all_reduce and backend.device != "cpu":
            first_gpu = int(backend.device.partition(":")[2] or 0)
            backend = dataclasses.replace(backend, device=f"cuda:{first_gpu + all_reduce.rank}")
        self.trainer = self.algorithm.trainer(backend, seeds, all_reduce)
        self.trainer.pin(slot_memory)
        self.trainer.notify = notify if not plan.programs.optimizer_obstacle else log.warning
        self.batches = 0
        self._trained_at: int | None = None  # the env steps of the last update, until they are reported
        self._slots = slots
        self._all_reduce = all_reduce
        self._is_replica = bool(all_reduce and all_reduce.rank)
        self._notify = notify
        # A user's own loss may give no priorities, which the first batch will show.
        prioritized = plan.table.settings.sampler == "prioritized"
        self._doubts_priorities = prioritized and self.algorithm.wiring.overrides("loss")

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

    def train_on(self, message: Batch) -> Iterator[None]:
        """Starts copying a batch to the device, and returns an iterator that trains on it.

        Each `next` makes one update, or up to `trainer.most_steps`. Once the iterator is exhausted, the slot
        holds the new priorities and is free.
        """
        slot = columns.first(self._slots[message.slot], message.rows)
        private: Columns = {}
        if self._all_reduce and "priority" in slot:
            # Each learner fills in its own share of the priorities, and they are put together at the end.
            private["priority"] = np.full(message.rows, _UNFILLED, np.float32)
        host = slot | private
        return self._updates(host, self.trainer.put_ahead(host), slot, message)

    def _updates(
        self, host: Columns, arrived: Callable[[], Data], slot: Columns, message: Batch
    ) -> Iterator[None]:
        """Yields after each update, and at the end checks the new priorities and writes them to `slot`."""
        batch = context.Batch(host, arrived(), message.env_steps, self.trainer.updates)
        for _ in self.algorithm.learn(self.trainer, batch):
            self._trained_at = batch.env_steps
            yield  # never what a user's `update` yielded, which the learner could take for the end
        self.batches += message.batches
        has_priorities = "priority" in slot
        priorities = self.trainer.fetch(batch.data["priority"]) if has_priorities else np.zeros(1, np.float32)
        if self._all_reduce:
            # This is done even without priorities: it tells the leader that nobody is still reading the slot.
            filled = priorities != _UNFILLED
            sums = np.array([priorities * filled, filled], np.float32)
            self._all_reduce.add_up(sums)
            priorities = sums[0] / np.maximum(sums[1], 1)
        # They are checked here and not in replay, so that the error comes from where its cause is.
        if not (priorities.min() >= 0 and priorities.max() <= MAX_PRIORITY):
            raise FloatingPointError(
                f"the loss of policy {self.plan.name} gave priorities from {priorities.min():g} to"
                f" {priorities.max():g}; they must lie between 0 and {MAX_PRIORITY:g}"
            )
        if has_priorities and self._doubts_priorities:
            self._doubts_priorities = False
            if not priorities.any():
                self._notify(
                    f"the loss of policy {self.plan.name} gives no priority, so replay.sampler prioritized"
                    " has nothing to go by; return one for each row, or set replay.sampler: uniform"
                )
        if has_priorities and not self._is_replica:
            slot["priority"][:] = priorities


def make_policy_learners(
    plan: Plan,
    shared: SharedViews,
    address: Address,
    *,
    seed_globals: Callable[[], None],
    notify: Callable[[str], None],
    warn: Callable[[str], None],
) -> tuple[list[PolicyLearner], Checkpoint | None]:
    """Builds a `PolicyLearner` for each policy, in the state from which this learner is to go on.

    With several learners, it waits for the others.

    Args:
        address: The address of the learner that they are for.
        seed_globals: Seeds the process's global generators. It is called once the models are built.
        notify: Tells the user something, during training.
        warn: Is told if a checkpoint is damaged or missing.

    Returns:
        The policy learners in the plan's order, and the checkpoint that they came from, if they did.

    Raises:
        CheckpointError: The run is resumed, and there is nothing to go on from.
    """
    all_reduce = _join_other_learners(plan, address) if plan.config.learner.count > 1 else None
    policy_learners = [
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
    seed_globals()
    checkpoint = _load_state(policy_learners, plan, shared, restarted=address.incarnation > 0, warn=warn)
    return policy_learners, checkpoint


def _join_other_learners(plan: Plan, address: Address) -> AllReduce:
    on_gpus = any(policy.training.device != "cpu" for policy in plan.policies)
    rendezvous = plan.scratch / f"learners.{address.incarnation}"
    return AllReduce(address.number, plan.config.learner.count, rendezvous, on_gpus)


def _load_state(
    policy_learners: list[PolicyLearner],
    plan: Plan,
    shared: SharedViews,
    *,
    restarted: bool,
    warn: Callable[[str], None],
) -> Checkpoint | None:
    """Loads the best state that is to be had, and returns the checkpoint if that is what it was.

    The first choice is the run's newest checkpoint. Without one, a learner that was restarted takes the
    weights that it last published, and a new run takes the weights that its config names, if any.
    """
    buffers = [shared.buffer("weights", policy.name) for policy in plan.policies]
    checkpoint = None
    problem = "there is no checkpoint"
    try:
        checkpoint = _newest_checkpoint(plan, warn)
    except (OSError, CheckpointError) as error:
        problem = str(error)
    if checkpoint:
        for policy_learner in policy_learners:
            policy_learner.restore(checkpoint.policies[policy_learner.plan.name])
        lost = shared.counters().updates - checkpoint.updates
        if lost > 0:
            log.warning("going back %d updates, to the checkpoint of update %d", lost, checkpoint.updates)
    elif restarted and all(buffer.version >= 0 for buffer in buffers):
        warn(f"{problem}; the learner goes on from the weights that it last published, with a new optimizer")
        for policy_learner, buffer in zip(policy_learners, buffers, strict=True):
            weights = Weights(policy_learner.plan.weights)
            buffer.read(weights.bytes)
            policy_learner.trainer.load_weights(weights.arrays)
    elif plan.resumed:
        raise CheckpointError(f"cannot resume: {problem}")
    else:
        algorithms = {each.plan.name: each.algorithm for each in policy_learners}
        initial = starting_weights(
            plan.config, algorithms, {policy.name: policy.weights for policy in plan.policies}
        )
        for policy_learner in policy_learners:
            if policy_learner.plan.name in initial:
                policy_learner.trainer.load_weights(initial[policy_learner.plan.name].arrays)
    return checkpoint


def _newest_checkpoint(plan: Plan, warn: Callable[[str], None]) -> Checkpoint | None:
    """Returns the newest checkpoint in the run directory, if there is any.

    Raises:
        CheckpointError: None can be read, or the newest is another run's: it is neither this launch's,
            nor from before the point where this launch resumed.
    """
    folder = CheckpointFolder(plan.current_run_dir())
    checkpoint = folder.newest(warn)
    if checkpoint:
        from_before_resume = plan.resumed and checkpoint.env_steps <= plan.env_steps_before
        saved, ours = (
            without_live_values(each, plan.config) for each in (checkpoint.config, plan.config.resolved())
        )
        if not from_before_resume and json.dumps(saved) != json.dumps(ours):
            raise CheckpointError(f"the newest checkpoint in {folder.path} is another run's")
    return checkpoint
