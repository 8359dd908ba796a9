"""Estimates a program's time on the native kernels and in eager PyTorch, to choose between them.

The choice is by an estimate and not by a measurement, so that a seed gives the same run every time.
"""

import math
from typing import NamedTuple

from repertory.core.programs.instructions import PRODUCT
from repertory.core.programs.program import Program
from repertory.core.programs.schedule import Schedule
from repertory.native.machine.runner import vector_width

# What PyTorch takes on one core, in seconds.
_DISPATCH = 6e-6  # for each operation, with the Python and the autograd around it
_MULTIPLY_ADD = 0.028e-9  # with 8 floats to a vector
_VALUE = 0.35e-9  # to compute one value of a result
# The kernels' own estimates assume that memory is in cache, which a large convolution's windows are not.
_CACHE_BYTES = 8 << 20
_UNCACHED_BYTE = 0.3e-9
_MARGIN = 1.15  # Where the two are close, PyTorch is tuned for more processors than the kernels are.


class Estimate(NamedTuple):
    """The seconds of one run on one thread."""

    native: float
    eager: float

    @property
    def native_wins(self) -> bool:
        return _MARGIN * self.native <= self.eager


def estimate(program: Program, schedule: Schedule) -> Estimate:
    """Estimates both times, given the program's schedule."""
    native = 1e-9 * schedule.nanoseconds + _UNCACHED_BYTE * max(schedule.arena_size - _CACHE_BYTES, 0)
    products = sum(instruction.size for instruction, _ in schedule.loops if instruction.kernel == PRODUCT)
    values = sum(math.prod(view.shape) for call in program.calls for view in call.results if view)
    multiply_add = _MULTIPLY_ADD * 8 / max(vector_width(), 8)  # Wider vectors speed up PyTorch too.
    return Estimate(native, _DISPATCH * program.dispatches + multiply_add * products + _VALUE * values)
