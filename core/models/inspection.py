"""Tries out a model that has a user's module in it, to find what would silently go wrong in training."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from repertory.core.data import columns
from repertory.core.errors import Concern
from repertory.core.models import custom
from repertory.core.models.modules import Model
from repertory.core.models.spec import ModelSpec
from repertory.core.seeds import Seeds

_ROWS = 4
_MODE_DEPENDENT = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._BatchNorm)


def concerns(spec: ModelSpec, compares_probabilities: bool) -> Iterator[Concern]:
    """Yields the warnings and refusals that the model deserves.

    Args:
        spec: The model to build and try.
        compares_probabilities: Whether the loss compares an action's probability with the one that it was
            chosen with, so that the model must compute the same in training as in acting.
    """
    key = "policy.model.factory" if spec.settings.factory else "policy.model.encoder"
    model = Model(spec, Seeds(0))
    twin = Model(spec, Seeds(1))  # It stands for the copy that another process would build.
    if not any(parameter.requires_grad for parameter in model.parameters()):
        yield Concern(key, "every parameter of the model is frozen, so nothing would be learned", fatal=True)

    acting = _outputs(model)
    unsaved_from_start = _unsaved_difference(model, twin)
    acts_at_random = _differ(acting, _outputs(model, seed=1))
    if not acts_at_random and _mixes_rows(model, acting):
        yield Concern(
            key,
            "the model's output for one observation depends on the others in its batch, which are unrelated;"
            " a sequence layer must not take the rows for its time",
        )

    mode_dependent = sorted({type(part).__name__ for part in model.modules() if _depends_on_mode(part)})
    training = _outputs(model, training=True)  # This pass may change what the model holds.
    if unsaved := unsaved_from_start or _unsaved_difference(model, twin):
        fault = "is drawn anew for each copy of the model" if unsaved_from_start else "changes in training"
        yield Concern(
            key,
            f"{unsaved} {fault} and is not in its state dict, so the learner, the collectors and a loaded"
            " policy would each have another; hold it with register_buffer, or in an nn.ModuleList",
            fatal=True,
        )

    if spec.heads and _trains_in_eval_mode(model.module if model.whole else model.encoder):
        text = "the module comes in eval mode and is trained so: its dropout and batch norm are at rest"
        yield Concern(key, f"{text}; call train() on it if they should not be")

    if compares_probabilities and (mode_dependent or acts_at_random or _differ(acting, training)):
        where = ", ".join(mode_dependent) or "in its own code"
        yield Concern(
            key,
            f"the model has dropout, batch norm or the like ({where}), and so"
            " computes otherwise in training than in acting. The first ratio is then not 1, and noise is"
            " clipped as if it were a change of policy; take those parts out, use LayerNorm, or keep them in"
            " eval mode",
        )


def _outputs(model: Model, *, training: bool = False, seed: int = 0, first: int = 0) -> dict[str, Tensor]:
    """Returns the heads' outputs for fixed random observations, from row `first` on.

    The result is empty if the model cannot take those observations.
    """
    spec = model.spec
    space = spec.observation.to_gymnasium()
    space.seed(0)
    inputs = columns.allocate(spec.inputs, _ROWS)
    for row in range(_ROWS):
        sample = space.sample()
        for writer in spec.observation.writers(inputs):
            writer.write(sample, row)
    heads = [head for head in spec.heads if head not in spec.extras]
    batch = model.batch({name: torch.from_numpy(column[first:]) for name, column in inputs.items()})
    mode = contextlib.nullcontext() if training else custom.evaluating(model)
    with contextlib.suppress(Exception), torch.no_grad(), custom.seeded(seed), mode:
        return {name: output for name, output in model.run(batch, heads).items() if name in heads}
    return {}


def _differ(first: dict[str, Tensor], second: dict[str, Tensor]) -> bool:
    """Returns whether any output that both have differs by more than rounding."""
    return not all(
        torch.allclose(first[name], second[name], rtol=1e-3, atol=1e-5, equal_nan=True)
        for name in first.keys() & second.keys()
    )


def _mixes_rows(model: Model, acting: dict[str, Tensor]) -> bool:
    """Returns whether the last rows of the outputs `acting` change when the first rows are left out."""
    half = _ROWS // 2
    last_rows = {name: output[half:] for name, output in acting.items()}
    return _differ(last_rows, _outputs(model, first=half))


def _depends_on_mode(part: nn.Module) -> bool:
    """Returns whether a layer is in train mode, and would compute otherwise in eval mode."""
    if isinstance(part, nn.MultiheadAttention | nn.RNNBase):
        return part.training and part.dropout > 0
    return part.training and isinstance(part, _MODE_DEPENDENT) and getattr(part, "p", 1) > 0


def _trains_in_eval_mode(module: nn.Module) -> bool:
    """Returns whether a module with something to learn, and with dropout or batch norm, is in eval mode."""
    learns = any(parameter.requires_grad for parameter in module.parameters())
    has_modes = any(isinstance(part, _MODE_DEPENDENT) for part in module.modules())
    return learns and has_modes and not module.training


def _unsaved_difference(model: Model, twin: Model) -> str | None:
    """Gives `twin` the model's state dict, and names whatever still makes the two act differently."""
    twin.load_state_dict(model.state_dict())
    outputs = _outputs(model)
    repeatable = not _differ(outputs, _outputs(model))
    if _differ(outputs, _outputs(twin)) and repeatable:
        return _unequal_attribute(model, twin)
    return None


def _unequal_attribute(model: nn.Module, twin: nn.Module) -> str | None:
    """Names an array or a layer in which two models with the same state dict differ."""
    for (path, part), twin_part in zip(model.named_modules(), twin.modules(), strict=True):
        attributes = vars(part) | dict(part.named_buffers(recurse=False))
        for name, value in attributes.items():
            pairs = zip(_arrays(value), _arrays(getattr(twin_part, name, None)), strict=False)
            is_users = name not in vars(nn.Module())
            if is_users and not all(np.array_equal(ours, theirs) for ours, theirs in pairs):
                return f"{path}.{name}".removeprefix("module.")
    return None


def _arrays(value: Any) -> list[Any]:
    """Returns the tensors, arrays and floats in a value, looking inside containers and modules."""
    if isinstance(value, dict):
        return _arrays(list(value.values()))
    if isinstance(value, list | tuple):
        return [array for item in value for array in _arrays(item)]
    if isinstance(value, nn.Module):
        return _arrays(list(value.parameters()))
    if isinstance(value, Tensor):
        return [value.detach()]
    if isinstance(value, np.ndarray | float):
        return [value]
    return []
