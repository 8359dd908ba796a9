"""Looks through the wrappers around an environment, and takes some of them out.

A *layer* is a wrapper or the bare environment inside. The *members* of a vector environment are the single
environments that it is made of.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorRewardWrapper

from repertory.core.envs.sb3_vector import SB3VectorEnv

# The attributes in which Gymnasium's normalising wrappers keep their running statistics.
OBSERVATION_STATISTICS = "obs_rms"
REWARD_STATISTICS = "return_rms"


def unwrapped(env: Any) -> Any:
    """Returns the bare environment. One that has no `unwrapped` is taken to be bare."""
    return getattr(env, "unwrapped", env)


def own_attributes(layer: Any) -> Mapping[str, Any]:
    """Returns a layer's instance attributes, without those that it forwards from the layers inside."""
    return getattr(layer, "__dict__", {})


def layers(env: Any) -> Iterator[Any]:
    """Yields the layers, from the outermost wrapper to the bare environment."""
    while env is not None:
        yield env
        env = own_attributes(env).get("env")


def without(env: Any, unwanted: Callable[[Any], bool]) -> Any:
    """Takes the unwanted wrappers out of an environment, in place, and returns its new outermost layer."""
    inner = own_attributes(env).get("env")
    if inner is None:
        return env
    env.env = without(inner, unwanted)
    return env.env if unwanted(env) else env


def layer_with(env: Any, attribute: str) -> Any:
    """Returns the outermost layer that has this attribute of its own, or None."""
    for layer in layers(env):
        if attribute in own_attributes(layer) or hasattr(type(layer), attribute):
            return layer
    return None


def members(env: Any) -> list[Any]:
    """Returns the very list of members inside a `SyncVectorEnv`, or an empty list for anything else."""
    inner = getattr(env, "unwrapped", None)
    return inner.envs if isinstance(inner, SyncVectorEnv) else []


def members_have(env: Any, attribute: str) -> bool:
    """Whether any member of a `SyncVectorEnv`, an `AsyncVectorEnv` or a `VecEnv` has this attribute."""
    inner = getattr(env, "unwrapped", None)
    if isinstance(inner, SB3VectorEnv):
        return inner.members_have(attribute)
    if not isinstance(inner, SyncVectorEnv | AsyncVectorEnv):
        return False
    return any(inner.call("has_wrapper_attr", attribute))


def changes_rewards(layer: Any) -> bool:
    """Whether a layer is one of Gymnasium's reward wrappers, or a subclass of one."""
    return isinstance(layer, gymnasium.RewardWrapper | VectorRewardWrapper)


def unnormalized(env: Any) -> Any:
    """Takes the reward normalisers out of an environment, so that its returns are scores.

    The reward wrappers outside a normaliser go too, since they are there to clip what it gives.
    """
    singles = members(env)
    outside_normalizer = any(layer_with(single, REWARD_STATISTICS) is not None for single in singles)
    singles[:] = map(unnormalized, singles)
    unwanted_ids = []
    for layer in reversed(list(layers(env))):
        if REWARD_STATISTICS in own_attributes(layer):
            outside_normalizer = True
            unwanted_ids.append(id(layer))
        elif outside_normalizer and changes_rewards(layer):
            unwanted_ids.append(id(layer))
    if not unwanted_ids:
        return env
    return without(env, lambda layer: id(layer) in unwanted_ids)
