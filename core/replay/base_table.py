"""What every kind of table does: it counts steps in and out, and so says which side must wait."""

import collections
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from repertory.core.data.columns import Array, Columns
from repertory.core.data.fragments import lineage_start
from repertory.core.replay.limiters import Ratio, TableCounts, Turns
from repertory.core.replay.spec import TableSpec
from repertory.native import STEP, TERMINATED, TRUNCATED


class Draw(NamedTuple):
    """What one call of `sample` drew, which is handed back to `trained`."""

    rows: int  # the number of rows that were written for the learner
    batches: int
    keys: Array | None = None  # int64: the drawn steps' keys in a ring, which outlast their rows


class BaseTable(ABC):
    """Takes one policy's fragments from collectors, and serves its batches to the learner.

    A step is *live* while it may be drawn. A table cannot deadlock, since it holds collectors back only while
    a batch can be served or is being trained on.

    Attributes:
        counts: What the limiter decides by.
        version: The version of the learner's weights, which rises by one for each batch trained on.
        beta: The schedule of the importance weights' exponent, which a live run may replace.
        dropped: The numbers of `stale` steps and of `late_priorities` that were discarded.
        lag: The mean age of the steps in the last fragment, in versions.
    """

    def __init__(self, spec: TableSpec) -> None:
        self.spec = spec
        self.counts = TableCounts()
        self.version = 0
        self.beta = spec.settings.beta
        self.dropped: collections.Counter[str] = collections.Counter()
        self.lag = 0.0
        self._batch_steps = spec.wants.steps

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of live steps."""

    # The collectors' side.

    def admits(self, promised: int, wanted: int) -> int:
        """Returns how many of `wanted` steps may be collected now, beyond those already `promised`."""
        if room := self.spec.limiter.inserts(self.counts, self.size, promised, wanted):
            return room
        if promised or self.counts.untrained or self.servable():
            return 0
        return wanted  # Nothing else can happen, so waiting would be a deadlock.

    def insert(self, fragment: Columns, tails: Array) -> int:
        """Takes a fragment, and returns its number of steps. Its arrays must not change until `let_go`.

        `tails` says where each of the sender's lanes left off. It starts as `no_tails`, and is updated here.
        """
        self._store(fragment, tails)
        versions = fragment["version"][fragment["mark"] == STEP]
        if len(versions) and versions.min() >= lineage_start(self.version):
            self.lag = max(float((self.version - versions).mean()), 0)
        limiter = self.spec.limiter
        if isinstance(limiter, Turns) and self.counts.inserted >= limiter.warmup:
            self.counts.episodes += int(np.isin(fragment["mark"], (TERMINATED, TRUNCATED)).sum())
        self.counts.inserted += len(versions)
        return len(versions)

    @abstractmethod
    def _store(self, fragment: Columns, tails: Array) -> None: ...

    @abstractmethod
    def let_go(self) -> None:
        """Stops depending on the arrays of the fragments that were inserted."""

    @abstractmethod
    def close(self, tails: Array) -> None:
        """Ends the lanes of a sender that is gone. Its unfinished episodes are bootstrapped from."""

    # The learner's side.

    @property
    def training_owed(self) -> bool:
        """Whether training has yet to catch up with what was inserted.

        Without a ratio there is no amount to catch up with, so nothing is owed.
        """
        unlimited = isinstance(self.spec.limiter, Ratio) and self.spec.limiter.ratio is None
        return not unlimited and bool(self.counts.untrained or self.servable())

    def servable(self) -> int:
        """Returns how many batches `sample` could give now, first dropping steps too stale for them."""
        settings = self.spec.settings
        batches = int(min(self.spec.limiter.samples(self.counts) / self._batch_steps, self.spec.batches))
        if batches <= 0:
            return 0
        if settings.max_staleness is not None:
            # This is the version that would train on the last of these batches.
            trained_by = self.version + self.counts.untrained // self._batch_steps + batches - 1
            floor = max(trained_by - settings.max_staleness, lineage_start(self.version))
            self.dropped["stale"] += self._drop_older_than(floor)
        if settings.max_reuse:
            return min(batches, self.size // self._batch_steps)
        return batches if self.size else 0

    @abstractmethod
    def _drop_older_than(self, version: int) -> int:
        """Removes the steps of earlier versions, and returns their number."""

    def sample(self, batches: int, env_steps: int, out: Columns) -> Draw:
        """Draws this many batches, and lays them out in `out`. `env_steps` is for the schedule of beta."""
        draw = self._draw(batches, env_steps, out)
        self.counts.sampled += batches * self._batch_steps
        self.counts.untrained += batches * self._batch_steps
        return draw

    @abstractmethod
    def _draw(self, batches: int, env_steps: int, out: Columns) -> Draw: ...

    def trained(self, draw: Draw, priorities: Array | None) -> None:
        """Records that the learner has trained on `draw`, and gives its steps any new priorities."""
        self.counts.untrained -= draw.batches * self._batch_steps
        self.version += draw.batches

    def switch_learner(self, version: int) -> None:
        """Starts serving a new learner, whose weights have this version.

        The batches that the learner before it had not answered are written off.
        """
        self.counts.untrained = 0
        self.version = version
