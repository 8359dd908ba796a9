"""Trains the shipped HalfCheetah configs, makes each policy smaller in both ways, and writes the table.

It needs the `mujoco` and `int8` extras. Runs that are in the folder already are not trained again.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import repertory
from bench.pages import figure, rewrite

_EPISODES = 100
# By name: the env steps to train for, or None to stop where the config does, and the student's layers.
_TEACHERS = {
    "td3": (200_000, [32, 32]),
    "sac": (100_000, [32, 32]),
    "ppo-solved": (None, [16, 16]),
    "ppo": (1_000_000, [16, 16]),
}


def _row(teacher: str, how: str, comparison: dict[str, Any]) -> str:
    sizes, seconds, scores = comparison["bytes"], comparison["seconds"], comparison["score"]
    low, high = (100 * each / scores[0] for each in comparison["difference_interval"])
    cells = [
        teacher,
        how,
        f"{sizes[0]:,} to {sizes[1]:,}",
        f"{sizes[0] / sizes[1]:.2f}",
        " to ".join(figure(1e6 * each) for each in seconds),
        " to ".join(map(figure, scores)),
        f"{100 * comparison['difference'] / scores[0]:+.1f}% ({low:+.1f} to {high:+.1f})",
    ]
    print(row := f"| {' | '.join(cells)} |", flush=True)
    return row


def main() -> None:
    options = argparse.ArgumentParser("python -m bench.shrinking", description=__doc__)
    options.add_argument("folder", type=Path, help="where the trained runs are kept")
    folder = options.parse_args().folder
    rows = [
        "| policy | made smaller by | bytes | ratio | µs for an action | score | change (95% interval) |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    for name, (env_steps, hidden) in _TEACHERS.items():
        run, algorithm = folder / name, name.partition("-")[0]
        label = f"{algorithm.upper()}, " + (f"{env_steps:,} steps" if env_steps else "until solved")
        if not run.exists():
            budget = {"stop.mean_return": None, "stop.env_steps": env_steps} if env_steps else {}
            repertory.train(f"{algorithm}-half-cheetah.yaml", budget | {"run_dir": run}, quiet=True)
        with tempfile.TemporaryDirectory() as out:
            exported = repertory.export(run, f"{out}/int8.onnx", int8=True, episodes=_EPISODES)
            rows.append(_row(label, "`--int8`", exported["comparison"]))
            distilled = repertory.distill(run, f"{out}/small", hidden, episodes=_EPISODES)
            rows.append(_row(label, f"`--hidden {hidden[0]},{hidden[1]}`", distilled))
    rewrite("guide/smaller.md", "shrinking", "\n".join(rows))


if __name__ == "__main__":
    main()
