"""`repertory serve` with a 64x64 policy for CartPole."""

import functools
import sys
import tempfile
from collections.abc import Callable

import repertory
from bench import load
from bench.timing import answer


def measured(measure: Callable[[Callable[[int], list[str]]], float], seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        repertory.train("ppo.yaml", {"run_dir": folder, "seed": seed, "stop.updates": 80}, quiet=True)
        return measure(lambda port: [sys.executable, "-m", "repertory", "serve", folder, "--port", str(port)])


if __name__ == "__main__":
    answer(
        {
            "serve": functools.partial(measured, load.requests_a_second),
            "serve-latency": functools.partial(measured, load.p99_microseconds),
        }
    )
