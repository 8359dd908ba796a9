"""The rate of updates on two shards that are a millisecond apart, against two learners on one host."""

import argparse
import statistics
import time
from typing import Any

from bench.shards.hosts import running


def dqn(batch_size: int) -> dict[str, Any]:
    return {
        "policy": {"algorithm": "dqn", "model": {"hidden": [256, 256]}, "batch_size": batch_size},
        "replay": {"samples_per_insert": batch_size // 4, "warmup": 20_000},
    }


def ppo(batch_size: int) -> dict[str, Any]:
    sizes = {"batch_size": batch_size, "rollout_steps": 8 * batch_size}
    return {"policy": {"algorithm": "ppo", "model": {"hidden": [256, 256]}} | sizes}


WORKLOADS = {"dqn-1024": dqn(1024), "dqn-4096": dqn(4096)} | {
    f"ppo-{size}": ppo(size) for size in (1024, 4096, 8192)
}
COMMON = {"env": {"id": "CartPole-v1"}, "evaluator": {"episodes": 0}, "learner": {"threads": 1}}


def milliseconds(config: dict[str, Any], seconds: float, round_trip_ms: float | None) -> float:
    """Returns the time of one update, on two shards or on two local learners. Both have two collectors."""
    local = round_trip_ms is None
    settings = {"collector.count": 2, "learner.count": 2} if local else {"collector.count": 1}
    with running(COMMON | config, settings, 1 if local else 2, (round_trip_ms or 0) / 2) as hosts:
        run = hosts.run
        run.until(lambda: run.status()["updates"] > 100)
        before = run.status()
        time.sleep(seconds)
        after = run.status()
        assert "lost each other" not in run.output
    return float(1000 * (after["seconds"] - before["seconds"]) / (after["updates"] - before["updates"]))


def main() -> None:
    options = argparse.ArgumentParser("python -m bench.shards.speed", description=__doc__)
    options.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    options.add_argument("--round-trip", type=float, default=1, help="in milliseconds")
    options.add_argument("--seconds", type=float, default=12, help="of each measurement")
    options.add_argument("--pairs", type=int, default=3)
    arguments = options.parse_args()
    for name in arguments.workloads:
        pairs = [
            [
                milliseconds(WORKLOADS[name], arguments.seconds, apart)
                for apart in (None, arguments.round_trip)
            ]
            for _ in range(arguments.pairs)
        ]
        local, apart = (statistics.median(each) for each in zip(*pairs, strict=True))
        ratios = sorted(first / second for first, second in pairs)
        print(
            f"{name}: {local:.2f} ms an update on one host, {apart:.2f} ms on two; the shards have"
            f" {statistics.median(ratios):.1%} of the rate ({ratios[0]:.1%} to {ratios[-1]:.1%})",
            flush=True,
        )


if __name__ == "__main__":
    main()
