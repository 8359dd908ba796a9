"""Puts the shards' parts of a batch together, so that every learner can run the same update on the whole.

Observations and recurrent states stay on their shard. The other columns, which are a few numbers a row, are
exchanged. So whatever an algorithm works out from rewards or marks is the same everywhere, and is what one
learner would work out.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from repertory.actors.protocol.training import Batch
from repertory.core.backends.all_reduce import SHARD, AllReduce
from repertory.core.data import columns
from repertory.core.data.columns import Array, Columns, Field, Fields
from repertory.core.replay.batches import Sequences
from repertory.core.replay.interface import BatchSpec, resized


class WholeBatch(NamedTuple):
    """The rows of all shards, batch by batch, and within each batch shard by shard.

    Attributes:
        columns: They include `SHARD`, and not `priority`. In another shard's row, the columns that are not
            exchanged repeat one of this shard's rows, so that no code meets an impossible observation.
        ours: The place of each of this shard's own rows.
    """

    columns: Columns
    ours: Array


class Exchange:
    """One learner's exchange of a batch's parts with the other shards, which begins when it is made.

    Args:
        all_reduce: What joins this learner to the others.
        message: Says how the batch is divided.
        part: This shard's rows.
        wants: The layout of the batch.
        fields: The fields of its rows.
        memory: The names of the columns that hold recurrent states.
    """

    def __init__(
        self,
        all_reduce: AllReduce,
        message: Batch,
        part: Columns,
        wants: BatchSpec,
        fields: Fields,
        memory: Collection[str],
    ) -> None:
        self._all_reduce, self._message, self._part, self._wants = all_reduce, message, part, wants
        self._staying = {
            name: field for name, field in fields.items() if field.role == "observation" or name in memory
        }
        exchanged = {
            name: field for name, field in fields.items() if name not in (*self._staying, "priority")
        }
        header = {"rows": Field("int64"), "scales": Field("float64", (message.batches,))}
        most_rows = [resized(wants, steps).rows(message.batches) if steps else 0 for steps in message.parts]
        self._starts = starts = np.cumsum([0, *most_rows])

        # Each shard fills its own places and leaves zeros in the rest, so a sum of integers loses no bit.
        shard, header_bytes = all_reduce.shard, columns.nbytes(header, all_reduce.shards)
        raw = np.zeros(header_bytes + columns.nbytes(exchanged, starts[-1]), np.uint8)
        self._by_shard = columns.view(header, all_reduce.shards, raw)
        self._rows = columns.view(exchanged, starts[-1], raw[header_bytes:])
        self._by_shard["rows"][shard] = message.rows
        self._by_shard["scales"][shard] = message.scales or 0
        for name, column in self._rows.items():
            column[starts[shard] : starts[shard] + message.rows] = part[name]
        self._wait = all_reduce.start_adding_by_shard(raw.view(np.int32))

    def whole_batch(self) -> WholeBatch | None:
        """Waits for the other shards. Returns the batch, or None if some table no longer had its part."""
        self._wait()
        batches, counts = self._message.batches, self._by_shard["rows"]
        if any(steps and not count for steps, count in zip(self._message.parts, counts, strict=True)):
            return None
        runs = 1 if (counts % batches).any() else batches  # Batches of unequal lengths cannot be told apart.
        places = (np.arange(start, start + count) for start, count in zip(self._starts, counts, strict=False))
        sources = np.hstack([each.reshape(runs, len(each) // runs) for each in places]).ravel()
        owners = np.repeat(np.arange(len(counts), dtype=np.int16), counts // runs)
        whole = {name: column.take(sources, 0) for name, column in self._rows.items()}
        whole[SHARD] = np.tile(owners, runs)
        if "weight" in whole and runs == batches:
            _reweigh(whole["weight"].reshape(batches, -1), owners, self._by_shard["scales"], self._wants)

        ours = np.flatnonzero(whole[SHARD] == self._all_reduce.shard)
        self._all_reduce.share = len(ours) / len(sources)
        if not len(ours):
            return WholeBatch(whole | columns.allocate(self._staying, len(sources)), ours)
        repeated = np.arange(len(sources)) % len(ours)
        repeated[ours] = np.arange(len(ours))
        return WholeBatch(whole | {name: self._part[name].take(repeated, 0) for name in self._staying}, ours)


def _reweigh(weights: Array, owners: Array, scales: Array, wants: BatchSpec) -> None:
    """Turns weights that each table scaled for its own part into those of one table.

    Args:
        weights: [batches, rows], which is changed.
        owners: [rows], the shard of each.
        scales: [shards, batches], the largest weight of each part before it was scaled to 1, or else 0.
        wants: The layout of the batch.
    """
    if scales.any():
        weights *= (scales / scales.max(0)).T[:, owners]
    if isinstance(wants, Sequences):  # These also make up for the share of the rows that is not trained on.
        trained = weights > 0
        for shard in np.unique(owners):
            own = owners == shard
            weights[:, own] *= trained[:, own].mean(1, keepdims=True) / trained.mean(1, keepdims=True)
