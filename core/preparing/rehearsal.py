"""Traces a function on made-up data, and takes back whatever that did."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from repertory.core.data.columns import Columns
from repertory.core.programs.program import UntraceableError
from repertory.core.programs.scaling import TRACED_ROWS, ScalableProgram
from repertory.core.tracing.function import TracedFunction
from repertory.core.tracing.trace import Trace
from repertory.core.tracing.watcher import Watcher, unwatched

_TRIES = 3  # The first calls may fill caches.


class Rehearsal:
    """Makes traces that leave nothing behind once the block that it opens has ended.

    Args:
        built_in: Whether all the code is Repertory's. That keeps no state in Python, so it is not watched.
    """

    def __init__(self, *, built_in: bool) -> None:
        self.built_in = built_in
        self.traces: list[Trace] = []
        self._undoing = contextlib.ExitStack()

    def __enter__(self) -> "Rehearsal":
        self._undoing.enter_context(torch.random.fork_rng(devices=[]))
        return self

    def __exit__(self, *_: Any) -> None:
        self._undoing.close()

    @contextlib.contextmanager
    def undoable(self, *roots: Any) -> Iterator[None]:
        """Runs a user's code, and stops it short of anything that could not be taken back."""
        watcher = Watcher(roots, rehearsing=True, recorded=False)
        self._undoing.callback(watcher.state.restore)
        with watcher.watching():
            yield

    def trace(
        self, function: TracedFunction, signature: Hashable, columns: Columns, *, check: bool = True
    ) -> Trace:
        """Returns a trace of one call, which with `check` has been held to PyTorch.

        Raises:
            UntraceableError: No program can stand for the function.
        """
        problem = None
        with unwatched():
            for _ in range(_TRIES):
                trace = function.trace(signature, columns, rehearsing=True, watched=not self.built_in)
                self._undoing.callback(trace.undo)
                problem = trace.problem
                if not problem:
                    if check:
                        function.checked(trace, columns)
                    self.traces.append(trace)
                    return trace
                if not trace.passing:
                    break
        raise UntraceableError(problem)

    def scalable(
        self,
        function: TracedFunction,
        signature: Hashable,
        columns_of: Callable[[int], Columns],
        unit: int = 1,
        also: tuple[int, ...] = (),
    ) -> ScalableProgram:
        """Returns a program for any multiple of `unit` rows.

        `columns_of` makes the columns of so many rows. The program is also held to traces at `also` rows.
        """
        counts = [unit * rows for rows in (*TRACED_ROWS, *also)]
        traces = [
            self.trace(function, signature, columns_of(rows), check=rows == unit * TRACED_ROWS[-1])
            for rows in counts
        ]
        with unwatched():
            return ScalableProgram(counts, [trace.program for trace in traces])
