"""Keeps a saved run's settings as they were, where a default has changed since it was saved."""

from collections.abc import Mapping
from typing import Any

from repertory.core.config.raw_values import as_mapping

# What the configs of older runs have, though nobody gave it.
FORMER_DEFAULTS = {"policy.log_std": 0, "policy.epsilon.steps": 20_000}
# A saved config gives every key that existed. The oldest lack these, and ran as if they had these values.
_UNRECORDED_OF_PPO = {"log_std": 0, "normalize_rewards": False}


def unrecorded_settings(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values of `policy` that a saved config lacks, and that are not today's defaults."""
    policy = as_mapping(saved.get("policy"))
    unrecorded = _UNRECORDED_OF_PPO if policy.get("algorithm") == "ppo" else {}
    return {key: value for key, value in unrecorded.items() if key not in policy}
