"""Fits a policy that BC or IQL has learned from data to another algorithm, which starts from it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from repertory.core.algorithms import lookup
from repertory.core.algorithms.base import Algorithm
from repertory.core.data.columns import Columns, Fields
from repertory.core.errors import CheckpointError

_LOG_STD = -1.5  # that SAC starts with, since a clone gives only its means


def cloned_policy(
    loaded: Columns, saved: Mapping[str, Any], algorithm: Algorithm, fields: Fields, path: Path
) -> Columns | None:
    """Returns the weights with which `algorithm` acts greedily just as the saved policy does.

    Its critics are left out, and so start as usual. If the saved policy is not of BC or IQL, or is of this
    same algorithm, it returns None.

    Args:
        loaded: The saved weights.
        saved: The settings that they were trained with.
        fields: The fields of the algorithm's weights.

    Raises:
        CheckpointError: The algorithm's policy could not act in the same way.
    """
    kind = str(saved.get("algorithm")).lower()
    if (
        kind not in ("bc", "iql")
        or isinstance(algorithm, lookup.find(kind))
        or "policy" not in algorithm.model.heads
    ):
        return None
    _require_same_meaning(saved, algorithm, path)

    def acting(names: Any) -> set[str]:
        """Leaves out the other heads, and what only training uses."""
        others = ("heads.", "constants.", "added.", "moments.returns")
        return {name for name in names if name.startswith("heads.policy.") or not name.startswith(others)}

    if algorithm.model.settings.factory and acting(loaded) != acting(fields):
        raise CheckpointError(f"{path} is a clone, whose policy.model.factory has other parts than this one")
    weights = {}
    layout = algorithm.actions
    for name in sorted(acting(loaded) | acting(fields)):
        array, shape = loaded.get(name), fields[name].shape if name in fields else None
        if (
            array is not None
            and shape
            and shape == (layout.logits + 2 * layout.reals, *array.shape[1:]) != array.shape
        ):
            deviations = np.full((layout.reals, *shape[1:]), 0 if shape[1:] else _LOG_STD, np.float32)
            array = np.concatenate([array, deviations])
        if array is None or array.shape != shape:
            layers = [
                each.shape[0]
                for key, each in loaded.items()
                if key.startswith("heads.policy.") and each.ndim == 2
            ]
            raise CheckpointError(
                f"{path} is a clone whose {name} does not fit this model. Give both runs the same"
                f" policy.model and policy.normalize_observations; its hidden layers are {layers[:-1]}"
            )
        weights[name] = array
    return weights


def _require_same_meaning(saved: Mapping[str, Any], algorithm: Algorithm, path: Path) -> None:
    """Refuses an algorithm under which the same weights would give other actions."""
    like = saved.get("like", "sac")
    if algorithm.actions.reals:
        if algorithm.squashes != (like == "sac"):
            other = "sac" if algorithm.squashes else "ppo"
            raise CheckpointError(f"{path} has the policy of {like}; train bc with policy.like: {other}")
        if like == "ppo" and saved["scale_actions"] != algorithm.scales_actions:
            raise CheckpointError(f"{path} needs policy.scale_actions: {str(saved['scale_actions']).lower()}")
    activation = saved["model"]["activation"] or ("relu" if like == "sac" else "tanh")
    if activation != algorithm.model.activation and not algorithm.model.settings.factory:
        raise CheckpointError(
            f"{path} has the policy of {like}, with {activation}. Set policy.model.activation and"
            " policy.model.hidden to match, or train bc with the other policy.like"
        )
