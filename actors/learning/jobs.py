"""A learner's end of its exchange with replay: the batches that it holds, and the weights that they make."""

import collections
from collections.abc import Generator, Mapping, Sequence
from typing import NamedTuple

from repertory.actors.learning.policy_learner import PolicyLearner
from repertory.actors.planning.shared_layout import SharedViews
from repertory.actors.protocol.training import Batch, Ready, Reloaded, Trained
from repertory.actors.runtime.actor import Port
from repertory.actors.runtime.messages import Address


class Job(NamedTuple):
    """The training on one `Batch` message, which may take several turns."""

    replay: Address  # that sent it
    message: Batch
    updates: Generator[None, None, None]  # from `PolicyLearner.train_on`


class Jobs:
    """The batches that a host's first learner has yet to finish, in the order of their arrival.

    Args:
        peers: The learner's peers by name, which the learner keeps up to date.
        count: How many learners this host has.

    Attributes:
        begun: The job that is part done, if one is.
    """

    def __init__(
        self,
        port: Port,
        peers: Mapping[str, Address],
        shared: SharedViews,
        learners: Sequence[PolicyLearner],
        count: int,
    ) -> None:
        self._port = port
        self._peers = peers
        self._only_learner = count == 1
        self._policy_learners = learners
        self._buffers = [shared.buffer("weights", learner.plan.name) for learner in learners]
        self.queue: collections.deque[Job] = collections.deque()
        self.begun: Job | None = None
        self._generation: int | None = None  # of the batches that are taken
        self._shards: list[int] = []
        self._greeted: Address | None = None  # the replay that has been sent `Ready`

    def start(self, generation: int, shards: list[int]) -> None:
        """Publishes all the weights, and takes the batches of this generation from now on."""
        for policy in range(len(self._policy_learners)):
            self.publish(policy)
        self._generation, self._shards = generation, shards
        self._greeted = None
        self.greet_new_replay()

    def stop(self) -> None:
        """Drops every job, and takes no more until the next `start`."""
        if self.begun:
            # Another shard may have finished it, and published the version that would have come next.
            self._policy_learners[self.begun.message.policy].batches += self.begun.message.batches + 1
            self.begun.updates.close()
        self.begun = None
        self.queue.clear()
        self._generation = None

    def greet_new_replay(self) -> None:
        """Hands the batch slots to a new replay, as soon as none of them is still being read."""
        replay = self._peers.get("replay")
        if replay and replay != self._greeted and not self.queue and self._generation is not None:
            self._greeted = replay
            versions = [learner.version for learner in self._policy_learners]
            self._port.send(replay, Ready(versions, self._generation, self._shards))

    def replay_left(self) -> None:
        """Drops replay's batches, except one that is part done."""
        self.queue = collections.deque([self.begun] if self.begun else [])

    def add(self, replay: Address, message: Batch) -> None:
        if message.generation == self._generation:
            updates = self._policy_learners[message.policy].train_on(message)
            self.queue.append(Job(replay, message, updates))
            self._look_ahead()

    def _look_ahead(self) -> None:
        """Begins to put the next batch together with the other shards, without waiting to be told to train.

        Every shard gets its batches in one order, so all begin the same exchange. A host's further learners
        know of no batch until they are told, so with those it has to wait.
        """
        if self.queue and not self.begun and (message := self.queue[0].message).parts and self._only_learner:
            self._policy_learners[message.policy].start_exchange(message)

    def complete(self, job: Job) -> None:
        """Publishes the weights that a job has made, and gives its slot back to replay."""
        self.publish(job.message.policy)
        if job.replay == self._peers.get("replay"):
            skipped = self._policy_learners[job.message.policy].skipped
            self._port.send(job.replay, Trained(job.message.policy, job.message.slot, skipped))
        if job is self.begun:
            self.begun = None
        self.queue.remove(job)
        self._look_ahead()
        self.greet_new_replay()

    def reloaded(self, policy: int) -> None:
        """Publishes weights that were loaded, and hands back the rounds that other weights collected."""
        self.publish(policy)
        if self._generation is not None and self._greeted and self._greeted == self._peers.get("replay"):
            self._port.send(self._greeted, Reloaded(policy))
        learner = self._policy_learners[policy]
        if not learner.plan.table.wants.replayed:
            for job in [job for job in self.queue if job.message.policy == policy]:
                learner.batches += job.message.batches
                self.complete(job)

    def publish(self, policy: int) -> None:
        """Publishes the weights of the policy with this index, for collectors and inference to act with."""
        learner = self._policy_learners[policy]
        self._buffers[policy].publish(learner.version, learner.trainer.weights().bytes)
