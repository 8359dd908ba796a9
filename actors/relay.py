"""On an attached host, stands in for the head's replay, inference and weights.

It lives as long as one connection. When that breaks it is replaced, so collectors give up their
grants just as they do when replay dies, and keep their environments.
"""

import itertools
import socket
import time
from dataclasses import dataclass

import msgspec
import numpy as np

from actors.protocol import Fragment, Grant, Infer, Linked, Noticed, Outputs, Roster, Unlinked
from actors.remote import wire
from actors.remote.key import Key
from actors.remote.packing import Packer, unpack
from actors.remote.sockets import Line
from actors.run.role import Role
from actors.run.shared import Seat, followed_boards
from actors.runtime.actor import handles
from actors.runtime.messages import SUPERVISOR, Address
from core.columns import Columns

_JOIN_SECONDS = 5  # then a new socket tries, since one that was turned away never does


@dataclass
class _Group:
    collector: Address
    index: int
    ticket: int
    seat: int
    slots: list[list[Columns]]
    seats: list[Seat]
    steps: list[Packer]
    inputs: list[Packer]


class Relay(Role):
    watches = ("collector",)
    activity = "head"
    _line: Line | None = None

    def prepare(self) -> None:
        plan = self.plan
        assert plan.listen
        self._tickets = itertools.count()
        self._groups: dict[int, _Group] = {}  # by seat
        self._by_ticket: dict[int, _Group] = {}
        self._boards = [self.shared.board(*key) for key in followed_boards(plan)]
        self._admitted = self._over = False
        self._heard = time.monotonic()
        self._line = Line(plan.listen, Key.read(plan.key_file))
        self._line.connect()
        self.port.watch(self._line)
        self.port.every(0.25, self._listen)
        self._joining = False
        self.proven = True

    def _send(self, packet: wire.Packet) -> None:
        assert self._line
        self._line.send(packet)

    def finish(self) -> None:
        if self._admitted and not self._over:
            self._send(wire.Leave())

    def close(self) -> None:
        if self._line:
            self._line.close()

    @property
    def waiting_on(self) -> str | None:
        return None if self._admitted else "the head to answer"

    def _unlink(self, farewell: wire.Dismiss) -> None:
        if not self._over:
            self._over = True
            self.port.send(SUPERVISOR, Unlinked(farewell.why, farewell.text))

    def _listen(self) -> None:
        limit = self.plan.config.cluster.timeout if self._admitted else _JOIN_SECONDS
        if self._joining and not self.runnable and time.monotonic() - self._heard > limit:
            self._unlink(wire.Dismiss("rejoin", f"the head was silent for {limit:g} s"))

    @handles(Roster)
    def _on_roster(self, foreman: Address, roster: Roster) -> None:
        """The first comes when the collectors are ready, so the head never waits for them to start."""
        if self._admitted:
            self._send(roster.beat)
        elif not self._joining:
            self._joining, self._heard, plan = True, time.monotonic(), self.plan
            join = roster.id, host_name(), plan.collectors, int(self.shared.sent().sum()), roster.same_source
            self._send(wire.Join(plan.launch, *join))

    def joined(self, peer: Address) -> None:
        plan = self.plan
        for index in range(plan.groups):
            seat = plan.seat(peer.number, index)
            group = _Group(
                peer,
                index,
                next(self._tickets),
                seat,
                self.shared.fragments(seat),
                self.shared.seats(seat) if plan.inference == "learner" else [],
                [Packer(policy.stacked) for policy in plan.policies],
                [Packer(policy.stacked, in_place=True) for policy in plan.policies],
            )
            self._groups[seat] = self._by_ticket[group.ticket] = group
            if self._admitted:
                self._send(wire.Sit(group.ticket))

    def left(self, peer: Address) -> None:
        for index in range(self.plan.groups):
            ticket = self._groups.pop(self.plan.seat(peer.number, index)).ticket
            del self._by_ticket[ticket]
            if self._admitted:
                self._send(wire.Stand(ticket))

    @handles(Fragment)
    def _on_fragment(self, collector: Address, fragment: Fragment) -> None:
        group = self._groups[self.plan.seat(collector.number, fragment.group)]
        parts = zip(group.steps, group.slots[fragment.slot], fragment.rows, strict=True)
        blocks = [packer.pack(slot, rows) for packer, slot, rows in parts]
        self._send(
            wire.Steps(group.ticket, fragment.sequence, fragment.env_steps, fragment.agent_steps, blocks)
        )

    @handles(Infer)
    def _on_infer(self, collector: Address, request: Infer) -> None:
        group = self._groups[request.seat]
        parts = zip(group.inputs, group.seats, self.plan.policies, strict=True)
        self._send(wire.Ask(group.ticket, [packer.pack(s.observation, p.lanes) for packer, s, p in parts]))

    @property
    def runnable(self) -> bool:
        return self._line is not None and not self._over and self._line.readable

    def work(self) -> None:
        assert self._line
        try:
            for packet in self._line.received():
                self._heard = time.monotonic()
                if not self._over:
                    self._from_head(packet)
        except wire.WireError as error:
            self._unlink(wire.Dismiss("replan", f"the head cannot be understood: {error}"))

    def _from_head(self, packet: wire.Packet) -> None:
        match packet:
            case wire.Work() if group := self._by_ticket.get(packet.ticket):
                self.port.send(group.collector, Grant(group.index, *msgspec.structs.astuple(packet)[1:]))
            case wire.Answer() if group := self._by_ticket.get(packet.ticket):
                for block, seat in zip(packet.blocks, group.seats, strict=True):
                    unpack(block, seat.outputs)
                self.port.send(group.collector, Outputs(group.seat, packet.versions))
            case wire.Weights():
                self._boards[packet.board].publish(packet.version, np.frombuffer(packet.data, np.uint8))
            case wire.Admit():
                self._admitted = True
                self.port.send(SUPERVISOR, Linked())
                for ticket in self._by_ticket:
                    self._send(wire.Sit(ticket))
            case wire.Beat():
                self.port.send(SUPERVISOR, Noticed(packet.noticed))
            case wire.Dismiss():
                self._unlink(packet)


def host_name() -> str:
    """As the protocol allows it."""
    plain = (c if c.isascii() and (c.isalnum() or c in "_.-") else "_" for c in socket.gethostname())
    return "".join(plain)[:64] or "host"
