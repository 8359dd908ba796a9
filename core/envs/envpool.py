"""EnvPool's pools, as vector environments that obey `reset(seed=...)` and have a row for each of theirs."""

import difflib
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from repertory.core import optional_packages
from repertory.core.data.columns import Array
from repertory.core.envs import wrappers
from repertory.core.errors import ConfigError

ANSWERED = "_answered"  # in `info`, the environments of an asynchronous pool that have news at this step
RAW_REWARD = "_raw_reward"  # in `info`, the rewards before a pool clipped them
_STICKY_ACTIONS = 0.25  # as for ale-py's games. The rest of EnvPool's preprocessing is the usual one.


def make_pool(name: str, count: int, kwargs: dict[str, Any], *, training: bool) -> Any:
    """Makes the pool for `env.vector: envpool`. Only one for `training` may be asynchronous.

    Raises:
        ConfigError: EnvPool has no such environment, or cannot be given one of the `kwargs`.
    """
    envpool = optional_packages.require("envpool", "env.vector: envpool", "envpool")
    task = name.removeprefix("ale_py:").removeprefix("ALE/")
    if task not in (tasks := envpool.list_all_envs()):
        close = difflib.get_close_matches(task, tasks, n=1)
        hint = f"did you mean {close[0]}?" if close else "envpool.list_all_envs() has its names"
        raise ConfigError(f"env.id: EnvPool has no {task}; {hint}", "env.id")
    for key, setting in {"num_envs": "collector.envs", "seed": "seed", "env_seed": "seed"}.items():
        if key in kwargs:
            raise ConfigError(f"env.kwargs has {key}; set {setting} instead", "env.kwargs")
    kwargs = {key: value for key, value in kwargs.items() if value is not None}  # null gives the default
    batch_size = kwargs.get("batch_size", count)
    if not isinstance(batch_size, int) or batch_size < 0:
        raise ConfigError("env.kwargs.batch_size must be a number of environments", "env.kwargs")
    batch_size = min(batch_size or count, count) if training else count
    # A collector has one core. An asynchronous pool is for having more, and counts them itself.
    defaults: dict[str, Any] = {"num_threads": 1 if batch_size == count else 0}
    if envpool.registration.registry.specs[task][0] == "envpool.atari":
        defaults["repeat_action_probability"] = _STICKY_ACTIONS
    settings = defaults | kwargs | {"num_envs": count, "batch_size": batch_size}
    try:
        return envpool.make_gymnasium(task, **settings)
    except TypeError:
        _require_right_types(envpool, task, kwargs)
        raise


def _require_right_types(envpool: Any, task: str, kwargs: dict[str, Any]) -> None:
    """Names a setting whose value EnvPool cannot convert, since its own error only lists them all."""
    usual = envpool.make_spec(task)
    for key, default in usual.config._asdict().items():
        if key not in kwargs:
            continue
        try:
            type(usual)(usual.config._replace(**{key: kwargs[key]}))
        except TypeError:
            message = f"env.kwargs.{key} must be of the same type as {default!r}, not {kwargs[key]!r:.80}"
            raise ConfigError(message, f"env.kwargs.{key}") from None
        except ValueError:  # It does not suit the defaults of the others.
            continue


def is_pool(env: Any) -> bool:
    """Whether a bare environment is one of EnvPool's."""
    return isinstance(env, VectorEnv) and any(
        cls.__module__.startswith("envpool.") for cls in type(env).__mro__
    )


def with_pool_wrapper(env: Any, *, training: bool) -> Any:
    """Puts a `Pool` around the bare environment, if that is an EnvPool."""
    *outer, bare = wrappers.layers(env)
    if not is_pool(bare):
        return env
    pool = Pool(bare)
    if pool.setting("max_num_players") != 1:
        raise ConfigError("an EnvPool with several players in each environment cannot be served", "env")
    if pool.asynchronous and not training:  # Scoring waits for every episode, so nothing would be gained.
        pool.reconfigure(batch_size=pool.num_envs)
    if not outer:
        return pool
    outer[-1].env = pool
    return env


def pool_in(env: Any) -> "Pool | None":
    """Returns the `Pool` among an environment's layers, if there is one."""
    return next((layer for layer in wrappers.layers(env) if isinstance(layer, Pool)), None)


class Pool(VectorWrapper):
    """Wraps an EnvPool, and builds it again at each seeded reset, since only then does it take a seed.

    An asynchronous pool answers for the first `batch_size` environments to finish. Here each of them has its
    own row all the same, `info[ANSWERED]` flags them, and the next step takes the actions of just those.
    """

    env: Any

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.asynchronous: bool = env.is_async
        self.made_asynchronous = self.asynchronous  # even if it is to be scored in step
        _read_spaces(env)
        self._clips = bool(self.setting("reward_clip"))
        self._ids = np.zeros(0, np.int32)  # that last answered
        self._latest: dict[tuple[Any, ...], Array] = {}  # all environments' part of each result, by its path

    def setting(self, name: str) -> Any:
        """Returns one of the pool's settings, or None if it has no such setting."""
        return getattr(self.env.spec.config, name, None)

    @property
    def is_atari(self) -> bool:
        return type(self.env).__name__.startswith("Atari")

    def reconfigure(self, **settings: Any) -> None:
        """Replaces the pool with a new one that differs in these settings."""
        old = self.env
        self.env = type(old)(type(old.spec)(old.spec.config._replace(**settings)))
        vars(self.env).update(
            {name: value for name, value in vars(old).items() if name.startswith("_render")}
        )
        _read_spaces(self.env)
        self.asynchronous = self.env.is_async
        old.close()

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if seed is not None:
            self.reconfigure(seed=seed % (2**31 - self.num_envs), env_seed=[])  # Environment i adds i.
        if self.asynchronous:
            self.env.async_reset()
            observations, *_, info = self._received()
            return observations, info
        observations, info = self.env.reset(options=options)
        return observations, self._with_raw_reward(info)

    def step(self, actions: Any) -> Any:
        if self.asynchronous:
            self.env.send(_rows(actions, self._ids), self._ids)
            return self._received()
        *results, info = self.env.step(actions)
        return *results, self._with_raw_reward(info)

    def _with_raw_reward(self, info: dict[str, Any]) -> dict[str, Any]:
        return info | {RAW_REWARD: info["reward"]} if self._clips else info

    def _received(self) -> tuple[Any, ...]:
        """Waits for the next environments to answer, and returns the latest results of all."""
        *results, info = self.env.recv()
        self._ids = info["env_id"]
        *results, info = self._spread((*results, self._with_raw_reward(info)), ())
        answered = np.zeros(self.num_envs, np.bool_)
        answered[self._ids] = True
        return *results, info | {ANSWERED: answered}

    def _spread(self, part: Any, path: tuple[Any, ...]) -> Any:
        """Writes the rows that have come into arrays for all environments, and returns those."""
        if isinstance(part, tuple):
            return tuple(self._spread(each, (*path, index)) for index, each in enumerate(part))
        if isinstance(part, Mapping):
            return {key: self._spread(each, (*path, key)) for key, each in part.items()}
        if path not in self._latest:  # Until an environment answers, its row is a copy of a valid one.
            self._latest[path] = part[:1].repeat(self.num_envs, 0)
        self._latest[path][self._ids] = part
        return self._latest[path]


def _read_spaces(pool: Any) -> tuple[Any, Any]:
    """Has a pool make its spaces, without Gymnasium's warning about the dtype of their bounds."""
    with warnings.catch_warnings(action="ignore"):
        return pool.observation_space, pool.action_space


def _rows(actions: Any, ids: Array) -> Any:
    if isinstance(actions, Mapping):
        return {key: _rows(part, ids) for key, part in actions.items()}
    return actions[ids]
