"""Replay on an attached shard, which keeps that host's steps and obeys the pacer on the head."""

import collections

from repertory.actors.learning.table_server import Channel, TableServer
from repertory.actors.protocol.channel import ChannelClosed, Grant
from repertory.actors.protocol.link import Admit
from repertory.actors.protocol.training import CatchUp, DrawBatch, Holding, Ready, Stored
from repertory.actors.runtime.actor import handles
from repertory.actors.runtime.messages import Address


class ShardReplay(TableServer):
    """The table server that reaches the pacer through the relay. Its tables outlast a broken link."""

    watches = ("collector", "learner", "relay")

    def prepare(self) -> None:
        super().prepare()
        self._relay: Address | None = None  # once the head has admitted this host
        self._unannounced: set[int] = set()  # the tickets of the channels that the pacer has not heard of
        self._stored: list[Stored] = []  # since the last report
        self._orders: collections.deque[Grant | DrawBatch | CatchUp] = collections.deque()
        self._obeyed = [0] * len(self.tables)

    @handles(Admit)
    def _on_admitted(self, relay: Address, message: Admit) -> None:
        self._relay = relay
        self.changed = True

    def left(self, peer: Address) -> None:
        if peer.role == "relay":
            self._relay = None
            self._unannounced = set(self.channels)
            self._stored.clear()
            self._orders.clear()
        super().left(peer)

    def channel_opened(self, channel: Channel) -> None:
        self._unannounced.add(channel.opened.channel)

    def channel_closed(self, channel: Channel) -> None:
        ticket = channel.opened.channel
        if self._relay and ticket not in self._unannounced:
            self._tell_pacer(self._relay)  # Its last fragments come first.
            self.port.send(self._relay, ChannelClosed(ticket))
        self._unannounced.discard(ticket)

    def stored(self, fragment: Stored) -> None:
        if fragment.channel not in self._unannounced:  # Otherwise the pacer has written its grant off.
            self._stored.append(fragment)

    def learner_ready(self, message: Ready) -> None:
        self._orders = collections.deque(order for order in self._orders if isinstance(order, Grant))
        self._obeyed = [0] * len(self.tables)

    @handles(Grant, DrawBatch, CatchUp)
    def _on_order(self, relay: Address, order: Grant | DrawBatch | CatchUp) -> None:
        if isinstance(order, Grant) or order.generation == self.generation:
            self._orders.append(order)
            self._obey()

    def _obey(self) -> None:
        """Carries out the pacer's orders in turn, up to one for a slot that the learner here still has."""
        while self._orders:
            order = self._orders[0]
            if isinstance(order, Grant):
                if order.channel in self.channels:
                    self.grant(order)
            elif order.slot in self.draws[order.policy] or not self.learner:
                return
            elif isinstance(order, DrawBatch):
                self.tables[order.policy].drop_stale(order.batches)
                self.draw(order)
                self._obeyed[order.policy] += 1
                self.changed = True
            self._orders.popleft()

    @property
    def runnable(self) -> bool:
        return self.changed and self._relay is not None

    def work(self) -> None:
        assert self._relay
        if self.live.refresh():
            self.follow_config()
        # A group that still fills a grant from before the link broke has no slot that is sure to be free.
        for ticket in sorted(ticket for ticket in self._unannounced if not self.channels[ticket].grants):
            self._unannounced.remove(ticket)
            self.port.send(self._relay, self.channels[ticket].opened)
        self._obey()
        self.changed = False
        self._tell_pacer(self._relay)

    def _tell_pacer(self, relay: Address) -> None:
        """Tells the pacer what the tables hold, without the steps that the next batches could not use."""
        for table in self.tables:
            table.drop_stale(table.spec.batches)
        stocks: list[tuple[int, float, float]] = [table.stock() for table in self.tables]
        lag = max(table.lag for table in self.tables)
        self.port.send(relay, Holding(self.generation, self._stored, stocks, self._obeyed, lag))
        self._stored = []
