"""Operations along axes: sums, extremes, spreads, scans and sorts."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from repertory.core.programs.operations.indexing import gather
from repertory.core.programs.operations.table import operation
from repertory.core.programs.values import Value

Dims: TypeAlias = int | Sequence[int] | None


def _axes(a: Value, dim: Dims) -> list[int]:
    """Returns the axes that `dim` names. None, and an empty list, name all."""
    if a.ndim == 0 or dim is None or dim == ():
        return list(range(a.ndim))
    return [dim] if isinstance(dim, int) else list(dim)


def _along(a: Value, dim: int | None) -> tuple[Value, int]:
    """Returns a value and one of its axes. Without `dim`, the value is flattened."""
    return (a.reshape(-1), 0) if dim is None or a.ndim == 0 else (a, dim)


for _name, _kernel in {"sum": "sum", "prod": "product", "amax": "largest", "amin": "smallest"}.items():

    @operation(_name, takes_result=True)
    def _reduce(
        result: Value, a: Value, dim: Dims = None, keepdim: bool = False, *, kernel: str = _kernel
    ) -> Value:
        return a.to(result.dtype).reduce(kernel, _axes(a, dim))


@operation("mean", takes_result=True)
def _mean(result: Value, a: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return a.to(result.dtype).mean(*_axes(a, dim))


@operation("any", "_is_any_true")
def _any(a: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return a.to("bool").to("float32").sum(*_axes(a, dim)) > 0


@operation("all", "_is_all_true")
def _all(a: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return a.to("bool").to("float32").reduce("product", _axes(a, dim)) > 0


for _name, _smallest in {"max": False, "min": True}.items():

    @operation(f"arg{_name}")
    def _locate(
        a: Value, dim: int | None = None, keepdim: bool = False, *, smallest: bool = _smallest
    ) -> Value:
        a, axis = _along(a, dim)
        return a.along("locate", axis, smallest, dtype="int64")

    @operation(_name)
    def _extreme(
        a: Value, dim: int | None = None, keepdim: bool = False, *, smallest: bool = _smallest
    ) -> tuple[Value, Value]:
        return a.reduce("smallest" if smallest else "largest", _axes(a, dim)), _locate(
            a, dim, smallest=smallest
        )


@operation("var_mean")
def _var_mean(
    a: Value, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Value, Value]:
    axes = _axes(a, dim)
    mean = a.mean(*axes)
    freedom = math.prod(a.shape[axis] for axis in axes) - (1 if correction is None else correction)
    return (a - mean).reduce("squares", axes) / max(freedom, 0), mean


operation("var")(lambda *args, **kwargs: _var_mean(*args, **kwargs)[0])
operation("std")(lambda *args, **kwargs: _var_mean(*args, **kwargs)[0].apply("sqrt"))


@operation("linalg_vector_norm")
def _norm(a: Value, order: float = 2, dim: Dims = None, keepdim: bool = False) -> Value:
    axes = _axes(a, dim)
    if order == 2:
        return a.reduce("squares", axes).apply("sqrt")
    sizes = a.apply("abs")
    if math.isinf(order):
        return sizes.reduce("largest" if order > 0 else "smallest", axes)
    if order in (0, 1):
        return (sizes if order else sizes.apply("ne", 0)).sum(*axes)
    return sizes.apply("pow", order).sum(*axes).apply("pow", 1 / order)


@operation("logsumexp")
def _logsumexp(a: Value, dim: Dims, keepdim: bool = False) -> Value:
    axes = _axes(a, dim)
    largest = a.reduce("largest", axes)
    shift = largest.apply("abs").apply("eq", math.inf).where(0, largest)
    return (a - shift).apply("exp").sum(*axes).apply("log") + shift


for _name, _multiply in {"cumsum": False, "cumprod": True}.items():

    @operation(_name, takes_result=True)
    def _scan(result: Value, a: Value, dim: int, *, multiply: bool = _multiply) -> Value:
        a, axis = _along(a.to(result.dtype), dim)
        return a.along("scan", axis, multiply, length=a.shape[axis])


@operation("sort")
def _sort(a: Value, dim: int = -1, descending: bool = False, stable: bool = True) -> tuple[Value, Value]:
    a, axis = _along(a, dim)
    places = a.along("order", axis, descending, length=a.shape[axis], dtype="int64")
    return gather(a, axis, places), places


@operation("topk")
def _topk(a: Value, k: int, dim: int = -1, largest: bool = True, ordered: bool = True) -> tuple[Value, ...]:
    return tuple(result.narrow(dim, 0, k) for result in _sort(a, dim, largest))
