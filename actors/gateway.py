"""Stands in for attached hosts. To replay and inference, it is one collector with many groups."""

import itertools
import math
import time
from collections.abc import Mapping

import msgspec

from actors.protocol import Fragment, Grant, Hosts, Infer, Outputs, Seated, Unseated
from actors.remote import terms, wire
from actors.remote.guests import Boards, Guest, Host
from actors.remote.key import Key
from actors.remote.packing import most_bytes
from actors.remote.sockets import Door
from actors.remote.wire import WireError
from actors.run.role import Role
from actors.runtime.actor import handles
from actors.runtime.messages import SUPERVISOR, Address

_BEAT_SECONDS = 1
_REMEMBERED = 4096  # attach processes whose counts are kept, to tell what a break has lost


class Gateway(Role):
    watches = ("replay", "inference")
    activity = "hosts"
    _door: Door | None = None

    def prepare(self) -> None:
        plan, first = self.plan, self.plan.seat(0, 0)
        self._free = [
            plan.seat(plan.collectors + number, group)
            for number in reversed(range(plan.guests))
            for group in range(plan.groups)
        ]
        self._hosts: dict[bytes, Host] = {}  # by connection
        self._closed: set[Host] = set()  # cannot be sent to; dropped once all that they said has been read
        self._guests: dict[int, Guest] = {}  # by the number that replay knows as their group
        self._seated: dict[int, Guest] = {}  # by seat
        self._asked: dict[int, Guest] = {}  # by seat, while inference owns it; the guest may have gone
        self._received: dict[str, tuple[int, int]] = {}  # env steps and notices, by attach process
        self._groups, self._streams = itertools.count(), itertools.count()
        self._lost = self._rejected = 0
        self._complained = -math.inf
        self._boards = Boards(plan, self.shared)
        arrays = sum(map(most_bytes, self.shared.fragments(first)[0]))
        assert plan.listen
        key = Key.read(plan.home() / plan.key_file.name if plan.claim else plan.key_file)
        self._door = Door(plan.listen, key, wire.HEADER_BYTES + arrays, 1000 + 8 * len(self._free))
        self.port.watch(self._door)
        self.port.every(_BEAT_SECONDS, self._beat)
        self.proven = True

    def finish(self) -> None:
        for host in list(self._hosts.values()):
            self._send(host, wire.Dismiss("ended"))

    def close(self) -> None:
        if self._door:
            self._door.close()

    @property
    def waiting_on(self) -> str | None:
        return None if self._hosts else "a host to attach"

    def gauges(self) -> Mapping[str, float]:
        return {
            "gateway/collectors": len(self._guests) / self.plan.groups,
            "gateway/lost_steps": self._lost,
            "gateway/rejected": self._rejected,
        }

    # From the other actors.

    def joined(self, peer: Address) -> None:
        for guest in self._guests.values():
            if peer.role == "replay":
                self.port.send(peer, Seated(guest.group, guest.seat))
            else:
                self._infer(guest)

    def left(self, peer: Address) -> None:
        if peer.role == "inference":
            self._asked.clear()
            return
        for host in list(self._hosts.values()):  # their grants are void
            self._drop(host, wire.Dismiss("rejoin", "replay is being restarted"))

    @handles(Grant)
    def _on_grant(self, replay: Address, grant: Grant) -> None:
        if guest := self._guests.get(grant.group):
            guest.grants.append(grant)
            for frame in self._boards.news_for(guest.host):
                self._send(guest.host, frame)
            self._send(guest.host, wire.Work(guest.ticket, *msgspec.structs.astuple(grant)[1:]))

    def _infer(self, guest: Guest) -> None:
        inference = self.peers.get("inference")
        if inference and guest.asking and guest.seat not in self._asked:
            guest.take_seat()
            self._asked[guest.seat] = guest
            self.port.send(inference, Infer(guest.seat, last=True))  # no batch waits for the network

    @handles(Outputs)
    def _on_outputs(self, inference: Address, message: Outputs) -> None:
        asker, tenant = self._asked.pop(message.seat), self._seated.get(message.seat)
        if asker is tenant:
            self._send(asker.host, asker.answer(message.versions))
        elif tenant:
            self._infer(tenant)

    # From hosts.

    @property
    def runnable(self) -> bool:
        return self._door is not None and (self._door.readable or bool(self._closed))

    def work(self) -> None:
        assert self._door
        for _ in self.port.turn():
            if not (received := self._door.received()):
                while self._closed:
                    self._drop(self._closed.pop(), None, "its connection was closed")
                return
            connection, frame = received
            host = self._hosts.get(connection)
            try:
                packet = wire.FROM_HOST.decode(frame)
                if host:
                    host.heard(len(frame))
                    self._from_host(host, packet)
                else:
                    self._door.send(connection, wire.encode(self._from_stranger(connection, packet)))
            except WireError as error:
                self._reject(connection, error)

    def _from_stranger(self, connection: bytes, packet: wire.Packet) -> wire.Packet:
        plan = self.plan
        if isinstance(packet, wire.Knock):
            stream = [plan.env_steps_before, self.port.address.incarnation, next(self._streams)]
            return terms.offer(plan, stream)
        if not isinstance(packet, wire.Join):
            return wire.Dismiss("rejoin", "the connection was broken")
        if packet.launch != plan.launch:
            return wire.Dismiss("replan", "the head was restarted")
        for earlier in [host for host in self._hosts.values() if host.id == packet.id]:
            self._drop(earlier, None, "its connection was broken")
        room = plan.guests - sum(host.collectors for host in self._hosts.values())
        if packet.collectors > room:
            reason = f"the head has room for {room} more collectors; raise its cluster.max_attached"
            self._complain(f"{packet.host} brought {packet.collectors} collectors, but {reason}")
            return wire.Dismiss("refused", reason)
        self._admit(connection, packet)
        return wire.Admit()

    def _admit(self, connection: bytes, join: wire.Join) -> None:
        host = self._hosts[connection] = Host(connection, join)
        text = f"{host.name} attached {join.collectors} collector(s)"
        if join.id in self._received:
            received, host.noticed = self._received.pop(join.id)
            self._lost += (lost := max(join.env_steps - received, 0))
            text += f" again; {lost:,} of its env steps were lost on the way"
        elif join.env_steps:
            text += " again; what it sent while the gateway was down was lost"
        elif not join.same_source:
            text += ". Warning: the source of its environment differs from the head's"
        self.notify(text)

    def _from_host(self, host: Host, packet: wire.Packet) -> None:
        match packet:
            case wire.Steps():
                guest = host.guest(packet.ticket)
                slot, rows = guest.receive(packet)
                fragment = Fragment(
                    guest.group, slot, packet.sequence, rows, packet.env_steps, packet.agent_steps
                )
                self.port.send(self.peers["replay"], fragment)
            case wire.Ask():
                guest = host.guest(packet.ticket)
                guest.ask(packet)
                self._infer(guest)
            case wire.Sit():
                self._seat(host, packet.ticket)
            case wire.Stand():
                self._unseat(host.guest(packet.ticket))
            case wire.Beat():
                host.members = packet.members[: host.collectors]
                for name, (mean, weight) in packet.metrics.items():
                    self.measure(name, mean, weight)
                for text in host.news(packet):
                    self.notify(f"on {host.name}: {text}")
            case wire.Leave():
                self._drop(host, None, "it left")
            case _:
                raise WireError(f"{type(packet).__name__} came after Join")

    def _seat(self, host: Host, ticket: int) -> None:
        if ticket in host.guests or len(host.guests) >= host.collectors * self.plan.groups:
            raise WireError("it seats more collectors than it brought")
        guest = Guest(host, ticket, next(self._groups), self._free.pop(), self.plan, self.shared)
        host.guests[ticket] = self._guests[guest.group] = self._seated[guest.seat] = guest
        if replay := self.peers.get("replay"):
            self.port.send(replay, Seated(guest.group, guest.seat))

    def _unseat(self, guest: Guest) -> None:
        """The seat is free at once: its next tenant writes only on a grant that replay sends after this."""
        del guest.host.guests[guest.ticket], self._guests[guest.group], self._seated[guest.seat]
        self._free.append(guest.seat)
        if replay := self.peers.get("replay"):
            self.port.send(replay, Unseated(guest.group))

    # Hosts that go.

    def _send(self, host: Host, packet: wire.Packet | bytes) -> None:
        assert self._door
        if host not in self._closed:
            frame = packet if isinstance(packet, bytes) else wire.encode(packet)
            if not self._door.send(host.connection, frame):
                self._closed.add(host)

    def _drop(self, host: Host, farewell: wire.Dismiss | None, reason: str | None = None) -> None:
        assert self._door
        del self._hosts[host.connection]
        self._closed.discard(host)
        if farewell:
            self._door.send(host.connection, wire.encode(farewell))
        self._received[host.id] = host.env_steps, host.noticed
        if len(self._received) > _REMEMBERED:
            del self._received[next(iter(self._received))]
        granted = self.plan.envs * sum(g.ticks for guest in host.guests.values() for g in guest.grants)
        for guest in list(host.guests.values()):
            self._unseat(guest)
        if reason:
            self.notify(
                f"{host.name} is detached: {reason}. Its grants, for {granted:,} env steps, go to others"
            )

    def _reject(self, connection: bytes, error: WireError) -> None:
        assert self._door
        self._rejected += 1
        farewell = wire.Dismiss("refused", str(error))
        if host := self._hosts.get(connection):
            self._drop(host, farewell, str(error))
        else:
            self._door.send(connection, wire.encode(farewell))
            self._complain(f"a peer that holds the key was turned away: {error}")

    def _complain(self, text: str) -> None:
        """A stranger may try as often as it likes, so not every time."""
        if time.monotonic() > self._complained + 10:
            self._complained = time.monotonic()
            self.notify(text)

    def _beat(self) -> None:
        timeout = self.plan.config.cluster.timeout
        for host in list(self._hosts.values()):
            if host.silence > timeout:
                self._drop(host, wire.Dismiss("rejoin", "it was silent"), f"it was silent for {timeout:g} s")
            else:
                self._send(host, wire.Beat(noticed=host.noticed))
        self.port.send(SUPERVISOR, Hosts([host.report() for host in self._hosts.values()]))
