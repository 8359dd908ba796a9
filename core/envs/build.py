"""Looks at an environment, and builds a collector's or an evaluator's."""

import contextlib
import dataclasses
import hashlib
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from core.actions import Actions
from core.columns import Array
from core.config.sections import EnvSettings
from core.envs.arrays import ArrayEnvs, has_arrays
from core.envs.facts import EnvFacts
from core.envs.games import SOLE_AGENT, Game, Turn
from core.envs.lanes import Envs, calling
from core.envs.lineup import Lineup
from core.envs.many import flat_state
from core.envs.single import SingleEnvs
from core.envs.source import EnvSource
from core.envs.turns import TurnEnvs
from core.envs.vector import VectorEnvs
from core.errors import ConfigError
from core.seeds import Seeds
from core.spaces import MASK, Space, Spaces
from native.stepper import RESETTING

_MOST_TURNS = 50


def _agents(env: Any) -> dict[str, Spaces]:
    def spaces(observation: Any, action: Any) -> Spaces:
        return Spaces(Space.of(observation, "the observation"), Space.of(action, "the action"))

    if isinstance(env, VectorEnv):
        return {SOLE_AGENT: spaces(env.single_observation_space, env.single_action_space)}
    if isinstance(env, Game):
        return {str(agent): spaces(*own) for agent, own in env.spaces.items()}
    if not all(hasattr(env, name) for name in ("observation_space", "action_space")):
        raise ConfigError(f"env.factory returned a {type(env).__name__} without spaces", "env.factory")
    names = map(str, env.agent_names) if has_arrays(env) else [SOLE_AGENT]
    return dict.fromkeys(names, spaces(env.observation_space, env.action_space))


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


def _reset(env: Any) -> Turn:
    if isinstance(env, Game):
        return env.reset(None)
    result = env.reset()
    return Turn(
        {}, {SOLE_AGENT: result[1] if isinstance(result, tuple) and len(result) == 2 else None}, [SOLE_AGENT]
    )


def _mask_in(mapping: Any) -> Any:
    mask = mapping.get(MASK) if isinstance(mapping, Mapping) else None
    return np.hstack(mask) if isinstance(mask, tuple) else mask


def _with_masks(env: Any, agents: dict[str, Spaces]) -> dict[str, Spaces]:
    """Only playing can show whether `info` has masks: until an agent of each kind has had a turn."""
    unseen = {spaces for spaces in agents.values() if not spaces.mask and Actions(spaces.action).logits}
    found, rng, turn = {}, np.random.default_rng(0), _reset(env) if unseen else None
    for _ in range(_MOST_TURNS):
        if turn is None:
            break
        chosen = {}
        for agent in turn.acting:
            spaces = agents.get(str(agent)) or next(iter(agents.values()))  # an array's agents are all alike
            actions, mask = Actions(spaces.action), _mask_in(turn.infos.get(agent))
            if spaces in unseen and mask is not None:
                found[spaces] = spaces.keeping(
                    MASK, Space("MultiBinary", "bool", (actions.logits,), (0,), (1,))
                )
            unseen.discard(spaces)
            chosen[agent] = actions, _mask_in(turn.observations.get(agent)) if mask is None else mask
        if not unseen or not isinstance(env, Game):
            break
        moves = {
            agent: actions.each(actions.random(1, None if mask is None else np.reshape(mask, (1, -1)), rng))[
                0
            ]
            for agent, (actions, mask) in chosen.items()
        }
        turn = env.reset(None) if (turn := env.step(moves)).over else turn
    return {agent: found.get(spaces, spaces) for agent, spaces in agents.items()}


def _state_size(env: Any) -> int | None:
    if not hasattr(getattr(env, "unwrapped", env), "state"):
        return None
    _reset(env)
    try:
        return len(flat_state(env.state()))
    except (AttributeError, NotImplementedError, TypeError, ValueError):
        return None


def probe(settings: EnvSettings, seeds: Seeds) -> EnvFacts:
    source = EnvSource(settings, "probe", seeds)
    env = source.make(0)
    try:
        vector = isinstance(env, VectorEnv)
        if vector and settings.variants:
            raise ConfigError("env.variants cannot reach inside a vector environment", "env.variants")
        fixed_size = env.num_envs if vector and not source.sizable else None
        spec = None if vector else gymnasium.registry.get(str(settings.id).rpartition(":")[2])
        facts = EnvFacts(
            _with_masks(env, _agents(env)),
            fixed_size,
            _depth(env),
            _digest(source, env),
            vector,
            vectorisable=bool(spec and spec.vector_entry_point),
        )
        if isinstance(env, Game):
            seats = {str(agent): env.seat_of(agent) for agent in env.spaces}
        elif has_arrays(env):
            seats = {agent: agent for agent in facts.agents}
        else:
            return facts
        return dataclasses.replace(facts, seats=seats, state_size=_state_size(env))
    finally:
        getattr(env, "close", lambda: None)()


def build(source: EnvSource, lineup: Lineup, activity: Array | None = None) -> Envs:
    """`source.count` environments, not yet reset."""
    activity = np.zeros(3, np.int64) if activity is None else activity
    envs: list[Any] = []
    while len(envs) < source.count and not (envs and isinstance(envs[0], VectorEnv)):
        with calling(activity, RESETTING, len(envs)):
            envs.append(source.make(len(envs)))
        if problem := EnvFacts(_agents(envs[-1])).difference(lineup.by_agent):
            raise ConfigError(problem, "env")
    if isinstance(envs[0], Game):
        return TurnEnvs(source, envs, lineup, activity)
    if has_arrays(envs[0]):
        return ArrayEnvs(source, envs, lineup, activity)
    ((policy, spaces),) = lineup.spaces.items()
    if isinstance(envs[0], VectorEnv):
        return VectorEnvs(source, envs[0], policy, spaces, activity)
    return SingleEnvs(source, envs, policy, spaces, activity)
