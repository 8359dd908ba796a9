"""Looks at an environment, and builds a collector's or an evaluator's."""

import contextlib
import dataclasses
import hashlib
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from core.actions import Actions
from core.columns import Array
from core.config.sections import EnvSettings
from core.envs.facts import SOLE_AGENT, EnvFacts
from core.envs.lanes import Envs, calling
from core.envs.parallel import ParallelEnvs
from core.envs.single import SingleEnvs
from core.envs.source import EnvSource
from core.envs.vector import VectorEnvs
from core.errors import ConfigError
from core.seeds import Seeds
from core.spaces import MASK, Space, Spaces
from native.stepper import RESETTING


def _facts(env: Any) -> dict[str, Spaces]:
    def spaces(observation: Any, action: Any) -> Spaces:
        return Spaces(Space.of(observation, "the observation"), Space.of(action, "the action"))

    if isinstance(env, VectorEnv):
        return {SOLE_AGENT: spaces(env.single_observation_space, env.single_action_space)}
    if hasattr(env, "agent_iter"):
        raise ConfigError("turn-based (AEC) environments are not supported; give the parallel form", "env")
    if hasattr(env, "possible_agents"):
        return {str(a): spaces(env.observation_space(a), env.action_space(a)) for a in env.possible_agents}
    if not all(hasattr(env, name) for name in ("observation_space", "action_space", "reset", "step")):
        raise ConfigError(f"env.factory returned a {type(env).__name__}, not an environment", "env.factory")
    return {SOLE_AGENT: spaces(env.observation_space, env.action_space)}


def _depth(env: Any) -> int | None:
    """Gymnasium's `FrameStackObservation` has a `stack_size`, and ale-py's vector environment a shape."""
    if type(getattr(env, "unwrapped", env)).__name__ == "AtariVectorEnv":
        return int(env.unwrapped.single_observation_space.shape[0])
    while env is not None:
        if isinstance(depth := inspect.getattr_static(env, "stack_size", None), int):
            return depth if depth > 1 else None
        env = getattr(env, "__dict__", {}).get("env")  # the one that it wraps
    return None


def _digest(source: EnvSource, env: Any) -> str:
    digest = hashlib.sha256()
    for part in (source.factory, type(getattr(env, "unwrapped", env))):
        with contextlib.suppress(TypeError, OSError):  # it has no file
            digest.update(b"\n".join(Path(inspect.getfile(part)).read_bytes().splitlines()))
    return digest.hexdigest()


def _with_masks(env: Any, agents: dict[str, Spaces]) -> dict[str, Spaces]:
    """Only a reset can show whether `info` has masks."""
    logits = {agent: Actions(spaces.action).logits for agent, spaces in agents.items()}
    if all(spaces.mask or not logits[agent] for agent, spaces in agents.items()):
        return agents
    result = env.reset()
    info = result[1] if isinstance(result, tuple) and len(result) == 2 else None
    infos = list(info.values()) if isinstance(info, Mapping) and hasattr(env, "possible_agents") else [info]
    if not any(isinstance(each, Mapping) and MASK in each for each in infos):
        return agents

    def masked(spaces: Spaces, size: int) -> Spaces:
        info = Space("Dict", parts=((MASK, Space("MultiBinary", "bool", (size,), (0,), (1,))),))
        return dataclasses.replace(spaces, info=info) if size and not spaces.mask else spaces

    return {agent: masked(spaces, logits[agent]) for agent, spaces in agents.items()}


def probe(settings: EnvSettings, seeds: Seeds) -> EnvFacts:
    source = EnvSource(settings, "probe", seeds)
    env = source.make(0)
    try:
        vector = isinstance(env, VectorEnv)
        if vector and settings.variants:
            raise ConfigError("env.variants cannot reach inside a vector environment", "env.variants")
        fixed_size = env.num_envs if vector and not source.sizable else None
        return EnvFacts(_with_masks(env, _facts(env)), fixed_size, _depth(env), _digest(source, env), vector)
    finally:
        getattr(env, "close", lambda: None)()


def build(
    source: EnvSource,
    agents: Mapping[str, tuple[str, ...]],
    spaces: Mapping[str, Spaces],
    activity: Array | None = None,
) -> Envs:
    """`source.count` environments, not yet reset, in which each policy plays its `agents`."""
    activity = np.zeros(3, np.int64) if activity is None else activity
    expected = {agent: spaces[policy] for policy, own in agents.items() for agent in own}
    envs: list[Any] = []
    while len(envs) < source.count and not (envs and isinstance(envs[0], VectorEnv)):
        with calling(activity, RESETTING, len(envs)):
            envs.append(source.make(len(envs)))
        if problem := EnvFacts(_facts(envs[-1])).difference(expected):
            raise ConfigError(problem, "env")
    if hasattr(envs[0], "possible_agents"):
        return ParallelEnvs(source, envs, agents, spaces, activity)
    (policy,) = agents
    if isinstance(envs[0], VectorEnv):
        return VectorEnvs(source, envs[0], policy, spaces[policy], activity)
    return SingleEnvs(source, envs, policy, spaces[policy], activity)
