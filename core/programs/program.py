"""A program is the PyTorch operations that one call of a function made, as plain data."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from repertory.core.data.columns import Array
from repertory.native.machine.runner import DTYPES

ITEMSIZES = {name: np.dtype(name).itemsize for name in DTYPES}
WEIGHTS = "weights/"  # the slot of a model's weights, which is also their prefix in a saved state


class UntraceableError(Exception):
    """Some code cannot run on the native kernels. The message names what it does, and where."""


class Buffer(NamedTuple):
    """A block of memory. One that has neither a `slot` nor `data` is a temporary, which lasts for one run.

    Attributes:
        nbytes: Its size.
        slot: The name of the array that it lies in, which is given when the program is run.
        start: The byte of that array at which it starts.
        data: The memory itself, as uint8, if the program carries it along.
        constant: Whether `data` never changes.
    """

    nbytes: int
    slot: str | None = None
    start: int = 0
    data: Array | None = None
    constant: bool = False

    @property
    def temporary(self) -> bool:
        return self.slot is None and self.data is None


class View(NamedTuple):
    """A tensor, as a place in a buffer. Its strides count elements, and its offset counts bytes."""

    buffer: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def axes(self) -> list[tuple[int, int]]:
        """The size and the stride of each axis along which it has different elements."""
        return [
            (size, stride)
            for size, stride in zip(self.shape, self.strides, strict=True)
            if size > 1 and stride
        ]

    def fills(self, buffer: Buffer) -> bool:
        """Returns whether its elements are exactly the bytes of the buffer."""
        expected = 1
        for size, stride in sorted(self.axes, key=lambda axis: axis[1]):
            if stride != expected:
                return False
            expected *= size
        return self.offset == 0 and expected * ITEMSIZES[self.dtype] == buffer.nbytes

    def lies_like(self, other: "View") -> bool:
        """Returns whether a view of the same shape has its elements at the same distances."""
        triples = zip(self.shape, self.strides, other.strides, strict=True)
        return all(size == 1 or ours == theirs for size, ours, theirs in triples)


class Call(NamedTuple):
    """One of PyTorch's operations.

    Attributes:
        name: Its name in `torch.ops.aten`. An operation in place has the name of its usual form.
        args: Its arguments, with a `View` for each tensor and a tuple for each list.
        kwargs: Its keyword arguments, as pairs.
        results: Where each result goes, or `None` for one that is not made.
        where: The file and line of the code that called it.
    """

    name: str
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    results: tuple[View | None, ...]
    where: str


@dataclass(frozen=True)
class Program:
    """What a function did to tensors, in order. Its effect is what it writes to lasting buffers.

    Attributes:
        buffers: The memory that views refer to by number.
        calls: The operations. Those that only make a view of a tensor are left out.
        returned: What the function returned, which holds no tensors.
        dispatches: The number of operations with those views, each of which costs PyTorch some time.
    """

    buffers: tuple[Buffer, ...]
    calls: tuple[Call, ...]
    returned: Any
    dispatches: int


def dense_strides(shape: tuple[int, ...], order: list[int] | None = None) -> tuple[int, ...]:
    """Returns the strides of a tensor without gaps, whose axes lie in memory in `order`, outermost first."""
    order = list(range(len(shape))) if order is None else order
    return tuple(
        math.prod(shape[inner] for inner in order[order.index(axis) + 1 :]) for axis in range(len(shape))
    )
