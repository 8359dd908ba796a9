"""The settings that may change while a run goes on, and how a change makes a new config of the old one.

A change is given as plain values by dotted key, so that it can travel to every process and host.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

from pydantic import ValidationError

from repertory.core import user_code
from repertory.core.config import raw_values
from repertory.core.config.error_messages import explain, keys_of
from repertory.core.config.yaml_text import Key, Origins, dotted
from repertory.core.errors import ConfigError
from repertory.core.settings.config import Config
from repertory.core.settings.env import Call
from repertory.core.settings.policy import PolicySettings
from repertory.core.settings.schedule import Schedule
from repertory.core.settings.types import Section

Changes: TypeAlias = dict[str, Any]  # each the whole new value of one key of `live_keys` or of `env`
_Section = TypeVar("_Section", bound=Section)


def live_keys(config: Config) -> list[Key]:
    """Returns the keys that `Run.set` may change."""

    def of_policy(settings: PolicySettings) -> Iterator[str]:
        live = {*settings.scheduled_keys(), *settings.live_keys}
        return (name for name in type(settings).model_fields if name in live)

    keys: list[Key] = [*(("policy", name) for name in of_policy(config.policy)), ("replay", "beta")]
    for entry_name, entry in config.policies.items():
        keys += [("policies", entry_name, name) for name in of_policy(entry.settings)]
        keys.append(("policies", entry_name, "replay", "beta"))
    return keys


def changes_for(config: Config, overrides: Mapping[str, Any]) -> Changes:
    """Validates overrides of a live run's config, and returns the changes that they make.

    A key of `policy` or `replay` also reaches each entry of `policies` that has the same value for it.

    Raises:
        ConfigError: A key cannot change in a live run, or its value is not valid.
    """
    given: dict[str, Any] = {}
    raw_values.apply_overrides(given, overrides, origins={})
    live = live_keys(config)
    changes: Changes = {}
    for key, value in sorted(_by_live_key(given, (), live), key=lambda item: item[0][0] == "policies"):
        before = _saved_value(config, key)
        followers = [other for other in live if other[0] == "policies" and other[2:] in (key, key[1:])]
        for each in (key, *(other for other in followers if _saved_value(config, other) == before)):
            changed = with_changes(config, {dotted(each): _laid_over(before, value)})
            changes[dotted(each)] = _saved_value(changed, each)
            _require_portable(dotted(each), changes[dotted(each)])
    require_usable_schedules(with_changes(config, changes))
    return changes


def require_usable_schedules(config: Config) -> None:
    """Tries the function of each schedule that has one, and raises `ConfigError` if that fails."""
    for key in live_keys(config):
        schedule = getattr(_section_at(config, key), str(key[-1]))
        if isinstance(schedule, Schedule) and schedule.function:
            function = user_code.resolve(schedule.function, dotted(key))
            user_code.require_takes(function, dotted(key), f"the {schedule.unit} so far")
            schedule.at(0)


def _laid_over(before: Any, value: Any) -> Any:
    """Merges a new value into the old, as an override does, unless it is a whole schedule of its own."""
    whole = isinstance(value, dict) and value.keys() >= {"start", "end"}
    return value if whole else raw_values.merged(before, value)


def _by_live_key(value: Any, key: Key, live: list[Key]) -> Iterator[tuple[Key, Any]]:
    """Yields the parts of some nested overrides that belong to each live key, and refuses any other."""
    if key in live:
        yield key, value
    elif isinstance(value, dict):
        for name, part in value.items():
            yield from _by_live_key(part, (*key, name), live)
    else:
        raise ConfigError(
            f"{dotted(key)} cannot be changed in a live run; these can: {', '.join(map(dotted, live))}."
            " To change another setting, stop the run and resume it with an override"
        )


def _require_portable(key: str, saved: Any) -> None:
    """Refuses a value that other processes could not rebuild from its saved form."""
    text = json.dumps(saved)
    if any(mark in text for mark in ('"__main__:', "<locals>", "<lambda>", '"$unsaved"')):
        raise ConfigError(
            f"{key} must travel to other processes and be saved, so it may hold only plain values, arrays,"
            " paths, and functions that can be imported from a module"
        )


def changes_for_call(config: Config, call: Call) -> Changes:
    """Returns the change that adds a call to `env.calls`.

    A setter takes the place of the call just before it, if that differs only in its last argument. So a
    level that is set again and again takes up one entry.
    """
    number = max((each.number for each in config.env.calls), default=0) + 1
    *calls, new = [
        each.model_dump() for each in (*config.env.calls, call.model_copy(update={"number": number}))
    ]
    _require_portable(f"a call of {call.method}", new)
    if calls and (target := _what_is_set(new)) and target == _what_is_set(calls[-1]):
        calls.pop()
    return {"env.calls": [*calls, new]}


def _what_is_set(call: dict[str, Any]) -> list[Any] | None:
    """Returns all of a setter's call but its last value, or None for any other call."""
    arguments = [*enumerate(call["args"]), *call["kwargs"].items()]
    if not (arguments and call["method"].startswith("set_")):
        return None
    *others, (last_name, _) = arguments
    return [call["method"], others, last_name]


def with_changes(config: Config, changes: Changes) -> Config:
    """Returns a copy of the config with each change made."""
    for dotted_key, value in changes.items():
        key = tuple(dotted_key.split("."))
        section = _with_value(_section_at(config, key), key, value, dict(config.stop))
        if key[0] == "policies":
            part = "replay" if len(key) == 4 else "settings"
            entry = config.policies[key[1]].model_copy(update={part: section})
            config = config.model_copy(update={"policies": config.policies | {key[1]: entry}})
        else:
            config = config.model_copy(update={key[0]: section})
    return config


def _section_at(config: Config, key: Key) -> Section:
    """Returns the section that holds a key."""
    if key[0] != "policies":
        section: Section = getattr(config, str(key[0]))
        return section
    entry = config.policies[str(key[1])]
    return entry.replay if len(key) == 4 else entry.settings


def _saved_value(config: Config, key: Key) -> Any:
    name = str(key[-1])
    return _section_at(config, key).model_dump(include={name})[name]


def _with_value(section: _Section, key: Key, value: Any, stop_rules: dict[str, Any]) -> _Section:
    """Validates one value of a section, and returns a copy that has it. The other values stay themselves."""
    model, name = type(section), str(key[-1])
    origins: Origins = {}
    value = raw_values.plain(value, key, origins, place="")
    try:
        validated = model.model_validate(dict(section) | {name: value}, context=stop_rules)
    except ValidationError as error:
        raise explain(error, model, key[:-1], list(keys_of(model, key[:-1])), origins) from None
    return section.model_copy(update={name: getattr(validated, name)})


def without_live_values(resolved: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """Returns a copy of a resolved config that lacks whatever may change during a run of `config`."""
    fixed: dict[str, Any] = json.loads(json.dumps(resolved))
    for key in [*live_keys(config), ("env", "stage"), ("env", "calls")]:
        section = fixed
        for name in key[:-1]:
            section = section.get(str(name), {})
        section.pop(str(key[-1]), None)
    return fixed
