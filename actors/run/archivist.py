"""The learner's dealings with disk and with the evaluator, neither of which may hold up training."""

import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable

from actors.protocol import Concluded, Evaluate, Evaluated, Ranked, Scored, Snapshot, Wrote
from actors.run.ladder import Ladder
from actors.run.role import Role
from actors.runtime.messages import SUPERVISOR
from core import checkpoints
from core.checkpoints import Checkpoint
from core.fragments import first_version
from core.models.weights import Weights


def _next_multiple(count: int, every: int | None) -> float:
    return (count // every + 1) * every if every else math.inf


class Archivist:
    """While weights are being scored, the whole checkpoint that they came from is held, to become `best`."""

    def __init__(self, learner: Role, capture: Callable[[], Checkpoint], restored: Checkpoint | None) -> None:
        self._learner, self._capture_policies = learner, capture
        self.ladder = (
            Ladder(learner, capture, restored.league if restored else None)
            if learner.plan.config.league.opponents
            else None
        )
        self._port, self._tally, self._config = learner.port, learner.tally, learner.plan.config
        self._folder = checkpoints.Folder(learner.plan.run_dir)
        self._folder.sweep()
        self._best = self._folder.best_score(learner.plan.resolved)
        self._candidate: Checkpoint | None = None
        self._versions = itertools.count(first_version(self._port.address.incarnation))
        self._scored_updates: int | None = None
        self._schedule_score()
        self._writing = 0
        self._concluding = False
        self._schedule()

    def _capture(self) -> Checkpoint:
        return dataclasses.replace(
            self._capture_policies(), league=self.ladder.league if self.ladder else None
        )

    def _schedule(self) -> None:
        settings = self._config.checkpoint
        self._due = (
            time.monotonic() + (settings.every_seconds or math.inf),
            _next_multiple(self._tally.env_steps, settings.every_steps),
            _next_multiple(self._tally.updates, settings.every_updates),
        )

    def review(self) -> None:
        """Saves, and asks for a score, if either is due and the last one is over."""
        if self._concluding:
            self.conclude()
            return
        seconds, steps, updates = self._due
        due = time.monotonic() >= seconds or self._tally.env_steps >= steps or self._tally.updates >= updates
        if due and not self._writing:
            self.save()
            if replay := self._learner.peers.get("replay"):
                self._port.send(replay, Snapshot())
        steps, updates = self._next_score
        if self._tally.env_steps >= steps or self._tally.updates >= updates:
            self._offer()
        if self.ladder and not self._candidate:
            self.ladder.review()

    def _schedule_score(self) -> None:
        settings, tally = self._config.evaluator, self._tally
        self._next_score = (
            _next_multiple(tally.env_steps, settings.every_steps),
            _next_multiple(tally.updates, settings.every_updates),
        )

    def save_as_asked(self) -> None:
        job = functools.partial(self._folder.add, self._capture(), self._config.checkpoint.keep)
        self._write(job, lambda error: self._port.send(SUPERVISOR, Wrote(str(error) if error else None)))

    def save(self, final: bool = False) -> None:
        def done(error: BaseException | None) -> None:
            if error and final:
                raise error
            if error:
                self._learner.notify(
                    f"a checkpoint could not be saved, and the one before it stands: {error}"
                )

        self._schedule()
        self._write(functools.partial(self._folder.add, self._capture(), self._config.checkpoint.keep), done)

    def _write(self, job: Callable[[], None], then: Callable[[BaseException | None], None]) -> None:
        def done(error: BaseException | None) -> None:
            self._writing -= 1
            then(error)

        self._writing += 1
        self._port.offload(job, done)

    def _offer(self) -> None:
        evaluator = self._learner.peers.get("evaluator")
        if self._candidate or not evaluator:
            return
        self._candidate, version = self._capture(), next(self._versions)
        self._schedule_score()
        for policy in self._learner.plan.policies:
            weights = Weights(policy.weights)
            weights.assign(self._candidate.policies[policy.name].weights)
            self._learner.shared.board("candidate", policy.name).publish(version, weights.bytes)
        self._port.send(evaluator, Evaluate(self.ladder.mixture if self.ladder else []))

    def ranked(self, result: Ranked) -> None:
        assert self.ladder
        self.ladder.ranked(result)
        if self.ladder.mixture:  # it is what is scored, and it has just changed
            self._next_score = 0, 0

    def evaluator_left(self) -> None:
        if self.ladder:
            self.ladder.evaluator_left()
        if self._candidate and self._candidate.score is None:
            self._candidate, self._next_score = None, (0, 0)

    def scored(self, score: Scored) -> None:
        assert self._candidate
        candidate = self._candidate = dataclasses.replace(self._candidate, score=score.score)
        best = self._best is None or score.score >= self._best

        def done(error: BaseException | None) -> None:
            if error and score.solved:
                raise error
            if error:
                self._learner.notify(f"the best checkpoint could not be saved: {error}")
            elif best:
                self._best = score.score
            self._candidate, self._scored_updates = None, candidate.updates
            self._port.send(SUPERVISOR, Evaluated(candidate.env_steps, score, best and not error))
            if self._concluding:
                self.conclude()

        if best:
            self._write(
                functools.partial(self._folder.replace_best, candidate, beaten=self._best is not None), done
            )
        else:
            done(None)

    def conclude(self) -> None:
        """Says `Concluded` once the last weights have a score."""
        self._concluding = True
        if self._config.evaluator.episodes and self._scored_updates != self._tally.updates:
            self._offer()
        else:
            self._port.send(SUPERVISOR, Concluded())
