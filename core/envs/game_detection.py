"""Finds out whether an environment has several agents, and in which style it gives their values."""

import warnings
from typing import Any

import numpy as np
from gymnasium import spaces

from repertory.core.data.policy_spaces import Spaces
from repertory.core.data.spaces import Space
from repertory.core.envs.adapters.game import SOLE_AGENT, Game
from repertory.core.envs.adapters.mask_method import with_masks_in_info
from repertory.core.envs.adapters.multi_agent_dicts import as_game
from repertory.core.envs.adapters.multi_agent_lists import SMACGame, TupleGame, has_smac_interface
from repertory.core.envs.mask_detection import first_turn, random_actions
from repertory.core.envs.wrappers import unwrapped


def game_of(env: Any, seed: int) -> Game | None:
    """Wraps an environment of several agents, in whichever style it is. For a single agent, returns None.

    Finding out may take a reset. That is given `seed`, since what it draws can linger in later episodes.
    """
    if has_smac_interface(env):
        return SMACGame(env)
    return TupleGame(env) if _has_tuples(env, seed) else as_game(env, seed)


def _has_tuples(env: Any, seed: int) -> bool:
    """Whether an environment has `n_agents`, spaces that are Tuples of so many, and a reward for each.

    It takes a step to find out, since a wrapper may have added the rewards up for one policy of them all.
    """
    agents = getattr(unwrapped(env), "n_agents", None)
    both = [getattr(env, name, None) for name in ("observation_space", "action_space")]
    if not all(isinstance(space, spaces.Tuple) and len(space) == agents for space in both):
        return False
    alone = with_masks_in_info(env)
    declared = {SOLE_AGENT: Spaces(Space.of(both[0], "the observation"), Space.of(both[1], "the action"))}
    (action,) = random_actions(first_turn(alone, seed), declared, np.random.default_rng(0)).values()
    with warnings.catch_warnings(action="ignore"):  # Gymnasium checks the first step, and expects one agent.
        reward = env.step(action)[1]
    return bool(np.shape(reward) == (agents,))
