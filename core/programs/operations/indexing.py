"""Operations that read or write at places that a tensor gives.

An index that is out of range stops the run.
"""

import math
from collections.abc import Sequence

import numpy as np

from repertory.core.programs.operations.arithmetic import expect
from repertory.core.programs.operations.table import operation
from repertory.core.programs.program import UntraceableError
from repertory.core.programs.values import Operand, Value, broadcast_shape, computed_in


def _indexed(kernel: str, values: Value, index: Value, table: Value, axis: int) -> None:
    """Moves values to or from the table, whose `axis` the index chooses along.

    All three have as many axes.
    """
    strides = list(table.strides)
    strides[axis] = 0
    operands = [values, index.to("int64"), table.strided(values.shape, strides)]
    values.builder.emit(kernel, table.dtype, operands, table.shape[axis], table.strides[axis])


def _spread(index: Value, axis: int, ndim: int) -> Value:
    """Returns a flat index as one axis among `ndim`."""
    return index.reshape(*[-1 if other == axis % ndim else 1 for other in range(ndim)])


@operation("gather")
def gather(a: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    """Returns, for each element of the index, the element of `a` at that place along `dim`."""
    table = a.to(computed_in(a.dtype))
    result = a.builder.empty(index.shape, table.dtype)
    _indexed("take", result, index, table, dim)
    return result


@operation("index_select")
def _index_select(a: Value, dim: int, index: Value) -> Value:
    shape = list(a.shape)
    shape[dim] = index.size
    return gather(a, dim, _spread(index, dim, a.ndim).expand(shape))


@operation("flip")
def _flip(a: Value, dims: Sequence[int]) -> Value:
    for dim in dims:
        a = _index_select(a, dim, a.builder.constant(np.arange(a.shape[dim])[::-1], "int64"))
    return a


@operation("scatter")
def scatter(a: Value, dim: int, index: Value, source: Operand, reduce: str | None = None) -> Value:
    """Returns `a` with the source written, or added, at the index's places along `dim`."""
    if reduce not in (None, "add"):
        raise UntraceableError(f"reduce={reduce}")
    result = a.copy(computed_in(a.dtype), a.order)
    values = (
        source.to(result.dtype) if isinstance(source, Value) else a.builder.constant(source, result.dtype)
    )
    values = values.strided(index.shape, values.strides) if values.ndim else values.expand(index.shape)
    _indexed("put_add" if reduce else "put", values, index, result, dim)
    return result


operation("scatter_add")(lambda a, dim, index, source: scatter(a, dim, index, source, "add"))
operation("embedding")(lambda weight, index, *_: _index_select(weight, 0, index))


@operation("index_add")
def _index_add(a: Value, dim: int, index: Value, source: Value, alpha: float = 1) -> Value:
    return scatter(a, dim, _spread(index, dim, a.ndim).expand(source.shape), source * alpha, "add")


@operation("embedding_dense_backward")
def _embedding_backward(gradient: Value, index: Value, count: int, padding: int, by_frequency: bool) -> Value:
    if by_frequency:
        raise UntraceableError("scale_grad_by_freq")
    width = gradient.shape[-1]
    zeros = gradient.builder.full((count, width), 0, gradient.dtype)
    result = _index_add(zeros, 0, index, gradient.reshape(-1, width))
    if padding >= 0:
        result.select(0, padding).assign(0)
    return result


class _Subscript:
    """The meaning of `a[indices]`, where each index is a tensor or `None`.

    Attributes:
        axes: The axes of `a`, with those that are indexed first.
        places: The place that each element of the broadcast indices names among the indexed axes, flattened.
    """

    def __init__(self, a: Value, indices: Sequence[Value | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.dtype in ("bool", "uint8") for index in given.values()):
            raise UntraceableError("a mask, which selects a varying number of elements")
        self.axes = [*given, *(axis for axis in range(a.ndim) if axis not in given)]
        self._shape = broadcast_shape(list(given.values()))
        self._rest = tuple(a.shape[axis] for axis in self.axes[len(given) :])
        # The indices' axes stand in for the indexed ones if those are neighbours, and otherwise come first.
        self._at = min(given) if max(given) - min(given) == len(given) - 1 else 0
        self.count = math.prod(a.shape[axis] for axis in given)
        places: Operand = 0
        for axis, index in given.items():
            size, index = a.shape[axis], index.to("int64")
            wrapped = (index < 0).where(index + size, index)
            if len(given) > 1:
                expect((wrapped < 0) + (wrapped >= size), False)
            places = places * size + wrapped
        assert isinstance(places, Value)
        self.places = places

    def table(self, a: Value) -> Value:
        """Returns `a` with its indexed axes as one first axis."""
        return a.permute(*self.axes).reshape(self.count, *self._rest)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `a[indices]`."""
        return (*self._rest[: self._at], *self._shape, *self._rest[self._at :])

    def to_result(self, rows: Value) -> Value:
        """Gives rows of the table the order of axes that `a[indices]` has."""
        return rows.movedim(0, self._at)

    def to_rows(self, values: Value) -> Value:
        """Gives values that broadcast to `a[indices]` the shape of rows of the table."""
        while values.ndim > len(self.shape):
            values = values.select(0, 0)
        flat = (*self._rest[: self._at], self.places.size, *self._rest[self._at :])
        return values.expand(self.shape).reshape(*flat).movedim(self._at, 0)


@operation("index", "_unsafe_index")
def _index(a: Value, indices: Sequence[Value | None]) -> Value:
    subscript = _Subscript(a, indices)
    return subscript.to_result(_index_select(subscript.table(a), 0, subscript.places))


@operation("index_put", "_index_put_impl", "_unsafe_index_put")
def _index_put(
    a: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False, unsafe: bool = False
) -> Value:
    *leading, mask = indices
    if mask is not None and mask.dtype == "bool" and not any(leading) and values.size == 1:
        mask = mask.reshape(*mask.shape, *[1] * (a.ndim - len(leading) - mask.ndim))
        return mask.where(a + values.reshape() if accumulate else values.reshape(), a)
    subscript = _Subscript(a, indices)
    rows = subscript.to_rows(values)
    index = _spread(subscript.places, 0, rows.ndim).expand(rows.shape)
    table = scatter(subscript.table(a), 0, index, rows, "add" if accumulate else None)
    permuted = table.reshape(*(a.shape[axis] for axis in subscript.axes))
    return permuted.permute(*map(subscript.axes.index, range(a.ndim)))
