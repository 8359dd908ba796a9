"""Draws line charts as inline SVG, which needs no script and no library to show."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from repertory.core.data.columns import Array

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#555555")
_GOLDEN_ANGLE = 137.5  # Hues that are so many degrees apart stay distinct for longest.
# The edges of the plot, within a picture of 410 by 200.
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 390, 8, 178


@dataclass(frozen=True)
class _Axes:
    """The ranges of a chart, which place env steps and values in the picture."""

    most_steps: float
    low: float
    high: float

    @classmethod
    def around(cls, steps: Array, values: Array) -> "_Axes":
        """Returns axes that hold these points, with a margin above and below."""
        low, high = values.min(), values.max()
        all_zero = not (high > low or high)
        margin = 1 if all_zero else max(0.12 * (high - low), 1e-3 * abs(high), 1e-9)
        return cls(most_steps=max(steps.max(), 1), low=low - margin, high=high + margin)

    def x(self, steps: float) -> float:
        """Returns how far from the picture's left edge so many env steps lie."""
        return float(_LEFT + (_RIGHT - _LEFT) * steps / self.most_steps)

    def y(self, value: float) -> float:
        """Returns how far from the picture's top a value lies. One that is out of range is at the edge."""
        share = np.clip((value - self.low) / (self.high - self.low), 0, 1)
        return float(_BOTTOM - (_BOTTOM - _TOP) * share)

    def points(self, steps: Array, values: Array) -> str:
        """Returns points as SVG's attribute `points` lists them."""
        pairs = zip(steps, values, strict=True)
        return " ".join(f"{self.x(step):.1f},{self.y(value):.1f}" for step, value in pairs)


def chart(lines: Mapping[str, Array], baselines: Sequence[tuple[str, Array]] = ()) -> str:
    """Returns an SVG chart of some means and their intervals, given a `group_curve` for each colour.

    The means set the scale, so a wide interval runs off it. Each baseline is a label, which is already HTML,
    and a `group_curve` that is drawn dashed.
    """
    points = np.concatenate([*lines.values(), *(curve for _, curve in baselines)])
    axes = _Axes.around(steps=points[:, 0], values=points[:, 1])
    parts = list(_grid(axes))
    for label, curve in baselines:
        parts += _baseline(axes, label, curve)
    for colour, curve in lines.items():
        parts += _line(axes, colour, curve)
    return f'<svg viewBox="0 0 410 200" role="img">{"".join(parts)}</svg>'


def colour_of(index: int) -> str:
    """Returns the CSS colour of the line with this index."""
    if index < len(_COLOURS):
        return _COLOURS[index]
    return f"hsl({index * _GOLDEN_ANGLE % 360:.1f} 55% 42%)"


def _grid(axes: _Axes) -> Iterator[str]:
    """Yields the labels of both axes, and the horizontal grid lines."""
    for steps in _round_values(0, axes.most_steps):
        yield f'<text x="{axes.x(steps):.0f}" y="194" text-anchor="middle">{_label(steps)}</text>'
    for value in _round_values(axes.low, axes.high):
        y = axes.y(value)
        yield f'<path class="grid" d="M{_LEFT} {y:.1f}H{_RIGHT}"/>'
        yield f'<text x="{_LEFT - 5}" y="{y + 3:.0f}" text-anchor="end">{_label(value)}</text>'


def _line(axes: _Axes, colour: str, curve: Array) -> Iterator[str]:
    """Yields the band of one curve's interval, the line of its mean, and a dot at its end."""
    steps, mean, low, high = curve.T
    upper_edge = axes.points(steps, high)
    lower_edge = axes.points(steps[::-1], low[::-1])
    yield f'<polygon points="{upper_edge} {lower_edge}" fill="{colour}" opacity=".15"/>'
    yield f'<polyline points="{axes.points(steps, mean)}" fill="none" stroke="{colour}" stroke-width="1.6"/>'
    yield f'<circle cx="{axes.x(steps[-1]):.1f}" cy="{axes.y(mean[-1]):.1f}" r="2.2" fill="{colour}"/>'


def _baseline(axes: _Axes, label: str, curve: Array) -> Iterator[str]:
    """Yields a dashed line that keeps each value up to the score that it came with, and its label."""
    steps = np.repeat(np.append(0, curve[:, 0]), 2)[1:-1]
    points = axes.points(steps, np.repeat(curve[:, 1], 2))
    yield f'<polyline class="baseline" points="{points}" fill="none" stroke="#666" stroke-dasharray="4 3"/>'
    x, y = axes.x(steps[-1]), axes.y(curve[-1, 1]) + 12
    yield f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="end">{label}</text>'


def _round_values(low: float, high: float) -> list[float]:
    """Returns the values in a range to label: up to six, spaced by 1, 2 or 5 times a power of ten."""
    least_spacing = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(least_spacing))
    spacing = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least_spacing)
    return [spacing * count for count in range(math.ceil(low / spacing), math.floor(high / spacing) + 1)]


def _label(value: float) -> str:
    """Returns a number in at most four digits, such as 2500, 25k or 2.5M."""
    for least, unit, suffix in ((1e9, 1e9, "G"), (1e6, 1e6, "M"), (1e4, 1e3, "k")):
        if abs(value) >= least:
            return f"{value / unit:.4g}{suffix}"
    return f"{value + 0:.4g}"  # Adding 0 turns -0.0 into 0.0.
