"""Looks at one environment at launch, and builds the environments of a collector or an evaluator."""

import contextlib
import dataclasses
import hashlib
import inspect
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from repertory.core.data.columns import Array
from repertory.core.data.policy_spaces import Spaces
from repertory.core.data.spaces import Space
from repertory.core.envs import atari, mask_detection, wrappers
from repertory.core.envs.adapters.game import SOLE_AGENT, Game
from repertory.core.envs.adapters.gymnasium_single import SingleEnvs
from repertory.core.envs.adapters.gymnasium_vector import VectorEnvs
from repertory.core.envs.adapters.in_place import InPlaceEnvs
from repertory.core.envs.adapters.multi_agent_arrays import ArrayEnvs, has_arrays
from repertory.core.envs.adapters.multi_agent_base import flat_state
from repertory.core.envs.adapters.multi_agent_lists import SMACGame
from repertory.core.envs.adapters.multi_agent_turns import TurnEnvs
from repertory.core.envs.agent_mapping import AgentMapping
from repertory.core.envs.batch_env import BatchEnv
from repertory.core.envs.concerns import find_concerns
from repertory.core.envs.env_info import EnvInfo, is_atari
from repertory.core.envs.envpool import pool_in
from repertory.core.envs.factory import EnvFactory
from repertory.core.envs.interface import Envs, calling
from repertory.core.envs.shipped import COMPILED
from repertory.core.errors import ConfigError
from repertory.core.seeds import Seeds
from repertory.core.settings.env import EnvSettings
from repertory.native.steps.stepper import RESETTING


def probe(settings: EnvSettings, seeds: Seeds) -> EnvInfo:
    """Makes one environment, finds out what a run must know about it, and closes it."""
    if settings.external:
        raise ConfigError(
            "this run's environment is external, so it cannot be built; name one with env.id or env.factory",
            "env.external",
        )
    source = EnvFactory(settings, "probe", seeds)
    env = source.make(0)
    try:
        return _inspect(env, source)
    finally:
        if hasattr(env, "close"):
            env.close()


def build(source: EnvFactory, agent_mapping: AgentMapping, activity: Array | None = None) -> Envs:
    """Makes `source.count` environments, behind the adapter for their style. They are not yet reset.

    Args:
        source: What makes each environment.
        agent_mapping: Which policy plays which agent, and the spaces that the environments must have.
        activity: Where to show a watchdog that the user's code is running (see `interface.calling`).
    """
    if activity is None:
        activity = np.zeros(3, np.int64)
    envs = _make_all(source, agent_mapping, activity)
    if isinstance(envs[0], Game):
        return TurnEnvs(source, envs, agent_mapping, activity)
    if isinstance(envs[0], BatchEnv):
        return InPlaceEnvs(source, envs[0], agent_mapping, activity)
    if has_arrays(envs[0]):
        return ArrayEnvs(source, envs, agent_mapping, activity)
    ((policy, spaces),) = agent_mapping.spaces.items()
    if isinstance(envs[0], VectorEnv):
        return VectorEnvs(source, envs[0], policy, spaces, activity)
    return SingleEnvs(source, envs, policy, spaces, activity)


def _make_all(source: EnvFactory, agent_mapping: AgentMapping, activity: Array) -> list[Any]:
    """Makes and checks `source.count` environments, or one vector environment that stands for them all."""
    expected = {
        agent: Spaces(spaces.observation, spaces.action) for agent, spaces in agent_mapping.by_agent.items()
    }
    envs: list[Any] = []
    for index in range(source.count):
        with calling(activity, RESETTING, index):
            env = source.make(index)
        if problem := EnvInfo(_declared_spaces(env)).difference(expected):
            raise ConfigError(problem, "env")
        _require_new(env, earlier=envs[-1:] + Envs.first_members())
        envs.append(env)
        if isinstance(envs[0], VectorEnv | BatchEnv):
            break
    return envs


def _require_new(env: Any, earlier: list[Any]) -> None:
    """Refuses an environment that is one of the earlier ones, or whose first two members are the same."""
    members = wrappers.members(env)
    bare = wrappers.unwrapped(members[0] if members else env)
    if any(wrappers.unwrapped(other) is bare for other in earlier + members[1:2]):
        message = "env.factory returns the same environment every time; it must build a new one"
        raise ConfigError(message, "env.factory")


def _inspect(env: Any, source: EnvFactory) -> EnvInfo:
    """Finds out what a run must know about an environment, which may be reset, stepped and unwrapped."""
    settings = source.settings
    vector = isinstance(env, VectorEnv | BatchEnv)
    if vector and settings.variants:
        raise ConfigError("env.variants cannot reach inside a vector environment", "env.variants")
    fixed_size = env.num_envs if vector and not source.sizable else None
    agents = mask_detection.with_masks(env, _declared_spaces(env))
    pool = pool_in(env)
    env_info = EnvInfo(
        agents=agents,
        fixed_size=fixed_size,
        depth=_stack_depth(env),
        source=_source_digest(source.factory, env),
        vector=vector,
        in_place=isinstance(env, BatchEnv),
        better_vector=_better_vector(settings, vector=vector),
        atari=is_atari(settings.id) or bool(settings.vector == "envpool" and pool and pool.is_atari),
        concerns=() if isinstance(env, BatchEnv) else find_concerns(env, agents),
    )
    if isinstance(env, Game):
        seats = {str(agent): env.seat_of(agent) for agent in env.spaces}
    elif _agent_names(env):
        seats = {agent: agent for agent in agents}
    else:
        return env_info
    return dataclasses.replace(env_info, seats=seats, state_size=_state_size(env))


def _better_vector(settings: EnvSettings, *, vector: bool) -> str | None:
    """Returns a value of `env.vector` that would step these environments faster, if there is one."""
    if (
        settings.id in COMPILED
        and settings.vector != "compiled"
        and not (settings.wrappers or settings.variants)
    ):
        return "compiled"
    spec = None if vector else gymnasium.registry.get(str(settings.id).rpartition(":")[2])
    return "true" if spec and spec.vector_entry_point else None


def _agent_names(env: Any) -> list[str]:
    """Returns the agents of an environment whose arrays have an axis for them, and otherwise none."""
    return list(map(str, env.agent_names)) if has_arrays(env) or isinstance(env, BatchEnv) else []


def _declared_spaces(env: Any) -> dict[str, Spaces]:
    """Returns each agent's spaces as the environment declares them, which says nothing of `info`."""

    def convert(observation: Any, action: Any) -> Spaces:
        return Spaces(Space.of(observation, "the observation"), Space.of(action, "the action"))

    if isinstance(env, VectorEnv):
        return {SOLE_AGENT: convert(env.single_observation_space, env.single_action_space)}
    if isinstance(env, Game):
        return {
            str(agent): convert(observation, action) for agent, (observation, action) in env.spaces.items()
        }
    if not (hasattr(env, "observation_space") and hasattr(env, "action_space")):
        raise ConfigError(f"env.factory returned a {type(env).__name__} without spaces", "env.factory")
    return dict.fromkeys(_agent_names(env) or [SOLE_AGENT], convert(env.observation_space, env.action_space))


def _stack_depth(env: Any) -> int | None:
    """Returns how many frames the environment stacks, or None if it does not say that it stacks any.

    Gymnasium's `FrameStackObservation` says so with a `stack_size`, ale-py's vector environment with its
    observation's shape, and EnvPool with its settings.
    """
    if (pool := pool_in(env)) and pool.is_atari and pool.setting("gray_scale"):
        return pool.setting("stack_num") if pool.setting("stack_num") > 1 else None
    if atari.is_vector(env):
        return int(env.unwrapped.single_observation_space.shape[0])
    for layer in wrappers.layers(env):
        depth = inspect.getattr_static(layer, "stack_size", None)
        if isinstance(depth, int):
            return depth if depth > 1 else None
    return None


def _source_digest(factory: Any, env: Any) -> str:
    """Returns a digest of the files that define the factory and the environment, whatever their line ends."""
    digest = hashlib.sha256()
    for definition in (factory, type(wrappers.unwrapped(env))):
        with contextlib.suppress(TypeError, OSError):  # It has no file.
            lines = Path(inspect.getfile(definition)).read_bytes().splitlines()
            digest.update(b"\n".join(lines))
    return digest.hexdigest()


def _state_size(env: Any) -> int | None:
    """Returns how many numbers the environment's `state()` gives, or None if it has no usable one."""
    if isinstance(env, BatchEnv):
        return env.state_size or None
    if not (isinstance(env, SMACGame) or hasattr(wrappers.unwrapped(env), "state")):
        return None
    mask_detection.first_turn(env)  # There may be no state before a reset.
    try:
        return len(flat_state(env.state()))
    except (AttributeError, NotImplementedError, TypeError, ValueError):
        return None
