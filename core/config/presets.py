"""The defaults that `preset` changes, for each family of algorithms."""

from typing import Any

from repertory.core.config.raw_values import as_mapping, merged
from repertory.core.settings.config import Config

# By the name of a built-in algorithm's settings, and then by preset. A subclass gets its parent's.
_PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "DQNSettings": {
        "speed": {"replay": {"samples_per_insert": 8}, "collector": {"envs": 32}},
        "quality": {"replay": {"samples_per_insert": 128}, "policy": {"batch_size": 128}},
    },
    "ActionCriticsSettings": {
        "speed": {"replay": {"samples_per_insert": 64}},
        "quality": {"replay": {"samples_per_insert": 512}},
    },
    "PPOSettings": {
        "speed": {"policy": {"epochs": 4}, "collector": {"envs": 32}},
        "quality": {"policy": {"epochs": 20, "batch_size": 128}, "collector": {"envs": 4}},
    },
    "APPOSettings": {
        "speed": {"policy": {"epochs": 2}, "collector": {"envs": 32}},
        "quality": {"policy": {"epochs": 10, "lag": 1}},
    },
    "IMPALASettings": {
        "speed": {"policy": {"batch_size": 1024}, "collector": {"envs": 32}},
        "quality": {"policy": {"batch_size": 64, "lag": 1}, "collector": {"envs": 2}},
    },
    "A3CSettings": {"speed": {"collector": {"envs": 32}}, "quality": {"collector": {"envs": 4}}},
}
_PACING_KEYS = {"turns", "max_reuse", "max_staleness", "tolerance"}  # of `replay`; each bounds its ratio


def _sections(preset: Any, settings_class: type) -> dict[str, Any]:
    family = next((cls.__name__ for cls in settings_class.__mro__ if cls.__name__ in _PRESETS), "")
    return _PRESETS.get(family, {}).get(str(preset), {})


def preset_holds(config: Config) -> bool:
    """Says whether any setting has the value that the config's preset gives it."""
    return any(
        getattr(
            {"policy": entry.settings, "replay": entry.replay, "collector": config.collector}[section], key
        )
        == value
        for entry in config.all_policies.values()
        for section, values in _sections(config.preset, type(entry.settings)).items()
        for key, value in values.items()
    )


def with_preset(preset: Any, settings_class: type, section: str, given: Any) -> Any:
    """Returns the raw values of a section laid over those of the preset, for a policy of that class.

    A default that could clash with what is given is left out.
    """
    defaults = _sections(preset, settings_class).get(section, {})
    values = as_mapping(given)
    if not defaults or values.get("sampler") == "fifo" or values.keys() & _PACING_KEYS:
        return given
    return merged(defaults, {} if given is None else given)
