"""The small tensor library that operations are written in. Computing with a `Value` emits instructions."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from repertory.core.data.columns import Array
from repertory.core.programs.instructions import Instruction
from repertory.core.programs.program import ITEMSIZES, Buffer, UntraceableError, View, dense_strides
from repertory.native.machine.runner import kernels

Operand: TypeAlias = "Value | float"
_COMPARISONS = ("eq", "ne", "lt", "le")
_MOST_ELEMENTS = 2**31 - 1  # An instruction keeps its strides as int32.


class Builder:
    """Collects buffers and instructions.

    Attributes:
        origin: The name of the operation that new instructions belong to.
    """

    def __init__(self, buffers: Iterable[Buffer] = ()) -> None:
        self.buffers = list(buffers)
        self.instructions: list[Instruction] = []
        self.origin = ""
        self._constants: dict[bytes, int] = {}

    def add(self, buffer: Buffer) -> int:
        """Adds a buffer, and returns its number."""
        self.buffers.append(buffer)
        return len(self.buffers) - 1

    def empty(self, shape: Sequence[int], dtype: str = "float32", order: list[int] | None = None) -> "Value":
        """Returns a new temporary, whose axes lie in memory in `order`."""
        shape = tuple(shape)
        if math.prod(shape) > _MOST_ELEMENTS:
            raise UntraceableError(f"a tensor of shape {list(shape)}")
        buffer = self.add(Buffer(math.prod(shape) * ITEMSIZES[dtype]))
        return Value(self, View(buffer, dtype, shape, dense_strides(shape, order)))

    def full(self, shape: Sequence[int], fill: Operand, dtype: str = "float32") -> "Value":
        """Returns a new temporary with `fill` in it."""
        return self.empty(shape, dtype).assign(fill)

    def constant(self, values: Array | float, dtype: str) -> "Value":
        """Returns a value that never changes."""
        with np.errstate(over="ignore"):
            array = np.asarray(values).astype(dtype)
        data = array.tobytes()
        if data not in self._constants:
            self._constants[data] = self.add(
                Buffer(len(data), data=np.frombuffer(data, np.uint8), constant=True)
            )
        return Value(self, View(self._constants[data], dtype, array.shape, dense_strides(array.shape)))

    def slot(self, name: str, dtype: str, first: int, size: int) -> "Value":
        """Returns `size` elements of a slot's array, from number `first` on."""
        buffer = self.add(Buffer(size * ITEMSIZES[dtype], name, first * ITEMSIZES[dtype]))
        return Value(self, View(buffer, dtype, (size,), (1,)))

    def emit(self, kernel: str, dtype: str, operands: Sequence["Value"], *settings: float) -> None:
        """Adds an instruction. Its operands are broadcast to one shape."""
        shape = broadcast_shape(operands)
        if 0 not in shape:
            views = tuple(operand.expand(shape).view for operand in operands)
            self.instructions.append(Instruction(kernel, dtype, views, settings, self.origin))


class Value:
    """A view, with the builder that computing with it emits instructions to.

    Its methods are like PyTorch's.
    """

    __slots__ = ("builder", "dtype", "ndim", "shape", "strides", "view")

    def __init__(self, builder: Builder, view: View) -> None:
        self.builder = builder
        self.view = view
        _, self.dtype, self.shape, self.strides, _ = view
        self.ndim = len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def real(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def order(self) -> list[int]:
        """Its axes as they lie in memory, outermost first. An axis that is repeated keeps its place."""
        moving = [axis for axis in range(self.ndim) if self.strides[axis] and self.shape[axis] > 1]
        ordered = iter(sorted(moving, key=lambda axis: -self.strides[axis]))
        return [next(ordered) if axis in moving else axis for axis in range(self.ndim)]

    # Views, which emit nothing.

    def strided(self, shape: Iterable[int], strides: Iterable[int], skip: int = 0) -> "Value":
        """Returns any view of the same memory, which starts `skip` elements further on."""
        buffer, dtype, _, _, offset = self.view
        return Value(
            self.builder, View(buffer, dtype, tuple(shape), tuple(strides), offset + skip * ITEMSIZES[dtype])
        )

    def permute(self, *axes: int) -> "Value":
        return self.strided([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def movedim(self, source: int, destination: int) -> "Value":
        axes = list(range(self.ndim))
        axes.insert(destination % self.ndim, axes.pop(source))
        return self.permute(*axes)

    @property
    def T(self) -> "Value":
        """The value with its last two axes swapped."""
        return self.movedim(-1, -2)

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> "Value":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis] = length
        strides[axis] *= step
        return self.strided(shape, strides, start * self.strides[axis])

    def select(self, axis: int, index: int) -> "Value":
        others = [other for other in range(self.ndim) if other != axis % self.ndim]
        return self.narrow(axis, index, 1).permute(*others)

    def unsqueeze(self, axis: int) -> "Value":
        return self.strided((*self.shape, 1), (*self.strides, 0)).movedim(-1, axis)

    def expand(self, shape: Sequence[int]) -> "Value":
        if self.shape == shape:
            return self
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.strided(shape, [0] * (len(shape) - self.ndim) + strides)

    def reshape(self, *shape: int) -> "Value":
        """Returns the value in another shape, which is a copy if no view has that shape.

        One size may be -1.
        """
        known = math.prod(size for size in shape if size != -1)
        shape = tuple(self.size // max(known, 1) if size == -1 else size for size in shape)
        strides = _reshaped_strides(self.view, shape)
        if strides is None:
            return self.copy().strided(shape, dense_strides(shape))
        return self.strided(shape, strides)

    # Copies.

    def assign(self, source: Operand) -> "Value":
        """Overwrites this value with another, which is converted and broadcast, and returns this one."""
        if not isinstance(source, Value):
            source = self.builder.constant(source, self.dtype)
        if self.real:
            dtype = self.dtype
        elif source.real:
            dtype = source.dtype
        else:
            dtype = (
                "float32" if ITEMSIZES[source.dtype] <= 2 else "int64"
            )  # Either is exact, and this is faster.
        self.builder.emit("copy", dtype, [self, source])
        return self

    def copy(self, dtype: str | None = None, order: list[int] | None = None) -> "Value":
        """Returns a copy, which is contiguous unless `order` says otherwise."""
        return self.builder.empty(self.shape, dtype or self.dtype, order).assign(self)

    def to(self, dtype: str) -> "Value":
        return self if dtype == self.dtype else self.copy(dtype, self.order)

    def contiguous(self) -> "Value":
        return (
            self
            if self.view.lies_like(self.view._replace(strides=dense_strides(self.shape)))
            else self.copy()
        )

    # Reductions.

    def along(
        self, kernel: str, axis: int, *settings: float, length: int = 1, dtype: str | None = None
    ) -> "Value":
        """Runs a kernel along one axis, which has `length` in the result."""
        values = self.to(computed_in(self.dtype))
        shape = list(self.shape)
        shape[axis] = length
        result = self.builder.empty(shape, dtype or values.dtype, values.order)
        self.builder.emit(
            kernel, values.dtype, [result.movedim(axis, -1), values.movedim(axis, -1)], *settings
        )
        return result

    def reduce(self, kernel: str, axes: Iterable[int] | None = None) -> "Value":
        """Reduces some axes, or all, to a length of 1. Axes that are neighbours in memory go in one pass."""
        wanted = set(range(self.ndim)) if axes is None else {axis % max(self.ndim, 1) for axis in axes}
        shape = [1 if axis in wanted else size for axis, size in enumerate(self.shape)]
        if self.size == 0:
            return self.builder.full(shape, kernel == "product", computed_in(self.dtype))
        result = self if self.ndim else self.unsqueeze(0)
        wanted &= set(range(result.ndim))
        while True:
            left = [axis for axis in result.order if axis in wanted and result.shape[axis] > 1]
            if not left and (kernel != "squares" or not wanted):
                return result.reshape(*shape)
            left = left or [min(wanted)]
            sizes, strides = list(result.shape), list(result.strides)
            axis = left[0]
            for inner in left[1:]:
                if strides[axis] != sizes[inner] * strides[inner]:
                    break
                sizes[inner] *= sizes[axis]
                sizes[axis], axis = 1, inner
            result = result.strided(sizes, strides).along(kernel, axis)
            kernel = "sum" if kernel == "squares" else kernel

    def sum(self, *axes: int) -> "Value":
        """Adds up along the axes, which keep a length of 1."""
        return self.reduce("sum", axes)

    def mean(self, *axes: int) -> "Value":
        """Averages along the axes, which keep a length of 1."""
        return self.sum(*axes) / math.prod(self.shape[axis] for axis in axes)

    # Arithmetic.

    def apply(self, function: str, *others: Operand) -> "Value":
        """Returns an elementwise function of this value and any others."""
        return elementwise(function, self, *others)

    def where(self, if_true: Operand, if_false: Operand) -> "Value":
        return elementwise("where", self, if_true, if_false)

    def __neg__(self) -> "Value":
        return elementwise("neg", self)

    def __add__(self, other: Operand) -> "Value":
        return self if _is(other, 0, self) else elementwise("add", self, other)

    def __sub__(self, other: Operand) -> "Value":
        return self if _is(other, 0, self) else elementwise("sub", self, other)

    def __rsub__(self, other: Operand) -> "Value":
        return elementwise("sub", other, self)

    def __mul__(self, other: Operand) -> "Value":
        return self if _is(other, 1, self) else elementwise("mul", self, other)

    def __truediv__(self, other: Operand) -> "Value":
        return self if self.real and _is(other, 1, self) else elementwise("div", self, other, real=True)

    def __rtruediv__(self, other: Operand) -> "Value":
        return elementwise("div", other, self, real=True)

    def __lt__(self, other: Operand) -> "Value":
        return elementwise("lt", self, other)

    def __le__(self, other: Operand) -> "Value":
        return elementwise("le", self, other)

    def __gt__(self, other: Operand) -> "Value":
        return elementwise("lt", other, self)

    def __ge__(self, other: Operand) -> "Value":
        return elementwise("le", other, self)

    __radd__ = __add__
    __rmul__ = __mul__


def elementwise(function: str, *operands: Operand, real: bool = False) -> Value:
    """Applies one of the functions of functions.h, in the dtype that PyTorch would choose.

    With `real`, or if the function is only for real numbers, integers become float32.
    """
    dtype = promoted(operands[1:] if function == "where" else operands)
    if not dtype.startswith("float") and (real or (function, "int64") not in kernels()):
        dtype = "float32"
    compute = "float32" if dtype == "bool" and not function.startswith("bitwise") else computed_in(dtype)
    values = [operand for operand in operands if isinstance(operand, Value)]
    builder = values[0].builder
    shape = broadcast_shape(values)
    like = max((value.expand(shape) for value in values), key=lambda value: len(value.view.axes))
    result = builder.empty(shape, "bool" if function in _COMPARISONS else dtype, like.order)
    inputs = [
        operand if isinstance(operand, Value) else builder.constant(operand, compute) for operand in operands
    ]
    builder.emit(function, compute, [result, *inputs])
    return result


def computed_in(dtype: str) -> str:
    """Returns the dtype of the kernels that compute on values of this dtype."""
    return dtype if dtype.startswith("float") else "int64"


def promoted(operands: Sequence[Operand]) -> str:
    """Returns the dtype of arithmetic on these operands.

    As in PyTorch, the highest of bool, integer and real wins. Within that, tensors with axes decide the size,
    then those without, and then Python's numbers.
    """
    ranked = []
    for operand in operands:
        if isinstance(operand, Value):
            dtype, rank = operand.dtype, 1 + (operand.ndim > 0)
        else:
            dtype, rank = {bool: "bool", int: "int64", float: "float32"}[type(operand)], 0
        ranked.append((2 if dtype.startswith("float") else int(dtype != "bool"), rank, dtype))
    best = max(ranked)[:2]
    dtypes = {dtype for *key, dtype in ranked if tuple(key) == best}
    return dtypes.pop() if len(dtypes) == 1 else np.result_type(*dtypes).name


def broadcast_shape(values: Sequence[Value]) -> tuple[int, ...]:
    """Returns the shape that the values broadcast to."""
    sizes = itertools.zip_longest(*(value.shape[::-1] for value in values), fillvalue=1)
    return tuple(0 if 0 in axis else max(axis) for axis in sizes)[::-1]


def _is(operand: Any, number: int, value: Value) -> bool:
    """Returns whether an operand is just this number, and would leave the value's dtype as it is."""
    if isinstance(operand, Value) or operand != number:
        return False
    return value.real or (type(operand) is int and value.dtype != "bool")


def _reshaped_strides(view: View, shape: tuple[int, ...]) -> list[int] | None:
    """Returns the strides with which a view has another shape, or `None` if there are none."""
    if 0 in shape:
        return [0] * len(shape)
    old = [axis for axis in zip(view.shape, view.strides, strict=True) if axis[0] != 1]
    strides = []
    left, stride = 1, 1  # the elements that remain of the old axes in hand, and their stride
    for size in reversed(shape):
        if left == 1 and size != 1:
            left, stride = old.pop()
        while left % size:
            outer, outer_stride = old.pop()
            if outer_stride != left * stride:
                return None
            left *= outer
        strides.append(stride)
        left //= size
        stride *= size
    return strides[::-1]
