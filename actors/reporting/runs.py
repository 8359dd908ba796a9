"""Reads runs from their directories, groups those that differ only by their seeds, and averages them.

None of a run's own code is imported.
"""

import collections
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from repertory.actors.reporting.curves import CurveReader
from repertory.actors.run_directory.directory import RunDirectory
from repertory.core import files
from repertory.core.config.raw_values import flattened
from repertory.core.data.columns import Array
from repertory.core.errors import UsageError
from repertory.core.playing.confidence import bootstrap_interval, interquartile_mean

_DRAWN_POINTS = 120  # the most points in a mean curve
_EVENT_BYTES = 1 << 16  # how much of the end of a run's log is read
_EVENT_LOG = "commander.log"
_LOG_BYTES = 1 << 12  # and of each actor's
_MOST_LOGS = 64
_PROGRESS_KEYS = ("seed", "env.stage")  # Runs of one config may differ in these.
_TASK_KEYS = ("env.id", "env.factory", "policy.algorithm")  # Their values start a config's name.
_MOST_SETTINGS_IN_NAME = 4


@dataclass(frozen=True)
class RunRecord:
    """What the report needs of one run."""

    name: str  # its directory
    config: dict[str, Any]  # by dotted key
    status: dict[str, Any]
    curves: dict[str, Array]  # by metric, each [points, (env steps, value)]
    events: list[str]  # the last lines of its supervisor's log


RunGroups = Mapping[str, Sequence[RunRecord]]  # runs that differ only by their seeds, under a name


def read_runs(paths: Sequence[Path]) -> list[RunRecord]:
    """Reads the runs at some paths, each of which is a run directory or a folder of them.

    A run that is given twice is read once.
    """
    by_real_path: dict[Path, Path] = {}
    for path in paths:
        if not (folders := run_folders(path)):
            raise UsageError(f"{path} is not a run directory, and holds none")
        by_real_path |= {folder.resolve(): folder for folder in folders}
    return [RunReader(folder).read() for folder in by_real_path.values()]


def run_folders(path: Path) -> list[Path]:
    """Returns `path` if it is a run directory, and otherwise the run directories in it."""
    if RunDirectory(path).holds_run:
        return [path]
    candidates = (config.parent for config in path.glob("*/config.yaml"))
    return sorted(folder for folder in candidates if RunDirectory(folder).holds_run)


class RunReader:
    """Reads one run, and again as it goes on. It follows no link that leads out of the run's directory."""

    def __init__(self, folder: Path) -> None:
        self._name = str(folder)
        self._directory = RunDirectory(folder)
        self._curves = CurveReader(self._directory.metrics)
        self._config: tuple[int, dict[str, Any]] = (0, {})  # as of the time at which it was written

    def read(self) -> RunRecord:
        """Returns the run as it stands."""
        directory = self._directory
        for path in (directory.config, directory.status, directory.metrics):
            if path.exists() and not self._is_own_file(path):
                raise UsageError(f"{path} is a link out of its run directory; put the file itself there")
        written = directory.config.stat().st_mtime_ns
        if written != self._config[0]:
            self._config = written, dict(flattened(directory.read_config()))
        # The supervisor's log may start in the file that was rotated out.
        tails = (self._tail(directory.logs / name, _EVENT_BYTES) for name in (f"{_EVENT_LOG}.1", _EVENT_LOG))
        events = "".join(tails)[-_EVENT_BYTES:].splitlines()
        return RunRecord(self._name, self._config[1], directory.read_status(), self._curves.read(), events)

    def logs(self) -> dict[str, str]:
        """Returns the end of each actor's log that has anything in it, by the actor's name."""
        paths = sorted(path for path in self._directory.logs.glob("*.log") if path.name != _EVENT_LOG)
        tails = {path.stem: self._tail(path, _LOG_BYTES) for path in paths[:_MOST_LOGS]}
        return {name: text for name, text in tails.items() if text}

    def videos(self) -> dict[int, Path]:
        """Returns the run's videos by their env steps."""
        names = (re.fullmatch(r"step-([0-9]+)", path.stem) for path in self._directory.videos.glob("*.mp4"))
        paths = {int(name[1]): self._directory.videos / f"{name[0]}.mp4" for name in names if name}
        return {steps: path for steps, path in paths.items() if self._is_own_file(path)}

    def _is_own_file(self, path: Path) -> bool:
        return path.is_file() and path.resolve().is_relative_to(self._directory.path.resolve())

    def _tail(self, path: Path, size: int) -> str:
        return files.tail(path, size).decode(errors="replace") if self._is_own_file(path) else ""


def grouped(runs: Sequence[RunRecord]) -> dict[str, list[RunRecord]]:
    """Groups the runs that differ only by their seeds, under names that tell their configs apart."""
    by_config = collections.defaultdict(list)
    for run in runs:
        unseeded = {key: value for key, value in run.config.items() if key not in _PROGRESS_KEYS}
        by_config[json.dumps(unseeded, sort_keys=True)].append(run)
    configs = [members[0].config for members in by_config.values()]
    by_name: dict[str, list[RunRecord]] = {}
    for name, members in zip(_names(configs), by_config.values(), strict=True):
        unique_name = f"{name} ({len(by_name) + 1})" if name in by_name else name
        by_name[unique_name] = members
    return by_name


def _names(configs: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Yields a name for each config.

    A name gives the environment and the algorithm, and then a few settings that differ among the configs
    that share those.
    """
    task_keys = [key for key in _TASK_KEYS if any(config.get(key) for config in configs)]
    all_keys = dict.fromkeys(key for config in configs for key in config)
    other_keys = [key for key in all_keys if key not in (*_PROGRESS_KEYS, *task_keys)]
    # A key that some configs merely lack is used only if no key has different values.
    varied_keys = [key for key in other_keys if _differ([config[key] for config in configs if key in config])]
    candidate_keys = varied_keys or other_keys
    for config in configs:
        same_task = [
            other for other in configs if all(other.get(key) == config.get(key) for key in task_keys)
        ]
        telling_keys = [key for key in candidate_keys if _differ([other.get(key) for other in same_task])]
        task = [str(config[key]) for key in task_keys if config.get(key)]
        settings = [f"{key}={config.get(key)}" for key in telling_keys[:_MOST_SETTINGS_IN_NAME]]
        yield ", ".join(task + settings)


def _differ(values: Sequence[Any]) -> bool:
    return len({str(value) for value in values}) > 1


def group_curve(curves: Sequence[Array]) -> Array:
    """Returns the interquartile mean of some runs' curves, as [points, (env steps, mean, low, high)].

    `low` and `high` are the ends of its bootstrap interval. It starts where every run has a value, and a run
    that ended early keeps its last value.
    """
    first = max(curve[0, 0] for curve in curves)
    last = max(curve[-1, 0] for curve in curves)
    grid = np.unique(np.concatenate([curve[:, 0] for curve in curves]))
    grid = grid[grid >= first] if len(grid) <= _DRAWN_POINTS else np.linspace(first, last, _DRAWN_POINTS)
    values = np.array([_resampled(curve, grid) for curve in curves]).T  # [points, runs]
    return np.column_stack([grid, interquartile_mean(values), [bootstrap_interval(row) for row in values]])


def _resampled(curve: Array, grid: Array) -> Array:
    """Returns a curve's value at each of the env steps in `grid`.

    That is the mean of its points since the previous entry of `grid`, if it has several there. Otherwise it
    is interpolated.
    """
    steps, values = curve.T
    bins = np.minimum(np.searchsorted(grid, steps), len(grid) - 1)
    inside = steps >= grid[0]
    counts = np.bincount(bins[inside], minlength=len(grid))
    sums = np.bincount(bins[inside], values[inside], minlength=len(grid))
    return np.where(counts > 1, sums / np.maximum(counts, 1), np.interp(grid, steps, values))
