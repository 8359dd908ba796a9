"""Replay on the head, which stores the steps there, and sends out what the run's pacer decides."""

import logging
import math
import time
from collections.abc import Mapping

from repertory.actors.learning.pacer import HEAD, Pacer
from repertory.actors.learning.table_server import Channel, TableServer
from repertory.actors.protocol.channel import ChannelClosed, ChannelOpened
from repertory.actors.protocol.crossing import Crossing
from repertory.actors.protocol.link import Leave
from repertory.actors.protocol.messages import (
    BudgetReached,
    Paused,
    Routed,
    SaveReplay,
    SetBudget,
    StageEnded,
)
from repertory.actors.protocol.training import CatchUp, Holding, Ready, Stored
from repertory.actors.runtime.actor import handles
from repertory.actors.runtime.messages import SUPERVISOR, Address
from repertory.core.checkpoints.file_format import CheckpointFolder
from repertory.core.errors import CheckpointError
from repertory.core.replay import saving
from repertory.core.replay.pace import Pace, Stock
from repertory.core.replay.table import Table

log = logging.getLogger(__name__)

_COSTLY_SECONDS = 600  # of collecting; if replay holds more and is not being saved, the user is told


class Replay(TableServer):
    """The head's table server, which also houses the run's `Pacer` and saves its own tables.

    The pacer's orders reach these tables as calls, and those of other shards through the gateway.
    """

    watches = ("collector", "gateway", "learner")

    def prepare(self) -> None:
        self._weights_published = False  # until then, collectors have nothing to act with
        self._budget_number = 0  # of the last `SetBudget`
        self._paused = True  # no `Paused` is owed for that budget
        self._budget_reached = False
        self._saving = False
        self._start_time = time.monotonic()
        self._warned_of_cost = False
        super().prepare()
        if self._saved_tables:
            self._restore()
        rng = self.seeds.child("parts").generator()
        self._pacer = Pacer(self.plan, list(self._paces.values()), self.counters, rng)

    def make_tables(self) -> None:
        super().make_tables()
        config = self.live.config
        self._paces = {policy.name: Pace(policy.table) for policy in self.plan.policies}
        self._saved_tables: dict[str, Table] = {}  # by policy, those that go into saved replay
        for policy, table in zip(self.plan.policies, self.tables, strict=True):
            # A round would be stale by the time it was restored, and a data set is simply read again.
            if config.checkpoint.replay and policy.table.wants.replayed and not config.data.offline:
                assert isinstance(table, Table)
                self._saved_tables[policy.name] = table

    def follow_config(self) -> None:
        super().follow_config()
        self._stage_end = self.live.config.env.present_stage.until.env_steps or math.inf  # in env steps

    # News from these tables.

    def channel_opened(self, channel: Channel) -> None:
        self._pacer.add(HEAD, channel.opened)

    def channel_closed(self, channel: Channel) -> None:
        self._pacer.remove(HEAD, channel.opened.channel)

    def stored(self, fragment: Stored) -> None:
        self._pacer.stored(HEAD, fragment)

    def learner_ready(self, message: Ready) -> None:
        self._weights_published = True
        self._pacer.serve(message.generation, message.shards)

    def slot_freed(self, policy: int, slot: int) -> None:
        self._pacer.trained(policy, slot)
        # A shard that collected with its earlier weights a moment longer would only have its steps dropped.
        if self.tables[policy].spec.settings.max_staleness is not None and "gateway" in self.peers:
            for shard in self._pacer.shards[1:]:
                self._send_to(shard, CatchUp(self.generation, policy, slot))

    # News from the gateway: of attached collectors, whose steps go into these tables, and of other shards.

    @handles(ChannelOpened)
    def _on_channel_opened(self, gateway: Address, message: ChannelOpened) -> None:
        self.open_channel(gateway, message)

    @handles(ChannelClosed)
    def _on_channel_closed(self, gateway: Address, message: ChannelClosed) -> None:
        self.close_channel(message.channel)

    @handles(Routed)
    def _on_routed(self, gateway: Address, routed: Routed) -> None:
        match routed.message:
            case Holding() as holding:
                self._pacer.hear(routed.shard, holding)
            case ChannelOpened() as opened:
                self._pacer.add(routed.shard, opened)
            case ChannelClosed(channel):
                self._pacer.remove(routed.shard, channel)
            case Leave():
                self._pacer.lose(routed.shard)
        self.changed = True

    def left(self, peer: Address) -> None:
        super().left(peer)
        if peer.role == "gateway":
            self._pacer.lose_all_but_head()

    # Grants and batches.

    @handles(SetBudget)
    def _on_set_budget(self, supervisor: Address, message: SetBudget) -> None:
        self._pacer.allow(message.env_steps)
        self._budget_number = message.number
        self._paused = False
        self.changed = True

    @property
    def runnable(self) -> bool:
        return self.changed and self._weights_published

    def work(self) -> None:
        self.changed = False
        if self.live.refresh():
            self.follow_config()
        if self.counters.env_steps >= self._stage_end:
            self._stage_end = math.inf
            self.port.send(SUPERVISOR, StageEnded(self.live.config.env.stage))

        for policy, pace in enumerate(self._paces.values()):
            self._take_stock(policy, pace)
        # Grants go first, since sampling takes longer. Sampling may then make room for more.
        self._send_grants()
        if self.learner and self._send_batches():
            self._send_grants()
        if not self._budget_reached and self._pacer.exhausted:
            self._report_end_of_budget()

    def _take_stock(self, policy: int, pace: Pace) -> None:
        """Tells a policy's pace what its table here holds, without the steps that are too stale to draw."""
        table = self.tables[policy]
        table.drop_stale(pace.due())
        # Priorities matter to the pace only in dividing a batch among shards.
        pace.stocks[0] = table.stock() if len(pace.stocks) > 1 else Stock(table.size)

    def _send_grants(self) -> None:
        for shard, grant in self._pacer.grants():
            if shard == HEAD:
                self.grant(grant)
            else:
                self._send_to(shard, grant)

    def _send_batches(self) -> bool:
        """Has every batch drawn that the pacer wants now. Returns whether there was any."""
        sent = False
        for policy, pace in enumerate(self._paces.values()):
            while orders := self._pacer.next_draw(policy):
                for shard, order in zip(self._pacer.shards[1:], orders[1:], strict=True):
                    self._send_to(shard, order)
                self.draw(orders[0])
                self._take_stock(policy, pace)
                sent = True
        return sent

    def _send_to(self, shard: int, message: Crossing) -> None:
        self.port.send(self.peers["gateway"], Routed(shard, message))

    def _report_end_of_budget(self) -> None:
        """Tells the supervisor, once, that every step allowed has been collected and trained on."""
        if self.counters.env_steps >= (self.plan.config.stop.env_steps or math.inf):
            self._budget_reached = True
            self.port.send(SUPERVISOR, BudgetReached())
        elif not self._paused:
            self._paused = True
            self.port.send(SUPERVISOR, Paused(self._budget_number))

    # Saved replay.

    def _restore(self) -> None:
        """Fills the tables from saved replay. If that cannot be done, they start empty."""
        try:
            path = CheckpointFolder(self.plan.current_run_dir()).replay
            if path.exists():
                saving.restore(self._saved_tables, self._paces, self.rng, path)
            elif self.counters.env_steps:
                # After a failure, the user has just been told of a loss.
                tell = log.warning if self.port.address.incarnation else self.notify
                tell(f"checkpoint.replay is true, but there is no saved replay at {path}; it starts empty")
        except (CheckpointError, OSError) as error:
            self.notify(f"{error}; replay starts empty")
            self.make_tables()

    @handles(SaveReplay)
    def _on_save_replay(self, learner: Address, message: SaveReplay) -> None:
        if self._saved_tables and not self._saving:
            self._save()

    def finish(self) -> None:
        if self._saved_tables:
            self._save()

    def _save(self) -> None:
        """Starts writing saved replay, off this actor's thread."""

        def done(error: BaseException | None) -> None:
            self._saving = False
            if error:
                self.notify(f"replay could not be saved: {error}")

        self._saving = True
        try:
            folder = CheckpointFolder(self.plan.current_run_dir())
            folder.path.mkdir(exist_ok=True)
        except OSError as error:
            done(error)
        else:
            self.port.offload(saving.prepare(self._saved_tables, self._paces, self.rng, folder.replay), done)

    # Reports.

    def gauges(self) -> Mapping[str, float]:
        gauges: dict[str, float] = {}
        for table, policy in zip(self.tables, self.plan.policies, strict=True):
            size = table.size + sum(stock.size for stock in self._paces[policy.name].stocks[1:])
            values = {"size": size, "lag": table.lag, **table.dropped}
            gauges |= {self.plan.metric("replay", policy, name): value for name, value in values.items()}
        self._warn_if_costly()
        return gauges

    def _warn_if_costly(self) -> None:
        """Suggests `checkpoint.replay`, once, when the steps held would take long to collect again."""
        if self._warned_of_cost or self.plan.config.checkpoint.replay or self.plan.config.data.offline:
            return
        seconds = time.monotonic() - self._start_time
        share_held = max(pace.size / max(pace.counts.inserted, 1) for pace in self._paces.values())
        if seconds * share_held > _COSTLY_SECONDS:
            self._warned_of_cost = True
            self.notify(
                "replay now holds more than ten minutes of collecting, which a crash or a resume would"
                " lose; checkpoint.replay=true saves it"
            )
