"""The `crowd` workload's environment. Peers import it too, so it needs only Gymnasium."""

from typing import Any

import numpy as np
from gymnasium import spaces

OBSERVATION, ACTION = spaces.Box(-1, 1, (17,)), spaces.Box(-1, 1, (3,))


class Crowd:
    """In RLlib's style. Each agent is paid for matching its first three observations; 100 steps."""

    def __init__(self, agents: int = 50) -> None:
        self.possible_agents = self.agents = [f"agent_{number}" for number in range(agents)]
        self.observation_spaces = dict.fromkeys(self.agents, OBSERVATION)
        self.action_spaces = dict.fromkeys(self.agents, ACTION)
        self._rng = np.random.default_rng()

    def _observe(self) -> dict[str, Any]:
        self._seen = self._rng.uniform(-1, 1, (len(self.agents), 17)).astype(np.float32)
        return dict(zip(self.agents, self._seen, strict=True))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        self._time = 0
        return self._observe(), {}

    def step(self, actions: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        misses = np.abs(np.stack([actions[agent] for agent in self.agents]) - self._seen[:, :3]).sum(1)
        rewards = dict(zip(self.agents, (-misses).tolist(), strict=True))
        self._time += 1
        terminated = dict.fromkeys([*self.agents, "__all__"], False)
        truncated = dict.fromkeys(terminated, self._time == 100)
        return self._observe(), rewards, terminated, truncated, {}
