"""Plays the lanes that a policy in training does not: with a snapshot, a saved policy or a script."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from repertory.core import user_code
from repertory.core.data.columns import Array
from repertory.core.envs.agent_mapping import AgentMapping
from repertory.core.envs.interface import Lanes
from repertory.core.settings.config import Config

NOBODY = -1  # the owner of a lane that is left to the caller


@dataclass(frozen=True, eq=False)
class ScriptedPolicy:
    """A policy that is a function of one observation, or that plays at random if `function` is None.

    The function may also take the arguments `agent`, `mask` and `actions` (the layout of the actions).
    """

    function: Callable[..., Any] | None
    rng: np.random.Generator

    @classmethod
    def named(cls, reference: Any, key: str, rng: np.random.Generator) -> "ScriptedPolicy":
        """Returns the script that the setting `key` gives: `random`, `module:function` or a function."""
        return cls(None if reference == "random" else user_code.resolve(reference, key), rng)


class LanePolicy(Protocol):
    """A network or a script, bound to one policy's lanes."""

    def act(self, rows: Array) -> Array:
        """Returns an action for each of those lanes."""

    def stepped(self) -> None:
        """Takes note that the environments have stepped, and that some episodes may have ended."""


class LanePlayer(Protocol):
    """A network, or anything else that can play the lanes of one policy."""

    def bind(self, lanes: Lanes) -> LanePolicy:
        """Returns what plays these lanes, and keeps any state of theirs."""


# What plays each agent, by the agent's name.
PolicyByAgent: TypeAlias = Mapping[str, LanePlayer | ScriptedPolicy]
# Members of which each episode draws one, each with its share of the episodes. The shares add up to 1.
Mixture: TypeAlias = list[tuple[float, PolicyByAgent]]


def scripted_policies(
    config: Config, agent_mapping: AgentMapping, rng: np.random.Generator
) -> dict[str, ScriptedPolicy]:
    """Returns the script of each agent whose entry under `policies` has one."""
    scripts: dict[str, ScriptedPolicy] = {}
    for name, agents in agent_mapping.agents.items():
        if reference := config.entry(name).script:
            scripts |= dict.fromkeys(agents, ScriptedPolicy.named(reference, f"policies.{name}.script", rng))
    return scripts


class _ScriptedLanes:
    """Plays lanes with a script, one observation at a time, or at random."""

    def __init__(self, script: ScriptedPolicy, lanes: Lanes, agents: tuple[str, ...]) -> None:
        self._script = script
        self._lanes = lanes
        self._agents = agents
        self._mask = lanes.mask
        self._parameters: list[str] = []  # the optional arguments that the script takes
        if script.function:
            offered = dict.fromkeys(("agent", "mask", "actions"))
            self._parameters = list(user_code.taken_by(script.function, offered))

    def act(self, rows: Array) -> Array:
        actions = self._lanes.actions
        function = self._script.function
        if function is None:
            mask = None if self._mask is None else self._mask[rows]
            return actions.random(len(rows), mask, self._script.rng)
        return np.array([actions.chosen(self._call(function, row)) for row in rows.tolist()])

    def _call(self, function: Callable[..., Any], row: int) -> Any:
        """Returns the script's action for one lane, as the environment would take it."""
        lanes = self._lanes
        observation = lanes.spaces.observation.tree(lambda name: lanes.observation[name][row].copy())
        offered: dict[str, Any] = {
            "agent": self._agents[row % len(self._agents)],
            "mask": None if self._mask is None else self._mask[row],
            "actions": lanes.actions,
        }
        return function(observation, **{name: offered[name] for name in self._parameters})

    def stepped(self) -> None:
        """Does nothing, since a script keeps its own state."""


class OpponentLanes:
    """Tracks which network or script plays each lane, and chooses the actions of those lanes.

    A lane keeps its owner until it is assigned another, so assign owners between episodes.

    Attributes:
        owners: By policy, an int array of shape `[lanes]`. It holds the `id` of the `LanePlayer` or
            `ScriptedPolicy` that plays each lane, or `NOBODY`.
    """

    def __init__(self, lanes: Mapping[str, Lanes], agent_mapping: AgentMapping) -> None:
        self._lanes = lanes
        self._agents = agent_mapping.agents
        self.owners = {policy: np.full(lanes[policy].count, NOBODY) for policy in lanes}
        # By policy and then by an owner's id. The owner is held too, so that nothing else can get its id.
        self._lane_policies: dict[str, dict[int, tuple[object, LanePolicy]]] = {name: {} for name in lanes}
        # For each agent: its policy, its place among that policy's agents, its name and its side.
        self._places = [
            (policy, place, agent, agent_mapping.sides.get(agent, 0))
            for policy, agents in agent_mapping.agents.items()
            for place, agent in enumerate(agents)
        ]

    def forget(self) -> None:
        """Takes every lane from its owner, and drops all recurrent state."""
        for policy, owners in self.owners.items():
            owners[:] = NOBODY
            self._lane_policies[policy] = {}

    def assign(self, env: int, *by_side: PolicyByAgent) -> None:
        """Sets the owners of one environment's lanes.

        Give one `PolicyByAgent` for the whole environment, or one for each side. The lane of an agent that
        it lacks gets `NOBODY`.
        """
        for policy, place, agent, side in self._places:
            agents = self._agents[policy]
            lane = env * len(agents) + place
            owner = by_side[side % len(by_side)].get(agent)
            if owner is None:
                self.owners[policy][lane] = NOBODY
                continue
            if id(owner) not in self._lane_policies[policy]:
                self._lane_policies[policy][id(owner)] = owner, self._bind(owner, policy)
            self.owners[policy][lane] = id(owner)

    def _bind(self, owner: LanePlayer | ScriptedPolicy, policy: str) -> LanePolicy:
        if isinstance(owner, ScriptedPolicy):
            return _ScriptedLanes(owner, self._lanes[policy], self._agents[policy])
        return owner.bind(self._lanes[policy])

    def act(self, actions: dict[str, Array]) -> dict[str, Array]:
        """Writes the actions of the owned lanes into `actions`, which is by policy, and returns it.

        Each set of weights makes one forward pass. A policy that `actions` lacks is added to it.
        """
        for policy, lanes in self._lanes.items():
            if policy not in actions:
                field = lanes.actions.field
                dtype = np.float64 if lanes.actions.reals else field.dtype
                actions[policy] = np.zeros((lanes.count, *field.shape), dtype)
            owners = self.owners[policy]
            lane_policies = self._lane_policies[policy]
            for owner_id in dict.fromkeys(owners[lanes.acting].tolist()):
                if owner_id != NOBODY:
                    rows = np.flatnonzero((owners == owner_id) & lanes.acting)
                    _, lane_policy = lane_policies[owner_id]
                    actions[policy][rows] = lane_policy.act(rows)
        return actions

    def stepped(self) -> None:
        """Clears the recurrent state of ended episodes. Call it after each step, before any `assign`."""
        for policy, lane_policies in self._lane_policies.items():
            if len(lane_policies) > 2:  # owners that have no lane left would otherwise pile up
                for owner_id in lane_policies.keys() - set(self.owners[policy].tolist()):
                    del lane_policies[owner_id]
            for _, lane_policy in lane_policies.values():
                lane_policy.stepped()
