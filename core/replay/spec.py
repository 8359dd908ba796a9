"""Works out a table's size and limiter from the config, and refuses settings that could never be met."""

import dataclasses
import functools
import math
from dataclasses import dataclass

from repertory.core.data import columns
from repertory.core.data.columns import Fields
from repertory.core.errors import ConfigError
from repertory.core.replay.batches import Rounds
from repertory.core.replay.interface import BatchSpec, resized
from repertory.core.replay.limiters import Backlog, Limiter, Queue, Ratio, Turns
from repertory.core.replay.store import store_nbytes
from repertory.core.settings.data import DataSettings
from repertory.core.settings.replay import ReplaySettings

# A message to the learner carries several batches, since it costs more than a small update. But priorities
# and the acting weights are only as fresh as the last message, so these limits keep it from carrying many.
_MESSAGE_BATCHES = 64
_MESSAGE_ROWS = 4096
_MESSAGE_BYTES = 8 << 20

_BACKLOG = 4  # gradients that may wait to be applied
_BOOKKEEPING_BYTES = 20  # for each row: its links, mark, priority and count of uses


@dataclass(frozen=True)
class TableSpec:
    """Everything that a `Table` is built from.

    Attributes:
        step: The fields of a stored step.
        wants: The layout of the batches.
        settings: The `replay` section. For rounds and gradients, it is the queue that they need instead.
        limiter: The rule for which side waits.
        rows: The number of rows in the store, which holds closing rows as well as steps.
        batches: The most batches in one message to the learner.
        stacked: The columns that are stacks of frames, of which each frame is kept once.
        reuse: For a table of a data set, the steps that are drawn for each that is read while it streams.
        recorded: The table of a data set that gives a share of each batch, if there is one.
        unit: The number of steps that must come from one shard together.
    """

    step: Fields
    wants: BatchSpec
    settings: ReplaySettings
    limiter: Limiter
    rows: int
    batches: int
    stacked: tuple[str, ...] = ()
    reuse: float = math.inf
    recorded: "TableSpec | None" = None
    unit: int = 1

    @property
    def ringless(self) -> bool:
        """Whether it serves plain `Rounds`, which need no store. A user's subclass may read one."""
        return type(self.wants) is Rounds

    @property
    def nbytes(self) -> int:
        """The memory that the table takes."""
        if self.ringless:  # At worst, it has copies of all its steps, and each has a closing row.
            return columns.nbytes(self.step, self.rows // 2)
        own = store_nbytes(self.step, self.rows, self.stacked) + _BOOKKEEPING_BYTES * self.rows
        return own + (self.recorded.nbytes if self.recorded else 0)


def table_spec(
    step: Fields,
    wants: BatchSpec,
    settings: ReplaySettings,
    *,
    lanes: int,
    fragment: int,
    senders: int,
    attached_groups: int = 0,
    held: int = 0,
    stacked: tuple[str, ...] = (),
    key: str = "replay",
    shards: int = 1,
) -> TableSpec:
    """Sizes one policy's table, and chooses its limiter.

    Args:
        step: The fields of a stored step.
        wants: The layout of the batches.
        settings: The `replay` section.
        lanes: The number of lanes in each group of environments.
        fragment: The number of steps of each lane that a group sends at a time.
        senders: The number of the run's own groups.
        attached_groups: The most groups of attached collectors that may send as well.
        held: The most earlier steps that a lane may hold back, so as to send a whole episode.
        stacked: The columns that are stacks of frames.
        key: The config key of `settings`, for errors.
        shards: The number of tables among which `replay.capacity` is divided.

    Raises:
        ConfigError: The settings could never be met.
    """
    all_senders = senders + attached_groups
    settings = wants.table(settings)
    if wants.writer:
        # Each gradient takes two rows, and two gradients from every sender may be on their way.
        rows = 2 * (_BACKLOG + 2 * all_senders + 1)
        backlog = Backlog(warmup=0, length=_BACKLOG)
        return TableSpec(step, wants, settings, backlog, rows, batches=_BACKLOG)

    batches = 1
    capacity = -(-settings.capacity // shards)
    if wants.replayed:
        _check_capacity(
            wants, settings, lanes=lanes, fragment=fragment, senders=max(senders, 1), key=key, shards=shards
        )
        _check_ratio(wants, settings, lanes=lanes, fragment=fragment, key=key)
        batches = _batches_in_a_message(step, wants, settings)

    if turns := settings.turns:
        limiter: Limiter = Turns(
            settings.warmup,
            collect=turns.samples or turns.episodes or 0,
            in_episodes=turns.samples is None,
            train=turns.updates * wants.steps,
        )
        return TableSpec(step, wants, settings, limiter, capacity, batches, stacked)

    ratio = _draws_per_insert(wants, settings)
    if settings.sampler == "fifo" and ratio is None:
        # A queue must overwrite nothing. Closing rows can double its steps, and `Ring` joins a
        # segment onto a row as far back as half the ring.
        rows = 4 * (settings.capacity + lanes * all_senders * (wants.window + 1 + held))
        return TableSpec(step, wants, settings, Queue(settings.warmup, settings.capacity), rows, batches)

    if settings.tolerance == "auto":
        # Two grants for every sender and two messages for the learner keep them all busy at once.
        grant = lanes * fragment
        tolerance = 2 * senders * grant + math.ceil(2 * batches * wants.steps / (ratio or math.inf))
        limiter = Ratio(settings.warmup, ratio, tolerance, per_attached_group=2 * grant)
    else:
        limiter = Ratio(settings.warmup, ratio, settings.tolerance)
    return TableSpec(step, wants, settings, limiter, capacity, batches, stacked)


def recorded_spec(
    step: Fields, wants: BatchSpec, settings: ReplaySettings, data: DataSettings, *, rows: int, memory: int
) -> TableSpec:
    """Sizes the table of a data set that has so many `rows`, on a machine with so many bytes of `memory`."""
    fitting = memory // 4 // (sum(field.nbytes for field in step.values()) + _BOOKKEEPING_BYTES)
    capacity = max(min(rows, fitting if data.capacity == "auto" else data.capacity), 8 * wants.window)
    sampler = "uniform" if settings.sampler == "fifo" else settings.sampler
    settings = ReplaySettings(sampler=sampler, alpha=settings.alpha, beta=settings.beta, her=settings.her)
    batches = _batches_in_a_message(step, wants, settings)
    return TableSpec(step, wants, settings, Ratio(0, None, 0), capacity, batches, reuse=data.reuse)


def mixed_spec(own: TableSpec, recorded: TableSpec, share: float) -> TableSpec:
    """Returns a table whose batches have this share of recorded steps, and at least one of either kind.

    Raises:
        ConfigError: A batch is drawn as a single step or sequence.
    """
    steps = own.wants.steps
    if steps < 2:
        raise ConfigError("data.share cannot divide a batch of one; raise policy.batch_size", "data.share")
    wants = resized(own.wants, min(max(round(share * steps), 1), steps - 1))
    return dataclasses.replace(own, recorded=dataclasses.replace(recorded, wants=wants))


def _batches_in_a_message(step: Fields, wants: BatchSpec, settings: ReplaySettings) -> int:
    batch_rows = wants.rows(1)
    batch_bytes = columns.nbytes(wants.fields(step), batch_rows)
    limits = [_MESSAGE_BATCHES, _MESSAGE_ROWS // batch_rows, _MESSAGE_BYTES // batch_bytes]
    if settings.max_staleness is not None:  # Steps age by an update for each batch of their message.
        limits.append(settings.max_staleness // 4)
    return max(min(limits), 1)


def _draws_per_insert(wants: BatchSpec, settings: ReplaySettings) -> float | None:
    """Returns the number of draws that each stored step earns, or `None` if there is no fixed ratio."""
    if turns := settings.turns:
        return turns.updates * wants.steps / turns.samples if turns.samples else None
    if settings.samples_per_insert is None:
        return None
    return settings.samples_per_insert / wants.span


def _refusal(settings: ReplaySettings, key: str, name: str, reason: str) -> ConfigError:
    return ConfigError(f"{key}.{name} ({getattr(settings, name)}) {reason}", f"{key}.{name}")


def _check_capacity(
    wants: BatchSpec,
    settings: ReplaySettings,
    *,
    lanes: int,
    fragment: int,
    senders: int,
    key: str,
    shards: int,
) -> None:
    """Refuses a table that is too small for its warm-up, a fragment, its lanes' windows or a batch."""
    refuse = functools.partial(_refusal, settings, key)
    if settings.warmup > settings.capacity:
        raise refuse("warmup", f"exceeds {key}.capacity ({settings.capacity})")
    on_each = f" on each of {shards} hosts" if shards > 1 else ""
    if settings.capacity < shards * lanes * fragment:
        raise refuse("capacity", f"is less than one fragment{on_each}: {lanes} lanes of {fragment} steps")
    least = 2 * shards * lanes * senders * (wants.window + fragment)
    if wants.window > fragment and settings.capacity < least:
        raise refuse("capacity", f"cannot keep {wants.window} steps of every lane; it needs {least}")
    least = 2 * (wants.steps + lanes * senders * wants.window) if settings.max_reuse else wants.steps
    if settings.capacity < shards * least:
        raise refuse(
            "capacity", f"cannot supply a batch of {wants.steps}{on_each}; it needs {shards * least}"
        )


def _check_ratio(wants: BatchSpec, settings: ReplaySettings, *, lanes: int, fragment: int, key: str) -> None:
    """Refuses a ratio of draws to inserts that the removers or the tolerance would never let be met."""
    refuse = functools.partial(_refusal, settings, key)
    ratio = _draws_per_insert(wants, settings)
    if ratio is None:
        return
    if not (settings.turns or 1e-18 <= ratio <= 1e18):  # Beyond these, the counts would overflow.
        raise refuse("samples_per_insert", "is too extreme to count by; null lets both sides run freely")
    if settings.max_reuse and ratio > settings.max_reuse:
        raise refuse(
            "turns" if settings.turns else "samples_per_insert",
            f"can never be met while {key}.max_reuse is {settings.max_reuse}",
        )
    least = math.ceil(lanes * (fragment + wants.window - 1) * ratio / wants.steps) - 1
    if settings.max_staleness is not None and settings.max_staleness < least:
        raise refuse(
            "max_staleness",
            f"can never be met: one fragment is due {least + 1} updates. Raise it to {least} or more,"
            f" or lower collector.fragment or {key}.samples_per_insert",
        )
    if settings.tolerance != "auto":
        least = lanes * fragment + math.ceil(wants.steps / ratio)
        if settings.tolerance < least:
            raise refuse("tolerance", f"is less than one fragment and one batch: {least} steps")
