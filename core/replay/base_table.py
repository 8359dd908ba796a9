"""What every kind of table does: it takes fragments in, and lays out batches. A `Pace` says when."""

import collections
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from repertory.core.data.columns import Array, Columns
from repertory.core.data.fragments import lineage_start
from repertory.core.replay.limiters import Turns
from repertory.core.replay.pace import Stock
from repertory.core.replay.spec import TableSpec
from repertory.native import STEP, TERMINATED, TRUNCATED


class Draw(NamedTuple):
    """What one call of `sample` drew, which is handed back to `trained`."""

    rows: int  # the number of rows that were written for the learner
    batches: int
    keys: Array | None = None  # int64: the drawn steps' keys in a ring, which outlast their rows
    scales: Array | None = None  # [batches], by which a part's importance weights were divided


class BaseTable(ABC):
    """Takes one policy's fragments from collectors, and serves its batches to the learner.

    A step is *live* while it may be drawn.

    Attributes:
        version: The version of the learner's weights, which rises by one for each batch trained on.
        beta: The schedule of the importance weights' exponent, which a live run may replace.
        dropped: The numbers of `stale` steps and of `late_priorities` that were discarded.
        lag: The mean age of the steps in the last fragment, in versions.
        peak_elsewhere: The highest priority in the policy's tables on other shards.
    """

    def __init__(self, spec: TableSpec) -> None:
        self.spec = spec
        self.version = 0
        self.beta = spec.settings.beta
        self.dropped: collections.Counter[str] = collections.Counter()
        self.lag = 0.0
        self.peak_elsewhere = 0.0
        self._untrained = 0  # the batches that the learner has yet to answer

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of live steps."""

    def stock(self) -> Stock:
        """Returns what the table holds."""
        return Stock(self.size, self.size)

    # The collectors' side.

    def insert(self, fragment: Columns, tails: Array) -> tuple[int, int]:
        """Takes a fragment, whose arrays must not change until `let_go`.

        `tails` says where each of the sender's lanes left off. It starts as `no_tails`, and is updated here.

        Returns:
            Its number of steps, and of episodes that ended if the limiter goes by those.
        """
        self._store(fragment, tails)
        versions = fragment["version"][fragment["mark"] == STEP]
        if len(versions) and versions.min() >= lineage_start(self.version):
            self.lag = max(float((self.version - versions).mean()), 0)
        if isinstance(self.spec.limiter, Turns):
            return len(versions), int(np.isin(fragment["mark"], (TERMINATED, TRUNCATED)).sum())
        return len(versions), 0

    @abstractmethod
    def _store(self, fragment: Columns, tails: Array) -> None: ...

    @abstractmethod
    def let_go(self) -> None:
        """Stops depending on the arrays of the fragments that were inserted."""

    @abstractmethod
    def close(self, tails: Array) -> None:
        """Ends the lanes of a sender that is gone. Its unfinished episodes are bootstrapped from."""

    # The learner's side.

    def drop_stale(self, batches: int) -> None:
        """Removes the steps that would be too stale for the last of the next so many batches."""
        if batches and (most := self.spec.settings.max_staleness) is not None:
            trained_by = self.version + self._untrained + batches - 1
            self.dropped["stale"] += self._drop_older_than(
                max(trained_by - most, lineage_start(self.version))
            )

    @abstractmethod
    def _drop_older_than(self, version: int) -> int:
        """Removes the steps of earlier versions, and returns their number."""

    def sample(self, batches: int, env_steps: int, out: Columns, part: int | None = None) -> Draw:
        """Draws this many batches, and lays them out in `out`.

        Args:
            batches: The number of batches.
            env_steps: The run's count, for the schedule of beta.
            out: The columns to fill.
            part: If other shards draw the rest, the number of steps to draw for each batch. A table that no
                longer has them draws none.
        """
        self._untrained += batches
        needed = batches * part if part and self.spec.settings.max_reuse else 1
        if part == 0 or self.size < needed:
            return Draw(0, batches)
        return self._draw(batches, env_steps, out, part)

    @abstractmethod
    def _draw(self, batches: int, env_steps: int, out: Columns, part: int | None) -> Draw: ...

    def trained(self, draw: Draw, priorities: Array | None) -> None:
        """Records that the learner has trained on `draw`, and gives its steps any new priorities."""
        self._untrained -= draw.batches
        self.version += draw.batches

    def switch_learner(self, version: int) -> None:
        """Starts serving a new learner, whose weights have this version.

        The batches that the learner before it had not answered are written off.
        """
        self._untrained = 0
        self.version = version
