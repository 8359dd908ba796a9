"""Writes the report of `--profile`: time by activity, by native operation and by Python function."""

import contextlib
import pstats
from collections.abc import Mapping
from pathlib import Path

from repertory.actors.monitoring.bottleneck import Load

_MOST_FUNCTIONS = 15
_MOST_OPERATIONS = 25
_OPERATIONS_FILE = "operations.txt"


def write_timings(directory: Path, timings: Mapping[str, Mapping[str, tuple[int, float]]]) -> None:
    """Writes where the native updates of each policy spent their time."""
    lines = []
    for policy, operations in timings.items():
        if total := sum(seconds for _, seconds in operations.values()):
            lines += [
                f"\n==== native operations of policy {policy}: {total:.3f} s ====",
                "share  seconds  instructions  operation (kernel)",
            ]
            ranked = sorted(operations.items(), key=lambda item: -item[1][1])[:_MOST_OPERATIONS]
            lines += [
                f"{seconds / total:5.1%} {seconds:8.4f} {count:13,}  {name}"
                for name, (count, seconds) in ranked
            ]
    with contextlib.suppress(OSError):  # A profile is not worth failing a run for.
        directory.mkdir(exist_ok=True)
        (directory / _OPERATIONS_FILE).write_text("".join(f"{line}\n" for line in lines))


def write_profile(directory: Path, load: Load) -> Path:
    """Writes `breakdown.txt` in the directory that holds the `.prof` files, and returns its path."""
    path = directory / "breakdown.txt"
    with path.open("w") as file:
        print("From the first update on. Profiling itself slows Python code.\n", file=file)
        print(load.breakdown(), file=file)
        if (directory / _OPERATIONS_FILE).exists():
            file.write((directory / _OPERATIONS_FILE).read_text())
        for profile in sorted(directory.glob("*.prof")):
            print(f"\n==== {profile.stem} ====", file=file)
            stats = pstats.Stats(str(profile), stream=file)
            stats.strip_dirs().sort_stats("tottime").print_stats(_MOST_FUNCTIONS)
    return path
