"""Repertory's run of each workload. `bench.workloads` defines them."""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import repertory
from bench.offline import recorded
from bench.scored import EPISODES, TRAININGS
from bench.timing import DATA, SECONDS, Scored, answer, microseconds
from repertory.core.data.columns import Columns, Field
from repertory.core.replay.samplers import Proportional
from repertory.core.replay.store import Store, no_tails
from repertory.native import CUT, STEP, TERMINATED
from repertory.native.returns import gae
from repertory.native.steps.rows import gather

CARTPOLE = {"env": {"id": "CartPole-v1"}, "evaluator": {"episodes": 0}}
_PLAIN_PPO = {"algorithm": "ppo", "entropy": 0, "log_std": 0, "normalize_rewards": False}  # as the peers' is
PPO = CARTPOLE | {
    "policy": _PLAIN_PPO | {"rollout_steps": 2048, "epochs": 4, "batch_size": 256, "lr": 3e-4},
    "collector": {"count": 2, "envs": 8},
}
DQN = CARTPOLE | {
    "policy": {"algorithm": "dqn", "batch_size": 64, "n_step": 3, "lr": 1e-3, "epsilon": {"steps": 20_000}},
    "collector": {"count": 1, "envs": 8},
    "replay": {"sampler": "prioritized", "samples_per_insert": 16},
}
SAC = {
    "env": {"id": "Pendulum-v1"},
    "policy": {"algorithm": "sac", "model": {"hidden": [256, 256]}, "batch_size": 256, "random_steps": 256},
    "collector": {"count": 1, "envs": 1, "fragment": 16},
    "replay": {"warmup": 256, "samples_per_insert": 256},
    "evaluator": {"episodes": 0},
}
PONG = {
    "env": {"id": "ALE/Pong-v5"},
    "policy": _PLAIN_PPO | {"rollout_steps": 1024, "epochs": 4, "batch_size": 256, "lr": 2.5e-4},
    "collector": {"count": 2, "envs": 4, "inference": "collector"},
    "evaluator": {"episodes": 0},
}
CROWD = {
    "env": {"factory": "bench.crowd:Crowd"},
    "policy": _PLAIN_PPO | {"rollout_steps": 8000, "epochs": 4, "batch_size": 500, "lr": 3e-4},
    "collector": {"count": 2, "envs": 1},
    "evaluator": {"episodes": 0},
}
NORMED = {"policy.model.factory": "bench.models:Normed"}
STACKED = [{"wrapper": "gymnasium.wrappers:FrameStackObservation", "kwargs": {"stack_size": 8}}]
SMALL_SAC = {"policy.model.hidden": [64, 64], "policy.batch_size": 100, "replay.samples_per_insert": 100}
# The workloads that are measured by their rate: a config, and what is laid over it.
RATES: dict[str, tuple[Any, dict[str, Any]]] = {
    "ppo": (PPO, {}),
    "dqn": (DQN, {}),
    "crowd": (CROWD, {}),
    "sac": (SAC, {}),
    "sac-small": (SAC, SMALL_SAC),
    "td3": (SAC, {"policy.algorithm": "td3", "policy.model.hidden": [400, 300]}),
    "dqn-own": (DQN, NORMED),
    "dqn-loss": (DQN, {"policy.algorithm": "bench.own_loss:Predicting"}),
    "ppo-own": (PPO, NORMED),
    "ppo-gru": (PPO, {"policy.model.recurrent": "gru"}),
    "attention": (PPO, {"env.wrappers": STACKED, "policy.model.encoder": "bench.models:Attention"}),
    "minatar": ("dqn-minatar.yaml", {"evaluator": {"episodes": 0}, "stop.mean_return": None}),
    "wide": (
        DQN,
        {"policy.model.hidden": [1024, 1024], "policy.batch_size": 256, "collector.inference": "collector"},
    ),
    "pong": (PONG, {}),
}
TORCH = {"learner.native": False, "collector.inference": "collector"}
SOLVE = PPO | {
    "policy": PPO["policy"] | {"lr": 1e-3},  # type: ignore[operator]
    "evaluator": {"episodes": 10, "every_steps": 4096, "confirm_episodes": 10},
    "stop": {"mean_return": 475, "env_steps": 1_000_000},
}


def replay_cycle(capacity: int = 2**20) -> Callable[[], object]:
    """A table's own store and sampler, with its check that each key still names the step that was drawn."""
    rng = np.random.default_rng(0)
    store, sampler = Store({"item": Field("float32", (8,))}, capacity, 1), Proportional(capacity, 0.6, rng)
    marks = np.append(np.full(capacity - 1, STEP, np.int8), np.int8(CUT))
    items: Columns = {
        "item": rng.random((capacity, 8), np.float32),
        "mark": marks,
        "lane": np.zeros(capacity, np.int64),
    }
    _, live = store.append(items, no_tails(1))
    sampler.prioritize(live, rng.random(len(live), np.float32))
    ring, column = store.ring, store.columns["item"]
    out, priorities = np.zeros((256, 8), np.float32), rng.random(256, np.float32)

    def cycle() -> object:
        rows, weights = sampler.draw(256, 1, 0.4)
        keys = ring.keys(rows)
        gather(column, rows, out)
        sampler.prioritize(ring.find(keys, were_live=True)[0], priorities)
        return weights

    return cycle


def gae_call() -> Callable[[], object]:
    """8,192 steps, in 64 segments."""
    mark = np.tile(np.array([STEP] * 128 + [TERMINATED], np.int8), 64)
    reward, value = np.random.default_rng(0).random((2, len(mark)), np.float32)
    return lambda: gae(reward, value, mark, 0.99, 0.95)


def rate(config: Mapping[str, Any] | str, overrides: Mapping[str, Any] | None = None) -> float:
    """Agent steps a second from the first update on, which with one agent are env steps."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"run_dir": folder, "stop.seconds": SECONDS + 1, **(overrides or {})}
        return _agent_rate(repertory.train(config, settings, quiet=True))


def _agent_rate(result: repertory.Result) -> float:
    return result.env_steps_per_second * result.agent_steps / result.env_steps


def scored(name: str, seed: int) -> Scored:
    """The rate of one of `TRAININGS`, and the score of the policy that it ends with."""
    training = TRAININGS[name]
    with tempfile.TemporaryDirectory() as folder:
        result = repertory.train(training.config, training.settings(seed) | {"run_dir": folder}, quiet=True)
        measures = repertory.evaluate(folder, episodes=EPISODES)["measures"]
    return Scored(_agent_rate(result), measures[training.measure])


def workload_rate(name: str, seed: int, *, eager: bool = False) -> float:
    """The rate of one of `RATES`.

    The time limit counts from the launch, so it allows for importing PyTorch.
    """
    config, overrides = RATES[name]
    stop = (
        {"stop.env_steps": 5 * 1024, "stop.seconds": None}
        if name == "pong"
        else {"stop.seconds": SECONDS + 6}
    )
    return rate(config, {"seed": seed, **overrides, **stop, **(TORCH if eager else {})})


def iql(seed: int) -> float:
    """Updates a second, on random play that the peer's turn then finds too."""
    data = recorded("random", DATA / "timing", "Pendulum-v1", episodes=500)
    config = {"seed": seed, "data": {"source": data}, "policy": {"algorithm": "iql", "batch_size": 256}}
    with tempfile.TemporaryDirectory() as folder:
        settings = {"run_dir": folder, "stop.seconds": SECONDS + 6}
        result = repertory.train(config, settings, quiet=True)
    return result.env_steps_per_second * result.updates / result.env_steps


def start(seed: int, *, eager: bool = False) -> float:
    """The seconds from the command's start to the first update, for `dqn-own` with an empty cache."""
    hook = {"call": "bench.timing:note_time_and_stop", "when": "after_update"}
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "start.yaml")
        learner = {"hooks": [hook], "native": False if eager else "auto"}
        config.write_text(json.dumps(DQN | {"seed": seed, "run_dir": f"{folder}/run", "learner": learner}))
        command = [
            sys.executable,
            "-m",
            "actors.launch",
            os.fspath(config),
            *(f"{key}={value}" for key, value in NORMED.items()),
        ]
        began = time.time()
        subprocess.run(command, check=True, env=os.environ | {"XDG_CACHE_HOME": folder})
        return float(Path(folder, "run/first-update").read_text()) - began


def solve(seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "solve.yaml")
        config.write_text(json.dumps(SOLVE | {"seed": seed, "run_dir": f"{folder}/run"}))
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "actors.launch", os.fspath(config)], check=True)
        seconds = time.perf_counter() - began
        assert json.loads(Path(folder, "run/summary.json").read_text())["status"] == "solved"
        return seconds


def inference(backend: str) -> float:
    from bench.inference.report import percentiles
    from bench.inference.workload import Workload, measure

    return percentiles(measure(backend, Workload()))["observer throughput"]["p50"]


if __name__ == "__main__":
    answer(
        {
            "replay": lambda _: microseconds(replay_cycle()),
            "returns": lambda _: microseconds(gae_call()),
            "inference": lambda _: inference("repertory"),
            "inference-torch": lambda _: inference("repertory-torch"),
            "inference-rpc": lambda _: inference("torch-rpc"),
            "iql": iql,
            "solve": solve,
            "start": start,
            "start-torch": functools.partial(start, eager=True),
            **{name: functools.partial(scored, name) for name in TRAININGS},
            **{name: functools.partial(workload_rate, name) for name in RATES},
            **{f"{name}-torch": functools.partial(workload_rate, name, eager=True) for name in RATES},
        }
    )
