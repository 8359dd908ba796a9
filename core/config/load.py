"""From a file or a dict, and overrides, to a validated `Config`."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from core import algorithms, references
from core.config import document
from core.config.document import MAX_DEPTH, Key, Origins, dotted
from core.config.explain import explain, keys_of, locate, located, suggestion
from core.config.sections import (
    ROLE_KEYS,
    Config,
    EnvSettings,
    Policy,
    PolicySettings,
    ReplaySettings,
    StopSettings,
)
from core.errors import ConfigError

SHIPPED = Path(__file__).parents[2] / "configs"

_ARGUMENTS: dict[Key, int] = {
    ("env", "kwargs"): 2,
    ("env", "evaluation_kwargs"): 2,
    ("env", "variants"): 3,
    ("env", "player_kwargs"): 2,
}
_Model = TypeVar("_Model", bound=BaseModel)


@dataclass(frozen=True)
class Loaded:
    config: Config
    origins: Origins  # for errors that are found later, against the environment or the machine
    name: str


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    overrides = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not key:
            raise ConfigError(f"{argument!r} should have the form key.path=value")
        if len(text) > document.MAX_BYTES:
            raise ConfigError(f"{key}: a value may hold at most {document.MAX_BYTES // 1024} KiB")
        structured = text.startswith(("[", "{", '"', "'"))
        overrides[key] = document.parse(text, key, lines=False)[0] if structured else document.scalar(text)
    return overrides


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> Loaded:
    data: Any
    if isinstance(source, Mapping):
        origins: Origins = {}
        data, name, home = _plain(source, (), origins, ""), "run", Path.cwd()
    else:
        path = _find(Path(source))
        data, origins = document.read(path, str(source))
        origins[()] = str(source)
        name, home = path.stem, Path.cwd() if path.parent == SHIPPED else path.absolute().parent
        if not isinstance(data, dict):
            raise ConfigError(f"{source}: a config is a YAML mapping, with at least `env` and `policy`")
    try:
        return Loaded(_Validation(_overridden(data, overrides, origins), origins).config(home), origins, name)
    except ConfigError as error:
        raise located(error, origins) from None


def named_modules(data: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> list[str]:
    """What a config would have imported, read from its raw values."""
    data = _overridden(_plain(data, (), {}, ""), overrides, {})
    env = _mapping(data.get("env"))
    imports = env.get("imports") or []
    opponents = _mapping(data.get("evaluator")).get("opponents") or []
    names = [env.get("factory"), env.get("id"), env.get("player"), data.get("policy_map")]
    names += opponents if isinstance(opponents, list) else [opponents]
    for policy in map(_mapping, (data.get("policy"), *_mapping(data.get("policies")).values())):
        model = _mapping(policy.get("model"))
        names += [policy.get("algorithm"), policy.get("script"), model.get("encoder"), model.get("factory")]
    found = [name for name in names if isinstance(name, str) and ":" in name]
    return found + (list(imports) if isinstance(imports, list) else [imports])


def _find(path: Path) -> Path:
    if path.exists() and not path.is_dir():
        return path
    shipped = {file.name: file for file in sorted(SHIPPED.glob("*.yaml"))}
    if found := shipped.get(str(path)) or shipped.get(f"{path}.yaml"):
        return found
    if path.is_dir():
        raise ConfigError(f"{path} is a directory, not a config; to continue a run, use --resume")
    raise ConfigError(f"{path} is neither a file nor a shipped config ({', '.join(shipped)})")


def _mapping(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {}


def _plain(value: Any, key: Key, origins: Origins, place: str) -> Any:
    """A copy of values from Python, in the types that YAML would give."""
    if len(key) > MAX_DEPTH:
        raise ConfigError(f"{dotted(key[:3])}...: a config may nest at most {MAX_DEPTH} levels")
    origins[key] = place
    if len(key) > _ARGUMENTS.get(key[:2], MAX_DEPTH):
        return value  # the environment's own business
    if isinstance(value, Mapping):
        return {name: _plain(item, (*key, name), origins, place) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, (*key, index), origins, place) for index, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if type(value).__module__ == "numpy" and hasattr(value, "tolist") else value


def _merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {name: _merged(base.get(name), value) for name, value in changes.items()}


def _overridden(
    data: dict[str, Any], overrides: Mapping[str, Any] | None, origins: Origins
) -> dict[str, Any]:
    for text, value in (overrides or {}).items():
        _override(data, tuple(text.split(".")), value, origins)
    return data


def _override(data: dict[str, Any], key: Key, value: Any, origins: Origins) -> None:
    if len(key) > MAX_DEPTH:
        raise ConfigError(f"{dotted(key[:3])}...: a config may nest at most {MAX_DEPTH} levels")
    for depth, name in enumerate(key[:-1], 1):
        if not isinstance(data.get(name), dict):
            data[name], origins[key[:depth]] = {}, "override"
        data = data[name]
    data[key[-1]] = _merged(data.get(key[-1]), _plain(value, key, origins, "override"))
    if key in (("env", "id"), ("env", "factory")) and value is not None:
        data.pop("factory" if key[-1] == "id" else "id", None)


def _with_objects(section: Any, key: str) -> Any:
    if not isinstance(section, dict):
        return section
    section = dict(section)
    for name in section.keys() & {"factory", "encoder", "algorithm", "player", "script", "policy_map"}:
        section[name] = references.from_script(section[name], f"{key}.{name}".lstrip("."))
    return section | {
        name: _with_objects(section[name], f"{key}.model") for name in section.keys() & {"model"}
    }


class _Validation:
    """Goes section by section, since the keys of `policy` depend on its algorithm."""

    def __init__(self, data: dict[str, Any], origins: Origins) -> None:
        self._data, self._origins = data, origins
        self._known = list(keys_of(Config))
        self._context: dict[str, Any] = {}

    def _section(self, model: type[_Model], value: Any, key: Key) -> _Model:
        try:
            return model.model_validate(value, context=self._context)
        except ValidationError as error:
            known = list(dict.fromkeys([*self._known, *keys_of(model, key)]))
            raise explain(error, model, key, known, self._origins) from None

    def _fail(self, key: Key, message: str) -> ConfigError:
        return ConfigError(locate(self._origins, key, message))

    def config(self, home: Path) -> Config:
        data = _with_objects(self._data, "")
        if "policy" not in data or "env" not in data:
            self._section(Config, data | ({"policy": {"algorithm": ""}} if "policy" in data else {}), ())
        paths = data.get("import_paths")
        if paths is None:
            paths = [str(home)] if named_modules(data) else []
        if isinstance(paths, list) and all(isinstance(path, str) for path in paths):
            paths = [os.path.normpath(home / path) for path in paths]
            references.extend_path(paths)
        data["import_paths"] = paths
        self._context["env_steps"] = self._section(StopSettings, data.get("stop"), ("stop",)).env_steps
        data["policy"] = self._policy(data["policy"], ("policy",))
        data["env"] = self._section(EnvSettings, _with_objects(data["env"], "env"), ("env",))
        data["replay"] = self._replay(data["policy"], data.get("replay"), ("replay",))
        entries = {} if data.get("policies") is None else data["policies"]
        if not isinstance(entries, dict):
            raise self._fail(("policies",), "policies should be a section with a key for each policy")
        data["policies"] = {name: self._entry(name, entry) for name, entry in entries.items()}
        return self._section(Config, data, ())

    def _policy(self, data: Any, key: Key) -> PolicySettings:
        algorithm = _mapping(data).get("algorithm")
        if algorithm is None:
            typo = suggestion("algorithm", map(str, _mapping(data)))
            if typo and typo != "algorithm":
                message = f"{dotted(key)}.{typo} is not a setting; did you mean {dotted(key)}.algorithm?"
                raise self._fail((*key, typo), message)
            raise self._fail(key, f"{dotted(key)}.algorithm is required: {', '.join(algorithms.NAMES)}")
        model = algorithms.find(algorithm, f"{dotted(key)}.algorithm").Settings
        self._known += keys_of(model, key)
        for name in data.keys() - model.model_fields.keys():
            owners = [
                other for other in algorithms.NAMES if name in algorithms.find(other).Settings.model_fields
            ]
            if owners:
                theirs, ours = " and ".join(owners), references.name_of(algorithm)
                raise self._fail(
                    (*key, name), f"{dotted(key)}.{name} is a setting of {theirs}, not of {ours}"
                )
        return self._section(model, _with_objects(data, dotted(key)), key)

    def _replay(self, policy: PolicySettings, data: Any, key: Key) -> ReplaySettings:
        if data is None or (isinstance(data, dict) and data.get("sampler") != "fifo"):
            data = policy.replay_defaults() | (data or {})
        return self._section(ReplaySettings, data, key)

    def _entry(self, name: Any, entry: Any) -> Policy:
        key = ("policies", name)
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w-]*", name)):
            raise self._fail(key, f"the policy name {name!r} should be letters, digits, _ and -")
        own = dict(_mapping(entry))
        role, replay = {k: own.pop(k) for k in ROLE_KEYS if k in own}, own.pop("replay", None) or {}
        role = _with_objects(role, dotted(key))
        self._known += [(*key, name) for name in ROLE_KEYS]
        if not (role.get("agents") or self._data.get("policy_map")):
            raise self._fail((*key, "agents"), f"{dotted(key)}.agents should be a list of name patterns")
        shared = self._data["policy"]
        algorithm = algorithms.find(own.get("algorithm", shared["algorithm"]), f"{dotted(key)}.algorithm")
        shared = {name: value for name, value in shared.items() if name in algorithm.Settings.model_fields}
        replay = _merged(self._data.get("replay") or {}, replay)
        settings = self._policy(_merged(shared, own), key)
        parts = {"settings": settings, "replay": self._replay(settings, replay, (*key, "replay"))}
        return self._section(Policy, role | parts, key)
