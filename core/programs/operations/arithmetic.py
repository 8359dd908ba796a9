"""Elementwise operations."""

import functools
import math
import operator
from typing import Any

import numpy as np

from repertory.core.programs.operations.table import operation
from repertory.core.programs.program import UntraceableError
from repertory.core.programs.values import Operand, Value, elementwise, promoted

# These have a kernel of the same name.
_DIRECT = """
    neg sign abs relu maximum minimum eq ne lt le sqrt rsqrt exp expm1 log log1p tanh sigmoid erf erfc lerp
    sin cos tan asin acos atan atan2 sinh cosh asinh atanh lgamma digamma bitwise_and bitwise_or bitwise_xor
"""
_KERNELS = {name: name for name in _DIRECT.split()} | {
    "sgn": "sign",
    "clamp_min": "maximum",
    "clamp_max": "minimum",
    "where": "where",
    "tanh_backward": "tanh_slope",
    "sigmoid_backward": "sigmoid_slope",
    "__lshift__": "left_shift",
    "__rshift__": "right_shift",
    "bitwise_left_shift": "left_shift",
    "bitwise_right_shift": "right_shift",
}
for _name, _kernel in _KERNELS.items():
    operation(_name)(functools.partial(elementwise, _kernel))

operation("mul")(operator.mul)
operation("gt")(operator.gt)
operation("ge")(operator.ge)
operation("add")(lambda a, b, alpha=1: a + b * alpha if alpha != 1 else a + b)
operation("sub")(lambda a, b, alpha=1: a - b * alpha if alpha != 1 else a - b)
operation("rsub")(lambda a, b, alpha=1: b - a * alpha)
operation("reciprocal")(lambda a: 1 / a)
operation("addcmul")(lambda a, b, c, value=1: elementwise("multiply_add", b * value, c, a))
operation("addcdiv")(lambda a, b, c, value=1: a + b * value / c)
operation("exp2")(lambda a: elementwise("pow", 2.0, a))
operation("log2")(lambda a: a.apply("log") / math.log(2))
operation("log10")(lambda a: a.apply("log") / math.log(10))
operation("isnan")(lambda a: a.apply("ne", a))
operation("masked_fill")(lambda a, mask, value: mask.where(value, a))
operation("logical_not")(lambda a: a.apply("eq", 0))
operation("logical_and")(lambda a, b: a.to("bool") * b.to("bool"))
operation("logical_or")(lambda a, b: a.to("bool") + b.to("bool"))
operation("logical_xor")(lambda a, b: a.to("bool").apply("ne", b.to("bool")))
operation("bitwise_not")(lambda a: a.apply("eq", False) if a.dtype == "bool" else -1 - a)
for _name in ("floor", "ceil", "trunc"):
    operation(_name)(lambda a, name=_name: a.apply(name) if a.real else a)


@operation("round")
def _round(a: Value, decimals: int = 0) -> Value:
    return (a * 10.0**decimals).apply("round") / 10.0**decimals if a.real else a


@operation("clamp")
def _clamp(a: Value, low: "Operand | None" = None, high: "Operand | None" = None) -> Value:
    numbers = [bound for bound in (low, high) if isinstance(bound, int | float) and bound == bound]
    if len(numbers) == 2:  # The kernel does not look for NaN in a bound.
        return a.apply("clamp", *numbers)
    raised = a if low is None else a.apply("maximum", low)
    return raised if high is None else raised.apply("minimum", high)


operation("hardtanh")(lambda a, low=-1, high=1: _clamp(a, low, high))


@operation("threshold_backward")
def _threshold_backward(gradient: Value, a: Value, threshold: float) -> Value:
    return gradient.apply("relu_slope", a) if threshold == 0 else (a <= threshold).where(0, gradient)


@operation("fmod")
def _fmod(a: Operand, b: Operand) -> Value:
    if isinstance(b, Value) and not promoted([a, b]).startswith("float"):
        expect(b.apply("eq", 0), False)  # PyTorch raises an error.
    return elementwise("fmod", a, b)


def _wraps(rest: Value, b: Operand) -> Value:
    """Returns where a remainder has another sign than its divisor."""
    return rest.apply("ne", 0) * (rest < 0).apply("ne", b < 0)


@operation("remainder")
def _remainder(a: Operand, b: Operand) -> Value:
    rest = _fmod(a, b)
    return _wraps(rest, b).where(rest + b, rest)


@operation("floor_divide")
def _floor_divide(a: Operand, b: Operand) -> Value:
    rest = _fmod(a, b)
    quotient = elementwise("div", a - rest, b)
    lowered = _wraps(rest, b).where(quotient - 1, quotient)
    if not rest.real:
        return lowered
    by_zero = b.apply("eq", 0) if isinstance(b, Value) else rest.builder.constant(b == 0, "bool")
    return by_zero.where(elementwise("div", a, b), lowered.apply("round"))


@operation("div")
def _div(a: Value, b: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return a / b
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    if promoted([a, b]).startswith("float"):
        return (a / b).apply("trunc")
    return elementwise("div", a - _fmod(a, b), b)


@operation("pow")
def _pow(a: Operand, exponent: Operand) -> Operand:
    if isinstance(a, Value) and not isinstance(exponent, Value):
        base = a.to(promoted([a, exponent]))
        if exponent in (1, 2, 3, 4) or (not base.real and exponent <= 64):
            return functools.reduce(operator.mul, [base] * int(exponent), 1)
        if exponent in (-1, -2):
            return 1 / (base * base if exponent == -2 else base)
        if exponent in (0.5, -0.5):
            return base.apply("sqrt" if exponent > 0 else "rsqrt")
    if not promoted([a, exponent]).startswith("float"):
        raise UntraceableError("integers")
    return elementwise("pow", a, exponent)


@operation("polygamma")
def _polygamma(order: int, a: Value) -> Value:
    if order > 1:
        raise UntraceableError("an order above 1")
    return a.apply("trigamma" if order else "digamma")


@operation("xlogy")
def _xlogy(a: Any, b: Any) -> Value:
    builder = (a if isinstance(a, Value) else b).builder
    dtype = promoted([a, b, 1.0])
    a, b = (x if isinstance(x, Value) else builder.constant(x, dtype) for x in (a, b))
    return (a.apply("eq", 0) * b.apply("eq", b)).where(0, a * b.apply("log"))  # type: ignore[no-any-return]


@operation("nan_to_num")
def _nan_to_num(
    a: Value, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Value:
    if not a.real:
        return a
    largest = float(np.finfo(a.dtype).max)
    result = a.apply("ne", a).where(nan or 0, a)
    result = a.apply("eq", math.inf).where(largest if posinf is None else posinf, result)
    return a.apply("eq", -math.inf).where(-largest if neginf is None else neginf, result)


@operation("expect")
def expect(a: Value, value: float) -> None:
    """Stops the run unless every element has this value.

    Python read it from a tensor, and may have acted on it.
    """
    a.builder.emit("expect", "int64", [a.to("int64")], value)
