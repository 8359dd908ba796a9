"""The defaults that `preset` changes, for each family of algorithms."""

from typing import Any

from repertory.core.config.raw_values import as_mapping, merged

# By the name of a built-in algorithm's settings, and then by preset. A subclass gets its parent's.
_PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "DQNSettings": {
        "speed": {"replay": {"samples_per_insert": 16}},
        "quality": {"replay": {"samples_per_insert": 256}, "policy": {"batch_size": 128}},
    },
    "SACSettings": {
        "speed": {"replay": {"samples_per_insert": 64}},
        "quality": {"replay": {"samples_per_insert": 512}},
    },
    "PPOSettings": {
        "speed": {"policy": {"epochs": 4}, "collector": {"envs": 32}},
        "quality": {"policy": {"epochs": 20, "batch_size": 64}, "collector": {"envs": 4}},
    },
    "APPOSettings": {
        "speed": {"policy": {"epochs": 2}, "collector": {"envs": 32}},
        "quality": {"policy": {"epochs": 10, "lag": 1}},
    },
    "IMPALASettings": {
        "speed": {"policy": {"batch_size": 1024}, "collector": {"envs": 32}},
        "quality": {"policy": {"batch_size": 128, "lag": 1}},
    },
    "A3CSettings": {"speed": {"collector": {"envs": 32}}, "quality": {"collector": {"envs": 4}}},
}


def with_preset(data: dict[str, Any], settings_class: type) -> dict[str, Any]:
    """Returns a config's raw values laid over those of its preset, given the class of its `policy`."""
    family = next((cls.__name__ for cls in settings_class.__mro__ if cls.__name__ in _PRESETS), "")
    preset = _PRESETS.get(family, {}).get(str(data.get("preset")), {})
    # A config that paces replay in another way has thereby decided on the ratio too.
    paced = as_mapping(data.get("replay")).keys() & {"turns", "max_reuse", "max_staleness", "tolerance"}
    if paced or as_mapping(data.get("replay")).get("sampler") == "fifo":
        preset = {name: section for name, section in preset.items() if name != "replay"}
    return data | {name: merged(section, data.get(name) or {}) for name, section in preset.items()}
