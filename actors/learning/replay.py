"""Replay stores the steps, and paces the run: collectors step on its grants, the learner on its batches."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from repertory.actors.learning.pacer import PacedGroup, Pacer
from repertory.actors.learning.tables import make_table
from repertory.actors.planning.planned_actor import PlannedActor
from repertory.actors.protocol.messages import (
    Batch,
    BudgetReached,
    ChannelClosed,
    ChannelOpened,
    Fragment,
    Paused,
    Ready,
    Reloaded,
    SaveReplay,
    SetBudget,
    StageEnded,
    Trained,
)
from repertory.actors.runtime.actor import handles
from repertory.actors.runtime.messages import SUPERVISOR, Address
from repertory.core.checkpoints.file_format import CheckpointFolder
from repertory.core.data import columns
from repertory.core.data.columns import Array, Columns
from repertory.core.errors import CheckpointError
from repertory.core.replay import saving
from repertory.core.replay.base_table import BaseTable, Draw
from repertory.core.replay.store import no_tails
from repertory.core.replay.table import Table

log = logging.getLogger(__name__)

_COSTLY_SECONDS = 600  # of collecting; if replay holds more and is not being saved, the user is told


@dataclass(eq=False)
class _Channel:
    """Replay's end of the channel through which one group of environments sends its fragments."""

    group: PacedGroup
    slots: list[list[Columns]]  # [slot][policy]
    tails: list[Array]  # [policy], where in the table each lane's last segment ends
    next_sequence: int | None = None  # of the fragment that would continue the last one


class Replay(PlannedActor):
    """The actor that owns a table for each policy, fills them from fragments, and samples batches.

    It also keeps the run's count of steps, and sends the grants that its `Pacer` makes.
    """

    watches = ("collector", "gateway", "learner")
    activity = "sampling"
    _goals: Sequence[Any] = ()  # for hindsight replay; set here, since `close` runs even if `prepare` fails

    def prepare(self) -> None:
        self._channels: dict[tuple[str, int], _Channel] = {}  # by the sender's name, and its group
        self._batch_slots = [self.shared.batches(policy.name) for policy in self.plan.policies]
        # For each policy, the draws that the learner has yet to answer, by slot.
        self._draws: list[dict[int, Draw]] = [{} for _ in self._batch_slots]
        self._learner: Address | None = None  # once it has said `Ready`
        self._weights_published = False  # until then, collectors have nothing to act with
        self._changed = False  # something has happened that may allow a grant or a batch
        self._budget_number = 0  # of the last `SetBudget`
        self._paused = True  # no `Paused` is owed for that budget
        self._budget_reached = False
        self._saving = False
        self._start_time = time.monotonic()
        self._warned_of_cost = False
        self._make_tables()
        if self._saved_tables:
            self._restore()
        self._pacer = Pacer(self.plan, self._tables, self.counters)
        self._follow_config()

    def _make_tables(self) -> None:
        self._rng = self.seeds.generator()
        self._tables: list[BaseTable] = []
        self._saved_tables: dict[str, Table] = {}  # by policy, those that go into saved replay
        self.close()
        goals: list[Any] = []
        self._goals = goals
        config = self.live.config
        for policy in self.plan.policies:
            table = make_table(config, policy, self._rng, self.seeds, goals)
            self._tables.append(table)
            # A round would be stale by the time it was restored, and a data set is simply read again.
            if config.checkpoint.replay and policy.table.wants.replayed and not config.data.offline:
                assert isinstance(table, Table)
                self._saved_tables[policy.name] = table

    def close(self) -> None:
        for goals in self._goals:
            goals.close()

    def _follow_config(self) -> None:
        config = self.live.config
        self._stage_end = config.env.present_stage.until.env_steps or math.inf  # in env steps
        for table, policy in zip(self._tables, self.plan.policies, strict=True):
            table.beta = config.entry(policy.name).replay.beta
        for goals in self._goals:
            goals.follow(config.env)

    # Peers, and their channels.

    def joined(self, peer: Address) -> None:
        if peer.role == "collector":
            for group in range(self.plan.groups):
                self._open_channel(peer, group, self.plan.channel(peer.number, group))
        self._changed = True

    def left(self, peer: Address) -> None:
        if peer.role == "learner":
            self._learner = None
        for key, channel in list(self._channels.items()):
            if channel.group.address == peer:
                self._close_channel(key)
        self._changed = True

    @handles(ChannelOpened)
    def _on_channel_opened(self, gateway: Address, message: ChannelOpened) -> None:
        self._open_channel(gateway, message.group, message.channel)

    @handles(ChannelClosed)
    def _on_channel_closed(self, gateway: Address, message: ChannelClosed) -> None:
        self._close_channel((gateway.name, message.group))

    def _open_channel(self, peer: Address, group: int, channel: int) -> None:
        self._channels[peer.name, group] = _Channel(
            group=self._pacer.add(peer, group, channel),
            slots=self.shared.fragments(channel),
            tails=[no_tails(policy.stored_lanes) for policy in self.plan.policies],
        )
        self._changed = True

    def _close_channel(self, key: tuple[str, int]) -> None:
        channel = self._channels.pop(key)
        self._pacer.remove(channel.group)
        self._truncate_episodes(channel)
        self._changed = True

    def _truncate_episodes(self, channel: _Channel) -> None:
        """Ends the channel's unfinished episodes, so that no later step is joined to them."""
        for table, tails in zip(self._tables, channel.tails, strict=True):
            table.close(tails)
            tails[:] = no_tails(len(tails))

    # Fragments in, and grants and batches out.

    @handles(Ready)
    def _on_ready(self, learner: Address, message: Ready) -> None:
        self._learner = learner
        self._weights_published = True
        self._pacer.write_off_batches()
        self._changed = True
        for table, draws, version in zip(self._tables, self._draws, message.versions, strict=True):
            table.switch_learner(version)
            draws.clear()

    @handles(Fragment)
    def _on_fragment(self, collector: Address, fragment: Fragment) -> None:
        channel = self._channels[collector.name, fragment.group]
        self._pacer.answered(channel.group, fragment.slot)
        if fragment.sequence != channel.next_sequence:
            self._truncate_episodes(channel)  # segments are never joined across a gap
        channel.next_sequence = fragment.sequence + 1
        parts = zip(self._tables, channel.slots[fragment.slot], fragment.rows, channel.tails, strict=True)
        for table, slot, rows, tails in parts:
            table.insert(columns.first(slot, rows), tails)
        self.counters.agent_steps += fragment.agent_steps
        self.counters.env_steps += fragment.env_steps
        self._changed = True
        self.has_worked = True

    @handles(Trained)
    def _on_trained(self, learner: Address, message: Trained) -> None:
        table = self._tables[message.policy]
        draw = self._draws[message.policy].pop(message.slot)
        batch = columns.first(self._batch_slots[message.policy][message.slot], draw.rows)
        table.trained(draw, table.spec.wants.priorities(batch))
        self.has_worked = True
        self._changed = True

    @handles(Reloaded)
    def _on_reloaded(self, learner: Address, message: Reloaded) -> None:
        self._tables[message.policy].version += 1
        self._changed = True

    @handles(SetBudget)
    def _on_set_budget(self, supervisor: Address, message: SetBudget) -> None:
        self._pacer.allow(message.env_steps)
        self._budget_number = message.number
        self._paused = False
        self._changed = True

    @property
    def runnable(self) -> bool:
        return self._changed and self._weights_published

    @property
    def waiting_on(self) -> str | None:
        return "learner to train" if any(self._draws) or not self._learner else "collectors for steps"

    def work(self) -> None:
        self._changed = False
        if self.live.refresh():
            self._follow_config()
        if self.counters.env_steps >= self._stage_end:
            self._stage_end = math.inf
            self.port.send(SUPERVISOR, StageEnded(self.live.config.env.stage))

        pacer = self._pacer
        # Grants go first, since sampling takes longer. Sampling may then make room for more.
        self._send_grants()
        if self._learner:
            self._send_batches(self._learner)
            self._send_grants()
        if self._budget_reached or pacer.promised or pacer.budget() > 0:
            return
        if not any(table.training_owed for table in self._tables):
            self._report_end_of_budget()

    def _send_grants(self) -> None:
        for address, grant in self._pacer.grants():
            for table in self._tables:
                table.let_go()  # The grant may name a slot that a table still reads.
            self.port.send(address, grant)

    def _send_batches(self, learner: Address) -> None:
        """Fills each free batch slot whose table has something to serve, and hands it to the learner."""
        for policy, table in enumerate(self._tables):
            draws = self._draws[policy]
            for slot, out in enumerate(self._batch_slots[policy]):
                if slot in draws:
                    continue
                batches, env_steps = self._pacer.batches(table)
                if batches:
                    draw = table.sample(batches, env_steps, out)
                    draws[slot] = draw
                    self.port.send(learner, Batch(policy, slot, draw.rows, batches, env_steps))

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
                saving.restore(self._saved_tables, self._rng, path)
            elif self.counters.env_steps:
                # After a failure, the user has just been told of a loss.
                tell = log.warning if self.port.address.incarnation else self.notify
                tell(f"checkpoint.replay is true, but there is no saved replay at {path}; it starts empty")
        except (CheckpointError, OSError) as error:
            self.notify(f"{error}; replay starts empty")
            self._make_tables()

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
            self.port.offload(saving.prepare(self._saved_tables, self._rng, folder.replay), done)

    # Reports.

    def gauges(self) -> Mapping[str, float]:
        gauges: dict[str, float] = {}
        for table, policy in zip(self._tables, self.plan.policies, strict=True):
            values = {"size": table.size, "lag": table.lag, **table.dropped}
            gauges |= {self.plan.metric("replay", policy, name): value for name, value in values.items()}
        self._warn_if_costly()
        return gauges

    def _warn_if_costly(self) -> None:
        """Suggests `checkpoint.replay`, once, when the steps held would take long to collect again."""
        if self._warned_of_cost or self.plan.config.checkpoint.replay or self.plan.config.data.offline:
            return
        seconds = time.monotonic() - self._start_time
        share_held = max(table.size / max(table.counts.inserted, 1) for table in self._tables)
        if seconds * share_held > _COSTLY_SECONDS:
            self._warned_of_cost = True
            self.notify(
                "replay now holds more than ten minutes of collecting, which a crash or a resume would"
                " lose; checkpoint.replay=true saves it"
            )
