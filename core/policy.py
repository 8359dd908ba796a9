"""Acting with trained weights, on the CPU: `Agent` for batches of lanes, `Policy` for users."""

from typing import Any

import numpy as np

from core import columns
from core.algorithms.base import Algorithm, Explorer
from core.columns import Array, Columns
from core.models.backends import make_network
from core.models.interface import Backend


class Agent:
    def __init__(self, algorithm: Algorithm, backend: Backend, explorer: Explorer) -> None:
        self.algorithm, self._explorer = algorithm, explorer
        self.network = make_network(algorithm.model, backend)

    def choose(self, observation: Columns, deterministic: bool = True) -> Array:
        """An action for each row, before it is fitted to the action space."""
        return self.pick(self.network(observation), deterministic)

    def pick(self, outputs: Columns, deterministic: bool) -> Array:
        if deterministic:
            return self.algorithm.greedy(outputs)
        choice = columns.allocate(self.algorithm.choice, len(next(iter(outputs.values()))))
        self.algorithm.explore(outputs, choice, self._explorer)
        return choice["action"]


class Policy:
    """What `load_policy` returns. For one thread at a time."""

    def __init__(self, agent: Agent) -> None:
        self._agent, (observed, self._space) = agent, agent.algorithm.spaces
        self._observation = observed.blank(1)
        self._writers = observed.writers(self._observation)

    def act(self, observation: Any, *, mask: Any = None, deterministic: bool = True) -> Any:
        """The action for one observation, both as the environment has them.

        `mask` is true for each Discrete action that is allowed. If not `deterministic`, the action
        is drawn as a collector would draw it.
        """
        agent, space = self._agent, self._space
        for writer in self._writers:
            writer.write(observation, 0)
        if mask is None:
            return space.each(agent.choose(self._observation, deterministic))[0]
        if space.kind != "Discrete" or np.shape(mask) != (space.choices,) or not np.any(mask):
            raise ValueError(f"mask must have a flag for each action of {space}, and allow at least one")
        allowed = np.flatnonzero(mask)
        outputs = {name: output.take(allowed, 1) for name, output in agent.network(self._observation).items()}
        return space.each(allowed[agent.pick(outputs, deterministic)])[0]
