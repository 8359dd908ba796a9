"""The table for on-policy rounds, whose steps go straight from their fragments to the learner."""

from dataclasses import dataclass

import numpy as np

from repertory.core.data import frame_stacks
from repertory.core.data.columns import Array, Columns
from repertory.core.replay.base_table import BaseTable, Draw
from repertory.core.replay.spec import TableSpec
from repertory.native import STEP
from repertory.native.steps import rounds
from repertory.native.steps.recorder import MOVED
from repertory.native.steps.rows import scatter

_NEVER = np.iinfo(np.int64).max


@dataclass
class _Piece:
    """One fragment, of which some steps may still be waiting for a round."""

    columns: Columns
    joints: Array  # int64 [rows], from `rounds.join`
    waiting: Array  # bool [rows]
    oldest: int = -1  # No step that is waiting has an earlier version.
    borrowed: bool = True  # whether its columns are still the sender's


class RoundTable(BaseTable):
    """A queue of fragments. Each step is delivered once, so it needs no ring, sampler or count of uses.

    A fragment stays in its slot for as long as that is not needed again. A round that each group fills with
    one fragment is therefore copied only once.
    """

    def __init__(self, spec: TableSpec) -> None:
        super().__init__(spec)
        self._pieces: list[_Piece] = []
        self._head = 0  # the key of the next row
        self._size = 0

    @property
    def size(self) -> int:
        return self._size

    def _store(self, fragment: Columns, tails: Array) -> None:
        marks = fragment["mark"]
        piece = _Piece(fragment, rounds.join(marks, fragment["lane"], tails, self._head), marks == STEP)
        self._pieces.append(piece)
        self._head += len(marks)
        self._size += int(np.count_nonzero(piece.waiting))
        self._forget_spent()

    def let_go(self) -> None:
        for piece in reversed(self._pieces):
            if not piece.borrowed:
                return
            piece.columns = frame_stacks.copied(piece.columns)
            piece.borrowed = False

    def close(self, tails: Array) -> None:
        """Does nothing, since a round bootstraps from every row that closes a fragment."""

    def _drop_older_than(self, version: int) -> int:
        size = self._size
        for piece in self._pieces:
            if piece.oldest < version:
                versions = piece.columns["version"]
                stale = piece.waiting & (versions < version)
                piece.waiting ^= stale
                piece.oldest = int(versions.min(where=piece.waiting, initial=_NEVER))
                self._size -= int(np.count_nonzero(stale))
        self._forget_spent()
        return size - self._size

    def _forget_spent(self) -> None:
        while self._pieces and not self._pieces[0].waiting.any():
            del self._pieces[0]

    def _draw(self, batches: int, env_steps: int, out: Columns, part: int | None) -> Draw:
        pieces = self._pieces
        marks = np.concatenate([piece.columns["mark"] for piece in pieces])
        joints = np.concatenate([piece.joints for piece in pieces])
        waiting = np.concatenate([piece.waiting for piece in pieces])
        steps = batches * (part or self.spec.wants.steps)
        places, out_marks = rounds.lay_out(marks, joints, waiting, self._head - len(marks), steps)
        start = 0
        for piece in pieces:
            rows = slice(start, start + len(piece.waiting))
            piece.waiting = waiting[rows]
            _deliver(piece.columns, places[rows], out)
            start = rows.stop
        out["mark"][: len(out_marks)] = out_marks
        self._size -= steps
        self._forget_spent()
        return Draw(len(out_marks), batches)


def _deliver(fragment: Columns, places: Array, out: Columns) -> None:
    """Copies each of a fragment's rows to its place in `out`, if it has one."""
    for name, column in out.items():
        if MOVED + name in fragment:
            frame_stacks.restack(fragment[name], fragment[MOVED + name], places, column)
        else:
            scatter(fragment[name], places, column)
