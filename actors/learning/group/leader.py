"""The first learner's part in a group: it sets the group's steps, and forms it anew whenever it breaks."""

import time
from collections.abc import Callable, Mapping, Sequence

from repertory.actors.learning.group.member import Member, patience
from repertory.actors.learning.group.roster import Roster
from repertory.actors.learning.jobs import Job, Jobs
from repertory.actors.learning.pacer import HEAD
from repertory.actors.learning.policy_learner import PolicyLearner
from repertory.actors.planning.live_config import LiveConfig
from repertory.actors.planning.plan import Plan
from repertory.actors.protocol.crossing import Crossing
from repertory.actors.protocol.link import Leave
from repertory.actors.protocol.messages import Routed
from repertory.actors.protocol.training import Advance, Changed, Entries, Form, Present, RollCall
from repertory.actors.runtime.actor import Port
from repertory.actors.runtime.messages import Address
from repertory.actors.runtime.system import addresses
from repertory.core.backends.all_reduce import AllReduce
from repertory.core.backends.collectives import GroupBrokenError
from repertory.core.data.fragments import first_version

_REVIEW_SECONDS = 0.25
# The others start on an `Advance` later than the first learner, so each is for about this long.
_ADVANCE_SECONDS = 0.25
_REST_PATIENCES = 3  # A shard that cannot connect is tried again after so many times the learners' patience.


class Leader:
    """Leads the other learners of the head, and those of every shard.

    The first learner's state is the run's. A step that cannot be completed changes nothing, so when a group
    breaks, that state is whole, and every learner of the next group takes it over.

    Args:
        peers: The learner's peers by name, which the learner keeps up to date.
        notify: Tells the user something.

    Attributes:
        formed: Whether there is a group, so that training can go on.
    """

    def __init__(
        self,
        port: Port,
        plan: Plan,
        live: LiveConfig,
        *,
        peers: Mapping[str, Address],
        all_reduce: AllReduce,
        policy_learners: Sequence[PolicyLearner],
        jobs: Jobs,
        notify: Callable[[str], None],
    ) -> None:
        self._port = port
        self._plan = plan
        self._live = live
        self._peers = peers
        self._policy_learners = policy_learners
        self._jobs = jobs
        self._notify = notify
        self._settings = settings = plan.config.learner
        self._roster = Roster(
            first_version(port.address.incarnation),
            first=(settings.min_hosts if port.address.incarnation else settings.hosts) - 1,
            least=settings.min_hosts - 1,
            most=settings.hosts - 1,
            rest_seconds=_REST_PATIENCES * patience(plan.config),
            clock=port.timers.clock,
        )
        self._member = Member(
            port,
            plan,
            all_reduce,
            policy_learners,
            send=self._tell_group,
            on_formed=self._on_formed,
            on_failed=self._on_broken,
        )
        self.formed = False
        self._ended = False
        self._step_seconds = [_ADVANCE_SECONDS] * len(policy_learners)
        self._told = ""  # the last news of the group that the user was given
        self._roster.call()
        port.every(_REVIEW_SECONDS, self.review)

    @property
    def shards(self) -> int:
        """How many shards are training, counting the head."""
        return 1 + len(self._roster.members or ()) if self.formed else 0

    @property
    def waiting_on(self) -> str:
        missing = self._roster.missing
        return f"{missing} more host(s) to attach with --learner" if missing else "the other learners"

    # Messages.

    @property
    def _replicas(self) -> list[Address]:
        return [peer for peer in self._peers.values() if peer.role == "learner"]

    def _tell_shard(self, shard: int, message: Crossing) -> None:
        if gateway := self._peers.get("gateway"):
            self._port.send(gateway, Routed(shard, message))

    def _tell_group(self, message: Crossing) -> None:
        for shard in self._roster.members or ():
            self._tell_shard(shard, message)
        for replica in self._replicas:
            self._port.send(replica, message)

    def tell_changes(self) -> None:
        """Has the others take up the live config's changes, before the next step."""
        self._tell_group(Changed(self._live.changes))

    def hear(self, shard: int, message: Crossing) -> None:
        """Acts on a message from another shard, or from another learner of the head."""
        match message:
            case Entries() if message.generation == self._roster.generation:
                self._member.hear(message)
                self._tell_group(message)
            case Present():
                if self._roster.hear(shard, message):
                    self._on_broken(GroupBrokenError(f"{message.host} gave up waiting for the others"))
                elif self._roster.members is None and message.generation != self._roster.generation:
                    self._tell_shard(shard, RollCall(self._roster.generation))
            case Leave() if self._roster.lose(shard):
                self.regroup()
        self.review()

    def gateway_left(self) -> None:
        for shard in [*self._roster.shards, *(self._roster.members or ())]:
            self.hear(shard, Leave())

    # Forming.

    def regroup(self) -> None:
        """Ends the group, drops its batches, and calls the shards for the next."""
        self.formed = False
        for shard in self._roster.call():
            self._tell_shard(shard, RollCall(self._roster.generation))
        for replica in self._replicas:
            self._port.send(replica, RollCall(self._roster.generation))
        self._jobs.stop()
        self._member.leave()  # last, since it waits for a collective that is under way

    def review(self) -> None:
        """Forms a group if one can be, or a larger one if that costs no batch that is part done."""
        if self._ended:
            return
        if self.formed and self._roster.can_grow and not self._jobs.begun:
            self.regroup()
        if len(self._replicas) + 1 < self._settings.count:
            return
        members = self._roster.close_call()
        if members is None:
            if self._told and not self.formed and self._roster.missing:
                self._tell_user(f"training waits for {self.waiting_on}")
            return
        generation, shards = self._roster.generation, 1 + len(members)
        for place, shard in enumerate(members, 1):
            self._tell_shard(shard, Form(generation, place, shards, self._roster.shards[shard].address))
        form = Form(generation, 0, shards, self._own_address(members))
        for replica in self._replicas:
            self._port.send(replica, form)
        self.tell_changes()
        self._member.join(form)

    def _own_address(self, members: list[int]) -> str:
        """Returns the address at which the head's learners listen for these shards."""
        listen = self._plan.listen
        if self._settings.hosts == 1 or not listen:
            return "127.0.0.1"
        if self._settings.interface:
            return addresses.own_address_on(self._settings.interface) or self._settings.interface
        if not listen.is_wildcard:
            return listen.host
        return (
            addresses.own_address_toward(self._roster.shards[members[0]].address) if members else "127.0.0.1"
        )

    def _on_formed(self) -> None:
        members = self._roster.members or []
        self._roster.formed()
        self.formed = True
        self._jobs.start(self._roster.generation, [HEAD, *members])
        if self._settings.hosts > 1:
            names = ", ".join(["the head", *(self._roster.shards[shard].host for shard in members)])
            self._tell_user(f"training on {self.shards} of {self._settings.hosts} hosts: {names}")

    def _on_broken(self, error: GroupBrokenError) -> None:
        if self.formed and self._settings.hosts > 1:
            self._tell_user(f"the learners have lost each other, and form a new group: {error}")
        if resting := self._roster.failed():
            self._tell_user(
                f"{resting.host} is left out for now, since the learners cannot finish a batch with it"
                f" ({error}). If they cannot reach it at {resting.address}, open the ports between the hosts"
                " or set learner.interface. If an update or a hook is that slow, raise cluster.timeout"
            )
        self.regroup()

    def _tell_user(self, text: str) -> None:
        if text != self._told:
            self._told = text
            self._notify(text)

    def end(self) -> None:
        """Forms no more groups, and lets the others go."""
        self._ended = True
        self._jobs.begun = None  # No later version will be published.
        self.regroup()

    # Training.

    def finished_batch(self) -> None:
        """Notes that the group works, and takes in any shard that has been waiting for this moment."""
        self._roster.worked()
        self.review()

    def advance(self, job: Job, allowed: float) -> bool:
        """Takes at most so many of a job's next steps with the others. Returns whether it is done."""
        policy = job.message.policy
        steps = int(max(min(_ADVANCE_SECONDS / self._step_seconds[policy], allowed), 1))
        self._tell_group(Advance(job.message, steps))
        began = time.monotonic()
        try:
            taken = self._policy_learners[policy].take_steps(job.updates, steps)
        except GroupBrokenError as error:
            self._on_broken(error)
            return False
        if taken:
            self._step_seconds[policy] = (time.monotonic() - began) / taken
        return taken < steps
