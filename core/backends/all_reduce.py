"""Lets several learners make each update together: each computes some rows, and they add up the results.

Every learner sees a batch of the full size, and so runs the very same `Algorithm.update`. With several
shards, the column `SHARD` says whose each row is, and only that shard has the row's real observation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from repertory.core.backends.collectives import Connection
from repertory.core.data.columns import Array

SHARD = "from shard"  # a column, int16, which stays on the CPU whatever the device


class Part(NamedTuple):
    """The rows of a step that one learner computes, and their weight in the mean over the whole step."""

    rows: range | Array
    weight: float


class AllReduce:
    """One learner's place among those that train together at present. It starts alone.

    Args:
        local_rank: This learner's number among those of its own machine.
        local_size: How many learners each machine has.

    Attributes:
        connection: What joins it to the others, unless it is alone.
        share: The share of the present batch's rows that are from this learner's shard.
    """

    def __init__(self, local_rank: int, local_size: int) -> None:
        self.local_rank = local_rank
        self.local_size = local_size
        self.connection: Connection | None = None
        self.share = 1.0

    @property
    def shard(self) -> int:
        """The place of this learner's shard among those that train together."""
        return self.connection.rank // self.local_size if self.connection else 0

    @property
    def shards(self) -> int:
        """How many shards train together."""
        return self.connection.size // self.local_size if self.connection else 1

    def part(self, rows: range | Array, shards: Array | None, unit: int) -> Part:
        """Returns this learner's part of a step, which may have no rows.

        Args:
            rows: The numbers of the step's rows.
            shards: The whole column `SHARD`, if there are several shards.
            unit: The number of rows that must stay together, as those of a sequence must.
        """
        ours = rows
        if shards is not None:
            numbers = np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows
            ours = numbers[shards[numbers] == self.shard]
        units = -(-len(ours) // unit)
        first, last = (units * rank // self.local_size for rank in (self.local_rank, self.local_rank + 1))
        ours = ours[first * unit : last * unit]
        if len(ours) and not isinstance(ours, range) and (np.diff(ours) == 1).all():
            ours = range(ours[0], ours[-1] + 1)
        return Part(ours, len(ours) / len(rows))

    def add_up(self, values: Any) -> None:
        """Replaces the values of an array or a tensor by their sum over all the learners."""
        assert self.connection
        self.connection.add_up(values)

    def add_up_by_shard(self, values: Array) -> None:
        """Replaces values that all the learners of a shard have alike by their sum over the shards."""
        self.start_adding_by_shard(values)()

    def start_adding_by_shard(self, values: Array) -> Callable[[], None]:
        """Begins an `add_up_by_shard`, and returns a function that waits for its end."""
        assert self.connection
        if self.local_rank:
            values.fill(0)
        return self.connection.start_adding(values)


def dealt(order: Array, shards: Array, size: int) -> Array:
    """Rearranges a shuffled `order`, so that every run of `size` has an even part of each shard's entries.

    The shards then have the same work in every step. Within a run, each shard's entries lie together.

    Args:
        order: A permutation of the places in `shards`.
        shards: The shard of each.
        size: The number of entries in one step.
    """
    shards = shards[order]
    progress = np.empty(len(order))  # how far through its own shard's entries each one is
    for shard in np.unique(shards):
        own = shards == shard
        count = np.count_nonzero(own)
        progress[own] = (np.arange(count) + 0.5) / count
    evenly = np.argsort(progress, kind="stable")
    return order[evenly[np.lexsort((shards[evenly], np.arange(len(order)) // size))]]
