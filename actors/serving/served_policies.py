"""The policies of a checkpoint, which choose the actions for many clients in one pass of each network."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from repertory.core.backends.native.network import NativeNetwork
from repertory.core.checkpoints.loading import LoadedCheckpoint
from repertory.core.data.columns import Array, Columns
from repertory.core.envs.adapters.game import SOLE_AGENT
from repertory.core.envs.interface import Lanes
from repertory.core.errors import CheckpointError
from repertory.core.models.spec import STATE
from repertory.core.playing.policy import BatchPolicy, NetworkPolicy, draw

# The rows of a pass. Each size has arrays and a program of its own, which are made before any request.
_SIZES = (1, 4, 16, 64)
# A network this small takes far less time for a row than HTTP does, so it can afford to be exact.
_ROW_BY_ROW_BYTES = 1 << 19


@dataclass
class Memory:
    """What an episode keeps between requests.

    Attributes:
        member: Which network of a PSRO mixture plays it.
        states: The recurrent state of each agent that has acted.
    """

    member: int
    states: dict[str, Array] = field(default_factory=dict)


Row = tuple[str, Columns, Memory]  # an agent, what it sees, and its episode's memory


class _Network:
    """Runs one network on any number of rows."""

    def __init__(self, policy: NetworkPolicy) -> None:
        self.policy = policy
        spaces, network = policy.algorithm.spaces, policy.network
        if isinstance(network, NativeNetwork):
            network.runner.row_by_row = policy.acting_bytes <= _ROW_BY_ROW_BYTES
        self._by_size = {
            size: BatchPolicy(policy.algorithm, Lanes(spaces, size), whole=policy.network.native)
            for size in _SIZES
        }
        for batch in self._by_size.values():
            policy.network(*batch.prepare(policy.explorer if policy.sample else None))

    def act(self, rows: Sequence[Row]) -> list[Any]:
        """Returns the action for each row, or the error that the network met in it."""
        if len(rows) > _SIZES[-1]:
            return [
                action
                for at in range(0, len(rows), _SIZES[-1])
                for action in self.act(rows[at : at + _SIZES[-1]])
            ]
        try:
            return self._pass(rows)
        except Exception as error:
            # A user's model may raise anything, and no row may spoil another's answer.
            return [error] if len(rows) == 1 else [self.act([row])[0] for row in rows]

    def _pass(self, rows: Sequence[Row]) -> list[Any]:
        policy, count = self.policy, len(rows)
        batch = self._by_size[next(size for size in _SIZES if size >= count)]
        lanes, states = batch.lanes, batch.seen.get(STATE)
        for name in rows[0][1]:
            column = lanes.observation[name]
            column[:count] = [seen[name] for _, seen, _ in rows]
            column[count:] = column[0]  # What an earlier pass left there may be what made it fail.
        if states is not None:
            states[:] = 0
            for place, (agent, _, memory) in enumerate(rows):
                states[place] = memory.states.get(agent, 0)
        lanes.acting[:] = True
        chosen = batch.act(policy.network(*batch.prepare(policy.explorer if policy.sample else None)))
        if states is not None:
            for place, (agent, _, memory) in enumerate(rows):
                memory.states[agent] = states[place].copy()
        return list(lanes.actions.each(chosen[:count]))


class ServedPolicies:
    """The networks of one checkpoint, by the agents that they play.

    Args:
        name: The one policy to serve, which then plays a lone agent. By default it serves them all.
        sample: Whether actions are drawn as a collector would draw them, rather than greedily.

    Attributes:
        agents: The spaces of each agent, without what only training is shown.
        by_agent: Whether the agents have names.
        recurrent: Whether some network has a state.
    """

    def __init__(self, loaded: LoadedCheckpoint, name: str | None, *, sample: bool) -> None:
        self.loaded = loaded
        self._name, self._sample = name, sample
        self._rng = np.random.default_rng()
        self._policy_of = {SOLE_AGENT: loaded.policy_name(name)} if name else loaded.played_by()
        self.by_agent = list(self._policy_of) != [SOLE_AGENT]
        members = {
            each: loaded.agents(each, self._rng, sample) for each in dict.fromkeys(self._policy_of.values())
        }
        self._shares = [share for share, _ in next(iter(members.values()))]  # All policies have the same.
        self._networks = {each: [_Network(policy) for _, policy in own] for each, own in members.items()}
        saved = loaded.checkpoint.policies
        self.agents = {agent: saved[each].spaces.for_acting() for agent, each in self._policy_of.items()}
        self._memories = {each: own[0][1].algorithm.model.memory for each, own in members.items()}
        self.recurrent = any(self._memories.values())

    def new_memory(self) -> Memory:
        return Memory(draw(self._shares, self._rng))

    def act(self, rows: Sequence[Row]) -> list[Any]:
        """Returns the action for each row, or the error that it caused, and moves the states on."""
        places: dict[_Network, list[int]] = {}
        for place, (agent, _, memory) in enumerate(rows):
            networks = self._networks[self._policy_of[agent]]
            places.setdefault(networks[memory.member % len(networks)], []).append(place)
        actions: list[Any] = [None] * len(rows)
        for network, own in places.items():
            for place, action in zip(own, network.act([rows[place] for place in own]), strict=True):
                actions[place] = action
        return actions

    def as_given(self, agent: str, chosen: Array) -> Any:
        """Converts an action that a client chose back to the form in which it gave it."""
        layout = self._networks[self._policy_of[agent]][0].policy.algorithm.actions
        return layout.each(chosen[None])[0]

    def succeeded_by(self, loaded: LoadedCheckpoint) -> "ServedPolicies":
        """Returns the policies of another checkpoint, which must suit the clients and episodes of these.

        If only the weights differ, they are copied in, and it returns these very policies.

        Raises:
            CheckpointError: It does not suit them. These policies are then as they were.
        """
        if not all(
            np.isfinite(each).all()
            for state in loaded.checkpoint.policies.values()
            for each in state.weights.values()
        ):
            raise CheckpointError(f"{loaded.path} has weights that are NaN or infinite")
        if _architecture(loaded) is None or _architecture(loaded) != _architecture(self.loaded):
            successor = ServedPolicies(loaded, self._name, sample=self._sample)
            if successor.agents != self.agents:
                raise CheckpointError(f"{loaded.path} has other agents or spaces than the clients know")
            if list(successor._memories.values()) != list(self._memories.values()):
                raise CheckpointError(f"{loaded.path} has another recurrent state than the episodes have")
            return successor
        for name, (only,) in self._networks.items():
            policy, state = only.policy, loaded.checkpoint.policies[name]
            policy.network.weights.assign(state.weights)
            policy.network.refresh()
            policy.explorer.env_steps, policy.explorer.updates = loaded.checkpoint.env_steps, state.updates
        self.loaded = loaded
        return self


def _architecture(loaded: LoadedCheckpoint) -> object:
    """Returns all that a checkpoint's networks are built from, or None if it may hold a mixture."""
    checkpoint = loaded.checkpoint
    if loaded.config.league.opponents == "psro":
        return None
    return {
        name: (state.spaces, state.agents, checkpoint.settings_of(name))
        for name, state in checkpoint.policies.items()
    }
