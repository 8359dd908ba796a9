"""From a network's outputs to actions: `Pilot` for batches of lanes, `Policy` for users."""

from typing import Any, NamedTuple

import numpy as np

from core import columns
from core.algorithms.base import Algorithm, Explorer
from core.columns import Array, Columns
from core.envs.lanes import Lanes
from core.models.interface import Network
from core.models.spec import STATE


class Pilot:
    """Chooses for one policy's lanes, and keeps their recurrent state, wherever the network runs."""

    def __init__(self, algorithm: Algorithm, lanes: Lanes) -> None:
        self.algorithm, self.lanes, model = algorithm, lanes, algorithm.model
        self.inputs = {name: lanes.observation[name] for name in model.observation.fields()}
        self.inputs |= columns.allocate(model.memory, lanes.count)
        self.choice = columns.allocate(algorithm.choice | model.memory, lanes.count)
        self.mask = lanes.observation[algorithm.mask] if algorithm.mask else None
        self._state = self.inputs.get(STATE)

    def act(self, outputs: Columns, explorer: Explorer | None) -> Array:
        """For `Envs.step`, from the network's outputs for `inputs`. Greedily, without an explorer."""
        algorithm = self.algorithm
        if self.mask is not None:
            name = algorithm.model.acting[0]
            outputs = outputs | {name: algorithm.actions.masked(outputs[name], self.mask)}
        if explorer:
            algorithm.explore(outputs, self.choice, explorer)
        chosen = self.choice["action"] if explorer else algorithm.greedy(outputs)
        if self._state is not None:
            self.choice[STATE][:] = self._state
            np.copyto(self._state, outputs[STATE], where=self.lanes.acting[:, None])
        return algorithm.actions.scaled(chosen) if algorithm.scales_actions else chosen

    def stepped(self) -> None:
        """Call after `Envs.step`."""
        if self._state is not None:
            self._state[self.lanes.end != 0] = 0


class Agent(NamedTuple):
    """All that it takes to act."""

    algorithm: Algorithm
    network: Network
    explorer: Explorer


class Policy:
    """What `load_policy` returns. For one episode, on one thread, at a time."""

    def __init__(self, agent: Agent) -> None:
        self._agent, spaces = agent, agent.algorithm.spaces
        self._lanes = Lanes(spaces, 1)
        self._lanes.acting[:] = True
        self._writers = spaces.writers(self._lanes.observation, final=True)
        self.reset()

    def reset(self) -> None:
        """Call at the start of each episode: a recurrent policy forgets the last."""
        self._pilot = Pilot(self._agent.algorithm, self._lanes)
        self._own_mask = self._pilot.mask

    def act(self, observation: Any, *, mask: Any = None, deterministic: bool = True) -> Any:
        """The action for one observation, both as the environment has them.

        `mask` is true for each choice that is allowed; one inside the observation is obeyed as well.
        If not `deterministic`, the action is drawn as a collector would draw it.
        """
        pilot, actions = self._pilot, self._lanes.actions
        for writer in self._writers:
            writer.write(observation, 0)
        pilot.mask = self._own_mask
        if mask is not None:
            flags = np.hstack(mask) if isinstance(mask, tuple) else np.asarray(mask)
            if flags.shape != (actions.logits,) or not np.logical_or.reduceat(flags, actions.starts).all():
                raise ValueError(
                    f"mask must have a flag for each action of {actions.space}, and allow at least one"
                )
            pilot.mask = np.logical_and(flags[None], True if pilot.mask is None else pilot.mask.ravel())
        outputs = self._agent.network(pilot.inputs)
        return actions.each(pilot.act(outputs, None if deterministic else self._agent.explorer))[0]
