"""Defines the base of every supervised actor, which is the worker's end of the handshake.

A worker prepares itself and says `Hello`. The supervisor answers with a `Joined` for each of its peers,
and later sends a `Left` for each one that dies. A first start and a restart are the same thing.
"""

import time
from collections.abc import Mapping
from typing import NamedTuple

from repertory.actors.runtime.actor import Actor, Port, handles
from repertory.actors.runtime.messages import (
    SUPERVISOR,
    Address,
    Fault,
    Hello,
    Joined,
    Left,
    Means,
    Message,
    Notice,
    Poll,
    Report,
    Stop,
)
from repertory.actors.runtime.output.causes import without_our_frames
from repertory.actors.runtime.output.text import clipped
from repertory.actors.runtime.system import descendants
from repertory.actors.runtime.user_metrics import LOGGED

_REPORT_SECONDS = 0.25


class _Clocks(NamedTuple):
    """These are a worker's running totals of time at one moment. A report is the difference of two."""

    wall: float
    cpu: float
    spent: dict[str, float]

    @classmethod
    def read(cls, port: Port) -> "_Clocks":
        """Returns the totals as they are now."""
        return cls(wall=time.monotonic(), cpu=time.process_time(), spent=dict(port.spent))


class Worker(Actor):
    """A worker is an actor that a supervisor starts, introduces to its peers, and hears reports from.

    Its handlers hear only from the supervisor, and from a peer between `joined` and `left`.

    Attributes:
        watches: The roles of its peers.
        peers: The address of each peer that is alive, by name.
        measure: Adds a value to a metric of the next report: `measure(name, value, weight=1)`.
    """

    watches: tuple[str, ...] = ()

    def __init__(self, port: Port) -> None:
        super().__init__(port)
        self.peers: dict[str, Address] = {}
        self._departed: dict[str, int] = {}  # By name, this is the last incarnation that has left.
        self._early: list[tuple[Address, Message]] = []  # These came from peers that have not yet joined.
        self._means = Means()
        self.measure = self._means.add
        self._clocks_at_report = _Clocks.read(port)

    def prepare(self) -> None:
        """Builds whatever the worker needs before it can say that it is ready."""

    def joined(self, peer: Address) -> None:
        """Reacts to a peer that has become ready. It runs before any handler hears from that peer."""

    def left(self, peer: Address) -> None:
        """Reacts to the death of a peer that had joined. No handler hears from that address again."""

    def gauges(self) -> Mapping[str, float]:
        """Returns the metrics that are read when a report is due, instead of being measured on the way."""
        return {}

    def finish(self) -> None:
        """Does the worker's last work, when it is told to stop."""

    def start(self) -> None:
        self.prepare()
        self._clocks_at_report = _Clocks.read(self.port)  # The time spent in preparing is not reported.
        self.port.send(SUPERVISOR, Hello(self.watches))
        self.port.every(_REPORT_SECONDS, self._report)

    def receive(self, sender: Address, message: Message) -> None:
        """Handles a message, keeps it until its sender has joined, or drops it if its sender has left."""
        if sender == self.peers.get(sender.name) or sender == SUPERVISOR:
            self._handlers[type(message)](self, sender, message)
        elif sender.incarnation > self._departed.get(sender.name, -1):
            self._early.append((sender, message))  # The sender heard of us before we heard of it.

    def notify(self, text: str) -> None:
        """Tells the user something, through the supervisor."""
        self.port.send(SUPERVISOR, Notice(clipped(text)))

    def report_fault(self, cause: str) -> None:
        """Tells the supervisor that a part of this worker has failed, and is about to be rebuilt."""
        processes = descendants.find(descendants.own_marks())
        cause = clipped(without_our_frames(cause))
        self.port.send(SUPERVISOR, Fault(cause, processes=len(processes)))

    @handles(Joined)
    def _on_joined(self, sender: Address, message: Joined) -> None:
        self.peers[message.peer.name] = message.peer
        self.joined(message.peer)
        self._retry_early()

    @handles(Left)
    def _on_left(self, sender: Address, message: Left) -> None:
        peer = message.peer
        self._departed[peer.name] = peer.incarnation
        self.port.forget(peer)
        if self.peers.pop(peer.name, None):
            self.left(peer)
        self._retry_early()

    def _retry_early(self) -> None:
        """Offers again each message that came before its sender had joined."""
        early, self._early = self._early, []
        for sender, message in early:
            self.receive(sender, message)

    @handles(Poll)
    def _on_poll(self, sender: Address, message: Poll) -> None:
        self._report()
        self.port.send(SUPERVISOR, message)

    @handles(Stop)
    def _on_stop(self, sender: Address, message: Stop) -> None:
        self.finish()
        self.port.wait_for_jobs()
        self._report()
        self.stopped = True

    def _report(self) -> None:
        """Sends the supervisor the times and the metrics since the last report."""
        for name, value in self.gauges().items():
            self.measure(name, value)
        before = self._clocks_at_report
        now = _Clocks.read(self.port)
        self._clocks_at_report = now
        metrics = self._means.take() | LOGGED.take()
        spent = {name: seconds - before.spent.get(name, 0) for name, seconds in now.spent.items()}
        report = Report(
            seconds=now.wall - before.wall,
            cpu=now.cpu - before.cpu,
            spent=spent,
            waiting_on=self.waiting_on,
            metrics=metrics,
        )
        self.port.send(SUPERVISOR, report)
