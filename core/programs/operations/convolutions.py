"""Convolutions and pooling, as matrix products and reductions over a view of the windows."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from repertory.core.programs.operations.indexing import gather, scatter
from repertory.core.programs.operations.products import matmul
from repertory.core.programs.operations.shapes import padded
from repertory.core.programs.operations.table import operation
from repertory.core.programs.values import Value


class _Windows(NamedTuple):
    """A sliding window, with an entry for each of an image's last axes.

    `counts` is the number of its places.
    """

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    counts: tuple[int, ...]

    @classmethod
    def of(cls, count: tuple[int, ...], *options: int | Sequence[int]) -> "_Windows":
        """Takes the size, stride, padding and dilation, each as one number or one for each axis."""
        size, stride, padding, dilation = (
            tuple(np.broadcast_to(each, len(count)).tolist()) for each in options
        )
        return cls(size, stride, padding, dilation, count)

    def _padded_shape(self, shape: tuple[int, ...]) -> tuple[list[int], list[int]]:
        """Returns where an image starts in its padded form, and the shape of that."""
        leading = len(shape) - len(self.size)
        sides = [
            max((count - 1) * stride + (size - 1) * dilation + 1, side + padding)
            for side, (size, stride, padding, dilation, count) in zip(
                shape[leading:], zip(*self, strict=True), strict=True
            )
        ]
        return [*[0] * leading, *self.padding], [*shape[:leading], *sides]

    def _view(self, image: Value) -> Value:
        leading = image.ndim - len(self.size)
        steps = image.strides[leading:]
        strides = [
            step * factor
            for factors in (self.stride, self.dilation)
            for step, factor in zip(steps, factors, strict=True)
        ]
        return image.strided(
            (*image.shape[:leading], *self.counts, *self.size), (*image.strides[:leading], *strides)
        )

    def over(self, image: Value, fill: float = 0) -> Value:
        """Returns the windows over an image, as [..., *counts, *size]."""
        return self._view(padded(image, *self._padded_shape(image.shape), fill))

    def places(self, windows: Value) -> Iterator[Value]:
        """Yields, for each place in a window, what all the windows have there, as [..., *counts]."""
        for place in itertools.product(*map(range, self.size)):
            part = windows
            for index in reversed(place):
                part = part.select(-1, index)
            yield part

    def add_up(self, windows: Value, shape: tuple[int, ...], order: list[int]) -> Value:
        """Returns the image of this shape that has at each pixel the sum of the windows that cover it."""
        before, sides = self._padded_shape(shape)
        image = windows.builder.empty(sides, windows.dtype, order).assign(0)
        for total, part in zip(self.places(self._view(image)), self.places(windows), strict=True):
            total.assign(total + part)
        return image.strided(
            shape, image.strides, sum(map(math.prod, zip(before, image.strides, strict=True)))
        )


class _Convolution:
    """A convolution's three products.

    Inside it, channels come last and the groups are a batch of products.
    """

    def __init__(self, weight: Value, count: tuple[int, ...], groups: int, *options: Sequence[int]) -> None:
        self._windows = _Windows.of(count, weight.shape[2:], *options)
        self._groups = groups
        self._shape = weight.shape
        self._weight = weight.movedim(1, -1).reshape(groups, weight.shape[0] // groups, -1)
        self._channels_last = [0, *range(2, weight.ndim), 1]

    def _patches(self, image: Value) -> Value:
        """Returns the windows as [groups, rows * places, a window's values]."""
        windows = self._windows.over(image.copy(order=self._channels_last))
        rows, channels, *rest = windows.shape
        grouped = windows.reshape(rows, self._groups, channels // self._groups, *rest)
        return grouped.movedim(2, -1).movedim(1, 0).reshape(self._groups, -1, self._weight.shape[-1])

    def _by_group(self, maps: Value) -> Value:
        """Returns maps [rows, channels, *count] as [groups, rows * places, a group's channels]."""
        return maps.movedim(1, -1).reshape(-1, self._groups, self._weight.shape[1]).movedim(1, 0)

    def forward(self, image: Value, bias: Value | None = None) -> Value:
        addend = bias and bias.reshape(self._groups, 1, -1)
        maps = matmul(self._patches(image), self._weight.T, addend, order=[1, 0, 2])
        return maps.movedim(0, 1).reshape(image.shape[0], *self._windows.counts, -1).movedim(-1, 1)

    def to_image(self, maps: Value, shape: tuple[int, ...]) -> Value:
        patches = matmul(self._by_group(maps), self._weight)
        windows = patches.reshape(self._groups, shape[0], *self._windows.counts, *self._windows.size, -1)
        windows = windows.movedim(0, 1).movedim(-1, 2)
        windows = windows.reshape(shape[0], shape[1], *windows.shape[3:])
        return self._windows.add_up(windows, shape, self._channels_last)

    def to_weight(self, maps: Value, image: Value) -> Value:
        weight = matmul(self._by_group(maps).T, self._patches(image))
        return weight.reshape(self._shape[0], *self._shape[2:], -1).movedim(-1, 1)

    def bias_gradient(self, maps: Value) -> Value:
        return self._by_group(maps).sum(1)


@operation("convolution", takes_result=True)
def _convolution(result: Value, a: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
    *sliding, transposed, _, groups = options
    if not transposed:
        return _Convolution(weight, result.shape[2:], groups, *sliding).forward(a, bias)
    image = _Convolution(weight, a.shape[2:], groups, *sliding).to_image(a, result.shape)
    return image + bias.reshape(-1, *[1] * (a.ndim - 2)) if bias else image


@operation("convolution_backward")
def _convolution_backward(
    gradient: Value, a: Value, weight: Value, _: Any, *options: Any
) -> tuple[Value, ...]:
    *sliding, transposed, _, groups, _ = options
    convolution = _Convolution(weight, (a if transposed else gradient).shape[2:], groups, *sliding)
    if transposed:
        return (
            convolution.forward(gradient),
            convolution.to_weight(a, gradient),
            gradient.sum(0, *range(2, a.ndim)),
        )
    return (
        convolution.to_image(gradient, a.shape),
        convolution.to_weight(gradient, a),
        convolution.bias_gradient(gradient),
    )


@operation("max_pool2d_with_indices", takes_result=True)
def _max_pool(
    result: Value, a: Value, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, *_: Any
) -> tuple[Value, Value]:
    sliding = _Windows.of(result.shape[-2:], size, stride or size, padding, dilation)
    pixels = a.builder.constant(np.arange(math.prod(a.shape[-2:])).reshape(a.shape[-2:]), "float32")
    places = zip(
        sliding.places(sliding.over(a, -math.inf)), sliding.places(sliding.over(pixels, -1)), strict=True
    )
    largest, index = next(places)
    for value, pixel in places:
        # As in PyTorch, the first of the largest wins, but the last NaN. Padding never does.
        index = ((value > largest) + value.apply("ne", value) + (index < 0)).where(pixel, index)
        largest = largest.apply("maximum", value)
    return largest, index.expand(result.shape)


@operation("max_pool2d_with_indices_backward")
def _max_pool_backward(gradient: Value, a: Value, *options: Any) -> Value:
    gradient, index = (each.reshape(*each.shape[:-2], -1) for each in (gradient, options[-1]))
    zeros = a.builder.full((*a.shape[:-2], math.prod(a.shape[-2:])), 0, a.dtype)
    return scatter(zeros, -1, index, gradient, "add")


def _averaging(
    a: Value, count: tuple[int, ...], size: Any, stride: Any = (), padding: Any = 0, *options: Any
) -> tuple[_Windows, Value]:
    """Returns the windows of an average pooling, and what each one's sum is divided by."""
    defaults: list[Any] = [False, True, None]
    _, with_padding, divisor = [*options, *defaults[len(options) :]]
    sliding = _Windows.of(count, size, stride or size, padding, 1)
    lengths = []
    for side, (length, step, margin, _, places) in zip(a.shape[-2:], zip(*sliding, strict=True), strict=True):
        starts = np.arange(places) * step - margin
        counted = (-margin, side + margin) if with_padding else (0, side)
        lengths.append(np.clip(starts + length, *counted) - np.clip(starts, *counted))
    return sliding, a.builder.constant(divisor or np.outer(*lengths), a.dtype)


@operation("avg_pool2d", takes_result=True)
def _average_pool(result: Value, a: Value, *options: Any) -> Value:
    sliding, divisor = _averaging(a, result.shape[-2:], *options)
    first, *others = sliding.places(sliding.over(a))
    return sum(others, first) / divisor


@operation("avg_pool2d_backward")
def _average_pool_backward(gradient: Value, a: Value, *options: Any) -> Value:
    sliding, divisor = _averaging(a, gradient.shape[-2:], *options)
    shares = (gradient / divisor).unsqueeze(-1).unsqueeze(-1)
    return sliding.add_up(shares.expand((*gradient.shape, *sliding.size)), a.shape, a.order)


def _cells(image: Value, pooled: Value) -> Iterator[tuple[Value, Value]]:
    """Yields each cell of an adaptive pooling: its part of the image, and its one pixel of the result."""
    for place in itertools.product(*map(range, pooled.shape[-2:])):
        part, pixel = image, pooled
        for axis, index in zip((-2, -1), place, strict=True):
            side, count = image.shape[axis], pooled.shape[axis]
            start, end = index * side // count, -(-(index + 1) * side // count)
            part, pixel = part.narrow(axis, start, end - start), pixel.narrow(axis, index, 1)
        yield part, pixel


@operation("_adaptive_avg_pool2d", takes_result=True)
def _adaptive_average_pool(result: Value, a: Value, _: Any) -> Value:
    pooled = a.builder.empty(result.shape, a.dtype, result.order)
    for part, pixel in _cells(a, pooled):
        pixel.assign(part.mean(-2, -1))
    return pooled


@operation("_adaptive_avg_pool2d_backward")
def _adaptive_average_pool_backward(gradient: Value, a: Value) -> Value:
    image = a.builder.empty(a.shape, a.dtype, a.order).assign(0)
    for part, pixel in _cells(image, gradient):
        part.assign(part + pixel / math.prod(part.shape[-2:]))
    return image


@operation("adaptive_max_pool2d", takes_result=True)
def _adaptive_max_pool(result: Value, a: Value, _: Any) -> tuple[Value, Value]:
    indices = a.builder.empty(result.shape, "int64")
    pixels = a.builder.constant(np.arange(math.prod(a.shape[-2:])).reshape(a.shape[-2:]), "int64").expand(
        a.shape
    )
    for (part, index), (numbers, _) in zip(_cells(a, indices), _cells(pixels, indices), strict=True):
        best = part.reshape(*a.shape[:-2], -1).along("locate", -1, False, dtype="int64")
        index.assign(gather(numbers.reshape(*a.shape[:-2], -1), -1, best).unsqueeze(-1))
    return gather(a.reshape(*a.shape[:-2], -1), -1, indices.reshape(*a.shape[:-2], -1)), indices


operation("adaptive_max_pool2d_backward")(_max_pool_backward)
