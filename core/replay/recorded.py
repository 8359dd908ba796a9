"""The tables that hold a data set: alone in an offline run, or beside the run's own steps."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from repertory.core.data import columns
from repertory.core.data.columns import Array, Columns
from repertory.core.replay.base_table import Draw
from repertory.core.replay.interface import resized
from repertory.core.replay.spec import TableSpec
from repertory.core.replay.store import no_tails
from repertory.core.replay.table import Relabel, Table
from repertory.native import CUT, STEP

_PIECE_ROWS = 1024  # that are stored at a time


class RecordedTable(Table):
    """A table that fills itself from a data set, and never waits.

    If the data set does not fit, it is streamed: the ring holds the episodes that were read last, and moves
    on as batches are drawn. Each pass takes all the episodes, in a new random order.

    Args:
        episodes: The number of episodes in the data set.
        read: Yields the episodes that have some numbers, each as a fragment of one lane.
    """

    def __init__(
        self,
        spec: TableSpec,
        rng: np.random.Generator,
        relabel: Relabel | None,
        episodes: int,
        read: Callable[[Iterable[int]], Iterator[Columns]],
    ) -> None:
        super().__init__(spec, rng, relabel)
        self._tails = no_tails(1)
        self._rng, self._episodes, self._read = rng, episodes, read
        self._stream = self._next_pass()
        self._owed = 0.0  # the steps that are to be read before the next draw
        self.streamed = False
        for piece in self._stream:
            self.insert(piece, self._tails)
            if self._ring.head > spec.rows:
                self.streamed = True
                break

    def _next_pass(self) -> Iterator[Columns]:
        return _pieces(self._read(self._rng.permutation(self._episodes).tolist()), self.spec.rows)

    def _draw(self, batches: int, env_steps: int, out: Columns, part: int | None) -> Draw:
        if self.streamed:
            self._owed += batches * self._drawn.steps * self._drawn.span / self.spec.reuse
        while self._owed > 0:
            if piece := next(self._stream, None):
                self._owed -= self.insert(piece, self._tails)[0]
            else:
                self._stream = self._next_pass()
        return super()._draw(batches, env_steps, out, part)


def _pieces(fragments: Iterator[Columns], capacity: int) -> Iterator[Columns]:
    """Cuts fragments into pieces that take a small part of a ring."""
    length = max(min(_PIECE_ROWS, capacity // 4), 2)
    for fragment in fragments:
        start = 0
        while start < len(fragment["mark"]):
            piece = {name: column[start : start + length] for name, column in fragment.items()}
            start += length
            if piece["mark"][-1] == STEP:  # The next piece begins with this row again.
                piece["mark"] = np.append(piece["mark"][:-1], np.int8(CUT))
                start -= 1
            yield piece


class MixedTable(Table):
    """A table of the run's own steps, which ends each batch with steps from the table `recorded`.

    Each table has its own sampler and priorities. The limiter counts whole batches, so the pace of updates is
    the same as without the data set.
    """

    def __init__(
        self, spec: TableSpec, rng: np.random.Generator, relabel: Relabel | None, recorded: RecordedTable
    ) -> None:
        super().__init__(spec, rng, relabel)
        self._recorded = recorded
        self._drawn = resized(spec.wants, spec.wants.steps - recorded.spec.wants.steps)
        fields = spec.wants.fields(spec.step)
        self._parts = [
            columns.allocate(fields, wants.rows(spec.batches)) for wants in (self._drawn, recorded.spec.wants)
        ]

    def _draw(self, batches: int, env_steps: int, out: Columns, part: int | None) -> Draw:
        assert part is None
        own = super()._draw(batches, env_steps, self._parts[0], None)
        self._recorded.beta, self._recorded.version = self.beta, self.version
        recorded = self._recorded._draw(batches, env_steps, self._parts[1], None)
        rows = own.rows + recorded.rows
        for name, column in out.items():
            parts = [each[name][: draw.rows] for each, draw in zip(self._parts, (own, recorded), strict=True)]
            by_batch = [each.reshape(batches, -1) for each in (column[:rows], *parts)]
            np.concatenate(by_batch[1:], 1, out=by_batch[0])
        assert own.keys is not None and recorded.keys is not None
        return Draw(
            rows, batches, np.hstack([each.reshape(batches, -1) for each in (own.keys, recorded.keys)])
        )

    def _prioritize(self, keys: Array, priorities: Array) -> None:
        own = np.arange(self.spec.wants.steps) < self._drawn.steps
        priorities = priorities.reshape(keys.shape)
        super()._prioritize(keys[:, own].ravel(), priorities[:, own].ravel())
        self._recorded._prioritize(keys[:, ~own].ravel(), priorities[:, ~own].ravel())
