"""Tianshou's and cpprb's prioritized buffers, and Tianshou's Numba GAE."""

import numpy as np

from bench.timing import answer, microseconds

CAPACITY = 2**20
rng = np.random.default_rng(0)


def tianshou_replay(seed: int) -> float:
    from tianshou.data import Batch, PrioritizedReplayBuffer

    buffer = PrioritizedReplayBuffer(CAPACITY, 0.6, 0.4, ignore_obs_next=False)
    flags = np.zeros(CAPACITY, bool)
    # Its rows must be transitions, so the eight floats are an observation and the next one.
    seen, ahead = rng.random((2, CAPACITY, 4), np.float32)
    rest = {
        "act": np.zeros(CAPACITY, np.int64),
        "rew": np.zeros(CAPACITY),
        "terminated": flags,
        "truncated": flags,
    }
    buffer.set_batch(Batch(obs=seen, obs_next=ahead, done=flags, **rest))
    buffer._size = CAPACITY  # adding them one at a time would take minutes
    buffer.update_weight(np.arange(CAPACITY), rng.random(CAPACITY))
    priorities = rng.random(256)
    return microseconds(lambda: buffer.update_weight(buffer.sample(256)[1], priorities))


def cpprb_replay(seed: int) -> float:
    from cpprb import PrioritizedReplayBuffer

    buffer = PrioritizedReplayBuffer(CAPACITY, {"item": {"shape": 8}}, alpha=0.6)
    buffer.add(item=rng.random((CAPACITY, 8), np.float32), priorities=rng.random(CAPACITY))
    priorities = rng.random(256, np.float32)
    return microseconds(lambda: buffer.update_priorities(buffer.sample(256, 0.4)["indexes"], priorities))


def returns(seed: int) -> float:
    from tianshou.algorithm.algorithm_base import _gae

    value, next_value, reward = rng.random((3, 8192))
    ends = np.arange(8192) % 128 == 127
    return microseconds(lambda: _gae(value, next_value, reward, ends, 0.99, 0.95))


if __name__ == "__main__":
    answer({"replay": tianshou_replay, "replay-cpprb": cpprb_replay, "returns": returns})
