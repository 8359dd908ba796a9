"""The relay of a shard, which joins that host's replay and learner to the head's."""

from collections.abc import Sequence

from repertory.actors.protocol.crossing import Crossing
from repertory.actors.protocol.link import Admit, Dismiss, Leave
from repertory.actors.protocol.messages import CROSSING
from repertory.actors.protocol.wire import Block
from repertory.actors.remote.host.relay import Relay
from repertory.actors.runtime.actor import handles
from repertory.actors.runtime.messages import Address


class ShardRelay(Relay):
    """Passes on every message that names a role, in both directions.

    If replay or a learner here dies, the link is given up. So the head need know of only one thing that can
    go wrong with a shard: it leaves, and comes back as a new one.
    """

    watches = ("replay", "learner")

    @property
    def complete(self) -> bool:
        return len(self.peers) == 1 + self.plan.config.learner.count

    def left(self, peer: Address) -> None:
        if self.join_sent:
            self.send_up(Leave())
            self.unlink(Dismiss("rejoin", f"{peer.name} is being restarted here"))

    def admitted(self) -> None:
        for role in self.watches:
            self.port.send(self.peers[role], Admit())

    def pass_on(self, message: Crossing, blocks: Sequence[Block]) -> None:
        if message.role:
            self.port.send(self.peers[message.role], message)

    @handles(*(kind for kind in CROSSING if kind.up and kind.role))
    def _from_peer(self, sender: Address, message: Crossing) -> None:
        self.send_up(message)
