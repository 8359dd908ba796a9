"""The steps themselves: columns in a ring, whose rows `native.ring` links into episodes."""

import numpy as np

from core import columns
from core.columns import Array, Columns, Fields
from native.ring import Ring
from native.rows import scatter


class Store:
    def __init__(self, fields: Fields, rows: int, window: int) -> None:
        self.ring = Ring(rows, window)
        size = columns.nbytes(fields, rows)
        # Filled, to claim the memory now: a run that cannot have it should fail at its start.
        memory = np.full(size + 64, 0, np.uint8)
        self.columns = columns.view(fields, rows, memory[-memory.ctypes.data % 64 :])  # on a cache line

    def append(self, fragment: Columns, tails: Array) -> tuple[Array, Array]:
        """Returns the rows whose live step was overwritten, and the rows that went live."""
        places, evicted, woken = self.ring.append(fragment["mark"], fragment["lane"], tails)
        for name, column in self.columns.items():
            scatter(fragment[name], places, column)
        return evicted, woken


def no_tails(lanes: int) -> Array:
    """The state of a sender's lanes, before its first fragment."""
    return np.full(lanes, -1, np.int64)
