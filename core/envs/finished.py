"""The episodes that have ended in a group of environments."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from repertory.core.data.columns import Array

# The environment's number, the return, the length, and other measures by name.
Episode: TypeAlias = tuple[int, float, int, dict[str, float]]


def episode_of(row: Array, names: Sequence[str]) -> Episode:
    """Converts a row of a table of episodes. It may lack the last measures."""
    index, total, length, *values = row.tolist()
    measures = {name: value for name, value in zip(names, values, strict=False) if math.isfinite(value)}
    return int(index), total, int(length), measures


class Finished:
    """Episodes that were reported one by one, or as tables, in which there is no object for each.

    A table is float64, with a row for each episode: its environment, its return, its length, and then other
    measures. A measure that an episode lacks is NaN.

    Attributes:
        singles: The episodes that were reported by themselves. Append to it.
    """

    def __init__(self) -> None:
        self.singles: list[Episode] = []
        self._tables: dict[tuple[str, ...], list[Array]] = {}

    def tables(self, names: Sequence[str]) -> list[Array]:
        """Returns the list to which to append the tables whose other measures have these names."""
        return self._tables.setdefault(tuple(names), [])

    def __iter__(self) -> Iterator[Episode]:
        for names, tables in self._tables.items():
            for table in tables:
                yield from (episode_of(row, names) for row in table)
        yield from self.singles

    def __bool__(self) -> bool:
        return bool(self.singles) or any(self._tables.values())

    def clear(self) -> None:
        self.singles.clear()
        for tables in self._tables.values():
            tables.clear()

    def means(self) -> dict[str, tuple[float, int]]:
        """Returns the mean of `return`, `length` and each other measure, with the episodes that have it."""
        sums: dict[str, float] = collections.defaultdict(float)
        counts: collections.Counter[str] = collections.Counter()
        for _, total, length, measures in self.singles:
            for name, value in (("return", total), ("length", length), *measures.items()):
                sums[name] += value
                counts[name] += 1
        for names, tables in self._tables.items():
            if tables:
                columns = np.concatenate(tables)[:, 1:]
                known = np.isfinite(columns)
                totals = zip(columns.sum(0, where=known).tolist(), known.sum(0).tolist(), strict=True)
                for name, (total, count) in zip(("return", "length", *names), totals, strict=True):
                    sums[name] += total
                    counts[name] += count
        return {name: (sums[name] / count, count) for name, count in counts.items() if count}
