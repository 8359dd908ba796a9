"""Stacks of frames without their repeated frames, as fragments carry them.

Stacks have the shape [rows, depth, ...]. A row has *moved on* from another if it drops that one's oldest
frame and adds one new frame, as most rows do from the row before them. Whether a row has moved on is always
found by comparing the frames, never assumed, so nothing is lost where it has not.

In a fragment, a column of stacks is *packed*. A second column flags the rows that have moved on from the row
above. The column itself holds only the *fresh* frames, end to end from its start: the newest frame of a row
that has moved on, and every frame of any other row.
"""

from collections.abc import Collection

import numpy as np

from repertory.core.data.columns import Array, Columns, Field, Fields
from repertory.native.steps.recorder import MOVED
from repertory.native.steps.rows import scatter


def flag_fields(stacked: Collection[str]) -> Fields:
    """Returns the fields of the flags that go with these packed columns."""
    return {MOVED + name: Field("bool") for name in stacked}


def moved_on(stacks: Array, before: Array) -> Array:
    """Flags the rows of `stacks` that have moved on from the same row of `before`."""
    pairs = zip(stacks, before, strict=True)
    return np.fromiter((new[:-1].tobytes() == old[1:].tobytes() for new, old in pairs), np.bool_)


def fresh(moved: Array, depth: int) -> Array:
    """Flags the fresh frames of stacks, in an array of shape [rows, depth]."""
    is_newest = np.arange(depth) == depth - 1
    result: Array = ~moved[:, None] | is_newest
    return result


def packed_frames(column: Array, moved: Array) -> Array:
    """Returns a view of the fresh frames in a packed column, whose first rows have these flags."""
    depth = column.shape[1]
    count = len(moved) * depth - np.count_nonzero(moved) * (depth - 1)
    return column.reshape(-1, *column.shape[2:])[:count]


def frame_numbers(moved: Array, depth: int) -> Array:
    """Returns which of the fresh frames make up each row's stack, as int64 [rows, depth]."""
    ends = np.cumsum(np.where(moved, 1, depth))  # Each stack is the `depth` frames before its end.
    numbers: Array = ends[:, None] + np.arange(-depth, 0)
    return numbers


def restack(column: Array, moved: Array, places: Array, out: Array) -> None:
    """Rebuilds the stack of each row of a packed column, in the row of `out` that `places` gives.

    A row whose place is -1 is left out.
    """
    depth = column.shape[1]
    frames, out_frames = packed_frames(column, moved), out.reshape(-1, *out.shape[2:])
    targets = np.where(places[:, None] < 0, -1, np.add.outer(places * depth, np.arange(depth)))
    scatter(frames, targets.ravel(), out_frames, frame_numbers(moved, depth).ravel())


def copied(fragment: Columns) -> Columns:
    """Returns a copy of a fragment. Of a packed column, only the memory that holds frames is touched."""
    copy = {name: np.empty_like(column) for name, column in fragment.items()}
    for name, column in fragment.items():
        if (moved := fragment.get(MOVED + name)) is None:
            copy[name][:] = column
        else:
            packed_frames(copy[name], moved)[:] = packed_frames(column, moved)
    return copy


def unpacked(fragment: Columns, but: Collection[str] = ()) -> Columns:
    """Returns a fragment with new arrays of whole stacks for its packed columns, except for those named."""
    result = dict(fragment)
    for name, column in fragment.items():
        if MOVED + name in fragment and name not in but:
            result[name] = np.empty_like(column)
            restack(column, result.pop(MOVED + name), np.arange(len(column)), result[name])
    return result
