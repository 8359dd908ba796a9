"""Lends the head's spare channels to the collectors of attached hosts, and checks all that those send."""

import collections
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from repertory.actors.planning.plan import Plan
from repertory.actors.planning.shared_layout import SharedViews
from repertory.actors.protocol import wire
from repertory.actors.protocol.channel import (
    ChannelClosed,
    ChannelMessage,
    ChannelOpened,
    Fragment,
    Grant,
    Infer,
    Outputs,
)
from repertory.actors.protocol.wire import Block, WireError
from repertory.actors.remote.head.attached_hosts import AttachedHost
from repertory.actors.remote.head.validation import check_segments, check_values
from repertory.actors.remote.network_channel import NetworkChannel
from repertory.actors.runtime.actor import Port
from repertory.actors.runtime.messages import Address
from repertory.core.data import columns
from repertory.core.data.fragments import lineage_start
from repertory.native import STEP


class _Loan:
    """One channel, for as long as one group of an attached collector has it.

    Attributes:
        host: The host that the group runs on.
        theirs: The ticket by which that host knows it.
        ours: The ticket by which replay does.
        number: The number of the channel.
        end: The head's end of it.
        grants: The grants that the group has yet to answer, oldest first.
        asking: Whether it has sent observations for inference, and has not been answered.
    """

    def __init__(self, host: AttachedHost, theirs: int, ours: int, plan: Plan, shared: SharedViews) -> None:
        self.host = host
        self.theirs = theirs
        self.ours = ours
        self.number = ours % plan.channels
        self.end = NetworkChannel(plan, shared, self.number)
        self.grants: collections.deque[Grant] = collections.deque()
        self.asking = False
        # Observations are unpacked into arrays of the group's own, since inference may still be reading
        # what the channel's previous group wrote to the inference slots.
        self.inference_slots = self.end.observations
        self.end.observations = [
            {name: np.zeros_like(column) for name, column in slot.items()} for slot in self.inference_slots
        ]


class BorrowedChannels:
    """Passes the messages of attached collectors' channels between their hosts, and replay and inference.

    Args:
        peers: The gateway's peers by name, which the gateway keeps up to date.
        send: Sends a frame to a host.
    """

    def __init__(
        self,
        port: Port,
        plan: Plan,
        shared: SharedViews,
        peers: Mapping[str, Address],
        send: Callable[[AttachedHost, bytes], None],
    ) -> None:
        self._port = port
        self._plan = plan
        self._shared = shared
        self._peers = peers
        self._send = send
        self._weights = [shared.buffer("weights", policy.name) for policy in plan.policies]
        self._free = [
            plan.channel(plan.collectors + number, group)
            for number in reversed(range(plan.max_attached))
            for group in range(plan.groups)
        ]
        self._loans: dict[int, _Loan] = {}  # by the channel's number
        # For each channel that inference is working on, the loan that asked. It may have ended since.
        self._inferring: dict[int, _Loan] = {}
        self._serials = itertools.count()

    def __len__(self) -> int:
        return len(self._loans)

    # From replay and inference.

    def joined(self, peer: Address) -> None:
        """Tells a new replay about every channel, or gives a new inference the requests that are waiting."""
        for loan in self._loans.values():
            if peer.role == "replay":
                self._announce(loan)
            elif peer.role == "inference":
                self._request_inference(loan)

    def inference_left(self) -> None:
        self._inferring.clear()

    def host_of(self, grant: Grant) -> AttachedHost | None:
        """Returns the host that a grant is for, unless its group has gone and replay has yet to hear so."""
        loan = self._loans.get(grant.channel % self._plan.channels)
        return loan.host if loan and loan.ours == grant.channel else None

    def grant(self, grant: Grant) -> None:
        loan = self._loans[grant.channel % self._plan.channels]
        loan.grants.append(grant)
        self._pass_down(loan, grant)

    def answer(self, outputs: Outputs) -> None:
        asker, holder = self._inferring.pop(outputs.channel), self._loans.get(outputs.channel)
        if asker is holder:
            asker.asking = False
            self._pass_down(asker, outputs)
        elif holder:  # The asker has gone, and the channel's next group may be waiting.
            self._request_inference(holder)

    def _pass_down(self, loan: _Loan, message: ChannelMessage) -> None:
        self._send(loan.host, wire.encode(replace(message, channel=loan.theirs), loan.end.pack(message)))

    def _announce(self, loan: _Loan) -> None:
        if replay := self._peers.get("replay"):
            self._port.send(replay, ChannelOpened(loan.ours, self._plan.collector_at(loan.number)))

    def _request_inference(self, loan: _Loan) -> None:
        """Passes on a group's request, if it has one, and inference is there and done with its channel."""
        inference = self._peers.get("inference")
        if inference and loan.asking and loan.number not in self._inferring:
            for observation, slot in zip(loan.end.observations, loan.inference_slots, strict=True):
                for name, column in observation.items():
                    np.copyto(slot[name], column)
            self._inferring[loan.number] = loan
            self._port.send(inference, Infer(loan.number, last=True))  # No batch is to wait for the network.

    # From the hosts.

    def receive(self, host: AttachedHost, message: ChannelMessage, blocks: Sequence[Block]) -> None:
        """Acts on a host's message. Raises `WireError` if no collector could have sent it."""
        if isinstance(message, ChannelOpened):
            self._open(host, message.channel)
            return
        if message.channel not in host.channels:
            raise WireError(f"it has no ticket {message.channel}")
        loan = self._loans[host.channels[message.channel]]
        if isinstance(message, Fragment):
            self._receive_fragment(loan, message, blocks)
        elif isinstance(message, Infer):
            if loan.asking or not loan.inference_slots:
                raise WireError("it asked for inference out of turn")
            loan.end.unpack(message, blocks)
            for policy, observation in zip(self._plan.policies, loan.end.observations, strict=True):
                check_values(observation, policy.limits)
            loan.asking = True
            self._request_inference(loan)
        else:
            self._close(loan)

    def _receive_fragment(self, loan: _Loan, fragment: Fragment, blocks: Sequence[Block]) -> None:
        plan, host = self._plan, loan.host
        if not loan.grants or loan.grants[0].slot != fragment.slot:
            raise WireError("it sent steps without a grant")
        most_agent_steps = sum(policy.log_rows * (policy.spaces.team or 1) for policy in plan.policies)
        if fragment.env_steps > plan.fragment * plan.envs or fragment.agent_steps > most_agent_steps:
            raise WireError("it counts more steps than a fragment can hold")
        loan.end.unpack(fragment, blocks)
        slot = loan.end.fragments[fragment.slot]
        for policy, weights, whole, count in zip(
            plan.policies, self._weights, slot, fragment.rows, strict=True
        ):
            rows, newest = columns.first(whole, count), weights.version
            check_values(rows, policy.limits)
            if check_segments(rows, policy.stored_lanes, newest):
                versions = rows["version"][rows["mark"] == STEP]
                if versions.min() >= lineage_start(newest):  # An earlier learner's versions give no age.
                    host.note_lag(float((newest - versions).mean()))
        loan.grants.popleft()
        host.env_steps += fragment.env_steps
        self._port.send(self._peers["replay"], replace(fragment, channel=loan.ours))

    def _open(self, host: AttachedHost, ticket: int) -> None:
        """Lends a free channel to a host's new group, and tells replay."""
        if ticket in host.channels or len(host.channels) >= host.collectors * self._plan.groups:
            raise WireError("it opens channels for more collectors than it brought")
        number = host.channels[ticket] = self._free.pop()
        serial = next(self._serials)
        self._loans[number] = _Loan(
            host, ticket, number + serial * self._plan.channels, self._plan, self._shared
        )
        self._announce(self._loans[number])

    def _close(self, loan: _Loan) -> None:
        """Takes a channel back, and tells replay.

        It is free at once, since the next group writes only on a grant that replay sends after this.
        """
        del loan.host.channels[loan.theirs]
        del self._loans[loan.number]
        self._free.append(loan.number)
        if replay := self._peers.get("replay"):
            self._port.send(replay, ChannelClosed(loan.ours))

    def take_back(self, host: AttachedHost) -> int:
        """Takes all of a host's channels back. Returns the env steps of the grants that it had."""
        loans = [self._loans[number] for number in host.channels.values()]
        for loan in loans:
            self._close(loan)
        return self._plan.envs * sum(grant.ticks for loan in loans for grant in loan.grants)
