"""Trains on one, two and three shards for the same env steps, and scores each run on fresh episodes."""

import argparse
import math
import statistics
from pathlib import Path
from typing import Any

import repertory
from bench.learning import TASKS
from bench.shards.hosts import running
from repertory.core.checkpoints import file_format

_CHECKPOINTS = 50

# Each run has the same environments in all, however many hosts they are on.
ENVS = {"ppo": 24, "sac": 6}


def train(name: str, count: int, seed: int) -> tuple[float, float]:
    """Returns the final score, and the env steps of the first checkpoint that reaches the target."""
    task = TASKS[name]
    settings: dict[str, Any] = {
        "seed": seed,
        "stop": {"env_steps": task.env_steps, "mean_return": None},
        "collector": {"count": 1, "envs": ENVS[name] // count},
        "evaluator.episodes": 0,  # It skips scores when training is quick, so checkpoints are scored instead.
        "checkpoint": {"every_steps": task.env_steps // _CHECKPOINTS, "keep": 2 * _CHECKPOINTS},
    }

    def score(path: Path) -> float:
        return float(repertory.evaluate(path, episodes=task.episodes, seed=seed)["measures"]["return"])

    with running(name, settings, count) as hosts:
        summary = hosts.run.wait(seconds=3600)
        assert summary["status"] == "finished" and "lost each other" not in hosts.run.output
        saved = sorted((hosts.run.run_dir / "checkpoints").glob("*-step*"))
        final = score(saved[-1])
        steps = next(
            (file_format.read(path).env_steps for path in saved if score(path) >= task.target), math.inf
        )
    print(
        f"  {name} on {count}, seed {seed}: {final:.1f}, {steps:,}; {summary['updates']:,} updates",
        flush=True,
    )
    return final, steps


def main() -> None:
    options = argparse.ArgumentParser("python -m bench.shards.scores", description=__doc__)
    options.add_argument("tasks", nargs="*", default=list(ENVS))
    options.add_argument("--seeds", type=int, default=5)
    arguments = options.parse_args()
    for name in arguments.tasks:
        for count in (1, 2, 3):
            scores, steps = zip(*(train(name, count, seed) for seed in range(arguments.seeds)), strict=True)
            print(
                f"{name} on {count} shard(s): scores {statistics.median(scores):.1f} ({min(scores):.1f} to"
                f" {max(scores):.1f}); reached {TASKS[name].target:g} at {statistics.median(steps):,.0f}"
                f" env steps ({min(steps):,.0f} to {max(steps):,.0f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
