"""Atari games: the arguments of ale-py's vector environment, and lives that end an episode for learning.

A lost life must not end the game itself, or a return would not be a whole game's score. So wherever a user
asks for that, it is switched off in the environment, and `LifeCounter` ends the lane's episode instead.
"""

from typing import Any

import numpy as np

from repertory.core.data.columns import Array
from repertory.core.envs import wrappers
from repertory.core.envs.envpool import Pool
from repertory.core.envs.interface import Lanes
from repertory.native import TERMINATED

# Machado et al., 2018. Rewards stay whole, so that returns are scores; `policy.reward_clip` is for learning.
_STANDARD_ARGUMENTS = {
    "frameskip": 4,
    "grayscale": True,
    "stack_num": 4,
    "img_height": 84,
    "img_width": 84,
    "noop_max": 30,
    "repeat_action_probability": 0.25,
    "reward_clipping": False,
    "autoreset_mode": "SameStep",
    "num_threads": 1,  # A collector has one core.
}
# ale-py gets neither: with the first it restarts the game, and the second would cut the score.
_LIFE_ARGUMENTS = ("episodic_life", "life_loss_info")


def is_vector(env: Any) -> bool:
    """Whether the bare environment is ale-py's vector environment."""
    return type(wrappers.unwrapped(env)).__name__ == "AtariVectorEnv"


def asks_for_lives(kwargs: dict[str, Any]) -> bool:
    """Whether an environment's arguments ask for an episode to end at each lost life."""
    return any(kwargs.get(name) for name in _LIFE_ARGUMENTS)


def for_whole_games(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns an environment's arguments without those that would end a game at a lost life."""
    return {name: value for name, value in kwargs.items() if name not in _LIFE_ARGUMENTS}


def vector_arguments(kwargs: dict[str, Any], role: str) -> dict[str, Any]:
    """Returns the arguments for ale-py's vector environment: the standard ones, overridden by the user's."""
    arguments = _STANDARD_ARGUMENTS | for_whole_games(kwargs)
    if role == "evaluator":
        arguments["reward_clipping"] = False
    return arguments


def without_life_endings(env: Any) -> tuple[Any, bool]:
    """Switches off or takes out whatever ends a game at a lost life.

    That is a setting of `AtariPreprocessing` or of EnvPool, or the `EpisodicLifeEnv` wrapper of
    Stable-Baselines3 and others, which is known by its attribute `was_real_done`.

    Returns:
        The environment, and whether it had any of these.
    """
    found = False
    members = wrappers.members(env)
    for index, member in enumerate(members):
        members[index], found = without_life_endings(member)
    for layer in wrappers.layers(env):
        if isinstance(layer, Pool) and layer.setting("episodic_life"):
            layer.reconfigure(episodic_life=False)
            found = True
        if wrappers.own_attributes(layer).get("terminal_on_life_loss"):
            layer.terminal_on_life_loss = False
            found = True
    if wrappers.layer_with(env, "was_real_done") and hasattr(getattr(env, "unwrapped", None), "ale"):
        return wrappers.without(env, lambda layer: "was_real_done" in vars(layer)), True
    return env, found


def ends_at_lives(env: Any) -> bool:
    """Whether a lost life still ends the game, by a setting that `without_life_endings` cannot reach."""
    if is_vector(env):
        return asks_for_lives(getattr(env.unwrapped.spec, "kwargs", {}))
    preprocessed = wrappers.members_have(env, "terminal_on_life_loss")
    if preprocessed and any(env.unwrapped.call("terminal_on_life_loss")):
        return True
    return wrappers.members_have(env, "was_real_done") and wrappers.members_have(env, "ale")


class LifeCounter:
    """Ends a lane's episode when a life is lost. The game goes on, and so does its score."""

    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self._lives = np.zeros(lanes.count, np.int64)

    def update(self, lives: Array) -> None:
        """Takes each lane's lives after a step, and ends the episodes of those that have lost one.

        The last life is left to the game's own end, which may come later.
        """
        lanes = self._lanes
        playing = lanes.end == 0
        lost = playing & (lives > 0) & (lives < self._lives)
        self._lives[:] = np.where(playing, lives, 0)
        if lost.any():
            lanes.end[lost] = TERMINATED
            for name, column in lanes.observation.items():
                lanes.final[name][lost] = column[lost]
