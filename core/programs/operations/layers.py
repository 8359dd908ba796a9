"""Softmax, normalisation, and the activations and losses that are common enough to deserve short forms."""

import math
from collections.abc import Sequence
from typing import Any

from repertory.core.programs.operations.table import operation
from repertory.core.programs.values import Value


def _wide(a: Value, dim: int) -> Value:
    """Lays out a value so that work along a short axis can run on whole vectors across the others."""
    if a.ndim < 2 or a.shape[dim] >= 16 or a.strides[dim] != 1:
        return a
    return a.copy(order=[dim % a.ndim, *(axis for axis in a.order if axis != dim % a.ndim)])


@operation("_softmax")
def _softmax(a: Value, dim: int, *_: Any) -> Value:
    a = _wide(a, dim)
    powers = (a - a.reduce("largest", [dim])).apply("exp")
    return powers / powers.sum(dim)


@operation("_safe_softmax")
def safe_softmax(a: Value, dim: int, *_: Any) -> Value:
    """Returns the softmax, but zeros where every value is minus infinity."""
    a = _wide(a, dim)
    largest = a.reduce("largest", [dim])
    empty = largest.apply("eq", -math.inf)
    powers = (a - empty.where(0, largest)).apply("exp")
    return powers * empty.where(0, 1 / powers.sum(dim))


@operation("_log_softmax")
def _log_softmax(a: Value, dim: int, *_: Any) -> Value:
    a = _wide(a, dim)
    shifted = a - a.reduce("largest", [dim])
    return shifted - shifted.apply("exp").sum(dim).apply("log")


@operation("_softmax_backward_data")
def softmax_backward(gradient: Value, result: Value, dim: int, *_: Any) -> Value:
    """Returns the gradient at a softmax's input."""
    gradient, result = _wide(gradient, dim), _wide(result, dim)
    return result * (gradient - (gradient * result).sum(dim))


@operation("_log_softmax_backward_data")
def _log_softmax_backward(gradient: Value, result: Value, dim: int, *_: Any) -> Value:
    gradient, result = _wide(gradient, dim), _wide(result, dim)
    return gradient - result.apply("exp") * gradient.sum(dim)


# Normalisation.


def _rows(a: Value, width: int) -> Value:
    return a.reshape(-1, width).contiguous()


def _normalize_rows(
    a: Value, weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, Value, Value]:
    """Returns contiguous rows standardised and scaled, with each row's mean and 1 over its deviation."""
    builder, (rows, width) = a.builder, a.shape
    weight, bias = (
        builder.full([width], default, a.dtype) if given is None else _rows(given, width)
        for given, default in ((weight, 1), (bias, 0))
    )
    if a.dtype != "float32":
        mean = a.mean(1)
        scale = ((a - mean).reduce("squares", [1]) / width + eps).apply("rsqrt")
        return (a - mean) * scale * weight + bias, mean, scale
    result, mean, scale = builder.empty(a.shape), builder.empty((rows, 1)), builder.empty((rows, 1))
    builder.emit("layer_norm", "float32", [result, mean, scale, a, weight, bias], eps)
    return result, mean, scale


def _rows_backward(
    gradient: Value, a: Value, mean: Value, scale: Value, weight: Value | None
) -> tuple[Value, Value]:
    """Returns the gradients of `_normalize_rows` at its input and at its weight."""
    builder, width = a.builder, a.shape[1]
    mean, scale = mean.reshape(-1, 1), scale.reshape(-1, 1)
    weight = builder.full([width], 1, a.dtype) if weight is None else _rows(weight, width)
    if a.dtype != "float32":
        standard, scaled = (a - mean) * scale, gradient * weight
        return (scaled - scaled.mean(1) - standard * (scaled * standard).mean(1)) * scale, (
            gradient * standard
        ).sum(0)
    at_input, at_weight = builder.empty(a.shape), builder.empty([width])
    builder.emit("layer_norm_slope", "float32", [at_input, gradient, a, mean, scale, weight])
    builder.emit("layer_norm_weight_slope", "float32", [at_weight, gradient, a, mean, scale])
    return at_input, at_weight


@operation("native_layer_norm")
def _layer_norm(
    a: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, ...]:
    return _normalize_rows(_rows(a, math.prod(shape)), weight, bias, eps)


@operation("native_layer_norm_backward")
def _layer_norm_backward(
    gradient: Value, a: Value, shape: Sequence[int], mean: Value, scale: Value, weight: Value | None, *_: Any
) -> tuple[Value, ...]:
    gradient, a = (_rows(each, math.prod(shape)) for each in (gradient, a))
    return *_rows_backward(gradient, a, mean, scale, weight), gradient.sum(0)


def _affine(a: Value, weight: Value | None, bias: Value | None) -> Value:
    """Scales and shifts each channel, which is axis 1."""
    weight, bias = (each and _by_channel(each, a) for each in (weight, bias))
    return a.apply("multiply_add", weight or 1, bias) if bias else a * (weight or 1)


def _by_channel(values: Value, a: Value) -> Value:
    return values.reshape(-1, *[1] * (a.ndim - 2))


@operation("native_group_norm")
def _group_norm(a: Value, weight: Value | None, bias: Value | None, *sizes: Any) -> tuple[Value, ...]:
    _, channels, area, groups, eps = sizes
    standard, mean, scale = _normalize_rows(_rows(a, channels // groups * area), None, None, eps)
    return _affine(standard.reshape(*a.shape), weight, bias), mean, scale


@operation("native_group_norm_backward")
def _group_norm_backward(
    gradient: Value, a: Value, mean: Value, scale: Value, weight: Value | None, *sizes: Any
) -> tuple[Value, ...]:
    _, channels, area, groups, _ = sizes
    width, others = channels // groups * area, [0, *range(2, a.ndim)]
    rows = _rows(a, width)
    at_input, _ = _rows_backward(_rows(_affine(gradient, weight, None), width), rows, mean, scale, None)
    standard = ((rows - mean.reshape(-1, 1)) * scale.reshape(-1, 1)).reshape(*a.shape)
    return at_input, (gradient * standard).sum(*others), gradient.sum(*others)


@operation("native_batch_norm")
def _batch_norm(
    a: Value, weight: Value | None, bias: Value | None, *statistics: Any
) -> tuple[Value | None, ...]:
    running_mean, running_variance, training, momentum, eps = statistics
    if not training:
        scale = (_by_channel(running_variance, a) + eps).apply("rsqrt")
        return _affine((a - _by_channel(running_mean, a)) * scale, weight, bias), None, None
    others, count = [0, *range(2, a.ndim)], a.size // a.shape[1]
    mean = a.mean(*others)
    centred = a - mean
    squares = centred.reduce("squares", others)
    if running_mean is not None:
        running_mean.assign(mean.reshape(-1) * momentum + running_mean * (1 - momentum))
        running_variance.assign(
            squares.reshape(-1) * (momentum / (count - 1)) + running_variance * (1 - momentum)
        )
    scale = (squares / count + eps).apply("rsqrt")
    return _affine(centred * scale, weight, bias), mean, scale


@operation("native_batch_norm_backward")
def _batch_norm_backward(
    gradient: Value, a: Value, weight: Value | None, *statistics: Any
) -> tuple[Value, ...]:
    running_mean, running_variance, mean, scale, training, eps, _ = statistics
    if not training:
        mean, scale = running_mean, (running_variance + eps).apply("rsqrt")
    others, count = [0, *range(2, a.ndim)], a.size // a.shape[1]
    standard = (a - _by_channel(mean, a)) * _by_channel(scale, a)
    at_weight, at_bias = (gradient * standard).sum(*others), gradient.sum(*others)
    if training:
        gradient = gradient - standard.apply("multiply_add", at_weight / count, at_bias / count)
    return gradient * _by_channel(scale * (weight or 1), a), at_weight, at_bias


@operation("_weight_norm_interface_backward")
def _weight_norm_backward(
    gradient: Value, direction: Value, length: Value, norm: Value, dim: int
) -> tuple[Value, Value]:
    along = (gradient * direction).sum(*(axis for axis in range(direction.ndim) if axis != dim)) / norm
    return (gradient - direction * (along / norm)) * (length / norm), along


# Activations.

operation("silu")(lambda a: a * a.apply("sigmoid"))
operation("leaky_relu")(lambda a, slope=0.01: (a > 0).where(a, a * slope))
operation("leaky_relu_backward")(lambda gradient, a, slope, _: (a > 0).where(gradient, gradient * slope))


@operation("silu_backward")
def _silu_backward(gradient: Value, a: Value) -> Value:
    sigmoid = a.apply("sigmoid")
    return gradient * sigmoid * a.apply("multiply_add", 1 - sigmoid, 1)


@operation("softplus")
def _softplus(a: Value, beta: float = 1, threshold: float = 20) -> Value:
    scaled = a * beta
    return (scaled > threshold).where(a, scaled.apply("exp").apply("log1p") / beta)


@operation("softplus_backward")
def _softplus_backward(gradient: Value, a: Value, beta: float, threshold: float) -> Value:
    scaled = a * beta
    return (scaled > threshold).where(gradient, gradient * scaled.apply("sigmoid"))


# Losses. A reduction is 0 for none, 1 for the mean and 2 for the sum.


def _reduced(losses: Value, reduction: int) -> Value:
    return losses.reduce("sum") / (losses.size if reduction == 1 else 1) if reduction else losses


@operation("huber_loss")
def _huber(a: Value, target: Value, reduction: int = 1, delta: float = 1) -> Value:
    size = (a - target).apply("abs")
    inner = size.apply("minimum", delta)
    return _reduced(inner * inner.apply("multiply_add", -0.5, size), reduction)


@operation("huber_loss_backward")
def _huber_backward(gradient: Value, a: Value, target: Value, reduction: int, delta: float) -> Value:
    return (a - target).apply("clamp", -delta, delta) * (gradient / (a.size if reduction == 1 else 1))
