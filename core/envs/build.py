"""Makes the environments that a config names."""

import collections
import contextlib
import hashlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from core import references
from core.columns import Array
from core.config import arguments
from core.config.sections import EnvSettings
from core.envs.facts import SOLE_AGENT, EnvFacts
from core.envs.lanes import Envs, calling
from core.envs.parallel import ParallelEnvs
from core.envs.single import SingleEnvs
from core.envs.vector import VectorEnvs
from core.errors import ConfigError
from core.seeds import Seeds
from core.spaces import Space, Spaces
from native.stepper import RESETTING


@dataclass(frozen=True)
class Context:
    """Given to a factory that takes `context`."""

    role: str  # collector | evaluator | probe (the one that is built at launch, for its spaces)
    index: int  # among that role's environments on this host
    seed: int


@dataclass
class EnvSource:
    settings: EnvSettings
    role: str
    seeds: Seeds
    count: int = 1
    first: int = 0
    _seeded: collections.Counter[int] = field(default_factory=collections.Counter)

    def seed(self, index: int) -> int:
        self._seeded[index] += 1
        return self.seeds.child(self.first + index, self._seeded[index]).integer()

    def make(self, index: int) -> Any:
        settings = self.settings
        for name, value in settings.kwargs.items():
            if arguments.incomplete(value):
                key = f"env.kwargs.{name}"
                raise ConfigError(f"{key} was a Python object, which is not saved; give it again", key)
        for module in settings.imports:
            references.import_module(module, "env.imports")
        if settings.id is not None:
            return self._registered(settings.id)
        factory = references.resolve(settings.factory, "env.factory")
        offered = {
            "context": Context(self.role, self.first + index, self.seed(index)),
            "num_envs": self.count,
        }
        taken = {name: value for name, value in offered.items() if name in _parameters(factory)}
        return factory(**taken | settings.kwargs)

    def _registered(self, name: str) -> Any:
        if ":" in name:
            references.import_module(name.partition(":")[0], "env.id")
        try:
            if self.settings.vector:
                return gymnasium.make_vec(name, self.count, "vector_entry_point", **self.settings.kwargs)
            return gymnasium.make(name, **self.settings.kwargs)
        except gymnasium.error.Error as error:
            raise ConfigError(f"env.id: {error}", "env.id") from None


def _parameters(factory: Callable[..., Any]) -> Mapping[str, Any]:
    try:
        return inspect.signature(factory).parameters
    except ValueError:  # written in C
        return {}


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


def _source(settings: EnvSettings, env: Any) -> str:
    digest = hashlib.sha256()
    for part in (references.resolve(settings.factory, "env.factory"), type(getattr(env, "unwrapped", env))):
        with contextlib.suppress(TypeError, OSError):  # it has no file
            digest.update(b"\n".join(Path(inspect.getfile(part)).read_bytes().splitlines()))
    return digest.hexdigest()


def probe(settings: EnvSettings, seeds: Seeds) -> EnvFacts:
    env = EnvSource(settings, "probe", seeds).make(0)
    try:
        sized = settings.id is not None or (
            "num_envs" in _parameters(references.resolve(settings.factory, "env.factory"))
            and "num_envs" not in settings.kwargs
        )
        fixed_size = env.num_envs if isinstance(env, VectorEnv) and not sized else None
        return EnvFacts(_facts(env), fixed_size, _depth(env), _source(settings, env))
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
