"""Trains the shipped configs on many seeds, in real processes, and scores each run on 100 fresh episodes."""

import argparse
import statistics
import tempfile

import actors
from core.saved import Saved


def main() -> None:
    options = argparse.ArgumentParser("python -m bench.learning", description=__doc__)
    options.add_argument("configs", nargs="*", default=["cluster.yaml", "ppo.yaml"])
    options.add_argument("--seeds", type=int, default=10)
    arguments = options.parse_args()
    for config in arguments.configs:
        results, scores = [], []
        for seed in range(arguments.seeds):
            with tempfile.TemporaryDirectory() as folder:
                results.append(result := actors.train(config, {"seed": seed, "run_dir": folder}, quiet=True))
                scores.append(Saved(folder, {}, trust=True, with_env=True).evaluate(100, seed).mean_return)
            print(f"seed {seed}: {result.status} at {result.env_steps:,} env steps, scores {scores[-1]:.1f}")
        steps, seconds = ([getattr(result, name) for result in results] for name in ("env_steps", "seconds"))
        print(
            f"{config}: {sum(result.status == 'solved' for result in results)} of {len(results)} solved;"
            f" score median {statistics.median(scores):.1f}, lowest {min(scores):.1f};"
            f" env steps median {statistics.median(steps):,.0f}, most {max(steps):,};"
            f" seconds median {statistics.median(seconds):.1f}, most {max(seconds):.1f}"
        )


if __name__ == "__main__":
    main()
