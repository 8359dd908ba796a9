"""Defines the relay, which stands in for the head's replay, inference and weights on an attached host."""

import itertools
import re
import socket
import time
from dataclasses import dataclass

import numpy as np

from repertory.actors.planning.planned_actor import PlannedActor
from repertory.actors.planning.shared_layout import InferenceSlot, collector_buffers, collector_parts
from repertory.actors.protocol import wire
from repertory.actors.protocol.messages import (
    Fragment,
    Grant,
    HostState,
    Infer,
    Linked,
    NoticesShown,
    Outputs,
    Unlinked,
)
from repertory.actors.remote.key import Key
from repertory.actors.remote.packing import Packer, unpack
from repertory.actors.remote.sockets import ClientSocket
from repertory.actors.runtime.actor import handles
from repertory.actors.runtime.messages import SUPERVISOR, Address
from repertory.actors.runtime.system.versioned_buffer import WHOLE
from repertory.core.data.columns import Columns

_JOIN_SECONDS = 5  # After that a new socket tries, since one that was turned away never tries again.
_SILENCE_CHECK_SECONDS = 0.25


@dataclass
class _LocalGroup:
    """One group of environments of one of this host's collectors."""

    collector: Address
    index: int  # among the collector's groups
    ticket: int  # names the group in packets
    channel: int
    fragment_slots: list[list[Columns]]  # [slot][policy]
    inference_slots: list[InferenceSlot]  # [policy], or none if inference runs in the collector
    fragment_packers: list[Packer]  # [policy]
    observation_packers: list[Packer]  # [policy]


class Relay(PlannedActor):
    """Turns the messages of a host's collectors into packets for the head, and the head's packets back.

    A relay lives as long as one connection. When that breaks it is replaced, so collectors give up their
    grants just as they do when replay dies, and keep their environments.
    """

    watches = ("collector",)
    activity = "head"
    _socket: ClientSocket | None = None

    def prepare(self) -> None:
        plan = self.plan
        assert plan.listen
        self._tickets = itertools.count()
        self._by_channel: dict[int, _LocalGroup] = {}
        self._by_ticket: dict[int, _LocalGroup] = {}
        self._buffers = [self.shared.buffer(kind, name) for kind, name in collector_buffers(plan)]
        self._parts = collector_parts(plan)
        self._contents = [np.zeros(size, np.uint8) for size in collector_buffers(plan).values()]
        self._join_sent = False
        self._admitted = False
        self._unlinked = False
        self._heard_at = time.monotonic()
        self._socket = ClientSocket(plan.listen, Key.read(plan.key_file))
        self._socket.connect()
        self.port.watch(self._socket)
        self.port.every(_SILENCE_CHECK_SECONDS, self._check_silence)
        self.has_worked = True

    def finish(self) -> None:
        if self._admitted and not self._unlinked:
            self._send(wire.Leave())

    def close(self) -> None:
        if self._socket:
            self._socket.close()

    @property
    def waiting_on(self) -> str | None:
        return None if self._admitted else "the head to answer"

    # The connection.

    def _send(self, packet: wire.Packet) -> None:
        assert self._socket
        self._socket.send(packet)

    @handles(HostState)
    def _on_host_state(self, supervisor: Address, state: HostState) -> None:
        """Joins the run at the first `HostState`, and passes on the beats of later ones.

        The first comes when the collectors are ready, so the head never waits for them to start.
        """
        if self._admitted:
            self._send(state.beat)
        elif not self._join_sent:
            self._join(state)

    def _join(self, state: HostState) -> None:
        self._join_sent = True
        self._heard_at = time.monotonic()
        join = wire.Join(
            launch=self.plan.launch,
            id=state.id,
            host=_host_name(),
            collectors=self.plan.collectors,
            env_steps=int(self.shared.sent().sum()),
            same_source=state.same_source,
        )
        self._send(join)

    def _check_silence(self) -> None:
        """Gives up the connection if the head has been silent for too long."""
        if not self._join_sent or self.runnable:
            return
        limit = self.plan.config.cluster.timeout if self._admitted else _JOIN_SECONDS
        if time.monotonic() - self._heard_at > limit:
            self._unlink(wire.Dismiss("rejoin", f"the head was silent for {limit:g} s"))

    def _unlink(self, dismissal: wire.Dismiss) -> None:
        """Tells the supervisor, only once, that the connection is over and why."""
        if not self._unlinked:
            self._unlinked = True
            self.port.send(SUPERVISOR, Unlinked(dismissal.why, dismissal.text))

    # From this host's collectors.

    def joined(self, peer: Address) -> None:
        """Gives each group of a new collector a ticket, and announces it if the host is admitted."""
        plan = self.plan
        for index in range(plan.groups):
            channel = plan.channel(peer.number, index)
            group = _LocalGroup(
                collector=peer,
                index=index,
                ticket=next(self._tickets),
                channel=channel,
                fragment_slots=self.shared.fragments(channel),
                inference_slots=self.shared.inference_slots(channel) if plan.inference == "learner" else [],
                fragment_packers=[Packer() for _ in plan.policies],
                observation_packers=[Packer(policy.stacked) for policy in plan.policies],
            )
            self._by_channel[channel] = group
            self._by_ticket[group.ticket] = group
            if self._admitted:
                self._send(wire.OpenChannel(group.ticket))

    def left(self, peer: Address) -> None:
        """Gives up the tickets of a collector that has died."""
        for index in range(self.plan.groups):
            group = self._by_channel.pop(self.plan.channel(peer.number, index))
            del self._by_ticket[group.ticket]
            if self._admitted:
                self._send(wire.CloseChannel(group.ticket))

    @handles(Fragment)
    def _on_fragment(self, collector: Address, fragment: Fragment) -> None:
        group = self._by_channel[self.plan.channel(collector.number, fragment.group)]
        slot = group.fragment_slots[fragment.slot]
        by_policy = zip(group.fragment_packers, slot, fragment.rows, strict=True)
        blocks = [packer.pack(columns, rows) for packer, columns, rows in by_policy]
        steps = wire.Steps(group.ticket, fragment.sequence, fragment.env_steps, fragment.agent_steps, blocks)
        self._send(steps)

    @handles(Infer)
    def _on_infer(self, collector: Address, request: Infer) -> None:
        group = self._by_channel[request.channel]
        by_policy = zip(group.observation_packers, group.inference_slots, self.plan.policies, strict=True)
        blocks = [packer.pack(slot.observation, policy.lanes) for packer, slot, policy in by_policy]
        self._send(wire.Ask(group.ticket, blocks))

    # From the head.

    @property
    def runnable(self) -> bool:
        return self._socket is not None and not self._unlinked and self._socket.readable

    def work(self) -> None:
        """Acts on the packets that have come from the head."""
        assert self._socket
        try:
            for packet in self._socket.received():
                self._heard_at = time.monotonic()
                if not self._unlinked:
                    self._from_head(packet)
        except wire.WireError as error:
            self._unlink(wire.Dismiss("replan", f"the head cannot be understood: {error}"))

    def _from_head(self, packet: wire.Packet) -> None:
        """Acts on one packet. It ignores one for a ticket whose collector has died in the meantime."""
        match packet:
            case wire.Work() if packet.ticket in self._by_ticket:
                group = self._by_ticket[packet.ticket]
                grant = Grant(
                    group=group.index,
                    slot=packet.slot,
                    ticks=packet.ticks,
                    env_steps=packet.env_steps,
                    collector=packet.collector,
                    collectors=packet.collectors,
                    updates=packet.updates,
                )
                self.port.send(group.collector, grant)
            case wire.Answer() if packet.ticket in self._by_ticket:
                group = self._by_ticket[packet.ticket]
                for block, slot in zip(packet.blocks, group.inference_slots, strict=True):
                    unpack(block, slot.outputs)
                self.port.send(group.collector, Outputs(group.channel, packet.versions))
            case wire.Weights():
                self._publish(packet)
            case wire.Admit():
                self._admitted = True
                self.port.send(SUPERVISOR, Linked())
                for ticket in self._by_ticket:
                    self._send(wire.OpenChannel(ticket))
            case wire.Beat():
                self.port.send(SUPERVISOR, NoticesShown(packet.noticed))
            case wire.Dismiss():
                self._unlink(packet)

    def _publish(self, packet: wire.Weights) -> None:
        """Publishes a version, of which the head has sent the parts that collectors read, or else all."""
        contents, data = self._contents[packet.buffer], np.frombuffer(packet.data, np.uint8)
        for part in WHOLE if len(data) == len(contents) else self._parts[packet.buffer]:
            size = len(contents[part])
            contents[part], data = data[:size], data[size:]
        self._buffers[packet.buffer].publish(packet.version, contents)


def _host_name() -> str:
    """Returns this machine's name, with only the characters and the length that a `wire.Name` allows."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", socket.gethostname())[:64] or "host"
