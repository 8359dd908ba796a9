"""Reads a run's metrics as curves over env steps.

A curve is a float64 array [points, (env steps, value)], in the order of its env steps.
"""

import array
import contextlib
import math
from pathlib import Path

import msgspec
import numpy as np

from repertory.actors.run_directory.metrics_writer import MOST_NAMES, named_by_user
from repertory.core.data.columns import Array

_KEPT_POINTS = 512  # the most points in one run's curve
# These say when a line of metrics was written, and get no curves of their own.
_COUNTERS = ("env_steps", "agent_steps", "updates", "seconds", "evaluator/env_steps")


class CurveReader:
    """Follows a `metrics.jsonl` as it grows, and reads each line once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._decoder = msgspec.json.Decoder(dict[str, float])
        self._builders: dict[str, _CurveBuilder] = {}
        self._last_line = b""
        self._read_bytes = 0

    def read(self) -> dict[str, Array]:
        """Returns the curve of each metric so far, or none if the file is missing.

        Their number is limited, and more tightly for metrics that users' code has named.
        """
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._read_bytes - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:  # A resume has set some lines aside.
                self._builders, self._last_line, self._read_bytes = {}, b"", file.seek(0)
            for line in file:
                if self._add(line) or line.endswith(b"\n"):  # Otherwise it is still being written.
                    self._last_line = line
                    self._read_bytes += len(line)
        return {name: builder.curve() for name, builder in self._builders.items()}

    def _add(self, line: bytes) -> bool:
        """Adds a line's values to their curves, and returns whether it was whole."""
        try:
            metrics = self._decoder.decode(line)
            steps = metrics.get("evaluator/env_steps", metrics["env_steps"])
        except (msgspec.MsgspecError, ValueError, KeyError):
            return False
        for name in metrics.keys() - _COUNTERS:
            if name not in self._builders:
                if len(self._builders) >= MOST_NAMES * (2 if named_by_user(name) else 4):
                    continue
                self._builders[name] = _CurveBuilder()
            self._builders[name].add(steps, metrics[name])
        return True


class _CurveBuilder:
    """Makes a curve of any number of points in bounded memory.

    Neighbouring points are averaged, but the two ends stay exact.
    """

    def __init__(self) -> None:
        self._pending = array.array("d")  # env steps and value, in turn
        self._kept = np.zeros((0, 3))  # [points, (env steps, value, weight)]

    def add(self, steps: float, value: float) -> None:
        """Adds a point, which may come out of order."""
        self._pending.extend((steps, value))
        if len(self._pending) >= 2 * _KEPT_POINTS:
            self._merge_pending()

    def curve(self) -> Array:
        """Returns the curve of the points so far."""
        self._merge_pending()
        return self._kept[:, :2].copy()

    def _merge_pending(self) -> None:
        pending = np.reshape(self._pending, (-1, 2))
        self._pending = array.array("d")
        weighted = np.column_stack([pending, np.ones(len(pending))])
        points = np.concatenate([self._kept, weighted])
        points = points[np.argsort(points[:, 0], kind="stable")]
        self._kept = _thinned(points) if len(points) > _KEPT_POINTS else points


def _thinned(points: Array) -> Array:
    """Averages all but the first and last of some weighted points, in bins of equal width in env steps."""
    steps, values, weights = points[1:-1].T
    least_width = max(steps[-1] - steps[0], 1) / (_KEPT_POINTS - 4)
    # The width is a power of two, so that each wider bin is made of whole earlier ones.
    width = 2.0 ** math.ceil(math.log2(least_width))
    _, bins = np.unique(steps // width, return_inverse=True)
    bin_weights = np.bincount(bins, weights)
    shares = weights / bin_weights[bins]
    mean_steps = np.bincount(bins, steps * shares)
    mean_values = np.bincount(bins, values * shares)
    return np.vstack([points[0], np.column_stack([mean_steps, mean_values, bin_weights]), points[-1]])
