"""Environments that give their agents' values in lists, each as a `Game`.

The agents are named `agent_0`, `agent_1` and so on. They all act at every step, until the episode ends.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from repertory.core import user_code
from repertory.core.data.spaces import MASK
from repertory.core.envs.adapters.game import Game, Turn, ending

_SMAC_METHODS = ("get_obs", "get_state", "get_avail_actions", "get_env_info")


def has_smac_interface(env: Any) -> bool:
    """Whether an environment has the methods of the StarCraft Multi-Agent Challenge, and no other style."""
    in_other_style = hasattr(env, "possible_agents") or hasattr(env, "agent_names")
    return not in_other_style and all(callable(getattr(env, name, None)) for name in _SMAC_METHODS)


def _names(count: int) -> list[str]:
    return [f"agent_{number}" for number in range(count)]


class TupleGame(Game):
    """A Gymnasium environment with a Tuple of agents and a list of rewards, as lbforaging and rware are.

    Each of its two flags is one for all the agents, or a list. The episode's last `info` gains `team_return`,
    the sum of all the rewards, which is the score that papers on these tasks give.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        pairs = zip(env.observation_space, env.action_space, strict=True)
        self.spaces = dict(zip(_names(len(env.action_space)), pairs, strict=True))
        # The environment wants an action from every agent, even from one that has ended.
        self._actions = dict(zip(self.spaces, env.action_space.sample(), strict=True))

    def _by_agent(self, values: Any, what: str) -> dict[str, Any]:
        if len(values) != len(self.spaces):
            raise ValueError(f"there are {len(values)} {what} for {len(self.spaces)} agents")
        return dict(zip(self.spaces, values, strict=True))

    def _infos(self, info: Mapping[str, Any]) -> dict[str, Any]:
        """Gives every agent the `info`, with its own part of a mask."""
        if info.get(MASK) is None:
            return dict.fromkeys(self.spaces, info)
        return {agent: {**info, MASK: mask} for agent, mask in self._by_agent(info[MASK], "masks").items()}

    def reset(self, seed: int | None) -> Turn:
        observations, info = self.env.reset(seed=seed)
        self._return = 0.0
        return Turn(self._by_agent(observations, "observations"), self._infos(info), list(self.spaces))

    def step(self, actions: dict[Any, Any]) -> Turn:
        self._actions |= actions
        observations, rewards, *flags, info = self.env.step(tuple(self._actions.values()))
        each = [flag if np.ndim(flag) else [flag] * len(self.spaces) for flag in flags]
        marks = self._by_agent(list(map(ending, *each)), "flags")
        ended = {agent: marks[agent] for agent in actions if marks[agent]}
        acting = [agent for agent in actions if agent not in ended]
        by_agent = {
            agent: reward for agent, reward in self._by_agent(rewards, "rewards").items() if agent in actions
        }
        self._return += sum(by_agent.values())
        if not acting:
            info = {"team_return": float(self._return), **info}
        over = 0 if acting else max(ended.values())
        return Turn(
            self._by_agent(observations, "observations"), self._infos(info), acting, by_agent, ended, over
        )

    def state(self) -> Any:
        return self.unwrapped.state()  # Gymnasium's wrappers do not pass it on.


class SMACGame(Game):
    """An environment with SMAC's interface, in which every agent gets the team's reward.

    A dead unit goes on acting, since its mask allows only the action that does nothing.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        facts = env.get_env_info()
        self._limit = facts.get("episode_limit")
        observation = spaces.Box(
            -np.inf, np.inf, tuple(np.atleast_1d(facts["obs_shape"]).tolist()), np.float32
        )
        self.spaces = dict.fromkeys(
            _names(facts["n_agents"]), (observation, spaces.Discrete(facts["n_actions"]))
        )

    def _shown(self, info: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns each agent's observation, and its `info` with its mask."""
        masks: Sequence[Any] = self.env.get_avail_actions()
        infos = {
            agent: {**info, MASK: np.asarray(mask)} for agent, mask in zip(self.spaces, masks, strict=True)
        }
        return dict(zip(self.spaces, self.env.get_obs(), strict=True)), infos

    def reset(self, seed: int | None) -> Turn:
        self.env.reset(**user_code.taken_by(self.env.reset, {"seed": seed}))
        self._steps = 0
        return Turn(*self._shown({}), list(self.spaces))

    def step(self, actions: dict[Any, Any]) -> Turn:
        *results, info = self.env.step([actions[agent] for agent in self.spaces])
        self._steps += 1
        if len(results) == 2:
            reward, done = results
            # SMAC has one flag for both endings, and says that time ran out only if it is asked to.
            timed_out = info.get("episode_limit") or (
                self._steps == self._limit and not info.get("battle_won")
            )
            over = ending(done and not timed_out, done)
        else:  # Its successors return what Gymnasium does.
            _, reward, *flags = results
            over = ending(*flags)
        return Turn(
            *self._shown(info),
            () if over else list(self.spaces),
            dict.fromkeys(self.spaces, reward),
            {},
            over,
        )

    def state(self) -> Any:
        return self.env.get_state()
