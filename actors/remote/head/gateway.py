"""Defines the gateway, which stands in on the head for the collectors of all attached hosts."""

import itertools
import math
import time
from collections.abc import Mapping
from typing import NamedTuple

from repertory.actors.planning.planned_actor import PlannedActor
from repertory.actors.protocol import wire
from repertory.actors.protocol.messages import (
    ChannelClosed,
    ChannelOpened,
    Fragment,
    Grant,
    Hosts,
    Infer,
    Outputs,
)
from repertory.actors.protocol.wire import WireError
from repertory.actors.remote import handshake
from repertory.actors.remote.head.attached_hosts import AttachedHost, RemoteEnvGroup
from repertory.actors.remote.head.buffer_copies import BufferCopies
from repertory.actors.remote.key import Key
from repertory.actors.remote.packing import most_bytes
from repertory.actors.remote.sockets import ServerSocket
from repertory.actors.runtime.actor import handles
from repertory.actors.runtime.messages import SUPERVISOR, Address

_BEAT_SECONDS = 1
_WARNING_SECONDS = 10  # the least time between two warnings about peers that were turned away
_MOST_DETACHED = 4096  # The counts of so many detached hosts are kept, in case they rejoin.


class _DetachedHost(NamedTuple):
    """What had come from a host when it was detached. If it rejoins, this tells what the break has lost."""

    env_steps: int
    noticed: int


class Gateway(PlannedActor):
    """Admits hosts, checks all that they send, and passes grants, fragments and inference on.

    To replay and inference, it is one collector with many groups. Each group of an attached collector
    borrows one of the channels that the plan keeps for them.
    """

    watches = ("replay", "inference")
    activity = "hosts"
    _socket: ServerSocket | None = None

    def prepare(self) -> None:
        plan = self.plan
        self._free_channels = [
            plan.channel(plan.collectors + number, group)
            for number in reversed(range(plan.max_attached))
            for group in range(plan.groups)
        ]
        self._hosts: dict[bytes, AttachedHost] = {}  # by connection
        # These cannot be sent to. They are detached once all that they sent has been read.
        self._unreachable: set[AttachedHost] = set()
        self._detached: dict[str, _DetachedHost] = {}  # by `AttachedHost.id`, oldest first
        self._by_number: dict[int, RemoteEnvGroup] = {}
        self._by_channel: dict[int, RemoteEnvGroup] = {}
        # For each channel that inference is working on, the group that asked. It may have gone since.
        self._inferring: dict[int, RemoteEnvGroup] = {}
        self._group_numbers = itertools.count()
        self._seed_streams = itertools.count()
        self._lost_steps = 0
        self._rejected = 0
        self._warned_at = -math.inf
        self._buffer_copies = BufferCopies(plan, self.shared)
        self._socket = self._listen()
        self.port.watch(self._socket)
        self.port.every(_BEAT_SECONDS, self._beat)
        self.has_worked = True

    def _listen(self) -> ServerSocket:
        """Opens the socket, with room in a frame for the largest fragment."""
        plan = self.plan
        assert plan.listen
        fragment_slot = self.shared.fragments(plan.channel(0, 0))[0]
        fragment_bytes = sum(most_bytes(columns) for columns in fragment_slot)
        key_file = plan.current_run_dir() / plan.key_file.name if plan.claim else plan.key_file
        return ServerSocket(
            plan.listen,
            Key.read(key_file),
            most_bytes=wire.HEADER_BYTES + fragment_bytes,
            most_queued=1000 + 8 * len(self._free_channels),
        )

    def finish(self) -> None:
        for host in list(self._hosts.values()):
            self._send(host, wire.Dismiss("ended"))

    def close(self) -> None:
        if self._socket:
            self._socket.close()

    @property
    def waiting_on(self) -> str | None:
        return None if self._hosts else "a host to attach"

    def gauges(self) -> Mapping[str, float]:
        return {
            "gateway/collectors": len(self._by_number) / self.plan.groups,
            "gateway/lost_steps": self._lost_steps,
            "gateway/rejected": self._rejected,
        }

    # From replay and inference.

    def joined(self, peer: Address) -> None:
        """Tells a new replay about every group, or gives a new inference the requests that are waiting."""
        for group in self._by_number.values():
            if peer.role == "replay":
                self.port.send(peer, ChannelOpened(group.number, group.channel))
            else:
                self._request_inference(group)

    def left(self, peer: Address) -> None:
        """Takes the channels back from a dead inference, or has all hosts rejoin if replay has died."""
        if peer.role == "inference":
            self._inferring.clear()
            return
        for host in list(self._hosts.values()):  # Their grants are void.
            self._detach(host, dismissal=wire.Dismiss("rejoin", "replay is being restarted"))

    @handles(Grant)
    def _on_grant(self, replay: Address, grant: Grant) -> None:
        group = self._by_number.get(grant.group)
        if not group:  # It has gone, and replay has yet to hear so.
            return
        group.grants.append(grant)
        for frame in self._buffer_copies.updates_for(group.host):
            self._send(group.host, frame)
        work = wire.Work(
            ticket=group.ticket,
            slot=grant.slot,
            ticks=grant.ticks,
            env_steps=grant.env_steps,
            collector=grant.collector,
            collectors=grant.collectors,
            updates=grant.updates,
        )
        self._send(group.host, work)

    def _request_inference(self, group: RemoteEnvGroup) -> None:
        """Passes on a group's request, if it has one, and inference is there and done with its channel."""
        inference = self.peers.get("inference")
        if inference and group.asking and group.channel not in self._inferring:
            group.fill_inference_slots()
            self._inferring[group.channel] = group
            self.port.send(inference, Infer(group.channel, last=True))  # No batch is to wait for the network.

    @handles(Outputs)
    def _on_outputs(self, inference: Address, message: Outputs) -> None:
        asker = self._inferring.pop(message.channel)
        holder = self._by_channel.get(message.channel)
        if asker is holder:
            self._send(asker.host, asker.answer(message.versions))
        elif holder:  # The asker has gone, and the channel's next group may be waiting.
            self._request_inference(holder)

    # From the network.

    @property
    def runnable(self) -> bool:
        return self._socket is not None and (self._socket.readable or bool(self._unreachable))

    def work(self) -> None:
        """Acts on the frames that are waiting, and rejects a peer that breaks the protocol."""
        assert self._socket
        for _ in self.port.turn():
            received = self._socket.received()
            if not received:
                while self._unreachable:
                    self._detach(self._unreachable.pop(), reason="its connection was closed")
                return
            connection, frame = received
            host = self._hosts.get(connection)
            try:
                packet = wire.FROM_HOST.decode(frame)
                if host:
                    host.heard(len(frame))
                    self._from_host(host, packet)
                else:
                    reply = self._from_new_peer(connection, packet)
                    self._socket.send(connection, wire.encode(reply))
            except WireError as error:
                self._reject(connection, error)

    def _from_new_peer(self, connection: bytes, packet: wire.Packet) -> wire.Packet:
        """Acts on a packet from a peer that is not attached, and returns the reply."""
        plan = self.plan
        if isinstance(packet, wire.RequestOffer):
            stream = [plan.env_steps_before, self.port.address.incarnation, next(self._seed_streams)]
            self.live.refresh()
            return handshake.offer(plan, self.live.resolved, stream)
        if not isinstance(packet, wire.Join):
            return wire.Dismiss("rejoin", "the connection was broken")
        if packet.launch != plan.launch:
            return wire.Dismiss("replan", "the head was restarted")
        for host in list(self._hosts.values()):
            if host.id == packet.id:
                self._detach(host, reason="its connection was broken")
        room = plan.max_attached - sum(host.collectors for host in self._hosts.values())
        if packet.collectors > room:
            reason = f"the head has room for {room} more collectors; raise its cluster.max_attached"
            self._warn(f"{packet.host} brought {packet.collectors} collectors, but {reason}")
            return wire.Dismiss("refused", reason)
        self._admit(connection, packet)
        return wire.Admit()

    def _admit(self, connection: bytes, join: wire.Join) -> None:
        """Attaches a host. If it has been attached before, the user is told what was lost in between."""
        host = AttachedHost(connection, join)
        self._hosts[connection] = host
        text = f"{host.name} attached {join.collectors} collector(s)"
        if join.id in self._detached:
            before = self._detached.pop(join.id)
            host.noticed = before.noticed
            lost = max(join.env_steps - before.env_steps, 0)
            self._lost_steps += lost
            text += f" again; {lost:,} of its env steps were lost on the way"
        elif join.env_steps:
            text += " again; what it sent while the gateway was down was lost"
        elif not join.same_source:
            text += ". Warning: the source of its environment differs from the head's"
        self.notify(text)

    def _from_host(self, host: AttachedHost, packet: wire.Packet) -> None:
        """Acts on a packet from an attached host. Raises `WireError` if the host should not have sent it."""
        match packet:
            case wire.Steps():
                group = host.group_with(packet.ticket)
                slot, rows = group.receive_steps(packet)
                fragment = Fragment(
                    group=group.number,
                    slot=slot,
                    sequence=packet.sequence,
                    rows=rows,
                    env_steps=packet.env_steps,
                    agent_steps=packet.agent_steps,
                )
                self.port.send(self.peers["replay"], fragment)
            case wire.Ask():
                group = host.group_with(packet.ticket)
                group.receive_observations(packet)
                self._request_inference(group)
            case wire.OpenChannel():
                self._open_channel(host, packet.ticket)
            case wire.CloseChannel():
                self._close_channel(host.group_with(packet.ticket))
            case wire.Beat():
                host.members = packet.members[: host.collectors]
                for name, (mean, weight) in packet.metrics.items():
                    self.measure(name, mean, weight)
                for text in host.new_notices(packet):
                    self.notify(f"on {host.name}: {text}")
            case wire.Leave():
                self._detach(host, reason="it left")
            case _:
                raise WireError(f"{type(packet).__name__} came after Join")

    def _open_channel(self, host: AttachedHost, ticket: int) -> None:
        """Gives a free channel to a host's new group, and tells replay."""
        if ticket in host.groups or len(host.groups) >= host.collectors * self.plan.groups:
            raise WireError("it opens channels for more collectors than it brought")
        number = next(self._group_numbers)
        channel = self._free_channels.pop()
        group = RemoteEnvGroup(host, ticket, number, channel, self.plan, self.shared)
        host.groups[ticket] = group
        self._by_number[number] = group
        self._by_channel[channel] = group
        if replay := self.peers.get("replay"):
            self.port.send(replay, ChannelOpened(number, channel))

    def _close_channel(self, group: RemoteEnvGroup) -> None:
        """Forgets a group, and tells replay.

        Its channel is free at once, since the next group writes only on a grant that replay sends after this.
        """
        del group.host.groups[group.ticket]
        del self._by_number[group.number]
        del self._by_channel[group.channel]
        self._free_channels.append(group.channel)
        if replay := self.peers.get("replay"):
            self.port.send(replay, ChannelClosed(group.number))

    # Sending to hosts, and detaching them.

    def _send(self, host: AttachedHost, packet: wire.Packet | bytes) -> None:
        """Sends a packet or an encoded frame, and marks the host as unreachable if that fails."""
        assert self._socket
        if host not in self._unreachable:
            frame = packet if isinstance(packet, bytes) else wire.encode(packet)
            if not self._socket.send(host.connection, frame):
                self._unreachable.add(host)

    def _beat(self) -> None:
        """Detaches hosts that have fallen silent, beats to the others, and reports them to the supervisor."""
        timeout = self.plan.config.cluster.timeout
        for host in list(self._hosts.values()):
            if host.silence > timeout:
                dismissal = wire.Dismiss("rejoin", "it was silent")
                self._detach(host, dismissal=dismissal, reason=f"it was silent for {timeout:g} s")
            else:
                self._send(host, wire.Beat(noticed=host.noticed))
        self.port.send(SUPERVISOR, Hosts([host.report() for host in self._hosts.values()]))

    def _detach(
        self, host: AttachedHost, *, dismissal: wire.Dismiss | None = None, reason: str | None = None
    ) -> None:
        """Forgets a host and frees its channels. The host is sent `dismissal`, and the user told `reason`."""
        assert self._socket
        del self._hosts[host.connection]
        self._unreachable.discard(host)
        if dismissal:
            self._socket.send(host.connection, wire.encode(dismissal))
        self._detached[host.id] = _DetachedHost(host.env_steps, host.noticed)
        if len(self._detached) > _MOST_DETACHED:
            oldest = next(iter(self._detached))
            del self._detached[oldest]
        granted_ticks = 0
        for group in list(host.groups.values()):
            granted_ticks += sum(grant.ticks for grant in group.grants)
            self._close_channel(group)
        if reason:
            granted = self.plan.envs * granted_ticks
            self.notify(
                f"{host.name} is detached: {reason}. Its grants, for {granted:,} env steps, go to others"
            )

    def _reject(self, connection: bytes, error: WireError) -> None:
        """Refuses a peer that has broken the protocol, and detaches it if it is attached."""
        assert self._socket
        self._rejected += 1
        dismissal = wire.Dismiss("refused", str(error))
        if host := self._hosts.get(connection):
            self._detach(host, dismissal=dismissal, reason=str(error))
        else:
            self._socket.send(connection, wire.encode(dismissal))
            self._warn(f"a peer that holds the key was turned away: {error}")

    def _warn(self, text: str) -> None:
        """Tells the user that a peer was turned away, but not every time, since a peer may try often."""
        if time.monotonic() > self._warned_at + _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            self.notify(text)
