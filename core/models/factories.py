"""Calls a user's factories for a model or an encoder, and checks what they return."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from repertory.core import user_code
from repertory.core.data.spaces import MASK, Space
from repertory.core.errors import ConfigError
from repertory.core.models import custom
from repertory.core.models.spec import ModelSpec
from repertory.core.settings import env_kwargs

_TRIAL_ROWS = 2


def join(observation: Any, extra: Tensor) -> Any:
    """Returns an observation with a head's extra input, in the space that `joined_space` gives."""
    if isinstance(observation, Tensor) and observation.ndim == 2 and observation.is_floating_point():
        return torch.cat([observation, extra.to(observation.dtype)], 1)
    return {"observation": observation, "action": extra}


def joined_space(observation: Space, extra: int) -> Space:
    """Returns the space of a head that also takes `extra` numbers: one longer vector, or else a Dict."""
    more = Space("Box", "float32", (extra,), (-math.inf,), (math.inf,))
    if observation.kind == "Box" and len(observation.shape) == 1 and observation.dtype.startswith("float"):
        low, high = (
            tuple(np.append(*pair).tolist()) for pair in zip(observation.bounds, more.bounds, strict=True)
        )
        return Space("Box", observation.dtype, (observation.size + extra,), low, high)
    return Space("Dict", parts=(("observation", observation), ("action", more)))


def try_out(module: nn.Module, space: Space) -> Any:
    """Returns the module's output for blank observations, leaving its running statistics as they were."""
    blank = {name: torch.from_numpy(column) for name, column in space.blank(_TRIAL_ROWS).items()}
    observation = space.tree(blank.__getitem__)
    if space.mask:
        observation[MASK] = custom.map_leaves(torch.ones_like, observation[MASK])
    with torch.no_grad(), custom.evaluating(module):
        return module(observation)


def named(result: Any, heads: Iterable[str]) -> dict[str, Any]:
    """Returns a whole model's result as a dict. A bare tensor stands for the first head."""
    return dict(result) if isinstance(result, Mapping) else {next(iter(heads)): result}


def whole_model(spec: ModelSpec, space: Space, heads: dict[str, int]) -> nn.Module:
    """Builds a user's whole model, and refuses it unless it gives every head at the right width."""
    module = users_module(spec, "factory", space.to_gymnasium(), dict(heads))
    outputs = named(try_out(module, space), heads)
    for head, width in heads.items():
        if getattr(outputs.get(head), "shape", None) != (_TRIAL_ROWS, width):
            raise ConfigError(
                f"the model must return a dict whose {head!r} is a tensor [rows, {width}]",
                "policy.model.factory",
            )
    return module


def users_module(spec: ModelSpec, setting: str, *arguments: Any) -> nn.Module:
    """Calls the function that a setting of the model names, and returns a module that nothing else holds."""
    key = f"policy.model.{setting}"
    function = user_code.resolve(getattr(spec.settings, setting), key)
    if spec.settings.kwargs:
        user_code.require_takes(
            function,
            "policy.model.kwargs",
            *("the space", "the outputs")[: len(arguments)],
            **spec.settings.kwargs,
        )
    module = custom.unshared(lambda: function(*arguments, **env_kwargs.copied(spec.settings.kwargs)))
    if not isinstance(module, nn.Module):
        raise ConfigError(f"{key} must return a torch.nn.Module, not a {type(module).__name__}", key)
    return module
