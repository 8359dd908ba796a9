"""The steps themselves: columns in a ring, whose rows `native.steps.ring` links into episodes.

A column of stacked frames would hold each frame several times. So its frames go in a ring of their own,
and the column holds their keys.
"""

from collections.abc import Collection

import numpy as np

from repertory.core.data import columns, frame_stacks
from repertory.core.data.columns import Array, Columns, Field, Fields
from repertory.native import STEP
from repertory.native.steps.recorder import MOVED
from repertory.native.steps.ring import Ring
from repertory.native.steps.rows import gather, scatter


class Store:
    """The steps that replay holds, with the ring that says which rows are live and which follows which.

    `BatchSpec.fill` is given one, and reads it through `fields`, `gather` and `windows`.

    Args:
        fields: The fields of a step.
        rows: The number of rows. When they are all written, the oldest is overwritten first.
        window: The number of steps, from a step on, that must have arrived before it is live.
        stacked: The columns that are stacks of frames.
    """

    def __init__(self, fields: Fields, rows: int, window: int, stacked: Collection[str] = ()) -> None:
        self.fields = fields
        """The fields of a step."""
        self.ring = Ring(rows, window)
        row_fields, frame_fields, frame_count = _layout(fields, rows, stacked)
        self.columns = _claimed(row_fields, rows)
        frames = _claimed(frame_fields, frame_count)
        self.frame_rings = {name: FrameRing(ring) for name, ring in frames.items()}

    def append(self, fragment: Columns, tails: Array) -> tuple[Array, Array]:
        """Stores a fragment's rows, and updates its sender's `tails`.

        Returns:
            The rows whose live step was overwritten, and the rows that became live.
        """
        fragment = frame_stacks.unpacked(fragment, but=self.frame_rings)
        if self.frame_rings and len(fragment["mark"]):
            fragment = fragment | self._store_frames(fragment, tails)
        places, evicted, newly_live = self.ring.append(fragment["mark"], fragment["lane"], tails)
        if len(places):
            for name, column in self.columns.items():
                scatter(fragment[name], places, column)
        return evicted, newly_live

    def _store_frames(self, fragment: Columns, tails: Array) -> Columns:
        """Stores a fragment's new frames, and returns its stacked columns as the keys of their frames."""
        # A lane's first row in this fragment should repeat the stored row that closed its last fragment.
        lanes, first_rows = np.unique(fragment["lane"], return_index=True)
        tail_rows = {
            int(row): tail % self.ring.capacity
            for row, tail in zip(first_rows, tails[lanes], strict=True)
            if tail >= 0
        }
        continues = np.append(False, fragment["mark"][:-1] == STEP)
        keys = {}
        for name, frame_ring in self.frame_rings.items():
            known = {row: self.columns[name][tail_row] for row, tail_row in tail_rows.items()}
            column, moved = fragment[name], fragment[MOVED + name]
            frames = frame_stacks.packed_frames(column, moved)
            if (moved & ~continues).any():  # A segment that shared another's frames could outlast them.
                stacks = frames[frame_stacks.frame_numbers(moved, column.shape[1])]
                moved = moved & continues
                frames = stacks[frame_stacks.fresh(moved, column.shape[1])]
            keys[name] = frame_ring.add(frames, moved, column.shape[1], known)
        return keys

    def gather(self, name: str, rows: Array, out: Array) -> None:
        """Copies some rows of one column.

        Args:
            name: The column, which is one of `fields`.
            rows: The numbers of the rows, as int64.
            out: The array whose first rows are written.
        """
        if frame_ring := self.frame_rings.get(name):
            frame_ring.gather(self.columns[name][rows], out)
        else:
            gather(self.columns[name], rows, out)

    def windows(self, rows: Array, steps: int, gamma: float) -> tuple[Array, Array, Array]:
        """Follows each of some steps onward, as far as its episode goes.

        Args:
            rows: The numbers of their rows, as int64.
            steps: The most steps to take, which must not exceed the layout's `window`.
            gamma: The discount factor.

        Returns:
            For each row, the discounted sum of the k rewards, `gamma` to the power k or 0 after a
                termination, and the number of the row whose observation the steps lead to.
        """
        return self.ring.windows(rows, self.columns["reward"], gamma, steps)

    def has_frames(self, rows: Array) -> Array:
        """Returns a flag for each of these rows, which is true if none of its frames has been overwritten."""
        result = np.ones(rows.shape, np.bool_)
        for name, frame_ring in self.frame_rings.items():
            result &= self.columns[name][rows, 0] >= frame_ring.floor
        return result


class FrameRing:
    """The frames of one stacked column, each kept once. A frame's key is the number written before it."""

    def __init__(self, ring: Array) -> None:
        self.ring = ring  # [capacity, *frame], in the column's dtype
        self.head = 0  # the next key

    @property
    def floor(self) -> int:
        """The oldest key that has not been overwritten."""
        return self.head - len(self.ring)

    def add(self, frames: Array, moved: Array, depth: int, known: dict[int, Array]) -> Array:
        """Stores the frames that are new, and returns the keys of every stack as int64 [rows, depth].

        Args:
            frames: The fresh frames of a packed column.
            moved: Its flags.
            depth: The number of frames in a stack.
            known: For some rows that have not moved on, the keys of a stored stack that they may be equal to.
        """
        numbers = frame_stacks.frame_numbers(moved, depth)
        keys = np.full(len(frames), -1)  # of each fresh frame
        for row, stored in known.items():
            recent = stored[0] >= self.head - len(self.ring) // 2  # Older frames would soon be overwritten.
            if recent and np.array_equal(self.ring[stored % len(self.ring)], frames[numbers[row]]):
                keys[numbers[row]] = stored
        new = keys < 0
        first = self.head
        # The head moves before the frames are written, since another thread may be saving them.
        self.head += int(np.count_nonzero(new))
        keys[new] = np.arange(first, self.head)
        scatter(frames, np.where(new, keys % len(self.ring), -1), self.ring)
        return keys[numbers]

    def gather(self, keys: Array, out: Array) -> None:
        """Copies the stacks that have these `keys` to the start of `out`."""
        gather(self.ring, keys.ravel() % len(self.ring), out.reshape(-1, *self.ring.shape[1:]))


def no_tails(lanes: int) -> Array:
    """Returns the tails of a sender before its first fragment.

    A lane's tail is the key of the row that closed its last segment, or -1 if no episode is to be continued.
    """
    return np.full(lanes, -1, np.int64)


def live_rows(ring: Ring) -> Array:
    """Returns the rows of all the live steps, oldest first."""
    keys = np.arange(max(ring.head - ring.capacity, 0), ring.head)
    rows, _ = ring.find(keys)
    return rows


def store_nbytes(fields: Fields, rows: int, stacked: Collection[str]) -> int:
    """Returns the memory that a store's columns and frames take."""
    row_fields, frame_fields, frame_count = _layout(fields, rows, stacked)
    return columns.nbytes(row_fields, rows) + columns.nbytes(frame_fields, frame_count)


def _layout(fields: Fields, rows: int, stacked: Collection[str]) -> tuple[Fields, Fields, int]:
    """Returns the fields of a stored row, the fields of the frame rings, and the length of those rings."""
    key_fields = {name: Field("int64", fields[name].shape[:1]) for name in stacked}
    frame_fields = {name: Field(fields[name].dtype, fields[name].shape[1:]) for name in stacked}
    frame_count = rows + rows // 16 + 256  # An episode's first stack brings several frames.
    return fields | key_fields, frame_fields, frame_count


def _claimed(fields: Fields, rows: int) -> Columns:
    """Allocates columns and writes to all their memory, so that a run without enough fails at its start."""
    memory = columns.aligned_zeros(columns.nbytes(fields, rows))
    memory.fill(0)
    return columns.view(fields, rows, memory)
