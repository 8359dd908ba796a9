"""Finds out at launch whether an environment gives action masks, which only playing it can show."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from repertory.core.data import masks
from repertory.core.data.action_layout import ActionLayout
from repertory.core.data.masks import MaskReader
from repertory.core.data.policy_spaces import Spaces
from repertory.core.data.spaces import MASK
from repertory.core.envs.adapters.game import SOLE_AGENT, Game, Turn
from repertory.core.envs.adapters.multi_agent_arrays import has_arrays
from repertory.core.envs.batch_env import BatchEnv
from repertory.core.errors import ConfigError

_MOST_TURNS = 50  # that are played in order to see every agent act


def with_masks(env: Any, agents: dict[str, Spaces]) -> dict[str, Spaces]:
    """Returns each agent's spaces, with a column for its mask if it needs one.

    An agent that gets no turn is taken to be like the first agent with the same spaces that does.

    Raises:
        ConfigError: A mask does not fit its action space.
    """
    declared = {agent: with_declared_mask(spaces) for agent, spaces in agents.items()}
    if isinstance(env, BatchEnv):
        return {agent: _with_batch_mask(spaces, masked=env.masked) for agent, spaces in declared.items()}
    played = _play_for_masks(env, declared)
    alike: dict[Spaces, Spaces] = {}
    for agent, spaces in played.items():
        alike.setdefault(agents[agent], spaces)
    assumed = {agent: alike.get(spaces, declared[agent]) for agent, spaces in agents.items()}
    return assumed | played


def first_turn(env: Any, seed: int | None = None) -> Turn:
    """Resets an environment of any style. Of a vector or array one, the turn has only the first row."""
    if isinstance(env, Game):
        return env.reset(seed)
    result = env.reset(seed=seed)
    observation = info = None
    if isinstance(result, tuple) and len(result) == 2:
        observation, info = result
    if isinstance(env, VectorEnv) or has_arrays(env):
        observation = masks.row_of(observation, 0)
        info = masks.row_of(info, 0)
    return Turn(observations={SOLE_AGENT: observation}, infos={SOLE_AGENT: info}, acting=[SOLE_AGENT])


def random_actions(turn: Turn, agents: Mapping[str, Spaces], rng: np.random.Generator) -> dict[Any, Any]:
    """Draws an allowed action for each agent that is to act."""
    actions = {}
    for agent in turn.acting:
        spaces = agents[_name_among(agent, agents)]
        allowed = None
        if spaces.action.groups:
            reader = MaskReader(spaces.action, bool(spaces.observation.mask), required=False)
            allowed = reader(turn.observations[agent], turn.infos.get(agent))[None]
        layout = ActionLayout(spaces.action)
        chosen = layout.random(1, allowed, rng)
        actions[agent] = layout.each(chosen)[0]
    return actions


def _name_among(agent: Any, agents: Mapping[str, Spaces]) -> str:
    """Returns an agent's key in `agents`. The first agent of an array environment stands for them all."""
    return str(agent) if str(agent) in agents else next(iter(agents))


def _play_for_masks(env: Any, agents: dict[str, Spaces]) -> dict[str, Spaces]:
    """Plays until each agent with choices has had a turn, and returns the spaces of those that did."""
    unseen = {agent for agent, spaces in agents.items() if spaces.action.groups}
    played: dict[str, Spaces] = {}
    if not unseen:
        return played
    rng = np.random.default_rng(0)
    turn = first_turn(env)
    for _ in range(_MOST_TURNS):
        for agent in turn.acting:
            name = _name_among(agent, agents)
            if name in unseen:
                unseen.remove(name)
                played[name] = _with_given_mask(agents[name], turn.observations[agent], turn.infos.get(agent))
        if not unseen or not isinstance(env, Game):
            break
        turn = env.step(random_actions(turn, agents, rng))
        if turn.over:
            turn = env.reset(None)
    return played


def with_declared_mask(spaces: Spaces) -> Spaces:
    """Checks the mask in an observation space, and adds a column for it unless it is already flat flags."""
    mask = spaces.observation.mask
    if not (spaces.action.groups and mask):
        return spaces
    upper_bounds = {leaf.name: leaf.space.bounds[1] for leaf in mask.leaves()}
    _require_fit(spaces, mask.tree(upper_bounds.__getitem__), "observation")
    is_flags = not mask.parts and mask.size == sum(spaces.action.groups)
    return spaces if is_flags else spaces.with_flags()


def _with_batch_mask(spaces: Spaces, *, masked: bool) -> Spaces:
    """Adds the column that a `masked` `BatchEnv` writes."""
    if masked and not spaces.action.groups:
        raise ConfigError(f"the environment is masked, but {spaces.action} has no choices", "env")
    if spaces.info or (masked and spaces.mask):
        raise ConfigError(
            f"a BatchEnv has one mask: be masked, or have a flat {MASK} in the observation", "env"
        )
    return spaces.with_flags() if masked else spaces


def _with_given_mask(spaces: Spaces, observation: Any, info: Any) -> Spaces:
    """Checks the masks of one real turn, and adds a column if `info` has one."""
    if spaces.observation.mask and isinstance(observation, Mapping) and MASK in observation:
        _require_fit(spaces, observation[MASK], "observation", sure=True)
    in_info = masks.given_in(info)
    for mask in in_info:
        _require_fit(spaces, mask, "info")
    return spaces.with_flags() if in_info and not spaces.info else spaces


def _require_fit(spaces: Spaces, mask: Any, where: str, *, sure: bool = False) -> None:
    try:
        masks.flags(spaces.action, mask, f"{where}[{MASK!r}]", sure=sure)
    except ValueError as error:
        raise ConfigError(str(error), "env") from None
