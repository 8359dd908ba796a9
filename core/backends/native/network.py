"""Runs functions of a model whose rows do not affect each other, as acting's do not."""

import contextlib
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from repertory.core.backends.interface import Acting, Programs, RowFunction
from repertory.core.backends.native.flat_model import FlatModel, weight_fields
from repertory.core.data.columns import Array, Columns, Fields
from repertory.core.programs.program import WEIGHTS
from repertory.core.programs.scaling import ScalableProgram
from repertory.core.tracing.function import RESULT, Runtime, TracedFunction
from repertory.native.machine.guards import Guard
from repertory.native.machine.runner import RowCall

MOST_ROWS = 256  # in one run, so that their activations stay in cache
_FEWEST_ROWS = 32  # in each of several runs
_OWN_SIZES = 3  # So many numbers of rows get programs of their own. Any other is made up of powers of two.


class RowRunner:
    """Runs row functions on any number of rows, with programs for only a few numbers.

    Args:
        name: What to call the functions in messages.
        model: The model that they compute with.
        functions: The functions by their signatures.
        programs: Any programs for them that came ready-made.
        guards: What must hold for those to be used.
        runtime: How to run programs.

    Attributes:
        row_by_row: Whether one native call runs the program for a single row on each. A row's result is then
            the same to the bit in any batch, whereas a product of many rows may round otherwise.
    """

    row_by_row = False

    def __init__(
        self,
        name: str,
        model: FlatModel,
        functions: Mapping[Any, RowFunction],
        programs: Programs,
        guards: Sequence[Guard],
        runtime: Runtime,
    ) -> None:
        self._model = model
        self._functions = functions
        self._programs = programs
        self._shared_with = programs.shared_with
        self._uses_ready_made = True
        self._sizes: set[int] = set()
        self._divided: dict[int, int] = {}  # for rows that are bound, the size of each of their equal runs
        self._shortcuts: dict[Hashable, RowCall | None] = {}  # for a call like the last of each signature
        self.traced = TracedFunction(name, self._compute, model, runtime, self._ready_made, guards)

    def _ready_made(self, signature: Hashable) -> ScalableProgram | None:
        return self._programs.ready_made.get(signature) if self._uses_ready_made else None

    def _compute(self, signature: Hashable, tensors: dict[str, Any]) -> None:
        import torch

        function, module = self._functions[signature], self._model.module
        inputs = {name: tensor for name, tensor in tensors.items() if not name.startswith(RESULT)}
        with torch.no_grad(), module.evaluating() if module.training else contextlib.nullcontext():
            results = function.compute(module, inputs)
            for name in function.outputs:
                tensors[RESULT + name].copy_(results[name])
            self._model.settle()

    def notice_sharing(self) -> None:
        """Gives up the ready-made programs if code in this process could change what they assume."""
        if not sys.modules.keys().isdisjoint(self._shared_with):
            self._shared_with, self._uses_ready_made = frozenset(), False
            self.traced.forget()
            self._shortcuts.clear()
            self._model.roots()

    def __call__(self, signature: Hashable, inputs: Mapping[str, Array]) -> Columns:
        if self._shared_with:
            self.notice_sharing()
        shortcut = self._shortcuts.get(signature)
        if shortcut and (results := shortcut(inputs)) is not None:
            return results
        rows = len(next(iter(inputs.values())))
        columns, results = with_results(inputs, self._functions[signature].outputs, rows)
        size = rows
        if self.row_by_row:
            size = 1
        elif rows in self._divided:
            size = self._divided[rows]
        elif rows not in self._sizes:
            if len(self._sizes) < _OWN_SIZES and rows <= MOST_ROWS:
                self._sizes.add(rows)
            else:
                size = min(1 << rows.bit_length() >> 1, MOST_ROWS)
        start = 0
        while start < rows:
            if (
                rows - start < size
            ):  # The last run goes back over some rows, rather than have a size of its own.
                size = 1 << (rows - start - 1).bit_length()
                start = rows - size
            runs, _ = self.traced(signature, columns, start, size, (rows - start) // size)
            start += runs * size
        self._shortcuts[signature] = self._shortcut(signature, 1 if self.row_by_row else rows, results)
        return results

    def bound(self, signature: Hashable, inputs: Columns, results: Columns) -> Callable[[], bool] | None:
        """Returns a native function that makes a call on these arrays, once such a call has a program."""
        if self._shared_with:
            self.notice_sharing()
        rows = len(next(iter(inputs.values())))
        if rows not in self._divided:
            size = max(size for size in range(1, MOST_ROWS + 1) if rows % size == 0)
            self._divided[rows] = size if size >= min(rows, _FEWEST_ROWS) else rows
        shortcut = self._shortcut(signature, self._divided[rows], results)
        return shortcut.into(inputs, results) if shortcut else None

    def _shortcut(self, signature: Hashable, rows: int, results: Columns) -> RowCall | None:
        complete = all(column.size for column in results.values())  # A program has no slot for an empty one.
        return self.traced.shortcut(signature, rows) if complete else None


def with_results(inputs: Mapping[str, Array], outputs: Fields, rows: int) -> tuple[Columns, Columns]:
    """Returns all the columns of a call, and among them the new ones for its results."""
    columns, results = dict(inputs), {}
    for name, field in outputs.items():
        columns[RESULT + name] = results[name] = np.empty((rows, *field.shape), field.dtype)
    return columns, results


class NativeNetwork:
    """The `Network` of the native backend."""

    native = True

    def __init__(
        self, acting: Acting, runtime: Runtime, threads: int | None = None, model: FlatModel | None = None
    ) -> None:
        programs = acting.programs
        self._model = model or FlatModel(
            acting.spec,
            acting.owner,
            fields=weight_fields(acting.spec)
            if acting.spec.plain or not programs.weights
            else programs.weights,
            threads=threads,
        )
        self.weights = self._model.parts[WEIGHTS]
        self.runner = RowRunner("acting", self._model, acting.functions, programs, acting.guards, runtime)
        if acting.spec.acting or acting.spec.users_code:
            self.runner.notice_sharing()  # If it needs PyTorch, that is imported before the run starts.

    def pin(self, memory: Array) -> None:
        """Does nothing, since there is no device to copy to."""

    def refresh(self) -> None:
        """Does nothing, since programs read the weights in place."""

    def __call__(self, function: Hashable, inputs: Mapping[str, Array]) -> Columns:
        return self.runner(function, inputs)

    def bound(self, function: Hashable, inputs: Columns, results: Columns) -> Callable[[], bool] | None:
        return self.runner.bound(function, inputs, results)
