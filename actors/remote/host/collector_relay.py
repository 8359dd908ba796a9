"""The relay of a host that only collects, which stands in there for the head's replay and inference."""

from collections.abc import Sequence

from msgspec.structs import replace

from repertory.actors.protocol.channel import (
    ChannelClosed,
    ChannelMessage,
    ChannelOpened,
    Fragment,
    Infer,
    Outputs,
)
from repertory.actors.protocol.crossing import Crossing
from repertory.actors.protocol.wire import Block
from repertory.actors.remote.host.relay import Relay
from repertory.actors.remote.network_channel import NetworkChannel
from repertory.actors.runtime.actor import handles
from repertory.actors.runtime.messages import Address


class CollectorRelay(Relay):
    """Carries the channels of a host's collectors to the head.

    When the link breaks, the collectors give up their grants just as they do when replay dies, and keep their
    environments.
    """

    watches = ("collector",)

    def prepare(self) -> None:
        super().prepare()
        self._channels: dict[int, tuple[Address, NetworkChannel]] = {}  # with their collectors, by ticket

    def joined(self, peer: Address) -> None:
        for ticket in self.plan.tickets(peer):
            self._channels[ticket] = peer, NetworkChannel(self.plan, self.shared, ticket % self.plan.channels)
            self.send_up(ChannelOpened(ticket, peer.number))

    def left(self, peer: Address) -> None:
        for ticket in self.plan.tickets(peer):
            del self._channels[ticket]
            self.send_up(ChannelClosed(ticket))

    def admitted(self) -> None:
        for ticket, (collector, _) in self._channels.items():
            self.send_up(ChannelOpened(ticket, collector.number))

    @handles(Fragment)
    def _on_fragment(self, collector: Address, fragment: Fragment) -> None:
        self.send_up(fragment, self._channels[fragment.channel][1].pack(fragment))

    @handles(Infer)
    def _on_infer(self, collector: Address, request: Infer) -> None:
        ticket = request.channel + collector.incarnation * self.plan.channels
        self.send_up(replace(request, channel=ticket), self._channels[ticket][1].pack(request))

    def pass_on(self, message: Crossing, blocks: Sequence[Block]) -> None:
        """Passes a message to its collector, unless that has died in the meantime."""
        if isinstance(message, ChannelMessage) and message.channel in self._channels:
            collector, channel = self._channels[message.channel]
            channel.unpack(message, blocks)
            if isinstance(message, Outputs):
                message = replace(message, channel=message.channel % self.plan.channels)
            self.port.send(collector, message)
