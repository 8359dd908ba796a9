"""How every contender is timed. Peers import this from their own environments, so it needs nothing."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

SECONDS = 6  # of steady state, for a rate
DATA = Path(__file__).parents[1] / ".peers/data"  # the data sets that the contenders share


class Scored(NamedTuple):
    """A workload's figure, and the score of the policy that was trained while it was measured, if any."""

    value: float
    score: float | None = None


def microseconds(call: Callable[[], object], calls: int = 500, repeats: int = 9) -> float:
    """The median, over `repeats` after a warm-up, of the mean time of `calls` calls."""
    means = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        for _ in range(calls):
            call()
        means.append((time.perf_counter() - began) / calls * 1e6)
    return statistics.median(means[1:])


class Rate:
    """Env steps a second after a warm-up, from a mark at the same point of every training cycle."""

    def __init__(self, warm_up_steps: int) -> None:
        self._warm_up = warm_up_steps
        self._marks: list[tuple[float, int]] = []

    def mark(self, env_steps: int) -> None:
        if env_steps >= self._warm_up:
            self._marks[1:] = [(time.perf_counter(), env_steps)]

    @property
    def done(self) -> bool:
        return len(self._marks) > 1 and self._marks[1][0] - self._marks[0][0] >= SECONDS

    @property
    def value(self) -> float:
        (began, before), (ended, after) = self._marks
        return (after - before) / (ended - began)


def note_time_and_stop(learning: Any) -> None:
    """A hook that writes down when the first update was made."""
    if learning.updates == 1:
        (learning.run_dir / "first-update").write_text(repr(time.time()))
        learning.stop()


def answer(workloads: Mapping[str, Callable[[int], float | Scored]]) -> None:
    """A contender's main: `python -m MODULE WORKLOAD SEED` prints its figure on the last line."""
    result = workloads[sys.argv[1]](int(sys.argv[2]))
    print(json.dumps((result if isinstance(result, Scored) else Scored(result))._asdict()), flush=True)
