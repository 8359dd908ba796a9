"""Tells whether an algorithm's traced code is all Repertory's own, so that its programs can be cached."""

import dataclasses
import gc
import inspect
import sys
from typing import Any

from repertory.core.backends import optimizers
from repertory.native.machine import guards
from repertory.native.machine.guards import ABSENT, Guard

# No trace runs these, so a subclass may override them and keep the built-in programs.
_UNTRACED = {
    *(
        "Settings",
        "cannot_serve",
        "draw_noise",
        "explore",
        "greedy",
        "trainer",
        "update",
        "learn",
        "targets",
        "clip",
    ),
    *("_passes", "_state_value", "_choice_probabilities"),
    *("appraise", "values_and_log_probs", "digest", "compute_gradient", "starts_from", "derived"),
}
_FROM_ARGUMENTS = ("settings", "spaces", "actions")


def is_ours(code: Any) -> bool:
    """Returns whether a class or a function is Repertory's, and not a wrapper that has taken its name."""
    namespace = getattr(code, "__globals__", {})
    if namespace.get("__name__") == "contextlib":
        return is_ours(code.__wrapped__)
    return str(namespace.get("__name__") or getattr(code, "__module__", "")).startswith("repertory.core.")


def built_in_twin(algorithm: Any) -> Any:
    """Returns a built-in algorithm that has the same traces as this one, or `None` if there is none."""
    settings, base = algorithm.settings, _built_in_base(algorithm)
    own_optimizer = not optimizers.is_named(settings.optimizer) or settings.optimizer_kwargs
    if own_optimizer or algorithm.model.users_code or base.__name__ == "Algorithm" or _is_patched(base):
        return None
    if any(
        name in _traced_names(base)
        for cls in type(algorithm).__mro__
        if cls not in base.__mro__
        for name in vars(cls)
    ):
        return None
    if inspect.isabstract(base) or not isinstance(settings, base.Settings):
        return None
    twin = base(settings, algorithm.spaces)
    if twin.model != algorithm.model or twin.actions.space != algorithm.actions.space:
        return None
    names = (_traced_names(base) | vars(twin).keys()) - {*_FROM_ARGUMENTS, "wiring"}
    alike = all(
        _comparable(vars(twin).get(name, ABSENT)) == _comparable(vars(algorithm).get(name, ABSENT))
        for name in names
    )
    return twin if alike else None


def guards_on(algorithm: Any) -> list[Guard]:
    """Guards what the built-in code reads of a subclass's instance, since the subclass may change it."""
    base = _built_in_base(algorithm)
    if base is type(algorithm):
        return []
    assert algorithm.model  # Reading it settles `_model_spec`.
    attributes = {name for name in _traced_names(base) if not callable(getattr(base, name, None))} | {
        "loss",
        "act",
    }
    classes = [gc.get_referents(vars(cls))[0] for cls in type(algorithm).__mro__ if cls not in base.__mro__]
    names = attributes | {"settings", "_model_spec"}
    return [
        guards.entry(namespace, name, namespace.get(name, ABSENT))
        for namespace in (vars(algorithm), *classes)
        for name in sorted(names)
    ]


def _built_in_base(algorithm: Any) -> Any:
    return next(cls for cls in type(algorithm).__mro__ if is_ours(cls))


def _traced_names(base: type) -> set[str]:
    declared = {name for cls in base.__mro__ for name in (*vars(cls), *vars(cls).get("__annotations__", ()))}
    return {name for name in declared if not name.startswith("__")} - _UNTRACED - {"_abc_impl"}


def _comparable(value: Any) -> Any:
    """Returns a value with each method in it replaced by its function."""
    if isinstance(value, dict):
        return {key: _comparable(part) for key, part in value.items()}
    if dataclasses.is_dataclass(value):
        return type(value), _comparable(vars(value))
    return value.__func__ if inspect.ismethod(value) else value


def _is_patched(base: type) -> bool:
    """Returns whether a user has replaced a built-in method, or has hooked every PyTorch module."""
    modules = sys.modules.get("repertory.core.models.modules")
    owners = [*base.__mro__, *([modules.Model, modules.Memory] if modules else [])]
    functions = [value for owner in owners for value in vars(owner).values() if inspect.isfunction(value)]
    hooks = vars(sys.modules.get("torch.nn.modules.module", sys))
    hooked = any(hooks[name] for name in hooks if name.startswith("_global_") and "ward_" in name)
    return hooked or not all(map(is_ours, functions))
