"""Environments with PettingZoo's parallel interface: a lane for each possible agent."""

from collections.abc import Mapping
from typing import Any

from core.columns import Array
from core.envs.lanes import Envs, Lanes, Source, calling
from core.spaces import Spaces
from native import LOST, TERMINATED, TRUNCATED
from native.stepper import RESETTING, STEPPING, checked_reward


class ParallelEnvs(Envs):
    """An episode's return is the mean over the agents that took part."""

    def __init__(
        self,
        source: Source,
        envs: list[Any],
        agents: Mapping[str, tuple[str, ...]],
        spaces: Mapping[str, Spaces],
        activity: Array,
    ) -> None:
        super().__init__(source, envs, len(envs), activity)
        self.lanes = {policy: Lanes(spaces[policy], len(envs) * len(own)) for policy, own in agents.items()}
        self._observation = {p: spaces[p].writers(self.lanes[p].observation) for p in agents}
        self._final = {p: spaces[p].writers(self.lanes[p].final, final=True) for p in agents}
        self._seats = [  # for each environment, agent name -> (policy, lane)
            {name: (p, index * len(own) + k) for p, own in agents.items() for k, name in enumerate(own)}
            for index in range(len(envs))
        ]
        self._acting: list[list[Any]] = [[] for _ in envs]
        self._returns: list[dict[Any, float]] = [{} for _ in envs]
        self._lengths = [0] * len(envs)

    def _reset(self, member: int, seed: int | None) -> None:
        with calling(self._activity, RESETTING, member):
            observations, infos = self._members[member].reset(seed=seed)
        self._returns[member], self._lengths[member], self.totals[member] = {}, 0, 0
        self._invite(member, list(self._members[member].agents), observations, infos)

    def _invite(self, index: int, agents: list[Any], observations: Any, infos: Any) -> None:
        self.rest(index)
        self._acting[index] = agents
        for agent in agents:
            policy, lane = self._seats[index][str(agent)]
            self.lanes[policy].acting[lane] = True
            for writer in self._observation[policy]:
                writer.write(observations[agent], lane, infos.get(agent))

    def rest(self, index: int) -> None:
        self._acting[index] = []
        for policy, lane in self._seats[index].values():
            self.lanes[policy].acting[lane] = False

    def step(self, chosen: Mapping[str, Array]) -> int:
        actions = {policy: lanes.actions.each(chosen[policy]) for policy, lanes in self.lanes.items()}
        for lanes in self.lanes.values():
            lanes.end[:] = 0
        steps = 0
        for index in range(self.count):
            if not self._acting[index]:
                continue
            try:
                self._step(index, actions)
                steps += 1
            except Exception as error:
                self._recover(index, error)
                for policy, lane in self._seats[index].values():
                    self.lanes[policy].end[lane] = LOST
        self.proven = True
        return steps

    def _step(self, index: int, actions: Mapping[str, Array]) -> None:
        env, returns = self._members[index], self._returns[index]
        seats = {agent: self._seats[index][str(agent)] for agent in self._acting[index]}
        with calling(self._activity, STEPPING, index):
            result = env.step({agent: actions[policy][lane] for agent, (policy, lane) in seats.items()})
        observations, rewards, terminated, truncated, infos = result
        staying = [agent for agent in env.agents if not (terminated.get(agent) or truncated.get(agent))]
        gone = seats.keys() - staying
        for agent, (policy, lane) in seats.items():
            lanes = self.lanes[policy]
            lanes.reward[lane] = reward = checked_reward(rewards.get(agent, 0))
            returns[agent] = returns.get(agent, 0) + reward
            if agent in gone:
                lanes.end[lane] = TERMINATED if terminated.get(agent) else TRUNCATED
                for writer in self._final[policy]:
                    writer.write(observations[agent], lane, infos.get(agent))
        self._lengths[index] += 1
        self.totals[index] = sum(returns.values()) / len(returns)
        if staying:
            self._invite(index, staying, observations, infos)
        else:
            self.finished.append((index, float(self.totals[index]), self._lengths[index]))
            self._reset(index, None)
