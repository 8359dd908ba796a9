"""Works on a config's values before they are validated: copies, merges and overrides them."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from repertory.core.config.yaml_text import MAX_DEPTH, Key, Origins, dotted
from repertory.core.errors import ConfigError

# The settings that hold arguments for users' code, each with the length of the key of one set of arguments.
ARGUMENTS: dict[Key, int] = {
    ("env", "kwargs"): 2,
    ("env", "evaluation_kwargs"): 2,
    ("env", "variants"): 3,  # a list of sets
    ("env", "player_kwargs"): 2,
}

_ENV_SOURCES = frozenset({"id", "factory", "external"})


def as_mapping(value: Any) -> dict[Any, Any]:
    """Returns `value` if it is a dict, and otherwise an empty one. Validation refuses it later."""
    return value if isinstance(value, dict) else {}


def _check_depth(key: Key) -> None:
    if len(key) > MAX_DEPTH:
        raise ConfigError(f"{dotted(key[:3])}...: a config may nest at most {MAX_DEPTH} levels")


def _is_argument(key: Key) -> bool:
    """Says whether the value at `key` is an argument for users' code, such as one of `env.kwargs`."""
    return len(key) > ARGUMENTS.get(key[:2], MAX_DEPTH) or key[-2:-1] in (("kwargs",), ("args",))


def plain(value: Any, key: Key, origins: Origins, place: str) -> Any:
    """Returns a copy of the value from Python at `key`, in the types that YAML would give.

    Arguments for users' code keep their types. `origins` gets `place` for each key in the value.
    """
    _check_depth(key)
    origins[key] = place
    if _is_argument(key):
        return value
    if isinstance(value, Mapping) and not hasattr(value, "spaces"):  # A Dict space is a mapping too.
        return {name: plain(item, (*key, name), origins, place) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, (*key, index), origins, place) for index, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return value.tolist()
    return value


def merged(base: Any, changes: Any, key: Key = ()) -> Any:
    """Returns `changes` laid over `base`, which is the value at `key`.

    Dicts are merged at every depth. All else is replaced, and so is a schedule or a space by one of another
    form.
    """
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    is_space = key[:2] == ("env", "external") and str(key[-1]).endswith("_space")
    if is_space and changes.get("type") not in (None, base.get("type")):
        return changes
    forms = {_schedule_form(base), _schedule_form(changes)}
    if None not in forms and len(forms) == 2 and not any("kwargs" in str(name) for name in key):
        return changes
    return base | {name: merged(base.get(name), value, (*key, name)) for name, value in changes.items()}


def _schedule_form(value: dict[Any, Any]) -> str | None:
    """Returns the key that shows which form of schedule a dict has, if it has any."""
    form = next((name for name in ("points", "function", "start", "end") if name in value), None)
    return "start" if form == "end" else form


def flattened(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted key and the value of each leaf of some nested dicts."""
    if not isinstance(value, dict):
        yield prefix.removesuffix("."), value
        return
    for key, item in value.items():
        yield from flattened(item, f"{prefix}{key}.")


def apply_overrides(data: dict[str, Any], overrides: Mapping[str, Any] | None, origins: Origins) -> None:
    """Writes overrides, which are by dotted key, into `data`, and notes them in `origins`."""
    for dotted_key, value in (overrides or {}).items():
        _override(data, tuple(dotted_key.split(".")), value, origins)


def _override(data: dict[str, Any], key: Key, value: Any, origins: Origins) -> None:
    _check_depth(key)
    section = data
    for depth, name in enumerate(key[:-1], 1):
        if not isinstance(section.get(name), dict):
            section[name] = {}
            origins[key[:depth]] = "override"
        section = section[name]
    name = key[-1]
    section[name] = merged(section.get(name), plain(value, key, origins, "override"), key)
    # These exclude each other, so an override of one takes the place of the others.
    if key[0] == "env" and key[1:2] and key[1] in _ENV_SOURCES and value is not None:
        for other in _ENV_SOURCES - {key[1]}:
            data["env"].pop(other, None)
