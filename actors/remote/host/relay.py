"""Defines the relay, which keeps an attached host's one link to the head."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from repertory.actors.planning.planned_actor import PlannedActor
from repertory.actors.planning.shared_layout import collector_buffers, collector_parts
from repertory.actors.protocol.crossing import Crossing
from repertory.actors.protocol.link import Admit, Beat, Dismiss, Join, Leave, Weights
from repertory.actors.protocol.messages import HostState
from repertory.actors.protocol.wire import Block, WireError
from repertory.actors.remote.key import Key
from repertory.actors.remote.sockets import ClientSocket
from repertory.actors.runtime.actor import handles
from repertory.actors.runtime.messages import SUPERVISOR, Address
from repertory.actors.runtime.system import addresses

_JOIN_SECONDS = 5  # After that a new socket tries, since one that was turned away never tries again.
_CHECK_SECONDS = 0.25


class Relay(PlannedActor, ABC):
    """Joins the run, and passes messages between this host's actors and the head. A subclass says which.

    A relay lives as long as one connection. When that breaks it is replaced, so to the other actors a broken
    link is just a peer that has left.

    Attributes:
        join_sent: Whether it has asked to be admitted.
    """

    activity = "head"
    _socket: ClientSocket | None = None

    def prepare(self) -> None:
        plan = self.plan
        assert plan.listen
        self._buffers = [self.shared.buffer(kind, name) for kind, name in collector_buffers(plan)]
        self._parts = collector_parts(plan)
        self._contents = [np.zeros(size, np.uint8) for size in collector_buffers(plan).values()]
        self._pieces: list[bytes] = []  # of the version that is on its way
        self._state: HostState | None = None  # the first, which lets it join
        self.join_sent = False
        self._admitted = False
        self._unlinked = False
        self._heard_at = time.monotonic()
        self._socket = ClientSocket(plan.listen, Key.read(plan.key_file))
        self._socket.connect()
        self.port.watch(self._socket)
        self.port.every(_CHECK_SECONDS, self._check_link)
        self.has_worked = True

    def finish(self) -> None:
        self.send_up(Leave())

    def close(self) -> None:
        if self._socket:
            self._socket.close()

    @property
    def waiting_on(self) -> str | None:
        return None if self._admitted else "the head to answer"

    @property
    def complete(self) -> bool:
        """Whether this host has all the actors that it needs to join."""
        return True

    @abstractmethod
    def admitted(self) -> None:
        """Reacts to the head's admitting this host."""

    @abstractmethod
    def pass_on(self, message: Crossing, blocks: Sequence[Block]) -> None:
        """Passes a message from the head to the actor that it is for."""

    # The link.

    def send_up(self, message: Crossing, blocks: Sequence[Block] = ()) -> None:
        """Sends the head a message, if this host is admitted."""
        assert self._socket
        if self._admitted and not self._unlinked:
            self._socket.send(message, blocks)

    @handles(HostState)
    def _on_host_state(self, supervisor: Address, state: HostState) -> None:
        """Joins the run at the first `HostState`, and passes on the beats of later ones.

        The first comes when the collectors are ready, so the head never waits for them to start.
        """
        self.send_up(state.beat)
        self._state = self._state or state
        self._check_link()

    def _check_link(self) -> None:
        """Joins the run if that is due, or gives up the link if the head has been silent for too long."""
        assert self._socket
        if self._state and self.complete and not self.join_sent:
            self.join_sent = True
            self._heard_at = time.monotonic()
            join = Join(
                launch=self.plan.launch,
                id=self._state.id,
                host=addresses.host_name(),
                collectors=self.plan.collectors,
                env_steps=int(self.shared.sent().sum()),
                same_source=self._state.same_source,
                shard=self.plan.shard,
            )
            self._socket.send(join)
        limit = self.plan.config.cluster.timeout if self._admitted else _JOIN_SECONDS
        if self.join_sent and time.monotonic() - self._heard_at > limit and not self.runnable:
            self.unlink(Dismiss("rejoin", f"the head was silent for {limit:g} s"))

    def unlink(self, dismissal: Dismiss) -> None:
        """Tells the supervisor, only once, that the link is over and why."""
        if not self._unlinked:
            self._unlinked = True
            self.port.send(SUPERVISOR, dismissal)

    # From the head.

    @property
    def runnable(self) -> bool:
        return self._socket is not None and not self._unlinked and self._socket.readable

    def work(self) -> None:
        """Acts on the messages that have come from the head."""
        assert self._socket
        try:
            for message, blocks in self._socket.received():
                self._heard_at = time.monotonic()
                if not self._unlinked:
                    self._from_head(message, blocks)
        except WireError as error:
            self.unlink(Dismiss("replan", f"the head cannot be understood: {error}"))

    def _from_head(self, message: Crossing, blocks: Sequence[Block]) -> None:
        match message:
            case Weights():
                self._publish(message)
            case Admit():
                self._admitted = True
                self.port.send(SUPERVISOR, message)
                self.admitted()
            case Beat():
                self.port.send(SUPERVISOR, message)
            case Dismiss():
                self.unlink(message)
            case _:
                self.pass_on(message, blocks)

    def _publish(self, weights: Weights) -> None:
        """Takes a piece of a version, and with the last publishes the parts that collectors read."""
        self._pieces.append(weights.data)
        if not weights.last:
            return
        contents, data = self._contents[weights.buffer], np.frombuffer(b"".join(self._pieces), np.uint8)
        self._pieces.clear()
        for part in self._parts[weights.buffer]:
            size = len(contents[part])
            contents[part], data = data[:size], data[size:]
        self._buffers[weights.buffer].publish(weights.version, contents)
