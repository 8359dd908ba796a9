"""A trained policy, ready to act."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from core import columns
from core.algorithms.base import Algorithm, Explorer
from core.columns import Array, Columns
from core.models.backends import make_network
from core.models.interface import Backend


class Policy:
    """Acts on the CPU, for one thread at a time."""

    def __init__(self, algorithm: Algorithm, backend: Backend, explorer: Explorer) -> None:
        self._algorithm, self._explorer = algorithm, explorer
        self._network = make_network(algorithm.model, backend)
        self._observation = algorithm.spaces.observation.blank(1)
        self._writers = algorithm.spaces.observation.writers(self._observation)

    def act(self, observation: Any, *, mask: Any = None, deterministic: bool = True) -> Any:
        """The action for one observation, both as the environment has them.

        `mask` is true for each Discrete action that is allowed. If not `deterministic`, the action
        is drawn as a collector would draw it.
        """
        for writer in self._writers:
            writer.write(observation, 0)
        space, outputs = self._algorithm.spaces.action, self._network(self._observation)
        if mask is None:
            chosen = self._pick(outputs, deterministic)
        else:
            if space.kind != "Discrete" or np.shape(mask) != (space.choices,) or not np.any(mask):
                raise ValueError(f"mask must have a flag for each action of {space}, and allow at least one")
            allowed = np.flatnonzero(mask)
            chosen = allowed[
                self._pick({name: x.take(allowed, 1) for name, x in outputs.items()}, deterministic)
            ]
        return space.each(chosen)[0]

    def _pick(self, outputs: Columns, deterministic: bool) -> Array:
        if deterministic:
            return self._algorithm.greedy(outputs)
        choice = columns.allocate(self._algorithm.choice, len(next(iter(outputs.values()))))
        self._algorithm.explore(outputs, choice, self._explorer)
        return choice["action"]

    def _choose(self, observation: Columns, deterministic: bool = True) -> Array:
        """For a batch of lanes, and before scaling to the action space."""
        return self._pick(self._network(observation), deterministic)

    def _load(self, weights: Mapping[str, Array]) -> None:
        self._network.weights.assign(weights)
        self._network.refresh()
