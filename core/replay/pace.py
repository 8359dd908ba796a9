"""Counts one policy's steps in and out of its tables, and so says which side must wait.

A run has a table for the policy on each of its shards. To the limiter they are all one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from repertory.core.replay.limiters import Ratio, TableCounts, Turns
from repertory.core.replay.spec import TableSpec

# A shard's part of a batch is a whole number of slices, of which an even part has so many. Each other size
# of part needs a program of its own, which costs a trace.
_SLICES = 4


class Stock(NamedTuple):
    """What one table holds.

    Attributes:
        size: The number of its live steps.
        mass: The sum of their priorities. With any other sampler than `prioritized`, each step's is 1.
        peak: The highest of their priorities.
    """

    size: int = 0
    mass: float = 0
    peak: float = 0


class Pace:
    """The pace of one policy's collecting and training. It knows the tables only by their `stocks`.

    It cannot deadlock, since collectors are held back only while a batch can be served or is trained on.

    Attributes:
        counts: What the limiter decides by.
        stocks: What each shard's table holds, which the owner keeps up to date.
    """

    def __init__(self, spec: TableSpec) -> None:
        self.spec = spec
        self.counts = TableCounts()
        self.stocks = [Stock()]
        self._batch_steps = spec.wants.steps

    @property
    def size(self) -> int:
        """The number of live steps in all the tables."""
        return sum(stock.size for stock in self.stocks)

    # The collectors' side.

    def admits(self, promised: int, wanted: int) -> int:
        """Returns how many of `wanted` steps may be collected now, beyond those already `promised`."""
        if room := self.spec.limiter.inserts(self.counts, self.size, promised, wanted):
            return room
        if promised or self.counts.untrained or self.servable():
            return 0
        return wanted  # Nothing else can happen, so waiting would be a deadlock.

    def inserted(self, steps: int, episodes: int) -> None:
        """Counts a fragment with so many steps, in which so many episodes ended."""
        limiter = self.spec.limiter
        if isinstance(limiter, Turns) and self.counts.inserted >= limiter.warmup:
            self.counts.episodes += episodes
        self.counts.inserted += steps

    # The learner's side.

    @property
    def training_owed(self) -> bool:
        """Whether training has yet to catch up with what was inserted.

        Without a ratio there is no amount to catch up with, so nothing is owed.
        """
        unlimited = isinstance(self.spec.limiter, Ratio) and self.spec.limiter.ratio is None
        return not unlimited and bool(self.counts.untrained or self.servable())

    def due(self) -> int:
        """Returns how many batches the limiter allows in the next message to the learner."""
        return max(int(min(self.spec.limiter.samples(self.counts) / self._batch_steps, self.spec.batches)), 0)

    def servable(self) -> int:
        """Returns how many of the batches that are due the tables could give."""
        batches = self.due()
        if not self.spec.settings.max_reuse:
            return batches if batches and self.size else 0
        batches = min(batches, self.size // self._batch_steps)
        while batches and sum(self._limits(batches)) < self._batch_steps:
            batches -= 1
        return batches

    def _limits(self, batches: int) -> list[int]:
        """Returns the most steps that each table is sure to have for each of so many batches."""
        unit = self.spec.unit
        return [stock.size // batches // unit * unit for stock in self.stocks]

    def parts(self, batches: int, rng: np.random.Generator) -> list[int]:
        """Returns how many steps each table is to draw, for each of so many servable batches.

        On average, a table's part is in proportion to its mass. So each step is drawn as often as it would
        be from one table of them all.
        """
        unit = self.spec.unit
        masses = [stock.mass for stock in self.stocks]
        parts = [unit * each for each in _apportioned(self._batch_steps // unit, masses, rng.random())]
        if self.spec.settings.max_reuse:  # A table can run out, and those with the most left make up for it.
            limits = self._limits(batches)
            parts = [min(pair) for pair in zip(parts, limits, strict=True)]
            for shard in sorted(range(len(parts)), key=lambda shard: parts[shard] - limits[shard]):
                parts[shard] += min(self._batch_steps - sum(parts), limits[shard] - parts[shard])
        return parts

    def drawn(self, batches: int) -> None:
        """Counts batches that are on their way to the learner."""
        self.counts.sampled += batches * self._batch_steps
        self.counts.untrained += batches * self._batch_steps

    def trained(self, batches: int) -> None:
        """Counts batches that the learner has answered."""
        self.counts.untrained -= batches * self._batch_steps


def _apportioned(total: int, masses: Sequence[float], uniform: float) -> list[int]:
    """Divides `total` by the masses, rounding each boundary at random to that of a slice, without bias."""
    slices = min(_SLICES * len(masses), total)
    allowed = np.arange(slices + 1) * total // slices
    sums = np.cumsum([0, *masses])
    exact = sums / sums[-1] * total
    above = np.maximum(np.searchsorted(allowed, exact), 1)
    low, high = allowed[above - 1], allowed[above]
    parts: list[int] = np.diff(np.where(uniform < (exact - low) / (high - low), high, low)).tolist()
    return parts
