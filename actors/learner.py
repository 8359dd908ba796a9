"""Trains every policy on the batches that replay sends, and publishes the weights."""

import collections
import logging
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from actors.protocol import (
    Advance,
    Allow,
    Batch,
    Conclude,
    Paused,
    PlayedOff,
    Ranked,
    Ready,
    Scored,
    Snapshot,
    Spent,
    Trained,
    Write,
)
from actors.run.archivist import Archivist
from actors.run.hooks import Hooks
from actors.run.pupil import enrol
from actors.run.role import Role
from actors.runtime.actor import handles
from actors.runtime.messages import SUPERVISOR, Address
from core.checkpoints import Checkpoint
from core.fragments import first_version

log = logging.getLogger(__name__)


class _Job(NamedTuple):
    replay: Address
    message: Batch
    steps: Iterator[None]


class Learner(Role):
    watches = ("replay", "evaluator", "learner")
    activity = "updates"

    def prepare(self) -> None:
        self._jobs: collections.deque[_Job] = collections.deque()
        self._begun = False  # the first job is part done
        self._greeted: Address | None = None
        self._followers: list[Address] = []
        self._halted = False
        incarnation = self.port.address.incarnation
        # At the first start, the launcher has already named any checkpoint that is damaged.
        self._pupils, restored = enrol(self, self.notify if incarnation else log.warning)
        self._lineage = first_version(incarnation)
        self._boards = [self.shared.board("weights", policy.name) for policy in self.plan.policies]
        for index in range(len(self._pupils)):
            self._publish(index)
        self.tally.updates = self._updates
        self._archivist = Archivist(self, self._checkpoint, restored)
        if not restored:
            self._archivist.save()
        self._allowed, self._paused = Allow(0, 0, 0 if self.plan.steered else math.inf), True
        self._hooks = [Hooks(self, pupil) for pupil in self._pupils if not pupil.plan.frozen]
        for hooks in self._hooks:
            hooks.call("before_run")
        self._check_budget()

    def _publish(self, index: int) -> None:
        pupil = self._pupils[index]
        self._boards[index].publish(self._lineage + pupil.batches, pupil.trainer.weights().bytes)

    @property
    def _updates(self) -> int:
        return sum(pupil.trainer.updates for pupil in self._pupils)

    def _checkpoint(self) -> Checkpoint:
        policies = {pupil.plan.name: pupil.state() for pupil in self._pupils}
        tally, plan = self.tally, self.plan
        return Checkpoint(plan.resolved, policies, tally.env_steps, tally.agent_steps, plan.seconds())

    def joined(self, peer: Address) -> None:
        if peer.role == "learner":
            self._followers.append(peer)
        self._greet()
        self._archivist.review()

    def left(self, peer: Address) -> None:
        if peer.role == "evaluator":
            self._archivist.evaluator_left()
        elif peer.role == "replay":
            while len(self._jobs) > self._begun:
                self._jobs.pop()

    def _greet(self) -> None:
        """A new replay gets the slots only when none is still being read."""
        replay = self.peers.get("replay")
        if replay and replay != self._greeted and not self._jobs:
            self._greeted = replay
            self.port.send(replay, Ready([self._lineage + pupil.batches for pupil in self._pupils]))

    @handles(Batch)
    def _on_batch(self, replay: Address, message: Batch) -> None:
        self._jobs.append(_Job(replay, message, self._pupils[message.policy].study(message)))

    @property
    def runnable(self) -> bool:
        whole_team = len(self._followers) + 1 == self.plan.config.learner.count
        return bool(self._jobs) and whole_team and not self._halted and self._updates < self._allowed.updates

    @property
    def waiting_on(self) -> str | None:
        if self._halted:
            return "evaluator for the last score"
        return None if self._jobs else "replay for a batch"

    def work(self) -> None:
        job, self._begun = self._jobs[0], True
        allowed = min(self.plan.config.stop.updates or math.inf, self._allowed.updates) - self._updates
        done = any(self._advance(job) for unit in self.port.turn() if unit < allowed)
        self.tally.updates = self._updates
        if done:
            self._complete(job)
        self._check_budget()

    def _advance(self, job: _Job) -> bool:
        for follower in self._followers:
            self.port.send(follower, Advance(job.message))
        return bool(next(job.steps, True))

    def _complete(self, job: _Job) -> None:
        self._publish(job.message.policy)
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
        elif not self._paused and self._updates >= self._allowed.updates:
            self._paused = True
            self.port.send(SUPERVISOR, Paused(self._allowed.number))

    @handles(Allow)
    def _on_allow(self, commander: Address, message: Allow) -> None:
        self._allowed, self._paused = message, False
        self._check_budget()

    @handles(Write)
    def _on_write(self, commander: Address, message: Write) -> None:
        self._archivist.save_as_asked()
        if replay := self.peers.get("replay"):
            self.port.send(replay, Snapshot())

    @handles(Scored)
    def _on_scored(self, evaluator: Address, score: Scored) -> None:
        self._archivist.scored(score)

    @handles(PlayedOff)
    def _on_played_off(self, evaluator: Address, result: PlayedOff) -> None:
        self._archivist.played_off(result)

    @handles(Ranked)
    def _on_ranked(self, evaluator: Address, result: Ranked) -> None:
        self._archivist.ranked(result)

    @handles(Conclude)
    def _on_conclude(self, commander: Address, message: Conclude) -> None:
        self._halted = True
        self._archivist.conclude()

    def finish(self) -> None:
        if self._archivist.save_final():  # first, so that a hook finds the checkpoint, and cannot cost it
            for hooks in self._hooks:
                hooks.call("after_run")

    def gauges(self) -> Mapping[str, float]:
        return {
            self.plan.metric("learner", pupil.plan, name): value
            for pupil in self._pupils
            for name, value in pupil.trainer.metrics().items()
        }
