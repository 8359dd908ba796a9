"""What a run must know of the wrappers around an environment, and the ones that it adds itself."""

from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv, VectorRewardWrapper, VectorWrapper

from core.masks import ASKED

OBSERVATION_STATISTICS, REWARD_STATISTICS = "obs_rms", "return_rms"  # as Gymnasium's normalisers name theirs


def layers(env: Any) -> Iterator[Any]:
    """The outermost wrapper first, and the bare environment last."""
    while env is not None:
        yield env
        env = getattr(env, "__dict__", {}).get("env")


def without(env: Any, unwanted: Callable[[Any], bool]) -> Any:
    """The environment with those wrappers taken out of it."""
    if (inner := getattr(env, "__dict__", {}).get("env")) is None:
        return env
    env.env = without(inner, unwanted)
    return env.env if unwanted(env) else env


def holder(env: Any, attribute: str) -> Any:
    """The outermost layer that has this attribute of its own, or None."""
    found = (
        layer
        for layer in layers(env)
        if attribute in getattr(layer, "__dict__", ()) or hasattr(type(layer), attribute)
    )
    return next(found, None)


def members_have(env: Any, attribute: str) -> bool:
    """Whether the single environments inside one of Gymnasium's own vector environments have it."""
    inner = getattr(env, "unwrapped", None)
    composed = isinstance(inner, gymnasium.vector.SyncVectorEnv | gymnasium.vector.AsyncVectorEnv)
    return composed and inner is not None and any(inner.call("has_wrapper_attr", attribute))


def changes_rewards(layer: Any) -> bool:
    return isinstance(layer, gymnasium.RewardWrapper | VectorRewardWrapper)


def unnormalized(env: Any) -> Any:
    """For scoring: without a reward normaliser, or the wrappers that go on to clip what it gives."""
    if (normalizer := holder(env, REWARD_STATISTICS)) is None:
        return env
    everything = list(layers(env))
    outside = everything[: everything.index(normalizer)]
    return without(env, lambda layer: layer is normalizer or (layer in outside and changes_rewards(layer)))


def with_asked_masks(env: Any) -> Any:
    """If it has sb3-contrib's `action_masks()`, with the answer in each `info`."""
    if callable(ask := getattr(holder(env, ASKED), ASKED, None)):
        return _VectorAsking(env, ask) if isinstance(env, VectorEnv) else _Asking(env, ask)
    if members_have(env, ASKED):
        return _VectorAsking(env, lambda: list(env.unwrapped.call(ASKED)))
    return env


class _Asking:
    def __init__(self, env: Any, ask: Callable[[], Any]) -> None:
        self.env, self._ask = env, ask

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def _with_mask(self, info: Any) -> dict[str, Any]:
        return {**(info or {}), ASKED: self._ask()}

    def reset(self, **arguments: Any) -> Any:
        observation, info = self.env.reset(**arguments)
        return observation, self._with_mask(info)

    def step(self, action: Any) -> Any:
        *outcome, terminated, truncated, info = self.env.step(action)
        over = terminated is not False and np.all(terminated)  # a finished game may have no answer
        return *outcome, terminated, truncated, info if over else self._with_mask(info)


class _VectorAsking(VectorWrapper):
    def __init__(self, env: Any, ask: Callable[[], Any]) -> None:
        super().__init__(env)
        self._ask = ask

    def reset(self, **arguments: Any) -> Any:
        observations, info = self.env.reset(**arguments)
        return observations, info | {ASKED: self._ask()}

    def step(self, actions: Any) -> Any:
        *outcome, info = self.env.step(actions)
        return *outcome, info | {ASKED: self._ask()}


def with_seeded_pool(env: Any) -> Any:
    """If an EnvPool is at its heart, one that obeys `reset(seed=...)`."""
    *outer, pool = layers(env)
    if not (
        isinstance(pool, VectorEnv) and any(k.__module__.startswith("envpool.") for k in type(pool).__mro__)
    ):
        return env
    if not outer:
        return _SeededPool(pool)
    outer[-1].env = _SeededPool(pool)
    return env


class _SeededPool(VectorWrapper):
    """An EnvPool takes a seed only when it is built, so a seeded reset builds it again."""

    env: Any

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if seed is not None:
            pool, spec = self.env, self.env.spec
            listed: dict[str, Any] = {"env_seed": []} if hasattr(spec.config, "env_seed") else {}
            self.env = type(pool)(type(spec)(spec.config._replace(seed=seed, **listed)))
            pool.close()
        return self.env.reset(options=options)
