"""Offers the learner's weights to the evaluator and acts on their scores, without holding up training."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping

from repertory.actors.learning.checkpointer import Checkpointer, next_multiple
from repertory.actors.planning.live_config import LiveConfig
from repertory.actors.planning.plan import Plan
from repertory.actors.planning.shared_layout import Counters
from repertory.actors.protocol.messages import Concluded, Evaluate, Evaluated, PlayedOff, PlayOff, Scored
from repertory.actors.runtime.actor import Port
from repertory.actors.runtime.messages import SUPERVISOR, Address
from repertory.actors.runtime.system.versioned_buffer import VersionedBuffer
from repertory.core.checkpoints.file_format import Checkpoint
from repertory.core.data.fragments import first_version
from repertory.core.models.weights import Weights


class EvaluationScheduler:
    """Has the weights scored, one candidate at a time, and has each winner saved as `best`.

    While weights are being scored, the whole checkpoint that they came from is held, to become `best`.
    At the end of a run the last weights are scored too. If they lose to `best`, they get a second
    chance against it on more episodes: the play-off.

    Args:
        buffers: Where each policy's candidate weights are published, in the plan's order.
        peers: The learner's peers by name, which the learner keeps up to date.
        capture: Returns a checkpoint of the run as it stands.
        mixture: Returns the slots and shares of the snapshots that are to be scored in place of the
            weights, or an empty list.

    Attributes:
        candidate: The checkpoint that is being scored, or being saved as `best`, if there is one.
        concluding: Whether `conclude` has been called.
    """

    def __init__(
        self,
        port: Port,
        plan: Plan,
        live: LiveConfig,
        counters: Counters,
        checkpointer: Checkpointer,
        *,
        buffers: list[VersionedBuffer],
        peers: Mapping[str, Address],
        capture: Callable[[], Checkpoint],
        mixture: Callable[[], list[tuple[int, float]]],
    ) -> None:
        self._port = port
        self._policies = plan.policies
        self._scorer = plan.scorer
        self._settings = plan.config.evaluator
        self._counters = counters
        self._checkpointer = checkpointer
        self._buffers = buffers
        self._peers = peers
        self._capture = capture
        self._current_mixture = mixture
        self._versions = itertools.count(first_version(port.address.incarnation))
        self.candidate: Checkpoint | None = None
        self.concluding = False
        self._offered_mixture: list[tuple[int, float]] = []  # that went with the last candidate
        self._scored_updates: int | None = None  # the updates of the last candidate that got a score
        self._bar: float | None = None  # the score of `best` on the common episodes, if it is known
        self._runner_up: Checkpoint | None = None  # the last candidate, if it lost to `best`
        self._playing_off = False
        self._lacks_video = False  # the last candidate, which must have one if it ends the run
        self._live = live
        self._stage = live.config.env.stage  # of the last candidate, and so of the score of `best`
        self._due_video = next_multiple(counters.env_steps, self._settings.video_steps)
        self._schedule()

    def _schedule(self) -> None:
        """Sets the counts at which the next score is due."""
        self._due_env_steps = next_multiple(self._counters.env_steps, self._settings.every_steps)
        self._due_updates = next_multiple(self._counters.updates, self._settings.every_updates)

    def make_due(self) -> None:
        """Brings the next score forward, to the next call of `offer_if_due`."""
        self._due_env_steps = self._due_updates = 0

    def forget_last_score(self) -> None:
        """Notes that the weights have changed without an update, so that the last score is not theirs."""
        self._scored_updates = None

    def forget_bar(self) -> None:
        """Has `best` play the common episodes again at the next score, since it may have changed."""
        self._bar = None

    def offer_if_due(self) -> None:
        """Asks for a score, if one is due and the last one is over."""
        if self._counters.env_steps >= self._due_env_steps or self._counters.updates >= self._due_updates:
            self._offer()

    def _offer(self) -> None:
        """Publishes the present weights as the candidate, if the evaluator is there and has no other."""
        evaluator = self._peers.get(self._scorer)
        if self.candidate or not evaluator:
            return
        self._runner_up = None
        self.candidate = self._capture()
        self._schedule()
        if self.candidate.stage != self._stage:
            self._stage = self.candidate.stage
            self._checkpointer.start_afresh()

        version = next(self._versions)
        for policy, buffer in zip(self._policies, self._buffers, strict=True):
            weights = Weights(policy.weights)
            weights.assign(self.candidate.policies[policy.name].weights)
            buffer.publish(version, weights.bytes)
        self._offered_mixture = self._current_mixture()
        video = self._video_name()
        self._lacks_video = bool(self._settings.video_steps and not video)
        bar = -math.inf if self._checkpointer.best_score is None else self._bar
        self._port.send(evaluator, Evaluate(self._offered_mixture, bar, self._stage, video))

    def _video_name(self) -> str | None:
        """Returns the name of the candidate's video, if one is due."""
        steps, every = self._counters.env_steps, self._settings.video_steps
        if not (every and (steps >= self._due_video or self.concluding)):
            return None
        self._due_video = next_multiple(steps, every)
        return f"step-{steps}"

    def scored(self, result: Scored) -> None:
        """Takes the candidate's score, saves it as `best` if it won, and then tells the supervisor."""
        assert self.candidate
        candidate = dataclasses.replace(self.candidate, score=result.score)
        self.candidate = candidate
        won = result.best or self._checkpointer.best_score is None

        def done(saved: bool) -> None:
            # The evaluator's bar holds only if `best` is the checkpoint that the evaluator takes it to be.
            self._bar = result.bar if saved == result.best else None
            self.candidate = None
            self._scored_updates = candidate.updates
            self._runner_up = None if won else candidate
            self._port.send(SUPERVISOR, Evaluated(candidate.env_steps, result, saved, candidate.stage))
            self._go_on_concluding()

        if won:
            self._checkpointer.save_best(candidate, done)
        else:
            done(saved=False)

    def played_off(self, result: PlayedOff) -> None:
        """Takes the result of the play-off, and saves the last weights as `best` if they won."""

        def done(saved: bool) -> None:
            self._playing_off = False
            self._go_on_concluding()

        runner_up = self._runner_up
        self._runner_up = None
        if runner_up and result.won:
            self._checkpointer.save_best(runner_up, done)
        else:
            done(saved=False)

    def evaluator_left(self) -> None:
        """Gives up what the evaluator had yet to answer, so that its successor is asked afresh."""
        if self._runner_up:
            self._playing_off = False
        if self.candidate and self.candidate.score is None:
            self.candidate = None
            self.make_due()

    def conclude(self) -> None:
        """Takes the next step towards `Concluded`, unless an earlier step is still under way.

        That is sent once the last weights have a score, and have had their chance against `best`.
        """
        self.concluding = True
        if self.candidate or self._playing_off:
            return
        scored = self._scored_updates == self._counters.updates and self._stage == self._live.config.env.stage
        if self._settings.episodes and (not scored or self._lacks_video):
            self._offer()
        elif not self._runner_up:
            self._port.send(SUPERVISOR, Concluded())
        elif evaluator := self._peers.get(self._scorer):
            self._playing_off = True
            self._port.send(evaluator, PlayOff(self._offered_mixture))

    def _go_on_concluding(self) -> None:
        if self.concluding:
            self.conclude()
