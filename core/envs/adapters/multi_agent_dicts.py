"""PettingZoo's and RLlib's environments of several agents, each as a `Game`."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import gymnasium

from repertory.core.data.masks import MASK_METHOD
from repertory.core.envs.adapters.game import Game, Turn, ending
from repertory.core.envs.adapters.mask_method import find_mask_method
from repertory.core.errors import ConfigError
from repertory.native import TERMINATED, TRUNCATED

_ALL = "__all__"  # RLlib's key for the end of the whole episode
_AGENT_LISTS = ("possible_agents", "_agent_ids", "agents")  # the attributes that may name the agents


def as_game(env: Any, seed: int) -> Game | None:
    """Recognises an environment of several agents, and wraps it. For one of a single agent, returns None.

    It may have to reset the environment to find out, and does so with `seed`.
    """
    if hasattr(env, "agent_iter"):
        return AecGame(env)
    if getattr(env, "possible_agents", None):
        return DictGame(env, env.possible_agents)
    if isinstance(env, gymnasium.Env) and not any(hasattr(env, name) for name in _AGENT_LISTS):
        return None
    result = env.reset(seed=seed)  # An environment in RLlib's style may name its agents only here.
    observations = result[0] if isinstance(result, tuple) else None
    if not isinstance(observations, Mapping) or not observations:
        return None
    declared = _declared_agents(env)
    if declared and observations.keys() <= set(declared):
        return DictGame(env, declared)
    space = getattr(env, "observation_space", None)
    if isinstance(space, Mapping) and observations.keys() <= space.keys():
        return None  # It is one agent's observation of a Dict space.
    return DictGame(env, list(getattr(env, "observation_spaces", None) or observations))


class DictGame(Game):
    """An environment with PettingZoo's parallel interface, or with RLlib's.

    In PettingZoo's, the environment's `agents` lists those that act next. In RLlib's, whoever gets an
    observation does.
    """

    def __init__(self, env: Any, agents: Collection[Any]) -> None:
        super().__init__(env)
        self.spaces = _spaces_by_agent(env, agents)
        self._lists_agents = callable(getattr(env, "observation_space", None))  # as PettingZoo's does

    def reset(self, seed: int | None) -> Turn:
        observations, infos = self.env.reset(seed=seed)
        self._playing = set(observations)  # the agents that have joined, and not ended
        acting = list(self.env.agents if self._lists_agents else observations)
        return Turn(observations, infos or {}, acting)

    def step(self, actions: dict[Any, Any]) -> Turn:
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        ended = {agent: TRUNCATED for agent, flag in truncated.items() if flag}
        ended |= {agent: TERMINATED for agent, flag in terminated.items() if flag}
        over = ended.pop(_ALL, 0)
        by_list = self._lists_agents and _ALL not in terminated
        candidates = self.env.agents if by_list else observations
        acting = [agent for agent in candidates if agent not in ended]
        if by_list:  # An agent that has left the list without a flag was cut short.
            ended = dict.fromkeys(actions.keys() - acting, TRUNCATED) | ended
        self._playing = (self._playing | set(acting)) - ended.keys()
        # As in RLlib, the episode is over once all its agents have ended, whatever `__all__` says.
        goes_on = acting or (self._playing and not by_list)
        if not over and not goes_on:
            over = TRUNCATED
        return Turn(observations, infos or {}, () if over else acting, rewards, ended, over)


class AecGame(Game):
    """An environment with PettingZoo's turn-based interface, the agent environment cycle.

    One agent acts at a time, and learns its reward when its turn comes again.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.spaces = _spaces_by_agent(env, env.possible_agents)
        self._get_mask = find_mask_method(env)  # It gives the mask of whoever is to act.

    def reset(self, seed: int | None) -> Turn:
        self.env.reset(seed=seed)
        return self._next_turn()

    def step(self, actions: dict[Any, Any]) -> Turn:
        (action,) = actions.values()
        self.env.step(action)
        return self._next_turn()

    def _next_turn(self) -> Turn:
        """Steps past the agents that have ended, up to one that is to act or to the episode's end."""
        env = self.env
        observations = {}
        infos = {}
        rewards = {}
        ended: dict[Any, int] = {}
        while env.agents:
            agent = env.agent_selection
            if agent in ended:
                raise ValueError(f"{agent} has ended, but step(None) did not remove it")
            observations[agent], rewards[agent], terminated, truncated, infos[agent] = env.last()
            if not (terminated or truncated):
                if self._get_mask is not None:
                    infos[agent] = {**infos[agent], MASK_METHOD: self._get_mask()}
                return Turn(observations, infos, (agent,), rewards, ended)
            ended[agent] = ending(terminated, truncated)
            env.step(None)
        return Turn(observations, infos, (), rewards, ended, over=TRUNCATED)


def _declared_agents(env: Any) -> list[Any]:
    """Returns the agents that the environment's attributes name, in the same order in every process."""
    for name in _AGENT_LISTS:
        agents = getattr(env, name, None)
        if not agents:
            continue
        if isinstance(agents, set | frozenset):
            return sorted(agents, key=_natural_order)
        if isinstance(agents, list | tuple):
            return [agent for agent in agents if isinstance(agent, str | int)]
        break
    return []


def _natural_order(agent: Any) -> str:
    """Returns a key that sorts `vessel_2` before `vessel_10`."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(agent))


def _spaces_by_agent(env: Any, agents: Collection[Any]) -> dict[Any, tuple[Any, Any]]:
    """Returns each agent's observation space and action space."""
    if callable(getattr(env, "observation_space", None)):
        # These methods come first, since PettingZoo warns about the use of its `observation_spaces`.
        return {agent: (env.observation_space(agent), env.action_space(agent)) for agent in agents}
    return {
        agent: (_space_of(env, "observation", agent, agents), _space_of(env, "action", agent, agents))
        for agent in agents
    }


def _space_of(env: Any, kind: str, agent: Any, agents: Collection[Any]) -> Any:
    """Returns an agent's `observation` or `action` space, in whichever way the environment declares it."""
    if by_agent := getattr(env, f"{kind}_spaces", None):
        return by_agent[agent]
    space = getattr(env, f"{kind}_space", None)
    if callable(space):
        return space(agent)
    if space is None:
        raise ConfigError(f"the environment has neither {kind}_space nor {kind}_spaces", "env")
    # `in` on a Gymnasium space asks whether it contains a value, so the keys must be asked for.
    keyed_by_agent = isinstance(space, Mapping) and all(name in space.keys() for name in agents)  # noqa: SIM118
    return space[agent] if keyed_by_agent else space
