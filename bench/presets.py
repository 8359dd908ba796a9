"""Trains each algorithm at each preset for the same env steps, and rewrites the table of presets.

It measures time, so run it on a machine that is otherwise idle.
"""

import argparse
import statistics
import tempfile

import repertory
from bench.learning import defaults
from bench.pages import figure, rewrite

PRESETS = ("speed", "balanced", "quality")
TASKS = {
    "dqn": ("LunarLander-v3", 60_000),
    "sac": ("Pendulum-v1", 3_000),
    "ppo": ("LunarLander-v3", 150_000),
    "appo": ("LunarLander-v3", 150_000),
    "impala": ("CartPole-v1", 30_000),
    "a3c": ("CartPole-v1", 30_000),
}


def run(algorithm: str, preset: str, seed: int) -> tuple[float, float]:
    """Returns the score of the last weights, and the env steps per second."""
    env, env_steps = TASKS[algorithm]
    with tempfile.TemporaryDirectory() as folder:
        settings = {"preset": preset, "seed": seed, "stop.env_steps": env_steps, "evaluator.episodes": 0}
        result = repertory.train(defaults(algorithm, env), settings | {"run_dir": folder}, quiet=True)
        return repertory.evaluate(folder, episodes=30, seed=seed)["mean_return"], result.env_steps_per_second


def row(algorithm: str, seeds: range) -> str:
    """Runs the presets in turn for each seed, so that a slow spell of the machine falls on all alike."""
    runs = [[run(algorithm, preset, seed) for preset in PRESETS] for seed in seeds]
    env, env_steps = TASKS[algorithm]
    cells = [f"`{algorithm}`", f"{env}, {env_steps:,} env steps"]
    for of_preset in zip(*runs, strict=True):
        score, rate = map(statistics.median, zip(*of_preset, strict=True))
        cells.append(f"{figure(score)} at {figure(rate)}/s")
    text = f"| {' | '.join(cells)} |"
    print(text, flush=True)
    return text


def main() -> None:
    options = argparse.ArgumentParser("python -m bench.presets", description=__doc__)
    options.add_argument("algorithms", nargs="*", help=f"of {', '.join(TASKS)}; if given, nothing is written")
    options.add_argument("--first-seed", type=int, default=0)
    arguments = options.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + 5)
    rows = [row(algorithm, seeds) for algorithm in arguments.algorithms or TASKS]
    if not arguments.algorithms:
        heading = ["| algorithm | task | `speed` | `balanced` | `quality` |", "|---|---|--:|--:|--:|"]
        rewrite("guide/searching.md", "presets", "\n".join(heading + rows))


if __name__ == "__main__":
    main()
