"""d3rlpy's IQL, on a Minari data set.

`python -m bench.peers.d3rlpy_iql learn SEED DATA WIDTH UPDATES POLICY` saves what it learns as TorchScript.
"""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import d3rlpy
import minari
import numpy as np
import torch

from bench.timing import DATA, Rate, answer


def _prepared(seed: int, data: Path, width: int, *, standardized: bool) -> tuple[Any, Any]:
    """Returns the algorithm and its replay buffer. Its own reader of Minari would build the environment."""
    d3rlpy.seed(seed)
    recorded = minari.MinariDataset(data / "data")
    episodes = [
        d3rlpy.dataset.Episode(
            observations=each.observations[:-1].astype(np.float32),
            actions=each.actions,
            rewards=each.rewards.astype(np.float32)[:, None],
            terminated=bool(each.terminations[-1]),
        )
        for each in recorded
    ]
    network = d3rlpy.models.VectorEncoderFactory([width, width])
    bounds = recorded.action_space.low, recorded.action_space.high
    algorithm = d3rlpy.algos.IQLConfig(
        actor_encoder_factory=network,
        critic_encoder_factory=network,
        value_encoder_factory=network,
        observation_scaler=d3rlpy.preprocessing.StandardObservationScaler() if standardized else None,
        action_scaler=d3rlpy.preprocessing.MinMaxActionScaler(*bounds),
    ).create()
    return algorithm, d3rlpy.dataset.create_infinite_replay_buffer(episodes)


def _fitter(algorithm: Any, buffer: Any, updates: int, at_a_time: int) -> Any:
    quiet = {"show_progress": False, "logger_adapter": d3rlpy.logging.NoopAdapterFactory()}
    return algorithm.fitter(buffer, updates, at_a_time, **quiet)


def updates_a_second(seed: int) -> float:
    torch.set_num_threads(2)
    rate = Rate(100)
    for epoch, _ in _fitter(*_prepared(seed, DATA / "timing", 256, standardized=False), 10**6, 100):
        rate.mark(100 * epoch)
        if rate.done:
            break
    return rate.value


def learn(seed: int) -> float:
    data, width, updates, policy = sys.argv[3:]
    torch.set_num_threads(1)
    algorithm, buffer = _prepared(seed, Path(data), int(width), standardized=True)
    for _ in _fitter(algorithm, buffer, int(updates), int(updates)):
        algorithm.save_policy(policy)
    return 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        answer({"iql": updates_a_second, "learn": learn})
