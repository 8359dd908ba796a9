"""Helpers for building and running a user's own PyTorch module, so that it behaves as it was written."""

import contextlib
import copy
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

_Built = TypeVar("_Built")

# For each living module that a factory has returned, by its id: whether it was in train mode at the time.
_first_modes: dict[int, bool] = {}


def map_leaves(change: Callable[..., Tensor], observation: Any, *others: Any) -> Any:
    """Applies `change` to each tensor of an observation, and returns the results in the same structure.

    `others` are more observations of that structure, whose matching tensors are its further arguments.
    """
    if isinstance(observation, Mapping):
        return {
            key: map_leaves(change, part, *(other[key] for other in others))
            for key, part in observation.items()
        }
    if isinstance(observation, tuple):
        return tuple(map_leaves(change, *parts) for parts in zip(observation, *others, strict=True))
    return change(observation, *others)


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Puts a module in eval mode for a while.

    Afterwards each of its parts has its own mode again, so a part that is kept in eval mode stays so.
    """
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        # A parent comes before its children, so theirs is the last word.
        for part, training in modes.items():
            if part.training != training:
                part.train(training)


def unshared(build: Callable[[], _Built]) -> _Built:
    """Calls `build` for a module or a dict of modules, and returns a copy if any part of that is not new.

    A factory may hand out one pretrained backbone every time. The learner, its inference and the
    caller would then train, freeze and overwrite each other's.
    """
    new_parameters: set[int] = set()

    def note(_module: nn.Module, _name: str, tensor: Tensor | None) -> None:
        new_parameters.add(id(tensor))

    with hooks.register_module_parameter_registration_hook(note):
        built = build()
    parts = _parts(built)
    parameters = itertools.chain.from_iterable(part.parameters(recurse=False) for part in parts)
    has_old_parameter = any(id(parameter) not in new_parameters for parameter in parameters)
    has_old_part = any(id(part) in _first_modes for part in parts)
    for part in parts:
        if isinstance(part, nn.TransformerEncoder):
            # Otherwise it gives padded tokens other outputs in acting than in training.
            part.use_nested_tensor = False
        if id(part) not in _first_modes:
            _first_modes[id(part)] = part.training
            weakref.finalize(part, _first_modes.pop, id(part), None)
    if not (has_old_parameter or has_old_part):
        return built

    # Whoever got the original may have changed its mode since.
    duplicate = copy.deepcopy(built)
    for part, copied in zip(parts, _parts(duplicate), strict=True):
        copied.training = _first_modes[id(part)]
    return duplicate


def _parts(built: Any) -> list[nn.Module]:
    """Returns every module within a module or a dict of modules, at any depth."""
    parts: list[nn.Module] = []
    for module in built.values() if isinstance(built, Mapping) else [built]:
        if isinstance(module, nn.Module):
            parts.extend(module.modules())
    return parts


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Starts PyTorch's generator from `seed` for a while, and afterwards puts it back as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
