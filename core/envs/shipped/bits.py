"""Flipping bits to match a goal, with which Andrychowicz et al. (2017) introduce hindsight replay."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from repertory.core.data.columns import Array


class BitFlipping(gymnasium.Env[dict[str, Array], int]):
    """Each action flips one bit. Every step costs 1, until the bits match the goal and the episode ends.

    An episode is truncated after as many steps as there are bits. Random play almost never succeeds with
    more than a dozen, so the reward alone teaches nothing. `info["success"]` says whether the bits match.

    Args:
        bits: The number of bits.
    """

    def __init__(self, bits: int = 15) -> None:
        self.action_space = spaces.Discrete(bits)  # type: ignore[assignment]
        self.observation_space = spaces.Dict(  # type: ignore[assignment]
            {"achieved_goal": spaces.MultiBinary(bits), "desired_goal": spaces.MultiBinary(bits)}
        )
        self._bits, self._goal = np.zeros((2, bits), np.int8)
        self._steps = 0

    def compute_terminated(self, achieved_goal: Array, desired_goal: Array, info: Any) -> Any:
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(self, achieved_goal: Array, desired_goal: Array, info: Any) -> Any:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def _observation(self) -> dict[str, Array]:
        return {"achieved_goal": self._bits.copy(), "desired_goal": self._goal.copy()}

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[dict[str, Array], dict[str, Any]]:
        super().reset(seed=seed)
        self._goal = self._bits
        while (self._bits == self._goal).all():
            self._bits, self._goal = self.np_random.integers(2, size=(2, len(self._bits)), dtype=np.int8)
        self._steps = 0
        return self._observation(), {}

    def step(self, action: int) -> tuple[dict[str, Array], float, bool, bool, dict[str, Any]]:
        self._bits[action] ^= 1
        self._steps += 1
        success = bool(self.compute_terminated(self._bits, self._goal, {}))
        return (
            self._observation(),
            success - 1.0,
            success,
            self._steps == len(self._bits),
            {"success": success},
        )
