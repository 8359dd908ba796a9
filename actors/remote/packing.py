"""Turns columns into blocks of bytes for the network, and back.

A block has the bytes of each column in turn, and is compressed where that pays. A column of stacked frames
travels as a flag for each row that has moved on, and then only its fresh frames (see `frame_stacks`). A
fragment holds them so already. In an inference slot, a row moves on from what it held in the previous block.
"""

from collections.abc import Collection

import lz4.block
import numpy as np

from repertory.actors.protocol.wire import Block, WireError
from repertory.core.data import frame_stacks
from repertory.core.data.columns import Array, Columns
from repertory.native.steps.recorder import MOVED

_LEAST_BYTES_TO_COMPRESS = 2048  # A smaller block fits a packet or two either way.
_USEFUL_RATIO = 0.8  # A block is sent compressed only if it shrinks below this share of its size.
_SKIPPED_BLOCKS = 31  # So many are sent without trying, after one that did not compress.


class Packer:
    """Packs one stream of blocks.

    Args:
        stacked: The columns that hold whole stacks of frames, as those of an inference slot do.
    """

    def __init__(self, stacked: Collection[str] = ()) -> None:
        self._stacked = stacked
        self._previous: Columns = {}  # those columns in the previous block
        self._blocks_to_skip = 0

    def pack(self, columns: Columns, rows: int) -> Block:
        """Returns the block for the first `rows` rows of the columns."""
        parts: list[Array] = []
        for name, column in columns.items():
            if name in self._stacked:
                parts += self._unstack(name, column[:rows])
            elif MOVED + name in columns:
                moved = columns[MOVED + name][:rows]
                parts += [moved, frame_stacks.packed_frames(column, moved)]
            elif not name.startswith(MOVED):
                parts.append(column[:rows])
        raw = b"".join(part.reshape(-1).view(np.uint8).data for part in parts)
        size = len(raw)
        if size < _LEAST_BYTES_TO_COMPRESS:
            return Block(rows, size, raw)
        if self._blocks_to_skip:
            self._blocks_to_skip -= 1
            return Block(rows, size, raw)
        compressed = lz4.block.compress(raw, store_size=False)
        if len(compressed) < _USEFUL_RATIO * size:
            return Block(rows, size, compressed)
        self._blocks_to_skip = _SKIPPED_BLOCKS
        return Block(rows, size, raw)

    def _unstack(self, name: str, stacks: Array) -> list[Array]:
        """Returns the two parts of a stacked column: which rows have moved on, and the fresh frames."""
        previous = self._previous.get(name)
        moved = (
            np.zeros(len(stacks), np.bool_) if previous is None else frame_stacks.moved_on(stacks, previous)
        )
        self._previous[name] = stacks.copy()
        fresh = frame_stacks.fresh(moved, depth=stacks.shape[1])
        return [moved, stacks[fresh]]


def most_bytes(columns: Columns) -> int:
    """Returns a bound on the size of a block of these columns, which allows each row a flag."""
    return sum(column.nbytes + len(column) for column in columns.values())


def unpack(block: Block, out: Columns, stacked: Collection[str] = ()) -> None:
    """Writes a block to the first `block.rows` rows of `out`.

    `stacked` must be that of the `Packer`. With such columns, `out` must still hold the previous block.

    Raises:
        WireError: The block does not match `out`. Those rows may then hold anything.
    """
    rows = block.rows
    room = len(next(iter(out.values())))
    if rows > room or (stacked and rows != room) or block.size > most_bytes(out):
        raise WireError(f"a block of {rows} rows and {block.size} bytes does not fit {room} rows")
    reader = _BlockReader(block)
    for name, column in out.items():
        if name.startswith(MOVED):
            continue
        if name not in stacked and MOVED + name not in out:
            column[:rows] = reader.take(column.dtype, rows, column.shape[1:])
            continue
        moved = reader.take(np.dtype(np.uint8), rows, ()) != 0
        fresh = frame_stacks.fresh(moved, depth=column.shape[1])
        frames = reader.take(column.dtype, int(fresh.sum()), column.shape[2:])
        if name in stacked:
            column[moved, :-1] = column[moved, 1:]
            column[fresh] = frames
        elif moved[:1].any():
            raise WireError(f"the first row of {name} follows no other")
        else:
            out[MOVED + name][:rows] = moved
            frame_stacks.packed_frames(column, moved)[:] = frames
    if reader.position != block.size:
        raise WireError("a block is longer than its rows")


class _BlockReader:
    """Decompresses a block if need be, and reads arrays from it one after another."""

    def __init__(self, block: Block) -> None:
        self.position = 0
        self._raw = block.data
        if len(block.data) < block.size:
            try:
                self._raw = lz4.block.decompress(block.data, uncompressed_size=block.size)
            except (lz4.block.LZ4BlockError, ValueError):
                raise WireError("a block cannot be decompressed") from None
        if len(self._raw) != block.size:
            raise WireError("a block is not of the size that it gives")

    def take(self, dtype: np.dtype[np.generic], rows: int, shape: tuple[int, ...]) -> Array:
        """Returns a view of the next array, which is [rows, *shape] and may not be aligned."""
        try:
            array: Array = np.ndarray((rows, *shape), dtype, self._raw, self.position)
        except (TypeError, ValueError):
            raise WireError("a block is shorter than its rows") from None
        self.position += array.nbytes
        return array
