"""Operations that make, copy, join and pad tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from repertory.core.programs.operations.table import operation
from repertory.core.programs.values import Operand, Value, computed_in

operation("clone", "_to_copy", "draw")(lambda a, **_: a)
operation("copy", "fill")(lambda _, source, *__, **___: source)
operation("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")(
    lambda *_: None
)
operation("zero", "zeros", "zeros_like", "new_zeros")(lambda *_: 0)
operation("ones", "ones_like", "new_ones")(lambda *_: 1)
operation("full", "full_like", "new_full", "scalar_tensor")(lambda *args: args[-1])


def _like(result: Value) -> Value:
    """Returns a new temporary that is laid out as the result is."""
    return result.builder.empty(result.shape, result.dtype, result.order)


@operation("arange", takes_result=True)
def _arange(result: Value, first: float, end: float | None = None, step: float = 1) -> Value:
    values = result.builder.empty(result.shape, computed_in(result.dtype))
    result.builder.emit("arange", values.dtype, [values], 0 if end is None else first, step)
    return values


@operation("linspace", takes_result=True)
def _linspace(result: Value, start: float, end: float, steps: int) -> Value:
    return result.builder.constant(np.linspace(start, end, steps), result.dtype)


@operation("eye", takes_result=True)
def _eye(result: Value, *_: int) -> Value:
    return result.builder.constant(np.eye(result.shape[0], result.shape[1]), result.dtype)


@operation("tril")
def _tril(a: Value, diagonal: int = 0) -> Value:
    return a.builder.constant(np.tri(a.shape[-2], a.shape[-1], diagonal), "bool").where(a, False)


@operation("triu")
def _triu(a: Value, diagonal: int = 0) -> Value:
    return a.builder.constant(np.tri(a.shape[-2], a.shape[-1], diagonal - 1), "bool").where(False, a)


@operation("cat", takes_result=True)
def _cat(result: Value, parts: Sequence[Value], dim: int = 0) -> Value:
    joined = _like(result)
    start = 0
    for part in parts:
        if part.size:
            joined.narrow(dim, start, part.shape[dim]).assign(part)
            start += part.shape[dim]
    return joined


@operation("stack", takes_result=True)
def _stack(result: Value, parts: Sequence[Value], dim: int = 0) -> Value:
    return _cat(result, [part.unsqueeze(dim) for part in parts], dim)


@operation("repeat")
def _repeat(a: Value, repeats: Sequence[int]) -> Value:
    a = a.expand((1,) * (len(repeats) - a.ndim) + a.shape)
    shape = [size for pair in zip(repeats, a.shape, strict=True) for size in pair]
    return a.strided(shape, [each for stride in a.strides for each in (0, stride)])


def padded(a: Value, before: Sequence[int], shape: Sequence[int], fill: Operand) -> Value:
    """Returns a tensor of this shape that has `a` at the place `before`, and `fill` elsewhere.

    It may crop `a`.
    """
    if a.shape == tuple(shape) and not any(before):
        return a
    result = inside = a.builder.empty(shape, a.dtype, a.order).assign(fill)
    for axis, start in enumerate(before):
        length = max(min(a.shape[axis] + min(start, 0), shape[axis] - max(start, 0)), 0)
        inside = inside.narrow(axis, max(start, 0), length)
        a = a.narrow(axis, max(-start, 0), length)
    inside.assign(a)
    return result


@operation("constant_pad_nd", takes_result=True)
def _constant_pad(result: Value, a: Value, pad: Sequence[int], value: float = 0) -> Value:
    before = [*pad[::2], *[0] * (a.ndim - len(pad) // 2)][::-1]
    return padded(a, before, result.shape, value)


@operation("slice_backward", takes_result=True)
def _slice_backward(
    result: Value, gradient: Value, _: Any, dim: int, start: int, end: int, step: int
) -> Value:
    if gradient.shape == result.shape:
        return gradient
    spread = _like(result).assign(0)
    first = slice(start, end).indices(result.shape[dim])[0]
    spread.narrow(dim, first, gradient.shape[dim], step).assign(gradient)
    return spread


@operation("select_backward", takes_result=True)
def _select_backward(result: Value, gradient: Value, sizes: Sequence[int], dim: int, index: int) -> Value:
    index %= sizes[dim]
    return _slice_backward(result, gradient.unsqueeze(dim), sizes, dim, index, index + 1, 1)
