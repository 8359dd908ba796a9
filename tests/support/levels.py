"""An environment whose every step shows the level that it was taken at."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv


class Level(gymnasium.Env):
    """Pays its level at each step. It shows the level, the step's number, and a draw from the reset's seed."""

    action_space = spaces.Discrete(2)

    def __init__(self, level=0, length=4, width=3, render_mode=None):
        self.observation_space = spaces.Box(0, 1000, (width,), np.float32)
        self.level, self.length, self.render_mode = level, length, render_mode

    def set_level(self, level):
        self.level = level

    def harder(self, by=1):
        self.level += by

    def observe(self):
        return np.resize(
            np.array([self.level, self.time, self.draw], np.float32), self.observation_space.shape
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.draw = 0, int(self.np_random.integers(1000))
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), self.level, self.time == self.length, False, {"level": self.level}

    def render(self):
        return np.full((16, 16, 3), 40 * self.time, np.uint8)


class Lottery(Level):
    """Pays its draw at the end, and the action besides."""

    def step(self, action):
        observation, _, ended, *rest = super().step(action)
        return observation, (self.draw + self.level) * ended + int(action), ended, *rest


def sync_levels(num_envs, env=Level, **kwargs):
    return SyncVectorEnv([lambda: gymnasium.Wrapper(env(**kwargs))] * num_envs)


def async_levels(num_envs, **kwargs):
    return AsyncVectorEnv([lambda: Level(**kwargs)] * num_envs)


def ones(observation):
    return 1


def halving(count):
    return 0.5 ** (count / 100)


CONFIG = {
    "env": {"factory": "tests.support.levels:Level"},
    "policy": {
        "algorithm": "ppo",
        "rollout_steps": 16,
        "batch_size": 16,
        "epochs": 1,
        "normalize_rewards": False,
    },
    "collector": {"count": 1, "envs": 2},
    "evaluator": {"episodes": 2, "every_steps": 64},
    "supervision": {"max_restarts": 0},
    "cluster": {"mode": "serial"},
    "run_dir": "run",
}
