"""The learners after the first, which do their part of each of its updates."""

import collections
import logging
from collections.abc import Generator, Mapping

from repertory.actors.learning.group.member import Member
from repertory.actors.learning.jobs import Job, Jobs
from repertory.actors.learning.policy_learner import make_policy_learners
from repertory.actors.planning.planned_actor import PlannedActor
from repertory.actors.protocol.crossing import Crossing
from repertory.actors.protocol.link import Admit
from repertory.actors.protocol.training import Advance, Batch, Changed, Entries, Form, Present, RollCall
from repertory.actors.runtime.actor import handles
from repertory.actors.runtime.messages import Address
from repertory.actors.runtime.system import addresses
from repertory.core.backends.all_reduce import AllReduce
from repertory.core.backends.collectives import GroupBrokenError
from repertory.core.config.changes import with_changes

log = logging.getLogger(__name__)


class Follower(PlannedActor):
    """A learner that holds the same weights as the first learner, and updates them in step with it.

    It takes steps only when that leader says that it is taking them, so it never waits for a leader that is
    not coming. As it is, this is any learner of a host after that host's first, whose batch slots it reads.
    """

    watches: tuple[str, ...] = ("learner",)
    activity = "updates"

    def prepare(self) -> None:
        all_reduce = AllReduce(self.port.address.number, self.plan.config.learner.count)
        self.policy_learners = make_policy_learners(self.plan, self.shared, all_reduce, self.notify)
        self.seed_globals()
        self._member = Member(
            self.port,
            self.plan,
            all_reduce,
            self.policy_learners,
            send=self.tell_leader,
            on_formed=self.formed,
            on_failed=self.broken,
        )
        self.generation = 0  # of the last call that was heard
        self.in_group = False
        self.orders: collections.deque[Advance | Changed] = collections.deque()
        self._updates: Generator[None, None, None] | None = None  # on the batch that is part done

    def tell_leader(self, message: Crossing) -> None:
        if first := self.peers.get("learner"):
            self.port.send(first, message)

    # The group.

    @handles(RollCall)
    def on_roll_call(self, sender: Address, message: RollCall) -> None:
        self.generation = message.generation
        self.leave_group()

    @handles(Form)
    def on_form(self, sender: Address, message: Form) -> None:
        self.leave_group()
        self.generation = message.generation
        self._member.join(message)

    @handles(Entries)
    def on_entries(self, sender: Address, message: Entries) -> None:
        self._member.hear(message)

    def formed(self) -> None:
        self.in_group = True

    def broken(self, error: GroupBrokenError) -> None:
        log.warning("the group of learners is broken: %s", error)
        self.leave_group()

    def leave_group(self) -> None:
        self.in_group = False
        self.orders.clear()
        self._updates = None
        self._member.leave()

    # Training.

    @handles(Advance, Changed)
    def _on_order(self, sender: Address, message: Advance | Changed) -> None:
        self.orders.append(message)

    @property
    def runnable(self) -> bool:
        return self.in_group and bool(self.orders)

    @property
    def waiting_on(self) -> str | None:
        if not self.in_group:
            return "the other learners"
        return None if self._updates else "learner for a batch"

    def work(self) -> None:
        order = self.orders.popleft()
        if isinstance(order, Changed):
            self.change(order)
            return
        try:
            self.advance(order)
        except GroupBrokenError as error:
            self.broken(error)

    def change(self, order: Changed) -> None:
        config = with_changes(self.plan.config, order.changes)
        for policy_learner in self.policy_learners:
            policy_learner.follow(config)

    def advance(self, order: Advance) -> None:
        policy_learner = self.policy_learners[order.batch.policy]
        self._updates = self._updates or policy_learner.train_on(order.batch)
        if policy_learner.take_steps(self._updates, order.steps) < order.steps:
            self._updates = None
            self.has_worked = True

    def gauges(self) -> Mapping[str, float]:
        """Returns the loss's metrics, which the monitor averages with those of the other learners."""
        return {
            self.plan.metric("learner", learner.plan, name): value
            for learner in self.policy_learners
            for name, value in learner.trainer.metrics().items()
        }


class ShardLearner(Follower):
    """The first learner of an attached shard.

    It trains on that host's part of each batch, and publishes the weights for that host's collectors. It
    hears from the leader through the relay, and passes all that it hears on to the other learners here.
    """

    watches = ("replay", "relay", "learner")

    def prepare(self) -> None:
        super().prepare()
        self._jobs = Jobs(
            self.port, self.peers, self.shared, self.policy_learners, self.plan.config.learner.count
        )
        self._relay: Address | None = None  # once the head has admitted this host

    def tell_leader(self, message: Crossing) -> None:
        if self._relay:
            self.port.send(self._relay, message)

    def _tell_replicas(self, message: Crossing) -> None:
        for peer in self.peers.values():
            if peer.role == "learner":
                self.port.send(peer, message)

    def _say_present(self) -> None:
        assert self.plan.listen
        wanted = self.plan.config.learner.interface
        address = addresses.own_address_on(wanted) if wanted else None
        address = address or addresses.own_address_toward(self.plan.listen.host)
        self.tell_leader(Present(self.generation, addresses.host_name(), address))

    @handles(Admit)
    def _on_admitted(self, relay: Address, message: Admit) -> None:
        self._relay = relay
        self._say_present()

    def left(self, peer: Address) -> None:
        if peer.role == "relay":
            self._relay = None
        self.generation = 0
        self.leave_group()

    @handles(RollCall)
    def on_roll_call(self, sender: Address, message: RollCall) -> None:
        if message.generation != self.generation:
            super().on_roll_call(sender, message)
            self._say_present()

    @handles(Form)
    def on_form(self, sender: Address, message: Form) -> None:
        super().on_form(sender, message)
        self._tell_replicas(message)

    @handles(Entries)
    def on_entries(self, sender: Address, message: Entries) -> None:
        if sender == self._relay:
            super().on_entries(sender, message)
            self._tell_replicas(message)
        else:
            self.tell_leader(message)

    def formed(self) -> None:
        super().formed()
        self._jobs.start(self.generation, shards=[])

    def broken(self, error: GroupBrokenError) -> None:
        super().broken(error)
        self._say_present()

    def leave_group(self) -> None:
        super().leave_group()
        self._jobs.stop()
        self._tell_replicas(RollCall(self.generation))

    @handles(Batch)
    def _on_batch(self, replay: Address, message: Batch) -> None:
        self._jobs.add(replay, message)

    def _job_for(self, order: Advance) -> Job | None:
        wanted = (order.batch.policy, order.batch.slot)
        return next(
            (job for job in self._jobs.queue if (job.message.policy, job.message.slot) == wanted), None
        )

    @property
    def runnable(self) -> bool:
        return super().runnable and (
            isinstance(self.orders[0], Changed) or bool(self._job_for(self.orders[0]))
        )

    @property
    def waiting_on(self) -> str | None:
        return None if self._jobs.begun else super().waiting_on

    def change(self, order: Changed) -> None:
        self._tell_replicas(order)
        super().change(order)

    def advance(self, order: Advance) -> None:
        job = self._jobs.begun = self._job_for(order)
        assert job
        self._tell_replicas(Advance(job.message, order.steps))
        if self.policy_learners[job.message.policy].take_steps(job.updates, order.steps) < order.steps:
            self._jobs.complete(job)
            self.has_worked = True
