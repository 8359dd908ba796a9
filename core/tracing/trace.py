"""Traces one call, and holds the resulting program to what PyTorch computed in that call."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from repertory.core.data.columns import Array
from repertory.core.tracing.recorder import Recorder
from repertory.core.tracing.watcher import Stopped, Watcher

# A sum in another order can tip a ReLU or a maximum, so the check allows more than rounding. The kernels
# themselves are held to rounding by the tests.
_TOLERANCE = 1e-2


class Trace:
    """One call of a function, made in PyTorch.

    Args:
        call: Makes the call. Its results are what it writes to lasting tensors, and what it returns.
        roots: The objects whose Python state it may depend on, or `None` if it depends on none.
        slots: The tensors that lie in slots, as `Recorder` takes them.
        rehearsing: Whether to stop the call short of any effect that `undo` could not take back.

    Attributes:
        program: What the call did to tensors. It is of no use if there is a `problem`.
        problem: Why no program can stand for the function, or `None`.
        passing: Whether the next call may not have that problem, as when this one filled a cache.
    """

    def __init__(
        self,
        call: Callable[[], Any],
        roots: Iterable[Any] | None,
        slots: Iterable[tuple[Tensor, str, int]],
        *,
        rehearsing: bool,
    ) -> None:
        self.watcher = Watcher(roots, rehearsing=rehearsing)
        recorder = Recorder(slots, self.watcher.refuse)
        self._random_state = torch.get_rng_state()
        self._overwritten = recorder.overwritten
        returned = None
        try:
            with contextlib.suppress(Stopped), recorder.recording(), self.watcher.watching():
                returned = call()
        except Exception:
            if rehearsing:
                self.undo()
            raise
        self.program = recorder.program(returned)
        self.draws = recorder.draws
        changed = self.watcher.state.change() or ("an import" if self.watcher.unsettled else None)
        lasting = self.watcher.problem or self.watcher.state.stray_gradient()
        self.problem = lasting or changed
        self.passing = not lasting

    def lasting_effect(self, spared: str) -> str | None:
        """Names a random draw, or a change to a lasting tensor whose slot does not start with `spared`."""
        buffers = self.program.buffers
        changed = {
            number for number in self._overwritten if not (buffers[number].slot or "").startswith(spared)
        }
        for call in self.program.calls:
            if call.name == "draw":
                return f"a random draw, at {call.where},"
            if any(view and view.buffer in changed for view in call.results):
                return f"a change to a tensor that the model keeps, at {call.where},"
        return "a change to a tensor that the model keeps" if changed else None

    def undo(self) -> None:
        """Takes back what a rehearsed call did: to Python's state, to tensors and to the generator."""
        self.watcher.state.restore()
        self._rewind()

    def _rewind(self) -> None:
        for memory, before, _ in self._overwritten.values():
            memory[:] = before
        torch.set_rng_state(self._random_state)

    def is_matched_by(self, run: Callable[[], bool]) -> bool:
        """Takes back the call, and lets `run` make it again. If that gives other results, PyTorch's stand."""
        results = [(memory, memory.copy(), dtype) for memory, _, dtype in self._overwritten.values()]
        random_state = torch.get_rng_state()
        self._rewind()
        if run() and torch.equal(torch.get_rng_state(), random_state):
            scale = max(
                (_size(expected.view(dtype)) for _, expected, dtype in results if "float" in dtype), default=0
            )
            if all(
                _agree(memory.view(dtype), expected.view(dtype), scale) for memory, expected, dtype in results
            ):
                return True
        for memory, expected, _ in results:
            memory[:] = expected
        torch.set_rng_state(random_state)
        return False


def _size(values: Array) -> float:
    return float(np.linalg.norm(values[np.isfinite(values)].astype(np.float64)))


def _agree(actual: Array, expected: Array, scale: float) -> bool:
    """Returns whether two results are the same. One that is tiny beside `scale` is nothing but rounding."""
    if actual.dtype.kind != "f":
        return np.array_equal(actual, expected)
    finite = np.isfinite(expected)
    if not (
        np.array_equal(actual[~finite], expected[~finite], equal_nan=True)
        and np.isfinite(actual[finite]).all()
    ):
        return False
    return _size(actual[finite] - expected[finite]) <= _TOLERANCE * _size(expected) + 1e-5 * scale
