"""Defines the gateway, which stands in on the head for all the attached hosts."""

import itertools
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import zmq

from repertory.actors.planning.planned_actor import PlannedActor
from repertory.actors.protocol import wire
from repertory.actors.protocol.channel import ChannelMessage, Grant, Outputs
from repertory.actors.protocol.crossing import Crossing
from repertory.actors.protocol.link import Admit, Beat, Dismiss, Join, Leave, RequestOffer
from repertory.actors.protocol.messages import Hosts, Routed
from repertory.actors.protocol.training import Holding
from repertory.actors.protocol.wire import Block, WireError
from repertory.actors.remote import handshake
from repertory.actors.remote.head.attached_hosts import AttachedHost
from repertory.actors.remote.head.borrowed_channels import BorrowedChannels
from repertory.actors.remote.head.buffer_copies import BufferCopies
from repertory.actors.remote.head.host_news import HostNews
from repertory.actors.remote.key import Key
from repertory.actors.remote.packing import most_bytes
from repertory.actors.remote.sockets import ServerSocket
from repertory.actors.runtime.actor import handles
from repertory.actors.runtime.messages import SUPERVISOR, Address

_BEAT_SECONDS = 1
_WARNING_SECONDS = 10  # the least time between two warnings about peers that were turned away
_MOST_REMEMBERED = 16384  # of the hosts that were detached, and of the lookouts
_SPARE_FRAMES = 20_000  # that may be queued for a host, besides those of its channels and its weights
_SHARD_ROLES = ("replay", "learner")  # the actors that a shard talks to


class _DetachedHost(NamedTuple):
    """What had come from a host when it was detached. If it rejoins, this tells what the break has lost."""

    env_steps: int
    noticed: int


class Gateway(PlannedActor):
    """Admits hosts, watches that they are there, and passes their messages to and from the head's actors.

    To replay and inference, the hosts that only collect are one collector with many channels. A shard's
    messages are `Routed` to and from the actor of the role that they name.
    """

    watches = ("replay", "inference", "learner")
    activity = "hosts"
    _socket: ServerSocket | None = None

    def prepare(self) -> None:
        self._hosts: dict[bytes, AttachedHost] = {}  # by connection
        self._shards: dict[int, AttachedHost] = {}  # those of them that are shards, by number
        # These cannot be sent to. They are detached once all that they sent has been read.
        self._unreachable: set[AttachedHost] = set()
        self._detached: dict[str, _DetachedHost] = {}  # by `AttachedHost.id`, oldest first
        self._lookouts: dict[bytes, None] = {}  # the connections that wait only to hear of the run's end
        self._seed_streams = itertools.count()
        self._shard_numbers = itertools.count((self.port.address.incarnation << 32) + 1)
        self._news = HostNews(self.notify)
        self._lost_steps = 0
        self._rejected = 0
        self._warned_at = -math.inf
        self._channels = BorrowedChannels(self.port, self.plan, self.shared, self.peers, self._send_frame)
        self._buffer_copies = BufferCopies(self.plan, self.shared)
        self._socket = self._listen()
        self.port.watch(self._socket)
        self.port.every(_BEAT_SECONDS, self._beat)
        self.has_worked = True

    def _listen(self) -> ServerSocket:
        """Opens the socket, with room in a frame for the largest fragment."""
        plan = self.plan
        assert self.port.given is not None
        fragment_slot = self.shared.fragments(plan.channel(0, 0))[0]
        fragment_bytes = sum(most_bytes(columns) for columns in fragment_slot)
        key_file = plan.current_run_dir() / plan.key_file.name if plan.claim else plan.key_file
        return ServerSocket(
            self.port.given,
            Key.read(key_file),
            most_bytes=wire.HEADER_BYTES + fragment_bytes,
            most_queued=_SPARE_FRAMES
            + 8 * (plan.max_attached * plan.groups + self._buffer_copies.most_frames),
            threads=max(plan.cores // 8, 1),
        )

    def finish(self) -> None:
        assert self._socket
        for connection in (*self._hosts, *self._lookouts):
            self._socket.send(connection, wire.encode(Dismiss("ended")))

    def close(self) -> None:
        if self._socket:
            self._socket.close()

    @property
    def waiting_on(self) -> str | None:
        return None if self._hosts else "a host to attach"

    def gauges(self) -> Mapping[str, float]:
        on_shards = sum(host.collectors for host in self._shards.values())
        return {
            "gateway/collectors": len(self._channels) / self.plan.groups + on_shards,
            "gateway/lost_steps": self._lost_steps,
            "gateway/rejected": self._rejected,
        }

    # From the head's actors.

    def joined(self, peer: Address) -> None:
        self._channels.joined(peer)

    def left(self, peer: Address) -> None:
        """Has those hosts rejoin whose grants or whose group of learners has died with an actor."""
        if peer.role == "inference":
            self._channels.inference_left()
            return
        for host in list((self._hosts if peer.role == "replay" else self._shards).values()):
            self._detach(host, dismissal=Dismiss("rejoin", f"the head's {peer.role} is being restarted"))

    @handles(Grant)
    def _on_grant(self, replay: Address, grant: Grant) -> None:
        if host := self._channels.host_of(grant):
            self._bring_up_to_date(host)
            self._channels.grant(grant)

    @handles(Outputs)
    def _on_outputs(self, inference: Address, outputs: Outputs) -> None:
        self._channels.answer(outputs)

    @handles(Routed)
    def _on_routed(self, sender: Address, routed: Routed) -> None:
        if host := self._shards.get(routed.shard):
            if isinstance(routed.message, Grant):
                self._bring_up_to_date(host)
            self._send(host, routed.message)

    def _bring_up_to_date(self, host: AttachedHost) -> None:
        for frame in self._buffer_copies.updates_for(host, len(self._hosts)):
            self._send_frame(host, frame)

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
            if not frame:  # A lookout sends just this, each time that it connects.
                _remember(self._lookouts, connection, None)
                continue
            try:
                message, blocks = wire.FROM_HOST.decode(frame)
                if host := self._hosts.get(connection):
                    host.heard(len(frame))
                    self._from_host(host, message, blocks)
                else:
                    self._socket.send(connection, wire.encode(self._from_new_peer(connection, message)))
            except WireError as error:
                self._reject(connection, error)

    def _from_new_peer(self, connection: bytes, message: Crossing) -> Crossing:
        """Acts on a message from a peer that is not attached, and returns the reply."""
        plan = self.plan
        if not isinstance(message, RequestOffer | Join):
            return Dismiss("rejoin", "the connection was broken")
        if isinstance(message, Join) and message.launch != plan.launch:
            return Dismiss("replan", "the head was restarted")
        if message.shard and plan.config.learner.hosts == 1:
            return Dismiss("refused", "its learner.hosts is 1; raise that, or attach without --learner")
        if isinstance(message, RequestOffer):
            stream = [plan.env_steps_before, self.port.address.incarnation, next(self._seed_streams)]
            self.live.refresh()
            return handshake.offer(plan, self.live.resolved, stream, shard=message.shard)
        return self._on_join(connection, message)

    def _on_join(self, connection: bytes, join: Join) -> Crossing:
        for host in [host for host in self._hosts.values() if host.id == join.id]:
            self._detach(host, reason="its connection was broken")
        if join.shard and not all(role in self.peers for role in _SHARD_ROLES):
            return Dismiss("rejoin", "the head's learner or replay is being started")
        room = self.plan.max_attached - sum(
            host.collectors for host in self._hosts.values() if not host.shard
        )
        if join.collectors > room and not join.shard:
            reason = f"the head has room for {room} more collectors; raise its cluster.max_attached"
            self._warn(f"{join.host} brought {join.collectors} collectors, but {reason}")
            return Dismiss("refused", reason)
        self._admit(connection, join)
        return Admit()

    def _admit(self, connection: bytes, join: Join) -> None:
        """Attaches a host. If it has been attached before, the user is told what was lost in between."""
        host = AttachedHost(connection, join, shard=next(self._shard_numbers) if join.shard else 0)
        self._hosts[connection] = host
        if host.shard:
            self._shards[host.shard] = host
        text = f"{host.name} attached {'a learner and ' if host.shard else ''}{join.collectors} collector(s)"
        before = self._detached.pop(join.id, None)
        if before:
            host.noticed = before.noticed
        if host.shard and (before or join.env_steps):  # Its steps never left it, so none were lost.
            text += " again"
        elif before:
            lost = max(join.env_steps - before.env_steps, 0)
            self._lost_steps += lost
            text += f" again; {lost:,} of its env steps were lost on the way"
        elif join.env_steps:
            text += " again; what it sent while the gateway was down was lost"
        elif not join.same_source:
            text += ". Warning: the source of its environment differs from the head's"
        self._news.tell(text, "attached")

    def _from_host(self, host: AttachedHost, message: Crossing, blocks: Sequence[Block]) -> None:
        """Acts on a message from an attached host. Raises `WireError` if it should not have been sent."""
        if host.shard and message.role:
            if isinstance(message, Holding):
                host.env_steps += sum(fragment.env_steps for fragment in message.stored)
                host.note_lag(message.lag)
            self.port.send(self.peers[message.role], Routed(host.shard, message))
        elif isinstance(message, ChannelMessage) and not host.shard:
            self._channels.receive(host, message, blocks)
        elif isinstance(message, Beat):
            host.members = message.members
            for name, (mean, weight) in message.metrics.items():
                if host.shard or not name.startswith("learner/"):
                    self.measure(name, mean, weight)
            for text in host.new_notices(message):
                self._news.tell(f"on {host.name}: {text}", "sent a notice")
        elif isinstance(message, Leave):
            self._detach(host, reason="it left")
        else:
            raise WireError(f"{type(message).__name__} came after Join")

    # Sending to hosts, and detaching them.

    def _send(self, host: AttachedHost, message: Crossing) -> None:
        self._send_frame(host, wire.encode(message))

    def _send_frame(self, host: AttachedHost, frame: bytes | zmq.Frame) -> None:
        """Sends a frame, and marks the host as unreachable if that fails."""
        assert self._socket
        if host not in self._unreachable and not self._socket.send(host.connection, frame):
            self._unreachable.add(host)

    def _beat(self) -> None:
        """Detaches hosts that have fallen silent, beats to the others, and reports them to the supervisor."""
        timeout = self.plan.config.cluster.timeout
        for host in list(self._hosts.values()):
            if host.silence > timeout:
                dismissal = Dismiss("rejoin", "it was silent")
                self._detach(host, dismissal=dismissal, reason=f"it was silent for {timeout:g} s")
            else:
                self._send(host, Beat(noticed=host.noticed))
        self._news.beat()
        self.port.send(SUPERVISOR, Hosts([host.report() for host in self._hosts.values()]))

    def _detach(
        self, host: AttachedHost, *, dismissal: Dismiss | None = None, reason: str | None = None
    ) -> None:
        """Forgets a host and frees its channels. The host is sent `dismissal`, and the user told `reason`."""
        assert self._socket
        del self._hosts[host.connection]
        self._unreachable.discard(host)
        if dismissal:
            self._socket.send(host.connection, wire.encode(dismissal))
        _remember(self._detached, host.id, _DetachedHost(host.env_steps, host.noticed))
        text = f"{host.name} is detached: {reason}."
        if self._shards.pop(host.shard, None):
            for role in self.peers.keys() & _SHARD_ROLES:
                self.port.send(self.peers[role], Routed(host.shard, Leave()))
        else:
            text += f" Its grants, for {self._channels.take_back(host):,} env steps, go to others"
        if reason:
            self._news.tell(text, "were detached")

    def _reject(self, connection: bytes, error: WireError) -> None:
        """Refuses a peer that has broken the protocol, and detaches it if it is attached."""
        assert self._socket
        self._rejected += 1
        dismissal = Dismiss("refused", str(error))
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


def _remember(memory: dict[Any, Any], key: object, value: object) -> None:
    """Adds an entry, and forgets the oldest if there are then too many."""
    memory[key] = value
    if len(memory) > _MOST_REMEMBERED:
        del memory[next(iter(memory))]
