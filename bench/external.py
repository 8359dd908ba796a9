"""Solves CartPole from outside, with clients that are killed at random, and checks every stored step.

Each client writes down its steps before it reports them. DQN's saved replay, and every round that PPO
trains on, must hold only those steps, each once.
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import repertory
from bench.timing import Rate
from repertory.client import Client, RunEnded
from repertory.native import STEP, TERMINATED
from tests.support import audit
from tests.support.clients import url_of
from tests.support.launch import ROOT, Launch, overrides

_CLIENTS = 8
_STEP = np.dtype([("observation", "f4", 4), ("action", "i8"), ("next", "f4", 4), ("terminated", "?")])
_SPACES = {"observation_space": {"type": "Box", "shape": [4]}, "action_space": {"type": "Discrete", "n": 2}}
_SHARED = {
    "env.external": _SPACES | {"listen": "127.0.0.1:0", "episode_timeout": 2},
    "collector": {"count": 1, "envs": 32, "fragment": "auto", "inference": "auto"},
    "evaluator": {"episodes": 8, "every_steps": 10_000, "confirm_episodes": 24},
    "stop.env_steps": 500_000,
}
_RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    "ppo": ("ppo.yaml", {"policy.algorithm": "tests.support.audit:AuditedPPO", "policy.log": "log"}),
    "dqn": ("cluster.yaml", {"checkpoint.replay": True, "replay.capacity": 600_000}),
}


def client(url: str, seed: int, path: str) -> None:
    """Plays until the run ends, or it is killed."""
    env, connection = gymnasium.make("CartPole-v1"), Client(url, patience=10)
    env.reset(seed=seed)
    with Path(path).open("wb", buffering=0) as file, contextlib.suppress(RunEnded):
        while True:
            (observation, _), reward, episode = env.reset(), None, connection.start()
            terminated = truncated = False
            while not (terminated or truncated):
                before, action = observation, episode.act(observation, reward)
                observation, reward, terminated, truncated, _ = env.step(action)
                if not episode.scoring:
                    file.write(np.array((before, action, observation, terminated), _STEP).tobytes())
            episode.end(observation, reward, truncated=not terminated)


def stored_by_dqn(run_dir: Path) -> tuple[Any, Any]:
    """Returns every step in the saved replay, and their rewards."""
    saved = np.load(run_dir / "checkpoints/replay.npz")
    names = json.loads(saved["tables.json"])["tables"]["default"][0]
    columns = {name: saved[f"default/columns/{place}"] for place, name in enumerate(names)}
    mark, following = saved["default/state/ring/mark"], saved["default/state/ring/after"]
    rows = np.flatnonzero(mark == STEP)
    steps = np.zeros(len(rows), _STEP)
    steps["observation"], steps["next"] = (
        columns["observation"][rows],
        columns["observation"][following[rows]],
    )
    steps["action"], steps["terminated"] = columns["action"][rows], mark[following[rows]] == TERMINATED
    return steps, columns["reward"][rows]


def trained_on_by_ppo(folder: Path) -> tuple[Any, Any]:
    rows = audit.read(folder / "log")
    steps = np.zeros(len(rows), _STEP)
    steps["observation"], steps["next"] = rows["observation"][:, :4], rows["next"][:, :4]
    steps["action"], steps["terminated"] = rows["action"], rows["discount"] == 0
    return steps, rows["reward"]


def trial(algorithm: str, seed: int, folder: Path) -> str:
    config, settings = _RUNS[algorithm]
    rng, started = random.Random(seed), 0

    def start() -> "subprocess.Popen[bytes]":
        nonlocal started
        started += 1
        call = f"client({url!r}, {1000 * seed + started}, {str(folder / f'client-{started}')!r})"
        return subprocess.Popen(
            [sys.executable, "-c", f"from bench.external import client; {call}"], cwd=ROOT
        )

    arguments = overrides(_SHARED | settings | {"seed": seed})
    with contextlib.closing(Launch(folder / "run", config, *arguments)) as run:
        url = url_of(run)
        clients = [start() for _ in range(_CLIENTS)]
        try:
            while run.process.poll() is None:
                time.sleep(rng.uniform(1, 3))
                victim = rng.randrange(_CLIENTS)
                if run.status()["env_steps"] and clients[victim].poll() is None:
                    clients[victim].kill()
                    clients[victim].wait()
                    clients[victim] = start()
        finally:
            for each in clients:
                each.kill()
                each.wait()
        summary = run.wait()

    written = (path.read_bytes() for path in folder.glob("client-*"))
    played = [
        step.tobytes() for raw in written for step in np.frombuffer(raw, _STEP, len(raw) // _STEP.itemsize)
    ]
    steps, rewards = stored_by_dqn(folder / "run") if algorithm == "dqn" else trained_on_by_ppo(folder)
    stored = {step.tobytes() for step in steps}
    assert len(stored) == len(steps), "a step was stored twice"
    assert stored <= set(played) and (rewards == 1).all(), "a step was stored that no client took"
    assert algorithm != "dqn" or len(stored) == summary["env_steps"]
    score = repertory.evaluate(folder / "run", env="CartPole-v1", episodes=100)["mean_return"]
    return (
        f"{algorithm}, seed {seed}: {summary['status']} at {summary['env_steps']:,} env steps in"
        f" {summary['seconds']:.0f} s, with {started - _CLIENTS} clients killed. All {len(stored):,}"
        f" steps are exact, of {len(played):,} played. It scores {score:.1f} on 100 episodes."
    )


def rate(episodes_a_request: int) -> float:
    """Returns the env steps a second that one Python client brings to PPO."""
    envs = gymnasium.make_vec("CartPole-v1", episodes_a_request)
    settings = {"env.external.listen": "127.0.0.1:0", "evaluator.episodes": 0, "stop": None}
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Launch(Path(folder, "run"), "external.yaml", *overrides(settings))) as run,
    ):
        connection, timer, steps = Client(url_of(run)), Rate(warm_up_steps=4096), 0
        episodes = [connection.start() for _ in range(episodes_a_request)]  # They run on through resets.
        observations, _ = envs.reset(seed=0)
        rewards = np.zeros(episodes_a_request)
        while not timer.done:
            if episodes_a_request == 1:
                actions = [episodes[0].act(observations[0], rewards[0])]
            else:
                actions = connection.act_many(episodes, list(observations), list(rewards))
            observations, rewards, *_ = envs.step(np.array(actions))
            timer.mark(steps := steps + episodes_a_request)
        return timer.value


def main() -> None:
    options = argparse.ArgumentParser("python -m bench.external", description=__doc__)
    options.add_argument("algorithms", nargs="*", default=list(_RUNS))
    options.add_argument("--seeds", type=int, default=3)
    arguments = options.parse_args()
    for algorithm in arguments.algorithms:
        for seed in range(arguments.seeds):
            with tempfile.TemporaryDirectory() as folder:
                print(trial(algorithm, seed, Path(folder)), flush=True)
    for count in (1, 64):
        print(f"one client, {count} episode(s) a request: {rate(count):,.0f} env steps a second", flush=True)


if __name__ == "__main__":
    main()
