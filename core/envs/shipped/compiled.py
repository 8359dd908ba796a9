"""Compiled batches of CartPole, Pendulum and the berth planner, for `env.vector: compiled`.

From the same seed and the same actions, each gives the steps that its Python version gives.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from repertory.core.data.columns import Array
from repertory.core.envs.batch_env import BatchArrays, BatchEnv
from repertory.core.envs.shipped.berth import Berth
from repertory.native.envs.berth import INFO_NAMES, Ports
from repertory.native.envs.control import CartPoles, Pendulums


class _Compiled(BatchEnv):
    """A batch whose copies each draw from a NumPy generator of their own."""

    def __init__(self, num_envs: int, kernel: Callable[..., Any], *arguments: float) -> None:
        self.num_envs = num_envs
        self._kernel = kernel
        self._arguments = arguments
        self._generators: list[np.random.PCG64] = []

    def seed(self, seeds: Array) -> None:
        self._generators[:] = map(np.random.PCG64, seeds.tolist())

    def bind(self, arrays: BatchArrays) -> tuple[Callable[[], object], Callable[[], object]]:
        bound = self._kernel(arrays, self._generators, *self._arguments)
        return bound.reset, bound.step


def _symmetric(*high: float) -> spaces.Box:
    bound = np.array(high, np.float32)
    return spaces.Box(-bound, bound)


class CartPole(_Compiled):
    """Gymnasium's `CartPole-v1`, with its arguments."""

    observation_space = _symmetric(4.8, np.inf, np.radians(24), np.inf)
    action_space = spaces.Discrete(2)

    def __init__(
        self, num_envs: int, max_episode_steps: int = 500, sutton_barto_reward: bool = False
    ) -> None:
        rewards = (0, -1) if sutton_barto_reward else (1, 1)
        super().__init__(num_envs, CartPoles, max_episode_steps, *rewards)


class Pendulum(_Compiled):
    """Gymnasium's `Pendulum-v1`, with its arguments."""

    observation_space = _symmetric(1, 1, 8)
    action_space = _symmetric(2)

    def __init__(self, num_envs: int, max_episode_steps: int = 200, g: float = 10.0) -> None:
        super().__init__(num_envs, Pendulums, max_episode_steps, g)


class Berths(_Compiled):
    """`Berth`, with its arguments."""

    observation_space = Berth.observation_space
    action_space = Berth.action_space
    info_names = INFO_NAMES

    def __init__(self, num_envs: int, vessels: int = 50, rounds: int = 3, load: float = 0.75) -> None:
        self.agent_names = Berth(vessels, rounds, load).agent_names  # It also checks the arguments.
        super().__init__(num_envs, Ports, rounds, load)
