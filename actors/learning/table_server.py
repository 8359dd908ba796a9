"""What replay does on every shard: it stores its collectors' fragments, and draws for its learner."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from repertory.actors.learning.tables import make_table
from repertory.actors.planning.planned_actor import PlannedActor
from repertory.actors.protocol.channel import ChannelOpened, Fragment, Grant
from repertory.actors.protocol.training import Batch, DrawBatch, Ready, Reloaded, Stored, Trained
from repertory.actors.runtime.actor import handles
from repertory.actors.runtime.messages import Address
from repertory.core.data import columns
from repertory.core.data.columns import Array, Columns
from repertory.core.replay.base_table import BaseTable, Draw
from repertory.core.replay.store import no_tails


@dataclass(eq=False)
class Channel:
    """Replay's end of the channel through which one group of environments sends its fragments."""

    sender: Address  # its collector, or the gateway
    opened: ChannelOpened
    slots: list[list[Columns]]  # [slot][policy]
    tails: list[Array]  # [policy], where in the table each lane's last segment ends
    grants: int = 0  # that it has yet to answer
    next_sequence: int | None = None  # of the fragment that would continue the last one


class TableServer(PlannedActor, ABC):
    """An actor that owns a table for each policy, and does with them what the run's pacer says.

    A subclass is the way to the pacer: it passes on the news, and calls `grant` and `draw`.

    Attributes:
        tables: Each policy's table, in the plan's order.
        channels: The channels that are open, by ticket.
        draws: For each policy, the draws that the learner has yet to answer, by slot.
        learner: The learner's address, once it has said `Ready`.
        generation: That of its `Ready`.
        changed: Whether something has happened since the last `work`.
    """

    activity = "sampling"
    _goals: Sequence[Any] = ()  # for hindsight replay; set here, since `close` runs even if `prepare` fails

    def prepare(self) -> None:
        self.channels: dict[int, Channel] = {}
        self._batch_slots = [self.shared.batches(policy.name) for policy in self.plan.policies]
        self.draws: list[dict[int, Draw]] = [{} for _ in self._batch_slots]
        self.learner: Address | None = None
        self.generation = 0
        self.changed = False
        self.make_tables()

    def make_tables(self) -> None:
        """Makes the tables, empty."""
        self.rng = self.seeds.generator()
        self.close()
        goals: list[Any] = []
        self._goals = goals
        self.tables: list[BaseTable] = [
            make_table(self.live.config, policy, self.rng, self.seeds, goals) for policy in self.plan.policies
        ]
        self.follow_config()

    def close(self) -> None:
        for goals in self._goals:
            goals.close()

    def follow_config(self) -> None:
        """Takes up the settings of the live config."""
        config = self.live.config
        for table, policy in zip(self.tables, self.plan.policies, strict=True):
            table.beta = config.entry(policy.name).replay.beta
        for goals in self._goals:
            goals.follow(config.env)

    # News for the pacer.

    @abstractmethod
    def channel_opened(self, channel: Channel) -> None: ...

    @abstractmethod
    def channel_closed(self, channel: Channel) -> None: ...

    @abstractmethod
    def stored(self, fragment: Stored) -> None: ...

    @abstractmethod
    def learner_ready(self, message: Ready) -> None: ...

    def slot_freed(self, policy: int, slot: int) -> None:
        """Reacts to a batch that has been trained on."""

    # Collectors.

    def joined(self, peer: Address) -> None:
        if peer.role == "collector":
            for ticket in self.plan.tickets(peer):
                self.open_channel(peer, ChannelOpened(ticket, peer.number))
        self.changed = True

    def left(self, peer: Address) -> None:
        if peer.role == "learner":
            self.learner = None
        for ticket in [ticket for ticket, channel in self.channels.items() if channel.sender == peer]:
            self.close_channel(ticket)
        self.changed = True

    def open_channel(self, sender: Address, opened: ChannelOpened) -> None:
        slots = self.shared.fragments(opened.channel % self.plan.channels)
        tails = [no_tails(policy.stored_lanes) for policy in self.plan.policies]
        self.channels[opened.channel] = channel = Channel(sender, opened, slots, tails)
        self.channel_opened(channel)
        self.changed = True

    def close_channel(self, ticket: int) -> None:
        channel = self.channels.pop(ticket)
        self._truncate_episodes(channel)
        self.channel_closed(channel)
        self.changed = True

    def _truncate_episodes(self, channel: Channel) -> None:
        """Ends the channel's unfinished episodes, so that no later step is joined to them."""
        for table, tails in zip(self.tables, channel.tails, strict=True):
            table.close(tails)
            tails[:] = no_tails(len(tails))

    def grant(self, grant: Grant) -> None:
        """Passes a grant on to the channel's group."""
        for table in self.tables:
            table.let_go()  # The grant may name a slot that a table still reads.
        channel = self.channels[grant.channel]
        channel.grants += 1
        self.port.send(channel.sender, grant)

    @handles(Fragment)
    def _on_fragment(self, collector: Address, fragment: Fragment) -> None:
        channel = self.channels[fragment.channel]
        channel.grants -= 1
        if fragment.sequence != channel.next_sequence:
            self._truncate_episodes(channel)  # segments are never joined across a gap
        channel.next_sequence = fragment.sequence + 1
        parts = zip(self.tables, channel.slots[fragment.slot], fragment.rows, channel.tails, strict=True)
        inserted = [table.insert(columns.first(slot, rows), tails) for table, slot, rows, tails in parts]
        self.stored(
            Stored(fragment.channel, fragment.slot, fragment.env_steps, fragment.agent_steps, inserted)
        )
        self.changed = True
        self.has_worked = True

    # The learner.

    @handles(Ready)
    def _on_ready(self, learner: Address, message: Ready) -> None:
        self.learner = learner
        self.generation = message.generation
        for table, draws, version in zip(self.tables, self.draws, message.versions, strict=True):
            table.switch_learner(version)
            table.peak_elsewhere = 0
            draws.clear()
        self.learner_ready(message)
        self.changed = True

    def draw(self, order: DrawBatch) -> None:
        """Fills a batch slot that is free, and hands it to the learner."""
        assert self.learner
        table, out = self.tables[order.policy], self._batch_slots[order.policy][order.slot]
        table.peak_elsewhere = order.peak
        draw = table.sample(
            order.batches, order.env_steps, out, order.parts[order.place] if order.parts else None
        )
        self.draws[order.policy][order.slot] = draw
        scales = [] if draw.scales is None else draw.scales.tolist()
        batch = Batch(
            self.generation,
            order.policy,
            order.slot,
            draw.rows,
            order.batches,
            order.env_steps,
            order.parts,
            scales,
        )
        self.port.send(self.learner, batch)

    @handles(Trained)
    def _on_trained(self, learner: Address, message: Trained) -> None:
        table = self.tables[message.policy]
        draw = self.draws[message.policy].pop(message.slot)
        batch = columns.first(self._batch_slots[message.policy][message.slot], draw.rows)
        table.trained(draw, table.spec.wants.priorities(batch) if draw.rows and not message.skipped else None)
        self.slot_freed(message.policy, message.slot)
        self.has_worked = True
        self.changed = True

    @handles(Reloaded)
    def _on_reloaded(self, learner: Address, message: Reloaded) -> None:
        self.tables[message.policy].version += 1
        self.changed = True

    @property
    def waiting_on(self) -> str | None:
        return "learner to train" if any(self.draws) or not self.learner else "collectors for steps"
