"""Asks a goal environment, in Gymnasium-Robotics' convention, what other goals would have given."""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from repertory.core.data.columns import Array, Columns
from repertory.core.data.policy_spaces import Spaces
from repertory.core.envs import calls, mask_detection, wrappers
from repertory.core.envs.adapters.game import SOLE_AGENT, Turn
from repertory.core.envs.factory import EnvFactory
from repertory.core.errors import ConfigError
from repertory.core.seeds import Seeds
from repertory.core.settings.env import EnvSettings

_KEY = "replay.her"
_TRIAL_STEPS = 13  # It is an unlikely size for a goal, so that a function of one row cannot pass for more.


class GoalFunctions:
    """Has an environment of its own, whose `compute_reward` and `compute_terminated` it calls.

    A few random steps show whether each takes a whole batch, or must be called row by row. They also show
    that `compute_reward` gives the rewards that `step` does.

    Args:
        spaces: The policy's spaces, which say what is kept of `info`.

    Raises:
        ConfigError: It is not a goal environment, or its rewards are not those of its goals.
    """

    def __init__(self, settings: EnvSettings, spaces: Spaces, seeds: Seeds) -> None:
        parts = dict(spaces.observation.parts)
        achieved, desired = parts.get("achieved_goal"), parts.get("desired_goal")
        if not (achieved and desired) or achieved.parts or desired.parts or achieved.shape != desired.shape:
            message = "needs a Dict observation whose achieved_goal and desired_goal are arrays of one shape"
            raise ConfigError(f"{_KEY} {message}, not {spaces.observation}", _KEY)
        self._keys = {leaf.name: leaf.path[0] for leaf in spaces.info.leaves("info")} if spaces.info else {}
        self._spaces, self._seeds = spaces, seeds
        self._build(settings)

    def _build(self, settings: EnvSettings) -> None:
        self._settings = settings
        self._env = EnvFactory(settings, "probe", self._seeds).make(0)
        try:
            for call in settings.calls:
                calls.apply(self._env, call)
            self._try_out(self._spaces, self._seeds)
        except BaseException:
            self.close()
            raise

    def follow(self, settings: EnvSettings) -> None:
        """Keeps its environment like those of the collectors, in a new stage or after more calls."""
        if settings.stage != self._settings.stage:
            self.close()
            self._build(settings)
        for call in calls.added(self._settings.calls, settings.calls):
            calls.apply(self._env, call)
        self._settings = settings

    def _try_out(self, spaces: Spaces, seeds: Seeds) -> None:
        reward, terminated = (self._method(name) for name in ("compute_reward", "compute_terminated"))
        if not (reward and isinstance(self._env, gymnasium.Env)):
            message = "needs a single Gymnasium environment with compute_reward(achieved, desired, info)"
            raise ConfigError(f"{_KEY} {message}", _KEY)
        # A sparse reward is the same at every random step, so those alone would not show such a wrapper.
        outer = itertools.takewhile(
            lambda layer: not hasattr(layer, "compute_reward"), wrappers.layers(self._env)
        )
        if changing := next(filter(_changes_rewards_or_goals, outer), None):
            message = f"{type(changing).__name__} changes the rewards or the goals, so it must have a"
            raise ConfigError(f"{_KEY}: {message} compute_reward of its own", _KEY)
        arguments, given = self._play(spaces, seeds)
        try:
            self._reward = _for_batches(reward, *arguments)
            computed = self._reward(*arguments)
        except KeyError as error:
            message = f"compute_reward reads {error}; if that is in info, list it in policy.keep_info"
            raise ConfigError(f"{_KEY}: {message}", _KEY) from None
        except ValueError as error:
            raise ConfigError(
                f"{_KEY}: compute_reward must give one number for a goal ({error})", _KEY
            ) from None
        if (wrong := ~np.isclose(computed, given, rtol=1e-4, atol=1e-5)).any():
            raise ConfigError(
                f"{_KEY}: a step's reward was {given[wrong][0]:g}, but compute_reward gives"
                f" {computed[wrong][0]:g} for it; a wrapper that changes the rewards or the goals must have a"
                " compute_reward of its own",
                _KEY,
            )
        try:
            self._terminated = _for_batches(terminated, *arguments) if terminated else None
        except NotImplementedError:  # as in Gymnasium-Robotics' base class
            self._terminated = None

    def _method(self, name: str) -> Any:
        """Returns the method of the outermost layer that has one of this name, or None."""
        return next(
            (getattr(layer, name) for layer in wrappers.layers(self._env) if hasattr(layer, name)), None
        )

    def _play(self, spaces: Spaces, seeds: Seeds) -> tuple[tuple[Array, Array, dict[Any, Array]], Array]:
        """Takes random steps. Returns the arguments of `compute_reward` for them, and their rewards."""
        before, after = spaces.blank(_TRIAL_STEPS), spaces.blank(_TRIAL_STEPS)
        writers = spaces.writers(before), spaces.writers(after, final=True)
        rewards, rng = np.zeros(_TRIAL_STEPS), seeds.generator()
        observation, info = self._env.reset(seed=seeds.integer())
        for row in range(_TRIAL_STEPS):
            for writer in writers[0]:
                writer.write(observation, row, info)
            turn = Turn({SOLE_AGENT: observation}, {SOLE_AGENT: info}, [SOLE_AGENT])
            action = mask_detection.random_actions(turn, {SOLE_AGENT: spaces}, rng)[SOLE_AGENT]
            observation, rewards[row], *flags, info = self._env.step(action)
            for writer in writers[1]:
                writer.write(observation, row, info)
            if any(flags):
                observation, info = self._env.reset()
        goals = after["observation['achieved_goal']"], before["observation['desired_goal']"]
        return (*goals, self._info(after)), rewards

    def _info(self, columns: Columns) -> dict[Any, Array]:
        return {key: columns[name] for name, key in self._keys.items()}

    def rewards(self, achieved: Array, desired: Array, info: Columns) -> Array:
        rewards = self._reward(achieved, desired, self._info(info))
        if not np.isfinite(rewards).all():
            raise FloatingPointError(f"compute_reward gave NaN or infinity for a goal of {_KEY}")
        return rewards

    def terminations(self, achieved: Array, desired: Array, info: Columns) -> Array:
        if not self._terminated:
            return np.zeros(len(achieved), np.bool_)
        return np.asarray(self._terminated(achieved, desired, self._info(info)) != 0)

    def close(self) -> None:
        """Closes the environment."""
        if hasattr(self._env, "close"):
            self._env.close()


def _changes_rewards_or_goals(wrapper: Any) -> bool:
    if isinstance(wrapper, gymnasium.RewardWrapper) or hasattr(wrapper, wrappers.REWARD_STATISTICS):
        return True
    inner = wrapper.env.observation_space.sample()
    shows = isinstance(wrapper, gymnasium.ObservationWrapper)
    outer = wrapper.observation(copy.deepcopy(inner)) if shows else wrapper.observation_space.sample()
    if not (isinstance(inner, dict) and isinstance(outer, dict)):
        return False
    pairs = [
        (inner[key], outer[key]) for key in inner.keys() & outer.keys() & {"achieved_goal", "desired_goal"}
    ]
    return any(np.shape(a) != np.shape(b) or (shows and not np.allclose(a, b)) for a, b in pairs)


def _for_batches(function: Any, *trial: Any) -> Callable[[Array, Array, dict[Any, Array]], Array]:
    """Returns a form of a goal function that takes rows. It is the quicker one if both agree on the trial."""

    def whole(achieved: Array, desired: Array, info: dict[Any, Array]) -> Array:
        return np.asarray(function(achieved, desired, info), np.float64).reshape(len(achieved))

    def by_row(achieved: Array, desired: Array, info: dict[Any, Array]) -> Array:
        infos = [{key: column[row] for key, column in info.items()} for row in range(len(achieved))]
        return np.array(list(map(function, achieved, desired, infos)), np.float64).reshape(len(achieved))

    expected = by_row(*trial)
    try:
        return whole if np.allclose(whole(*trial), expected) else by_row
    except Exception:  # It was written for one row.
        return by_row
