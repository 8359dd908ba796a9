"""Lanes that something other than the learning policy plays: a snapshot, a rival, a script, or chance."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from core import columns, references
from core.columns import Array
from core.config.sections import Config
from core.envs.lanes import Lanes
from core.envs.lineup import Lineup
from core.policy import Agent, Pilot

NOBODY = -1


@dataclass(frozen=True, eq=False)
class Script:
    """A function of one observation, which may also take `agent` and `mask`. None plays at random."""

    function: Callable[..., Any] | None
    rng: np.random.Generator

    @classmethod
    def named(cls, reference: Any, key: str, rng: np.random.Generator) -> "Script":
        return cls(None if reference == "random" else references.resolve(reference, key), rng)


Troupe: TypeAlias = Mapping[str, Agent | Script]  # by agent
Mixture: TypeAlias = list[tuple[float, Troupe]]  # shares that add up to 1


def scripted(config: Config, lineup: Lineup, rng: np.random.Generator) -> dict[str, Script]:
    """By agent, for the policies that are scripts."""
    scripts: dict[str, Script] = {}
    for name, agents in lineup.agents.items():
        if reference := config.entry(name).script:
            scripts |= dict.fromkeys(agents, Script.named(reference, f"policies.{name}.script", rng))
    return scripts


class _Performer(Protocol):
    def act(self, rows: Array) -> Array: ...
    def stepped(self) -> None: ...


class _Networked:
    def __init__(self, agent: Agent, lanes: Lanes) -> None:
        self._agent, self._pilot = agent, Pilot(agent.algorithm, lanes)
        self._outputs = columns.allocate(agent.algorithm.model.outputs, lanes.count)
        self.stepped = self._pilot.stepped

    def act(self, rows: Array) -> Array:
        agent, pilot = self._agent, self._pilot
        for name, output in agent.network(
            {name: column[rows] for name, column in pilot.inputs.items()}
        ).items():
            self._outputs[name][rows] = output
        chosen: Array = pilot.act(self._outputs, agent.explorer if agent.sample else None)[rows]
        return chosen


class _Scripted:
    def __init__(self, script: Script, lanes: Lanes, agents: tuple[str, ...]) -> None:
        self._script, self._lanes, self._agents = script, lanes, agents
        self._mask = lanes.mask
        self._takes = (
            references.taken_by(script.function, dict.fromkeys(("agent", "mask", "actions")))
            if script.function
            else {}
        )

    def act(self, rows: Array) -> Array:
        lanes, function = self._lanes, self._script.function
        if function is None:
            return lanes.actions.random(
                len(rows), None if self._mask is None else self._mask[rows], self._script.rng
            )
        return np.array([lanes.actions.chosen(self._call(function, row)) for row in rows.tolist()])

    def _call(self, function: Callable[..., Any], row: int) -> Any:
        seen = self._lanes.spaces.observation.tree(lambda name: self._lanes.observation[name][row].copy())
        offered: dict[str, Any] = {
            "agent": self._agents[row % len(self._agents)],
            "mask": None if self._mask is None else self._mask[row],
        }
        offered["actions"] = self._lanes.actions
        return function(seen, **{name: offered[name] for name in self._takes})

    def stepped(self) -> None:
        """It keeps what state it likes."""


class Seating:
    """A lane keeps whoever it is given until it is given another, so change seats between episodes."""

    def __init__(self, lanes: Mapping[str, Lanes], lineup: Lineup) -> None:
        self._lanes, self._agents = lanes, lineup.agents
        self.owners = {policy: np.full(own.count, NOBODY) for policy, own in lanes.items()}
        self._performers: dict[str, dict[int, tuple[object, _Performer]]] = {policy: {} for policy in lanes}
        self._places = [
            (policy, place, agent, lineup.sides.get(agent, 0))
            for policy, own in lineup.agents.items()
            for place, agent in enumerate(own)
        ]

    def forget(self) -> None:
        """Empties every seat, and with it all recurrent state."""
        for policy, owners in self.owners.items():
            owners[:], self._performers[policy] = NOBODY, {}

    def seat(self, env: int, *troupes: Troupe) -> None:
        """One troupe for all of an environment, or one for each side. An agent that it lacks is nobody's."""
        for policy, place, agent, side in self._places:
            member, agents = troupes[side % len(troupes)].get(agent), self._agents[policy]
            if member is not None and id(member) not in self._performers[policy]:
                lanes = self._lanes[policy]
                made = (
                    _Networked(member, lanes)
                    if isinstance(member, Agent)
                    else _Scripted(member, lanes, agents)
                )
                self._performers[policy][id(member)] = member, made  # held, so that its id stays its own
            self.owners[policy][env * len(agents) + place] = NOBODY if member is None else id(member)

    def act(self, actions: dict[str, Array]) -> dict[str, Array]:
        """Fills in the lanes that are seated, with one forward pass for each set of weights."""
        for policy, lanes in self._lanes.items():
            if policy not in actions:
                field = lanes.actions.field
                actions[policy] = np.zeros(
                    (lanes.count, *field.shape), np.float64 if lanes.actions.reals else field.dtype
                )
            owners, performers = self.owners[policy], self._performers[policy]
            for key in dict.fromkeys(owners[lanes.acting].tolist()):
                if key != NOBODY:
                    rows = np.flatnonzero((owners == key) & lanes.acting)
                    actions[policy][rows] = performers[key][1].act(rows)
        return actions

    def stepped(self) -> None:
        """Call after each step, before changing seats."""
        for policy, performers in self._performers.items():
            for key in performers.keys() - set(self.owners[policy].tolist()) if len(performers) > 2 else ():
                del performers[key]
            for _, performer in performers.values():
                performer.stepped()
