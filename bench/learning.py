"""Trains configs for fixed budgets on several seeds, in real processes, and scores them on fresh episodes.

It rewrites the table and the curves in docs/design/results.md, and keeps the rows that it did not rerun.
"""

import argparse
import hashlib
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import repertory
from bench.pages import DOCS, figure, rewrite

KEPT = Path(__file__).with_name("learning.json")


class Task(NamedTuple):
    """One row. Its config is the shipped one of the same name, unless it gives or names one.

    `training` is laid over that. Rows that differ only in `scoring`, which is laid over it for the score,
    share their runs.
    """

    title: str
    env_steps: int
    target: float
    measure: str = "return"
    episodes: int = 100
    seeds: int = 5
    less_is_better: bool = False
    config: dict[str, Any] | str | None = None
    training: dict[str, Any] | None = None
    scoring: dict[str, Any] | None = None


def defaults(algorithm: str, env: str) -> dict[str, Any]:
    return {"env": {"id": env}, "policy": {"algorithm": algorithm}}


TASKS = {
    "cluster": Task("DQN, CartPole-v1", 100_000, 475),
    "dqn-acrobot": Task("DQN, Acrobot-v1", 100_000, -90),
    "dqn-defaults": Task(
        "DQN, LunarLander-v3, default settings", 100_000, 150, config=defaults("dqn", "LunarLander-v3")
    ),
    "dqn-lunar-lander": Task("DQN, LunarLander-v3", 200_000, 200),
    "dqn-minatar": Task("DQN, MinAtar Breakout", 300_000, 10),
    "ppo": Task("PPO, CartPole-v1", 100_000, 475),
    "ppo-defaults": Task(
        "PPO, LunarLander-v3, default settings", 1_000_000, 230, config=defaults("ppo", "LunarLander-v3")
    ),
    "ppo-lunar-lander": Task("PPO, LunarLander-v3", 1_000_000, 240),
    "ppo-half-cheetah": Task("PPO, HalfCheetah-v5", 1_000_000, 5500),
    "ppo-minatar": Task("PPO, MinAtar Breakout, flat MLP", 10_000_000, 28),
    "appo": Task("APPO, CartPole-v1", 300_000, 475),
    "impala": Task("IMPALA, CartPole-v1", 300_000, 475),
    "a3c": Task("A3C, CartPole-v1", 300_000, 475),
    "sac": Task("SAC, Pendulum-v1", 15_000, -170),
    "sac-half-cheetah": Task("SAC, HalfCheetah-v5", 100_000, 5500),
    "sac-cartpole": Task("SAC, CartPole-v1", 200_000, 475),
    "td3-half-cheetah": Task("TD3, HalfCheetah-v5", 200_000, 5500),
    "qrdqn-acrobot": Task("Quantile DQN, Acrobot-v1", 100_000, -80),
    "qrdqn-lunar-lander": Task("Quantile DQN, LunarLander-v3", 300_000, 230),
    "dqn-her-bits": Task("DQN with HER, 15 bits, share solved", 50_000, 0.9, "info/success"),
    "dqn-bits": Task(
        "DQN without HER, 15 bits, share solved",
        50_000,
        0.2,
        "info/success",
        less_is_better=True,
        config="dqn-her-bits",
        training={"replay.her": False},
    ),
    "sac-her-maze": Task("SAC with HER, PointMaze_UMaze-v3, share solved", 100_000, 0.9, "info/success"),
    "vdn-spread": Task("VDN, simple_spread_v4, for each agent", 2_000_000, -16, seeds=2),
    "qmix-foraging": Task("QMIX, Foraging-2s-8x8-2p-2f-coop-v3", 2_000_000, 0.9, "info/team_return", seeds=2),
    "mappo-spread": Task("MAPPO, simple_spread_v4, for each agent", 100_000, -20),
    "selfplay-tictactoe": Task(
        "Tic-tac-toe, share lost to random", 150_000, 0.02, "loss_rate", 1000, less_is_better=True
    ),
    "selfplay-connect-four": Task("Connect Four, share won from random", 700_000, 0.95, "win_rate", 1000),
    "psro-kuhn": Task(
        "PSRO, Kuhn poker, exploitability", 800_000, 0.05, "exploitability", less_is_better=True
    ),
    "berth": Task("Berth allocation, share of cost saved", 30_000, 0, "info/saving"),
    **{
        f"berth-{vessels}": Task(
            f"Berth allocation, share saved with {vessels} vessels",
            600_000,
            0,
            "info/saving",
            config="berth-any-size",
            scoring=None if vessels == 10 else {"env.kwargs.vessels": vessels},
        )
        for vessels in (10, 50, 200)
    },
    "hierarchy": Task("Hierarchy, share of targets reached", 80_000, 0.95),
}


def run(name: str, seed: int, runs: Path) -> dict[str, Any]:
    task = TASKS[name]
    config = task.config or name
    folder = runs / hashlib.sha256(repr((config, task.training, task.env_steps, seed)).encode()).hexdigest()
    if not folder.exists():
        settings = {
            "seed": seed,
            "run_dir": folder,
            "stop": {"env_steps": task.env_steps, "mean_return": None},
        }
        result = repertory.train(config, settings | (task.training or {}), quiet=True)
        print(f"{name} {seed}: trained for {result.seconds:.0f} s", flush=True)
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    curve = [
        (row["evaluator/env_steps"], round(row["evaluator/score"], 3))
        for row in rows
        if "evaluator/score" in row
    ]
    measures = repertory.evaluate(folder, episodes=task.episodes, seed=seed, overrides=task.scoring)[
        "measures"
    ]
    print(f"{name} {seed}: scores {measures[task.measure]:g}", flush=True)
    seconds = json.loads((folder / "summary.json").read_text())["seconds"]
    return {"score": round(measures[task.measure], 4), "seconds": round(seconds), "curve": curve}


def table(results: dict[str, list[dict[str, Any]]]) -> str:
    lines = [
        "| config | task | env steps | median | worst | best | seconds |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    for name, runs in results.items():
        task = TASKS[name]
        worst, *_, best = scores = sorted((run["score"] for run in runs), reverse=task.less_is_better)
        seconds = [run["seconds"] for run in runs if "seconds" in run]
        cells = [
            "" if isinstance(task.config, dict) else f"`{task.config or name}`",
            task.title,
            *map(figure, (task.env_steps, statistics.median(scores), worst, best)),
            figure(min(seconds)) if seconds else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def verdict(config: str, runs: list[dict[str, Any]]) -> str:
    """Says how many seeds reached the score that the task is held to."""
    task = TASKS[config]
    sign = -1 if task.less_is_better else 1
    reached = sum(sign * run["score"] >= sign * task.target for run in runs)
    return f"{config}: {reached} of {len(runs)} seeds reach {task.target:,g}"


def chart(results: dict[str, list[dict[str, Any]]]) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    results = {
        name: runs for name, runs in results.items() if not TASKS[name].scoring
    }  # Those repeat a curve.
    rows = -(-len(results) // 4)
    picture = Figure((12, 2.2 * rows), layout="constrained")
    for place, (config, runs) in enumerate(results.items(), 1):
        axes = picture.add_subplot(rows, 4, place)
        for each in runs:
            axes.plot(
                *zip(*each["curve"], strict=True), ".-", color="#1f6fb2", alpha=0.5, linewidth=1, markersize=2
            )
        axes.set_title(TASKS[config].title, fontsize=9)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    picture.supxlabel("the evaluator's score by env steps; a line for each seed", fontsize=9)
    picture.savefig(DOCS / "images/results.png", dpi=90)


def main() -> None:
    options = argparse.ArgumentParser("python -m bench.learning", description=__doc__)
    options.add_argument("configs", nargs="*", default=list(TASKS), help=f"of {', '.join(TASKS)}")
    options.add_argument("--redraw", action="store_true", help="train nothing")
    arguments = options.parse_args()
    if unknown := set(arguments.configs) - TASKS.keys():
        options.error(f"there is no task {', '.join(unknown)}")
    results = json.loads(KEPT.read_text()) if KEPT.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        for config in [] if arguments.redraw else arguments.configs:
            results[config] = [run(config, seed, Path(folder)) for seed in range(TASKS[config].seeds)]
            lines = (f'"{name}": {json.dumps(runs)}' for name, runs in results.items())
            KEPT.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    results = {config: results[config] for config in TASKS if config in results}
    for config, runs in results.items():
        print(verdict(config, runs))
    rewrite("design/results.md", "learning", table(results))
    chart(results)


if __name__ == "__main__":
    main()
