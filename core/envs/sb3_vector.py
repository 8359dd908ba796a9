"""Stable-Baselines3's `VecEnv`, as a Gymnasium vector environment. It never imports that package."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from repertory.core.errors import ConfigError

_BOOKKEEPING = ("terminal_observation", "TimeLimit.truncated", "episode")  # which it adds to a last `info`


def is_sb3_vector(env: Any) -> bool:
    """Whether an environment has the interface of a `VecEnv`."""
    return all(hasattr(type(env), method) for method in ("step_async", "env_method", "get_attr"))


class SB3VectorEnv(VectorEnv[Any, Any, Any]):
    """Turns a `VecEnv`'s `done` into two flags, and its list of `info`s into a dict.

    Args:
        venv: The `VecEnv`, with any of its own wrappers.
        scoring: Whether its rewards make a score, and so must not be normalised.

    Raises:
        ConfigError: A `VecNormalize` in it learns statistics of observations.
    """

    def __init__(self, venv: Any, *, scoring: bool) -> None:
        self.venv = venv
        self.num_envs = venv.num_envs
        self.single_observation_space = venv.observation_space
        self.single_action_space = venv.action_space
        self.observation_space = batch_space(venv.observation_space, self.num_envs)
        self.action_space = batch_space(venv.action_space, self.num_envs)
        self.metadata = {**getattr(venv, "metadata", {}), "autoreset_mode": AutoresetMode.SAME_STEP}
        self._bare = venv
        while "venv" in vars(self._bare):
            _check_normalizer(self._bare, scoring=scoring)
            self._bare = self._bare.venv

    def members_have(self, name: str) -> bool:
        """Whether the single environments inside have this attribute."""
        return bool(self.venv.has_attr(name))

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method of each single environment."""
        return tuple(self.venv.env_method(name, *args, **kwargs))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.venv.seed(seed)
        observations = self.venv.reset()
        return observations, self._joined(self._bare.reset_infos)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observations, rewards, done, infos = self.venv.step(actions)
        truncated = np.array([info.get("TimeLimit.truncated", False) for info in infos]) & done
        # Where an episode has ended, the observation is the next one's first, and so must the `info` be.
        rows = zip(done, self._bare.reset_infos, infos, strict=True)
        info = self._joined([first if ended else last for ended, first, last in rows])
        if done.any():
            info["final_obs"] = [last.get("terminal_observation") for last in infos]
            info["final_info"] = self._joined(infos)
        return observations, rewards, done & ~truncated, truncated, info

    def _joined(self, infos: list[dict[str, Any]]) -> dict[str, Any]:
        """Returns the rows' `info`s in Gymnasium's layout, where `_name` flags the rows that have `name`."""
        joined: dict[str, Any] = {}
        for row, info in enumerate(infos):
            self._add_info(
                joined, {key: value for key, value in info.items() if key not in _BOOKKEEPING}, row
            )
        return joined

    def render(self) -> Any:
        return tuple(self.venv.get_images())

    def close_extras(self, **_: Any) -> None:
        self.venv.close()


def _check_normalizer(layer: Any, *, scoring: bool) -> None:
    """Refuses a `VecNormalize` whose statistics a saved policy would need, and keeps it out of scores."""
    if "norm_obs" not in vars(layer):
        return
    if layer.norm_obs and layer.training:
        raise ConfigError(
            f"{type(layer).__name__} keeps statistics that are not saved, so a loaded policy would"
            " not reach its"
            " score; use policy.normalize_observations instead, or freeze it with training=False",
            "env.factory",
        )
    if scoring:
        layer.norm_reward = False
