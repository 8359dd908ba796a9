"""Building and running a user's own PyTorch module, so that it behaves as it was written."""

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
_handed: dict[int, bool] = {}  # by id, the living modules that factories have given, and their mode then


def each_leaf(change: Callable[..., Tensor], observation: Any, *others: Any) -> Any:
    """`change` of each tensor of an observation, and of the same one of `others`, in a new structure."""
    if isinstance(observation, Mapping):
        return {key: each_leaf(change, part, *(o[key] for o in others)) for key, part in observation.items()}
    if isinstance(observation, tuple):
        return tuple(each_leaf(change, *parts) for parts in zip(observation, *others, strict=True))
    return change(observation, *others)


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """In eval mode. Afterwards each part has its own mode again, so one that is kept in eval stays so."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, training in modes.items():  # a parent comes before its children
            if part.training != training:
                part.train(training)


def unshared(build: Callable[[], _Built]) -> _Built:
    """What `build` gives: a module, or a dict of them. A copy, if any part of it is not new.

    A factory may hand out one pretrained backbone every time. The learner, its inference and the
    caller would then train, freeze and overwrite each other's.
    """
    fresh: set[int] = set()

    def note(_module: nn.Module, _name: str, tensor: Tensor | None) -> None:
        fresh.add(id(tensor))

    with hooks.register_module_parameter_registration_hook(note):
        built = build()
    parts = _parts(built)
    held = itertools.chain.from_iterable(part.parameters(recurse=False) for part in parts)
    new = all(id(parameter) in fresh for parameter in held) and not any(id(p) in _handed for p in parts)
    for part in parts:
        if id(part) not in _handed:
            _handed[id(part)] = part.training
            weakref.finalize(part, _handed.pop, id(part), None)
    if new:
        return built
    duplicate = copy.deepcopy(built)
    for part, own in zip(parts, _parts(duplicate), strict=True):
        own.training = _handed[id(part)]
    return duplicate


def _parts(built: Any) -> list[nn.Module]:
    modules = built.values() if isinstance(built, Mapping) else [built]
    return [part for each in modules if isinstance(each, nn.Module) for part in each.modules()]


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """PyTorch's generator starts from `seed`, and is as it was afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
