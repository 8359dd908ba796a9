"""Atari games, through ale-py's vector environment."""

from typing import Any

# Machado et al., 2018. Rewards stay whole, so that returns are scores; `policy.reward_clip` is for learning.
_STANDARD = {
    "frameskip": 4,
    "grayscale": True,
    "stack_num": 4,
    "img_height": 84,
    "img_width": 84,
    "noop_max": 30,
    "repeat_action_probability": 0.25,
    "episodic_life": False,
    "reward_clipping": False,
    "autoreset_mode": "SameStep",
    "num_threads": 1,  # a collector has one core
}


def is_atari(name: str | None) -> bool:
    return name is not None and name.removeprefix("ale_py:").startswith("ALE/")


def arguments(given: dict[str, Any], role: str) -> dict[str, Any]:
    whole_games = {"episodic_life": False, "reward_clipping": False} if role == "evaluator" else {}
    return _STANDARD | given | whole_games
