"""Turns the arguments of `--sweep` into the overrides of each run, all checked before the first starts."""

import itertools
import math
import re
from pathlib import Path
from typing import Any

from repertory.actors.run_directory.directory import RunDirectory, default_path
from repertory.core.config import yaml_text
from repertory.core.config.load import load_config, parse_values
from repertory.core.errors import UsageError

_MOST_RUNS = 1000
_LONGEST_NAME_BYTES = 120


def expand_sweep(source: str, overrides: dict[str, Any], arguments: list[str]) -> list[dict[str, Any]]:
    """Returns the overrides of a run for each combination of the swept values, with a `run_dir` of its own.

    Args:
        source: The config's path or name.
        overrides: The overrides that all the runs share.
        arguments: The `key=a,b,c` of each `--sweep`.
    """
    axes = dict(map(_parse_axis, arguments))
    run_count = math.prod(len(values) for values in axes.values())
    if len(axes) < len(arguments) or run_count > _MOST_RUNS:
        raise UsageError(f"a sweep takes each key once, and makes at most {_MOST_RUNS:,} runs")
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    # Loading every config refuses a bad value before any run starts.
    first, *_ = [load_config(source, overrides | point) for point in points]
    folder = Path(first.config.run_dir or default_path(first.name))

    runs: dict[str, dict[str, Any]] = {}
    for number, point in enumerate(points):
        name = _directory_name(point)
        if name in runs:
            name = f"{name}-{number}"
        RunDirectory(folder / name).require_unused()
        runs[name] = overrides | point | {"run_dir": str(folder / name)}
    return list(runs.values())


def _parse_axis(argument: str) -> tuple[str, list[Any]]:
    """Splits `key=a,b,c` into the key and its values."""
    key, _, text = argument.partition("=")
    if not key or key == "run_dir" or not text.strip(", ") or len(text) > yaml_text.MAX_BYTES:
        raise UsageError(
            f"--sweep {argument!r:.80} should have the form key.path=a,b,c, for any key but run_dir"
        )
    return key, parse_values(key, text)


def _directory_name(point: dict[str, Any]) -> str:
    """Names a run's directory after its swept values, in safe characters and not at too great a length."""
    name = ",".join(f"{key}={value}" for key, value in point.items())
    name = re.sub(r"[^\w.=,+-]+", "_", name)
    return name.encode()[:_LONGEST_NAME_BYTES].decode(errors="ignore")
