"""Turns the objects that a caller passes as `env`, `model` and `algorithm` into settings."""

import copy
import functools
from collections.abc import Mapping
from typing import Any


def with_objects(overrides: Mapping[str, Any] | None, env: Any, model: Any, algorithm: Any) -> dict[str, Any]:
    """Returns `overrides`, with a setting added for each of the three objects that is not None."""
    settings = dict(overrides or {})
    if isinstance(env, str):
        settings["env.id"] = env
    elif env is not None:
        settings["env.factory"] = _as_factory(env, is_env_instance(env))
    if model is not None:
        settings["policy.model.factory"] = _as_factory(model, _is_instance(model, "state_dict"))
    if algorithm is not None:
        settings["policy.algorithm"] = algorithm
    return settings


def is_env_instance(env: Any) -> bool:
    """Says whether `env` is an environment, rather than something that makes or names one."""
    return _is_instance(env, "step")


def _is_instance(given: Any, method: str) -> bool:
    return hasattr(given, method) and not isinstance(given, type)


def _as_factory(given: Any, is_instance: bool) -> Any:
    """Returns a factory as it is, and for an instance a factory of copies of it."""
    return functools.partial(_copy_of, given) if is_instance else given


def _copy_of(original: Any, *_: Any) -> Any:
    return copy.deepcopy(original)
