"""Trains every policy on the batches that replay sends, and publishes the weights."""

import collections
import logging
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from actors.protocol import Batch, Conclude, Ready, Scored, Spent, Trained
from actors.run.archivist import Archivist
from actors.run.plan import PolicyPlan
from actors.run.role import Role
from actors.runtime.actor import handles
from actors.runtime.messages import SUPERVISOR, Address
from core import columns
from core.algorithms import base
from core.checkpoints import Checkpoint, Folder, PolicyState
from core.fragments import first_version
from core.models.initial import read_initial
from native.sumtree import MAX_PRIORITY

log = logging.getLogger(__name__)


class _Pupil:
    """One policy in training."""

    def __init__(self, learner: "Learner", plan: PolicyPlan) -> None:
        self.plan, self.algorithm = plan, plan.algorithm()
        # Seeded alike in every incarnation: one that finds no checkpoint starts over from the same weights.
        self.trainer = self.algorithm.trainer(plan.training, learner.plan.seeds.child("policy", plan.name))
        self.trainer.pin(learner.shared.memory("batches", plan.name))
        self.slots = learner.shared.batches(plan.name)
        self.board = learner.shared.board("weights", plan.name)
        self.batches = 0
        self._lineage = first_version(learner.port.address.incarnation)

    @property
    def version(self) -> int:
        return self._lineage + self.batches

    def publish(self) -> None:
        self.board.publish(self.version, self.trainer.weights().bytes)

    def state(self) -> PolicyState:
        plan, trainer = self.plan, self.trainer
        random = dict(trainer.rng.bit_generator.state)
        return PolicyState(plan.spaces, plan.agents, trainer.updates, self.batches, random, trainer.state())

    def restore(self, state: PolicyState) -> None:
        self.batches = state.batches
        self.trainer.rng.bit_generator.state = state.random
        self.trainer.load_state(state.arrays, state.updates)


class _Job(NamedTuple):
    replay: Address
    message: Batch
    batch: base.Batch
    steps: Iterator[None]


class Learner(Role):
    watches = ("replay", "evaluator")
    activity = "updates"

    def prepare(self) -> None:
        self._pupils = [_Pupil(self, policy) for policy in self.plan.policies]
        self._jobs: collections.deque[_Job] = collections.deque()
        self._begun = False  # the first job is part done
        self._greeted: Address | None = None
        self._halted = False
        self.seed_globals()
        # At the first start, the launcher has already named any checkpoint that is damaged.
        checkpoint = Folder(self.plan.run_dir).newest(
            self.notify if self.port.address.incarnation else log.warning
        )
        if checkpoint:
            for pupil in self._pupils:
                pupil.restore(checkpoint.policies[pupil.plan.name])
        elif path := self.plan.config.learner.load:
            initial = read_initial(Path(path), {policy.name: policy.weights for policy in self.plan.policies})
            for pupil in self._pupils:
                pupil.trainer.load_weights(initial[pupil.plan.name])
        for pupil in self._pupils:
            pupil.publish()
        self.tally.updates = self._updates
        self._archivist = Archivist(self, self._checkpoint)
        if not checkpoint:
            self._archivist.save()
        self._check_budget()

    @property
    def _updates(self) -> int:
        return sum(pupil.trainer.updates for pupil in self._pupils)

    def _checkpoint(self) -> Checkpoint:
        policies = {pupil.plan.name: pupil.state() for pupil in self._pupils}
        tally, plan = self.tally, self.plan
        return Checkpoint(plan.resolved, policies, tally.env_steps, tally.agent_steps, plan.seconds())

    def joined(self, peer: Address) -> None:
        self._greet()
        self._archivist.review()

    def left(self, peer: Address) -> None:
        if peer.role == "evaluator":
            self._archivist.evaluator_left()
        else:
            while len(self._jobs) > self._begun:
                self._jobs.pop()

    def _greet(self) -> None:
        """A new replay gets the slots only when none is still being read."""
        replay = self.peers.get("replay")
        if replay and replay != self._greeted and not self._jobs:
            self._greeted = replay
            self.port.send(replay, Ready([pupil.version for pupil in self._pupils]))

    @handles(Batch)
    def _on_batch(self, replay: Address, message: Batch) -> None:
        pupil = self._pupils[message.policy]
        host = columns.first(pupil.slots[message.slot], message.rows)
        batch = base.Batch(host, pupil.trainer.put(host), message.env_steps)  # copies ahead, on a GPU
        self._jobs.append(_Job(replay, message, batch, pupil.algorithm.update(pupil.trainer, batch)))

    @property
    def runnable(self) -> bool:
        return bool(self._jobs) and not self._halted

    @property
    def waiting_on(self) -> str | None:
        if self._halted:
            return "evaluator for the last score"
        return None if self._jobs else "replay for a batch"

    def work(self) -> None:
        job, self._begun = self._jobs[0], True
        allowed = (self.plan.config.stop.updates or math.inf) - self._updates
        done = any(next(job.steps, True) for unit in self.port.turn() if unit < allowed)
        self.tally.updates = self._updates
        if done:
            self._complete(job)
        self._check_budget()

    def _complete(self, job: _Job) -> None:
        pupil, (host, data, _) = self._pupils[job.message.policy], job.batch
        pupil.batches += job.message.batches
        pupil.publish()
        if "priority" in host:
            host["priority"][:] = priorities = pupil.trainer.fetch(data["priority"])
            if not (priorities.min() >= 0 and priorities.max() <= MAX_PRIORITY):  # here, where the cause is
                raise FloatingPointError(
                    f"the loss of policy {pupil.plan.name} gave priorities from {priorities.min():g} to"
                    f" {priorities.max():g}; they must lie between 0 and {MAX_PRIORITY:g}"
                )
        if job.replay == self.peers.get("replay"):
            self.port.send(job.replay, Trained(job.message.policy, job.message.slot))
        self._jobs.popleft()
        self._begun, self.proven = False, True
        self.tally.note_update()
        self._greet()
        self._archivist.review()

    def _check_budget(self) -> None:
        if not self._halted and self._updates >= (self.plan.config.stop.updates or math.inf):
            self._halted = True
            self.port.send(SUPERVISOR, Spent())

    @handles(Scored)
    def _on_scored(self, evaluator: Address, score: Scored) -> None:
        self._archivist.scored(score)

    @handles(Conclude)
    def _on_conclude(self, commander: Address, message: Conclude) -> None:
        self._halted = True
        self._archivist.conclude()

    def finish(self) -> None:
        self._archivist.save(final=True)

    def gauges(self) -> Mapping[str, float]:
        return {
            self.plan.metric("learner", pupil.plan, name): value
            for pupil in self._pupils
            for name, value in pupil.trainer.metrics().items()
        }
