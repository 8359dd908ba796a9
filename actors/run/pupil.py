"""One policy in training, in one learner."""

import dataclasses
import json
import logging
from collections.abc import Callable, Iterator

import numpy as np

from actors.protocol import Batch
from actors.run.plan import PolicyPlan
from actors.run.role import Role
from core import columns
from core.algorithms import base
from core.checkpoints import Checkpoint, Folder, PolicyState
from core.errors import CheckpointError
from core.models.initial import starting_weights
from core.models.team import Team
from core.models.weights import Weights
from native.sumtree import MAX_PRIORITY

log = logging.getLogger(__name__)


class Pupil:
    def __init__(self, learner: Role, plan: PolicyPlan, team: Team | None) -> None:
        self.plan, self.algorithm, self._team, backend = plan, plan.algorithm(), team, plan.training
        if team and backend.device != "cpu":
            first = int(backend.device.partition(":")[2] or 0)
            backend = dataclasses.replace(backend, device=f"cuda:{first + team.rank}")
        self.trainer = self.algorithm.trainer(backend, learner.plan.seeds.child("policy", plan.name), team)
        self.trainer.pin(learner.shared.memory("batches", plan.name))
        self._slots = learner.shared.batches(plan.name)
        self.batches, self._notify = 0, learner.notify
        prioritized = plan.table.settings.sampler == "prioritized"
        self._watching_priorities = prioritized and self.algorithm.overrides("loss")

    def state(self) -> PolicyState:
        plan, trainer = self.plan, self.trainer
        random = dict(trainer.rng.bit_generator.state)
        return PolicyState(plan.spaces, plan.agents, trainer.updates, self.batches, random, trainer.state())

    def restore(self, state: PolicyState) -> None:
        self.batches = state.batches
        self.trainer.rng.bit_generator.state = state.random
        self.trainer.load_state(state.arrays, state.updates)

    def study(self, message: Batch) -> Iterator[None]:
        """Starts copying the batch to the device. Each `next` is one update, and the last frees the slot."""
        slot = columns.first(self._slots[message.slot], message.rows)
        # In a team, each learner fills in its own share, and they are put together at the end.
        own = {"priority": np.full(message.rows, -1, np.float32)} if self._team and "priority" in slot else {}
        batch = base.Batch(slot | own, self.trainer.put(slot | own), message.env_steps)
        return self._updates(batch, slot, message.batches)

    def _updates(self, batch: base.Batch, slot: columns.Columns, batches: int) -> Iterator[None]:
        yield from self.algorithm.learn(self.trainer, batch._replace(updates=self.trainer.updates))
        self.batches += batches
        priorities = (
            self.trainer.fetch(batch.data["priority"]) if "priority" in slot else np.zeros(1, np.float32)
        )
        if self._team:  # which also tells the leader that nobody is still reading the slot
            filled = priorities != -1
            self._team.add_up(sums := np.array([priorities * filled, filled], np.float32))
            priorities = sums[0] / np.maximum(sums[1], 1)
        if not (priorities.min() >= 0 and priorities.max() <= MAX_PRIORITY):  # here, where the cause is
            raise FloatingPointError(
                f"the loss of policy {self.plan.name} gave priorities from {priorities.min():g} to"
                f" {priorities.max():g}; they must lie between 0 and {MAX_PRIORITY:g}"
            )
        if self._watching_priorities and "priority" in slot:
            self._watching_priorities = False
            if not priorities.any():
                self._notify(
                    f"the loss of policy {self.plan.name} gives no priority, so replay.sampler prioritized"
                    " has nothing to go by; return one for each row, or set replay.sampler: uniform"
                )
        if "priority" in slot and not (self._team and self._team.rank):
            slot["priority"][:] = priorities


def enrol(learner: Role, warn: Callable[[str], None]) -> tuple[list[Pupil], Checkpoint | None]:
    """Every policy, and the checkpoint that they came from. With several learners, waits for the others."""
    plan, (_, incarnation), team = learner.plan, learner.port.address, None
    if (count := plan.config.learner.count) > 1:
        gpus = any(policy.training.device != "cpu" for policy in plan.policies)
        team = Team(learner.port.address.number, count, plan.scratch / f"learners.{incarnation}", gpus)
    pupils = [Pupil(learner, policy, team) for policy in plan.policies]
    learner.seed_globals()
    boards = [learner.shared.board("weights", policy.name) for policy in plan.policies]
    checkpoint, problem = None, "there is no checkpoint"
    try:
        checkpoint = _own_checkpoint(learner, warn)
    except (OSError, CheckpointError) as error:
        problem = str(error)
    if checkpoint:
        for pupil in pupils:
            pupil.restore(checkpoint.policies[pupil.plan.name])
        if (lost := learner.tally.updates - checkpoint.updates) > 0:
            log.warning("going back %d updates, to the checkpoint of update %d", lost, checkpoint.updates)
    elif incarnation and all(board.version >= 0 for board in boards):
        warn(f"{problem}; the learner goes on from the weights that it last published, with a new optimizer")
        for pupil, board in zip(pupils, boards, strict=True):
            weights = Weights(pupil.plan.weights)
            board.read(weights.bytes)
            pupil.trainer.load_weights(weights.arrays)
    elif plan.resumed:
        raise CheckpointError(f"cannot resume: {problem}")
    else:
        initial = starting_weights(plan.config, {policy.name: policy.weights for policy in plan.policies})
        for pupil in pupils:
            if pupil.plan.name in initial:
                pupil.trainer.load_weights(initial[pupil.plan.name])
    return pupils, checkpoint


def _own_checkpoint(learner: Role, warn: Callable[[str], None]) -> Checkpoint | None:
    """The newest, unless it is neither this launch's nor from before the point where that resumed."""
    plan, folder = learner.plan, Folder(learner.plan.home())
    if checkpoint := folder.newest(warn):
        earlier = plan.resumed and checkpoint.env_steps <= plan.env_steps_before
        if not earlier and json.dumps(checkpoint.config) != json.dumps(plan.resolved):
            raise CheckpointError(f"the newest checkpoint in {folder.path} is another run's")
    return checkpoint
