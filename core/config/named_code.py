"""Finds the places where a config's raw values name code, to list the modules or to fetch the objects."""

from collections.abc import Callable, Mapping
from typing import Any

from repertory.core import registry, user_code
from repertory.core.config import raw_values
from repertory.core.config.raw_values import as_mapping
from repertory.core.config.yaml_text import Key, dotted

# Under these keys, text with a colon is a path, a pattern or the like, and never `module:name`.
_NEVER_CODE = {
    *(name for _, name in raw_values.ARGUMENTS), "agents", "sides", "imports", "import_paths", "run_dir",
    "args", "load", "device", "listen", "key", "metric",
}  # fmt: skip
# The kind of registered part that each key of a model may name.
_MODEL_PARTS = {("model", "factory"): "model", ("model", "encoder"): "encoder"}


def named_modules(data: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> list[str]:
    """Returns each `module:name` and each of `env.imports` in a config, without importing anything."""
    values = raw_values.plain(data, key=(), origins={}, place="")
    raw_values.apply_overrides(values, overrides, origins={})
    references = []

    def collect(text: str, _: Key) -> None:
        if ":" in text:
            references.append(text)

    _map_texts(values, (), collect)
    return references + _imports(values)


def with_objects(data: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy with objects in place of registered names, and of names in the caller's script.

    Other processes could not look those names up.
    """

    def look_up(text: str, key: Key) -> Any:
        if kind := _registered_kind(text, key):
            for module in _imports(data):  # one of them may register the name
                if isinstance(module, str):
                    user_code.import_module(module, "env.imports")
            text = registry.NAMES[kind].get(text, text)
        return user_code.from_script(text, dotted(key))

    env = as_mapping(data.get("env"))
    name = env.get("id")
    if isinstance(name, str) and name in registry.NAMES["env"] and not env.get("factory"):
        data = data | {"env": env | {"id": None, "factory": registry.NAMES["env"][name]}}
    result: dict[str, Any] = _map_texts(data, (), look_up)
    return result


def _registered_kind(text: str, key: Key) -> str | None:
    """Returns the kind of part that `text` could be a registered name of, at that key."""
    if ":" in text:
        return None
    if key[-1] == "algorithm":
        return None if text.lower() in registry.RESERVED else "algorithm"
    return _MODEL_PARTS.get(key[-2:])


def _imports(data: Mapping[str, Any]) -> list[Any]:
    imports = as_mapping(data.get("env")).get("imports") or []
    return list(imports) if isinstance(imports, list) else [imports]


def _map_texts(value: Any, key: Key, change: Callable[[str, Key], Any]) -> Any:
    """Returns a copy of the value at `key`, with `change` applied to each text that could name code."""
    is_policy_name = key[:-1] == ("policies",)
    if key == ("data", "source") or (key and key[-1] in _NEVER_CODE and not is_policy_name):
        return value
    if isinstance(value, dict):
        return {name: _map_texts(item, (*key, name), change) for name, item in value.items()}
    if isinstance(value, list):
        return [_map_texts(item, key, change) for item in value]
    return change(value, key) if isinstance(value, str) else value
