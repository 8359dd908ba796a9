"""Fits a policy that BC or IQL has learned from data to another algorithm, which starts from it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from repertory.core.algorithms.base import Algorithm
from repertory.core.algorithms.bc import BC
from repertory.core.algorithms.iql import IQL
from repertory.core.data.action_layout import ActionLayout
from repertory.core.data.columns import Array, Columns, Fields
from repertory.core.errors import CheckpointError

_POLICY = "heads.policy."
_OWN_KEYS = {BC: {"like", "scale_actions", "burn_in"}, IQL: {"expectile", "max_weight", "burn_in"}}
_LOG_STD = -1.5  # that SAC starts with, since a clone gives only its means


def cloned_policy(
    loaded: Columns,
    saved: Mapping[str, Any],
    algorithm: Algorithm,
    fields: Fields,
    path: Path,
    *,
    strict: bool,
) -> Columns | None:
    """Returns the weights with which `algorithm` acts greedily just as the saved policy does.

    Its critics are left out, and so start as usual. If the saved policy is not of BC or IQL, or is of this
    same algorithm, it returns None.

    Args:
        loaded: The saved weights.
        saved: The settings that they were trained with.
        fields: The fields of the algorithm's weights.
        strict: Whether to refuse a model of another shape. If not, such a model gives None.

    Raises:
        CheckpointError: The algorithm's policy could not act in the same way.
    """
    # A subclass is known by its keys, since its code need not be at hand.
    kind = next((each for each, keys in _OWN_KEYS.items() if keys <= saved.keys()), None)
    model = algorithm.model
    if not kind or isinstance(algorithm, kind) or "policy" not in model.heads:
        return None
    _require_same_meaning(saved, algorithm, path)

    if model.settings.factory:  # A user's whole model is one module, or one for each head.
        theirs, ours = ("module.", _POLICY) if model.separate else (_POLICY, "module.")
        loaded = {re.sub(f"^{re.escape(theirs)}", ours, name): array for name, array in loaded.items()}
    weights = {}
    for name in filter(_acts, loaded | fields):
        if name not in loaded and name.startswith("module."):  # It is the part of a whole model for `value`.
            continue
        array = loaded.get(name)
        if array is not None and name in fields:
            array = _with_deviations(array, fields[name].shape, algorithm.actions)
        if array is None or name not in fields or array.shape != fields[name].shape:
            if not strict:
                return None
            layers = [len(each) for key, each in loaded.items() if key.startswith(_POLICY) and each.ndim == 2]
            raise CheckpointError(
                f"{path} is a clone whose {name} does not fit this model. Give both runs the same"
                f" policy.model and policy.normalize_observations; its hidden layers are {layers[:-1]}"
            )
        weights[name] = array
    return weights


def _acts(name: str) -> bool:
    """Returns whether a tensor is one that the greedy action depends on."""
    return name.startswith(_POLICY) or not name.startswith(
        ("heads.", "constants.", "added.", "moments.returns")
    )


def _with_deviations(array: Array, shape: tuple[int, ...], actions: ActionLayout) -> Array:
    """Adds SAC's rows for the log deviations, if this is a last layer that needs them."""
    if array.shape == shape or shape != (actions.logits + 2 * actions.reals, *array.shape[1:]):
        return array
    return np.concatenate(
        [array, np.full((actions.reals, *shape[1:]), 0 if shape[1:] else _LOG_STD, np.float32)]
    )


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
