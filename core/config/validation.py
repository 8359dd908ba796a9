"""Validates a config's raw values into a `Config`."""

import os
import re
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from repertory.core import registry, user_code
from repertory.core.algorithms import lookup
from repertory.core.config.error_messages import explain, keys_of, locate, suggestion
from repertory.core.config.named_code import named_modules, with_objects
from repertory.core.config.presets import with_preset
from repertory.core.config.raw_values import as_mapping, merged
from repertory.core.config.yaml_text import Key, Origins, dotted
from repertory.core.errors import ConfigError
from repertory.core.settings.config import ENTRY_KEYS, Config, PolicyEntry
from repertory.core.settings.data import DataSettings, OfflineSettings
from repertory.core.settings.env import EnvSettings
from repertory.core.settings.policy import PolicySettings
from repertory.core.settings.replay import ReplaySettings
from repertory.core.settings.run import StopSettings

_OFFLINE_UPDATES_PER_SCORE = 2000

_Model = TypeVar("_Model", bound=BaseModel)


def validate(data: dict[str, Any], origins: Origins, home: Path) -> Config:
    """Returns the config that `data` describes, and adds its `import_paths` to `sys.path`.

    `home` is the folder that those paths are relative to.
    """
    return _Validation(data, origins).config(home)


class _Validation:
    """Validates section by section, since the keys of `policy` depend on its algorithm."""

    def __init__(self, data: dict[str, Any], origins: Origins) -> None:
        self._data = data
        self._origins = origins
        self._preset = data.get("preset")
        self._known = list(keys_of(Config))  # the keys that a suggestion may name
        # The stop rules, which give a schedule without `steps` its length, and whether the run is offline.
        self._context: dict[str, Any] = {}

    def config(self, home: Path) -> Config:
        """Validates the whole config."""
        self._require_env_and_policy()
        import_paths = self._add_import_paths(home)
        self._data = with_objects(self._data)
        data = self._data | {"import_paths": import_paths}
        self._context = dict(self._section(StopSettings, data.get("stop"), ("stop",)))
        data["policy"] = self._policy(data["policy"], ("policy",))
        defaults = {"share": 1} if isinstance(data["policy"], OfflineSettings) else {}
        data["data"] = self._section(DataSettings, _over(defaults, data.get("data")), ("data",))
        self._context["offline"] = data["data"].offline
        if data["data"].source and not (data["data"].offline or data.get("env")):
            message = "env is required, since data.share is below 1; set it to 1 to learn from the data alone"
            raise self._error(("data",), message)
        data["env"] = self._section(EnvSettings, data.get("env"), ("env",))
        if data["data"].offline:
            defaults = {"every_steps": _OFFLINE_UPDATES_PER_SCORE * data["policy"].batch_size}
            defaults |= {} if data["env"].given else {"episodes": 0}
            data["evaluator"] = _over(defaults, data.get("evaluator"))
        if data["env"].external:  # Its `envs` are a limit on its clients, which no preset should lower.
            data["collector"] = _over({"count": 1, "envs": "auto"}, data.get("collector"))
        data["collector"] = with_preset(
            self._preset, type(data["policy"]), "collector", data.get("collector")
        )
        data["replay"] = self._replay(data["policy"], data.get("replay"), ("replay",))
        entries = {} if data.get("policies") is None else data["policies"]
        if not isinstance(entries, dict):
            raise self._error(("policies",), "policies should be a section with a key for each policy")
        data["policies"] = {name: self._entry(name, entry) for name, entry in entries.items()}
        return self._section(Config, data, ())

    def _section(self, model: type[_Model], value: Any, key: Key) -> _Model:
        """Validates `value` as the section at `key`."""
        try:
            return model.model_validate(value, context=self._context)
        except ValidationError as error:
            known = list(dict.fromkeys([*self._known, *keys_of(model, key)]))
            raise explain(error, model, prefix=key, known=known, origins=self._origins) from None

    def _error(self, key: Key, message: str) -> ConfigError:
        return ConfigError(locate(self._origins, key, message))

    def _require_env_and_policy(self) -> None:
        """Has pydantic refuse a config that lacks either, so that a misspelling gets a suggestion."""
        if "policy" in self._data and self._data.keys() & {"env", "data"}:
            return
        data = dict(self._data)
        if "policy" in data:
            data["policy"] = {"algorithm": ""}  # `Config` alone would refuse the algorithm's own keys
        self._section(Config, data, ())

    def _add_import_paths(self, home: Path) -> Any:
        """Puts `import_paths` on `sys.path`, and returns them as absolute paths.

        A value of the wrong type is returned as it is, for pydantic to refuse.
        """
        paths = self._data.get("import_paths")
        if paths is None:
            paths = [str(home)] if named_modules(self._data) else []
        if not (isinstance(paths, list) and all(isinstance(path, str) for path in paths)):
            return paths
        if any("\0" in path for path in paths):
            raise self._error(("import_paths",), "import_paths should not hold a null character")
        paths = [os.path.normpath(home / path) for path in paths]
        user_code.extend_path(paths)
        return paths

    def _policy(self, data: Any, key: Key) -> PolicySettings:
        """Validates a policy's settings with the `Settings` class of the algorithm that they name."""
        algorithm = as_mapping(data).get("algorithm")
        if algorithm is None:
            raise self._missing_algorithm(as_mapping(data), key)
        model = lookup.find(algorithm, f"{dotted(key)}.algorithm").Settings
        self._known += keys_of(model, key)
        for name in data.keys() - model.model_fields.keys():
            if owners := _algorithms_with(name):
                whose = f"of {' and '.join(owners)}, not of {user_code.name_of(algorithm)}"
                raise self._error((*key, name), f"{dotted(key)}.{name} is a setting {whose}")
        return self._section(model, with_preset(self._preset, model, "policy", data), key)

    def _missing_algorithm(self, data: dict[Any, Any], key: Key) -> ConfigError:
        typo = suggestion("algorithm", map(str, data))
        if typo and typo != "algorithm":
            message = f"{dotted(key)}.{typo} is not a setting; did you mean {dotted(key)}.algorithm?"
            return self._error((*key, typo), message)
        return self._error(key, f"{dotted(key)}.algorithm is required: {', '.join(registry.ALGORITHMS)}")

    def _replay(self, policy: PolicySettings, data: Any, key: Key) -> ReplaySettings:
        """Validates a `replay` section over the algorithm's defaults. A `fifo` queue has its own."""
        data = with_preset(self._preset, type(policy), "replay", data)
        if data is None or (isinstance(data, dict) and data.get("sampler") != "fifo"):
            data = policy.replay_defaults() | (data or {})
        return self._section(ReplaySettings, data, key)

    def _entry(self, name: Any, entry: Any) -> PolicyEntry:
        """Validates an entry under `policies`, laid over the shared `policy` and `replay` sections."""
        key = ("policies", name)
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w-]*", name)):
            raise self._error(key, f"the policy name {name!r} should be letters, digits, _ and -")
        overrides = dict(as_mapping(entry))
        role = {field: overrides.pop(field) for field in ENTRY_KEYS if field in overrides}
        replay_overrides = overrides.pop("replay", None) or {}
        self._known += [(*key, field) for field in ENTRY_KEYS]
        if not (role.get("agents") or self._data.get("policy_map")):
            raise self._error((*key, "agents"), f"{dotted(key)}.agents should be a list of name patterns")

        shared = self._data["policy"]
        algorithm = lookup.find(overrides.get("algorithm", shared["algorithm"]), f"{dotted(key)}.algorithm")
        # An entry with another algorithm inherits only the keys which that algorithm has.
        fields = algorithm.Settings.model_fields
        inherited = {field: value for field, value in shared.items() if field in fields}
        settings = self._policy(merged(inherited, overrides), key)
        replay_values = merged(self._data.get("replay") or {}, replay_overrides)
        replay = self._replay(settings, replay_values, (*key, "replay"))
        return self._section(PolicyEntry, role | {"settings": settings, "replay": replay}, key)


def _over(defaults: dict[str, Any], given: Any) -> Any:
    """Returns a section's raw values laid over some defaults."""
    return defaults if given is None else merged(defaults, given)


def _algorithms_with(setting: Any) -> list[str]:
    """Returns the built-in algorithms that have this key under `policy`."""
    return [name for name in registry.ALGORITHMS if setting in lookup.find(name).Settings.model_fields]
