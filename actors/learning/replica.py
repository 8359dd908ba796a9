"""A learner replica is any learner after the first. It does its share of each of the leader's updates."""

import logging
from collections.abc import Iterator

from repertory.actors.learning.policy_learner import make_policy_learners
from repertory.actors.planning.planned_actor import PlannedActor
from repertory.actors.protocol.messages import Advance, Changed, LoadWeights
from repertory.actors.runtime.actor import handles
from repertory.actors.runtime.messages import Address
from repertory.core.config.changes import with_changes

log = logging.getLogger(__name__)


class LearnerReplica(PlannedActor):
    """The actor that holds the same weights as the first learner, and updates them in step with it.

    It takes a step only when that leader says that it is taking it, so it never waits in an all-reduce
    for a leader that is not coming.
    """

    watches = ("learner",)

    def prepare(self) -> None:
        self._policy_learners, _ = make_policy_learners(
            self.plan,
            self.shared,
            self.port.address,
            seed_globals=self.seed_globals,
            notify=self.notify,
            warn=log.warning,
        )
        self._updates: Iterator[None] | None = None  # on the batch that is part done
        self._policy = 0  # of that batch

    @handles(Advance)
    def _on_advance(self, leader: Address, message: Advance) -> None:
        self._policy = message.batch.policy
        policy_learner = self._policy_learners[self._policy]
        if self._updates is None:
            self._updates = policy_learner.train_on(message.batch)
        with policy_learner.trainer.computing():
            done = next(self._updates, True)
        if done:
            self._updates = None
            self.has_worked = True
            policy_learner.trainer.metrics()  # to empty them, since only the leader's are reported
        self.port.charge("updates")

    @handles(Changed)
    def _on_changed(self, leader: Address, message: Changed) -> None:
        config = with_changes(self.plan.config, message.changes)
        for policy_learner in self._policy_learners:
            policy_learner.follow(config)

    @handles(LoadWeights)
    def _on_load_weights(self, leader: Address, message: LoadWeights) -> None:
        for index, policy_learner in enumerate(self._policy_learners):
            if weights := message.weights.get(policy_learner.plan.name):
                policy_learner.load(weights)
                if index == self._policy and not policy_learner.plan.table.wants.replayed:
                    self._updates = None  # The leader gives that round up.

    @property
    def waiting_on(self) -> str | None:
        return None if self._updates else "learner for a batch"
