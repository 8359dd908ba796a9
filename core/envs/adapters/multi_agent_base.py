"""What the adapters for several agents share: their lanes, their measures, and centralised critics."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from repertory.core.data.columns import Array
from repertory.core.data.policy_spaces import CENTRAL
from repertory.core.envs.adapters.team_views import TeamViews
from repertory.core.envs.agent_mapping import AgentMapping
from repertory.core.envs.finished import Episode
from repertory.core.envs.interface import Envs, Source
from repertory.native import LOST


def flat_state(state: Any) -> Array:
    """Flattens an environment's global state, which may be nested dicts and tuples, to one float32 vector."""
    if isinstance(state, Mapping):
        return np.concatenate([flat_state(part) for part in state.values()])
    if isinstance(state, tuple):
        return np.concatenate([flat_state(part) for part in state])
    return np.asarray(state, np.float32).ravel()


class MultiAgentEnvs(Envs):
    """A group of environments of several agents, with a lane for each possible agent of each.

    An episode's return is the mean over the seats that took part.
    """

    def __init__(
        self, source: Source, members: list[Any], agent_mapping: AgentMapping, activity: Array
    ) -> None:
        super().__init__(source, members, len(members), activity)
        self.lanes = agent_mapping.lanes(len(members))
        self._agent_mapping = agent_mapping
        self._resting: set[int] = set()
        self._lengths = [0] * len(members)
        # The lanes whose agent has acted, or is to act, and has not ended.
        self._present = {policy: np.zeros(lanes.count, np.bool_) for policy, lanes in self.lanes.items()}
        self._restarted = np.zeros(len(members), np.bool_)  # the environments that were reset at this tick
        self._seeing_state = agent_mapping.with_critic("state")
        self._team_views = TeamViews(agent_mapping, self.lanes)

    @abstractmethod
    def _begin(self, index: int, seed: int | None) -> None:
        """Resets one environment, and writes the observations of the agents that act first."""

    @abstractmethod
    def _actions(self, chosen: Mapping[str, Array]) -> Any:
        """Converts a whole tick's chosen actions to the form that `_advance` takes."""

    @abstractmethod
    def _advance(self, index: int, actions: Any) -> tuple[int, dict[str, float] | None]:
        """Steps one environment, and writes the outcome into its lanes.

        Returns:
            The env steps taken, and the numbers in the last `info` if the episode is over, or else None.
        """

    @abstractmethod
    def _returns(self, index: int) -> tuple[Mapping[str, float], Mapping[str, float]]:
        """Gives the running episode's return by seat and by agent, for those that have taken part."""

    def _rows(self, policy: str, index: int) -> slice:
        """Returns the rows of a policy's lanes that belong to one environment."""
        agents = len(self._agent_mapping.agents[policy])
        return slice(index * agents, (index + 1) * agents)

    def rest(self, index: int) -> None:
        self._resting.add(index)
        for policy, lanes in self.lanes.items():
            rows = self._rows(policy, index)
            lanes.acting[rows] = False
            self._present[policy][rows] = False

    def reset(self, seeds: Sequence[int | None] | None = None) -> None:
        super().reset(seeds)
        self._team_views.write(self._present, self._restarted)

    def _reset(self, member: int, seed: int | None) -> None:
        self.rest(member)  # This clears its lanes.
        self._resting.discard(member)
        self._lengths[member] = 0
        self._restarted[member] = True
        self._begin(member, seed)
        self._write_state(member, final=False)

    def step(self, chosen: Mapping[str, Array]) -> int:
        actions = self._actions(chosen)
        for lanes in self.lanes.values():
            lanes.end[:] = 0
            lanes.acting[:] = False
        self._restarted[:] = False
        steps = 0
        for index in range(self.count):
            if index in self._resting:
                continue
            try:
                taken, last_numbers = self._advance(index, actions)
                self._lengths[index] += taken
                self._write_state(index, final=True)
                if last_numbers is not None:
                    _, total, length, measures = self.running_episode(index, 0)
                    self.finished.singles.append((index, total, length, measures | last_numbers))
                    self._reset(index, None)
                steps += taken
            except Exception as error:
                self._recover(index, error)
                for policy, lanes in self.lanes.items():
                    lanes.end[self._rows(policy, index)] = LOST
        self._team_views.write(self._present, self._restarted)
        self.has_worked = True
        return steps

    def running_episode(self, index: int, length: int) -> Episode:
        """Returns an environment's running episode, with the mean return of each policy and of each side.

        `length` is not used, since a tick need not be a step of the environment.
        """
        by_seat, by_agent = self._returns(index)
        agents_by_policy = self._agent_mapping.agents
        sides = self._agent_mapping.sides
        measures = {}
        if len(agents_by_policy) > 1:
            for policy, agents in agents_by_policy.items():
                returns = [by_agent[agent] for agent in agents if agent in by_agent]
                if returns:
                    measures[f"return/{policy}"] = sum(returns) / len(returns)
        if sides:
            for side in (0, 1):
                returns = [total for seat, total in by_seat.items() if sides[seat] == side]
                measures[f"side/{side}"] = sum(returns) / max(len(returns), 1)
        mean_return = sum(by_seat.values()) / max(len(by_seat), 1)
        return index, mean_return, self._lengths[index], measures

    def _write_state(self, index: int, *, final: bool) -> None:
        """Writes one environment's `state()` for the `state` critics, and if `final`, as a last one too."""
        if not self._seeing_state:
            return
        state = flat_state(self._members[index].state())
        if not np.isfinite(state).all():
            raise ValueError("state() holds NaN or infinity")
        for policy in self._seeing_state:
            lanes = self.lanes[policy]
            rows = self._rows(policy, index)
            lanes.observation[CENTRAL][rows] = state
            if final:
                lanes.final[CENTRAL][rows] = state
