"""Scores policies on whole episodes."""

from collections.abc import Mapping

from core.columns import Array
from core.envs.lanes import Envs
from core.policy import Agent, Pilot


class Evaluation:
    """Plays `episodes` in waves: every environment is reset, and plays exactly one.

    Taking episodes as they finish would favour short ones. An episode that reaches `max_steps` is
    scored as it stands. The caller drives it a tick at a time, and so stays responsive.
    """

    def __init__(
        self, envs: Envs, agents: Mapping[str, Agent], episodes: int, max_steps: int, sample: bool = False
    ) -> None:
        self.returns: list[float] = []
        self.lengths: list[int] = []
        self._envs, self._agents, self._episodes, self._max_steps = envs, agents, episodes, max_steps
        self._sample = sample
        self._wave: dict[int, tuple[float, int]] = {}
        self._playing: set[int] = set()
        self._ticks = 0

    @property
    def done(self) -> bool:
        return len(self.returns) == self._episodes

    @property
    def mean_return(self) -> float:
        return sum(self.returns) / len(self.returns)

    def _act(self, agent: Agent, pilot: Pilot) -> Array:
        return pilot.act(agent.network(pilot.inputs), agent.explorer if self._sample else None)

    def tick(self) -> None:
        envs = self._envs
        if not self._playing:
            envs.reset()
            self._pilots = {
                name: Pilot(agent.algorithm, envs.lanes[name]) for name, agent in self._agents.items()
            }
            self._playing, self._ticks = set(range(min(envs.count, self._episodes - len(self.returns)))), 0
            for index in range(len(self._playing), envs.count):
                envs.rest(index)
        envs.step({name: self._act(self._agents[name], pilot) for name, pilot in self._pilots.items()})
        for pilot in self._pilots.values():
            pilot.stepped()
        self._ticks += 1
        if self._ticks == self._max_steps:
            envs.finished += [(index, float(envs.totals[index]), self._ticks) for index in self._playing]
        for index, total, length in envs.finished:
            if index in self._playing:
                self._playing.remove(index)
                self._wave[index] = total, length
                envs.rest(index)
        envs.finished.clear()
        if not self._playing:
            for _, (total, length) in sorted(self._wave.items()):
                self.returns.append(total)
                self.lengths.append(length)
            self._wave.clear()
