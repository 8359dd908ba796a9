"""Lets a vector environment keep to PyTorch's or JAX's arrays, on any device."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper


class AsNumpy(VectorWrapper):
    """Gives out NumPy arrays, and hands actions to the environment in the kind of array that it returns.

    It learns that kind at a reset. An environment of NumPy arrays is left alone.
    """

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self._to_theirs: Callable[[Any], Any] | None = None
        self._takes_its_own: bool | None = None  # as actions, which the first step shows

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if options and self._to_theirs:
            options = _mapped(self._to_theirs, options)
        # Gymnasium's own wrappers always pass `options` on, but an environment need not take it.
        result = self.env.reset(seed=seed, options=options) if options else self.env.reset(seed=seed)
        leaves: list[Any] = []
        _mapped(leaves.append, result[0] if isinstance(result, tuple) else ())
        self._to_theirs = next(filter(None, map(_converter_for, leaves)), None)
        return _mapped(_to_numpy, result) if self._to_theirs else result

    def step(self, actions: Any) -> Any:
        if not self._to_theirs:
            return self.env.step(actions)
        if self._takes_its_own is None:
            try:
                result = self.env.step(_mapped(self._to_theirs, actions))
                self._takes_its_own = True
            except (TypeError, AttributeError):  # Some return tensors, but are written for NumPy's actions.
                result = self.env.step(actions)
                self._takes_its_own = False
        else:
            result = self.env.step(_mapped(self._to_theirs, actions) if self._takes_its_own else actions)
        return _mapped(_to_numpy, result)


def _mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies a function to the leaves of nested dicts and tuples."""
    if isinstance(tree, Mapping):
        return {key: _mapped(function, part) for key, part in tree.items()}
    if isinstance(tree, tuple):
        return tuple(_mapped(function, part) for part in tree)
    return function(tree)


def _is(leaf: Any, module: str, kind: str) -> bool:
    """Whether a value is of a library's class. It imports nothing."""
    return module in sys.modules and isinstance(leaf, getattr(sys.modules[module], kind))


def _converter_for(leaf: Any) -> Callable[[Any], Any] | None:
    """Returns what turns a NumPy array into one like this, unless that is NumPy's itself."""
    if _is(leaf, "torch", "Tensor"):
        device = leaf.device
        return lambda array: sys.modules["torch"].as_tensor(array, device=device)
    return sys.modules["jax"].numpy.asarray if _is(leaf, "jax", "Array") else None


def _to_numpy(leaf: Any) -> Any:
    if _is(leaf, "torch", "Tensor"):
        return leaf.numpy(force=True)
    return np.asarray(leaf) if _is(leaf, "jax", "Array") else leaf
