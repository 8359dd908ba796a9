"""Checks Repertory on a GPU: runs the tests that need one, measures rates, and trains on Pong.

It needs no network and no peer, takes under ten minutes on 16 cores, and writes one JSON file.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch

import repertory
from bench import ours
from bench.timing import microseconds
from repertory.core.algorithms import lookup
from repertory.core.algorithms.acting import Way
from repertory.core.algorithms.base import Algorithm
from repertory.core.algorithms.context import Batch
from repertory.core.backends.interface import Backend
from repertory.core.backends.select import make_network
from repertory.core.config.load import load_config
from repertory.core.data import fragments
from repertory.core.data.policy_spaces import Spaces
from repertory.core.data.spaces import Space
from repertory.core.preparing import prepare, samples
from repertory.core.seeds import Seeds

_ROOT = Path(__file__).parent.parent
_CORES = len(os.sched_getaffinity(0))
_BACKENDS = {
    "native, one thread": Backend(native=True),
    "GPU, eager": Backend(False, "cuda"),
    "GPU, graphs": Backend(False, "cuda", graphs=True),
}
# Each is trained by DQN. It has the shape of its observations, its settings and its batch size.
_MODELS: dict[str, tuple[tuple[int, ...], dict[str, Any], int]] = {
    "MLP 64x64": ((4,), {"hidden": [64, 64]}, 64),
    "MLP 256x256": ((4,), {"hidden": [256, 256]}, 64),
    "MLP 256x256, batch 256": ((4,), {"hidden": [256, 256]}, 256),
    "MLP 1024x1024": ((4,), {"hidden": [1024, 1024]}, 256),
    "GRU": ((4,), {"recurrent": "gru"}, 256),
    "a user's attention": ((8, 4), {"encoder": "bench.models:Attention"}, 256),
    "Nature CNN": ((4, 84, 84), {}, 32),
}
_BATCHES = 4  # that replay sends at a time
_INFERENCE_ROWS = 32
_RUNS: dict[str, dict[str, Any]] = {
    "CPU": {"learner.device": "cpu"},
    "GPU, eager": {"learner.device": "cuda", "learner.cuda_graphs": False},
    "GPU, graphs": {"learner.device": "cuda"},
}
_PONG_SECONDS = 150


def tests() -> dict[str, Any]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu", f"-n{max(_CORES // 3, 1)}"]
    done = subprocess.run(
        [*command, "tests/core/backends", "tests/actors/session"], cwd=_ROOT, capture_output=True, text=True
    )
    counts = re.findall(r"(\d+) (passed|failed|skipped|error)", done.stdout.strip().rpartition("\n")[2])
    results: dict[str, Any] = {outcome: int(count) for count, outcome in counts}
    return results | ({"output": done.stdout + done.stderr} if done.returncode else {})


def _dqn(shape: tuple[int, ...], model: dict[str, Any], batch_size: int) -> Algorithm:
    policy = {"algorithm": "dqn", "model": model, "batch_size": batch_size}
    settings = load_config({"env": {"id": "unused"}, "policy": policy}).config.policy
    box = (
        gymnasium.spaces.Box(0, 255, shape, np.uint8)
        if len(shape) == 3
        else gymnasium.spaces.Box(-1, 1, shape)
    )
    return lookup.find("dqn")(settings, Spaces(Space.of(box, ""), Space.of(gymnasium.spaces.Discrete(6), "")))


def _call_times(algorithm: Algorithm, backend: Backend) -> dict[str, float]:
    """The microseconds of an update and of an inference, with the copies that a learner makes around them."""
    rng = np.random.default_rng(0)
    step = fragments.step_fields(algorithm.spaces.seen, algorithm.recorded)
    host = samples.batch(algorithm, step, algorithm.wants, _BATCHES, rng)
    host["weight"][:] = 1
    if not backend.native:
        host = {name: torch.from_numpy(column).pin_memory().numpy() for name, column in host.items()}
    trainer = algorithm.trainer(backend, Seeds(0))
    trainer.most_steps = _BATCHES

    def train() -> None:
        batch = Batch(host, trainer.put(host), 0)
        list(algorithm.learn(trainer, batch))
        trainer.fetch(batch.data["priority"])
        trainer.weights()

    acting = algorithm.wiring.acting()
    network = make_network(acting, backend)
    network.weights.assign(trainer.weights().arrays)
    network.refresh()
    inputs = {name: host[name][:_INFERENCE_ROWS] for name in acting.functions[Way("outputs")].inputs}
    return {
        "update": microseconds(train, calls=3, repeats=7) / _BATCHES,
        "inference": microseconds(lambda: network(Way("outputs"), inputs), calls=20, repeats=7),
    }


def calls() -> dict[str, Any]:
    results = {}
    for name, arguments in _MODELS.items():
        algorithm = _dqn(*arguments)
        step = fragments.step_fields(algorithm.spaces.seen, algorithm.recorded)
        estimate = {"native update, estimated": 1e6 * prepare.for_training(algorithm, step).step_seconds}
        results[name] = estimate | {label: _call_times(algorithm, each) for label, each in _BACKENDS.items()}
    return results


def runs() -> dict[str, Any]:
    """Env steps a second in whole runs."""
    workloads = {name: ours.RATES[name] for name in ("dqn", "sac")}
    unscored = {"evaluator.episodes": 0, "stop.mean_return": None}
    workloads["dqn-pong"] = ("dqn-pong.yaml", unscored | {"replay.warmup": 500})
    return {
        name: {
            label: ours.rate(config, overrides | settings | {"stop.seconds": 14})
            for label, settings in _RUNS.items()
        }
        for name, (config, overrides) in workloads.items()
    }


def pong() -> dict[str, Any]:
    """Trains the shipped PPO config for a fixed time, on more collectors. The curve is of training games."""
    collectors = max(min(_CORES // 2, 8), 1)
    settings = {"collector": {"count": collectors, "envs": 4}, "stop.seconds": _PONG_SECONDS}
    with tempfile.TemporaryDirectory() as folder:
        result = repertory.train("ppo-pong.yaml", settings | {"run_dir": folder}, quiet=True)
        rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    curve = [(row["env_steps"], row["collector/return"]) for row in rows if "collector/return" in row]
    return {
        "env steps": result.env_steps,
        "env steps a second": result.env_steps_per_second,
        "best score": result.best_return,
        "curve": curve,
        "last metrics": rows[-2],
    }


_PARTS: dict[str, Callable[[], dict[str, Any]]] = {"tests": tests, "calls": calls, "runs": runs, "pong": pong}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=list(_PARTS), help="the parts to run")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"), help="the file to write")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    machine = {"GPU": torch.cuda.get_device_name(), "cores": _CORES}
    report: dict[str, Any] = {
        "machine": machine | {"PyTorch": torch.__version__, "Python": platform.python_version()}
    }
    for name in arguments.only:
        report[name] = _PARTS[name]()
        arguments.out.write_text(json.dumps(report, indent=1))  # What is done is kept if a later part fails.
        print(name, json.dumps(report[name]), flush=True)
    if output := report.get("tests", {}).get("output"):
        sys.exit(output)


if __name__ == "__main__":
    main()
