"""Turns pydantic's errors into messages that name the file, the line, the key and the likely fix."""

import difflib
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from repertory.core.config.yaml_text import Key, Origins, dotted
from repertory.core.errors import ConfigError
from repertory.core.settings.schedule import Schedule

_AGENTS = ("env", "external", "agents")  # whose keys are names, each with a section
_MOST_LINES = 10
# Plainer words for pydantic's types of error.
_WORDING = {
    "model_type": "should be a section of keys",
    "dict_type": "should be a section of keys",
    "list_type": "should be a list",
    "int_type": "should be a whole number",
    "float_type": "should be a number",
    "bool_type": "should be true or false",
    "string_type": "should be text",
    "none_required": "should be null",
}


def locate(origins: Origins, key: Key, message: str) -> str:
    """Puts the place of `key`, or of the nearest section around it, before `message`."""
    places = (origins.get(key[:length]) for length in range(len(key), -1, -1))
    place = next(filter(None, places), None)
    return f"{place}: {message}" if place else message


def located(error: ConfigError, origins: Origins) -> ConfigError:
    """Returns the error with its key's file and line before the message, if it has a key."""
    if not error.key:
        return error
    return ConfigError(locate(origins, tuple(error.key.split(".")), str(error)))


def suggestion(word: str, choices: Iterable[str]) -> str | None:
    """Returns the choice that is closest to `word`, or None if none is close."""
    closest = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return closest[0] if closest else None


def section_of(model: type[BaseModel], name: Any) -> type[BaseModel] | None:
    """Returns the class of the field `name` if it is a section or holds sections, and otherwise None."""
    annotation = model.model_fields[name].annotation
    for option in (annotation, *typing.get_args(annotation)):
        if isinstance(option, type) and issubclass(option, BaseModel):
            return option
    return None


def keys_of(model: type[BaseModel], prefix: Key = ()) -> Iterator[Key]:
    """Yields every key of a section and of the sections in it, except those under `policies`."""
    for name in model.model_fields:
        yield (*prefix, name)
        section = section_of(model, name)
        if section and name != "policies":
            yield from keys_of(section, (*prefix, name))


def _unknown_key_message(key: Key, known: list[Key]) -> str:
    """Says that `key` is not a setting, with the best guess at what was meant."""
    parent, name = key[:-1], str(key[-1])
    if parent[:-1] == _AGENTS:
        known = [(*parent, other[-1]) for other in known if other[:-1] == _AGENTS]
    message = f"{dotted(key)} is not a setting"
    if "." in name and (*parent, *name.split(".")) in known:
        nested = name.replace(".", ": {") + ": ..." + "}" * name.count(".")
        return f"{message}; in a file, nest it: {nested}"
    elsewhere = [other for other in known if other[-1] == name]
    if len(elsewhere) == 1:
        return f"{message}; did you mean {dotted(elsewhere[0])}?"
    siblings = [other[-1] for other in known if other[:-1] == parent]
    if close := suggestion(name, siblings):
        return f"{message}; did you mean {dotted((*parent, close))}?"
    return f"{message}; the settings here are {', '.join(siblings)}"


def _key_at_fault(finding: Mapping[str, Any], model: type[BaseModel], prefix: Key, origins: Origins) -> Key:
    """Returns the setting that one of pydantic's findings is about.

    Pydantic's location goes on past a setting's name, with a list index or a branch of a union.
    """
    key = prefix
    section: type[BaseModel] | None = model
    for part in finding["loc"]:
        if section is None:
            break
        if isinstance(part, int) and finding["type"] != "invalid_key":  # an index in a list of sections
            continue
        if key == _AGENTS:
            key = (*key, part)
            continue
        if issubclass(section, Schedule) and (*key, part) not in origins:
            # The user did not write this key, as when a plain number was expanded into a schedule.
            return (*key, part) if finding["type"] == "missing" else key
        key = (*key, part)
        section = section_of(section, part) if part in section.model_fields else None
    return key


def _broken_rule(finding: Mapping[str, Any]) -> str:
    """Returns what the value should be, in words that can follow its key."""
    message: str = finding["msg"].removeprefix("Value error, ").removeprefix("Input ")
    wording = _WORDING.get(finding["type"], message)
    return wording[0].lower() + wording[1:]


def _bad_value_message(key: Key, rules: list[str], value: Any) -> str:
    """Says what the setting should be. A union has a rule for each of its branches."""
    rule = " or ".join(dict.fromkeys(rules)).replace(" or should be ", " or ")
    message = f"{dotted(key) or 'the config'} {rule}"
    if isinstance(value, dict) or key == ("env", "curriculum"):
        return message
    shown = "null" if value is None else repr(value)
    return f"{message}, not {shown:.60}"


def explain(
    error: ValidationError, model: type[BaseModel], prefix: Key, known: list[Key], origins: Origins
) -> ConfigError:
    """Returns a `ConfigError` with a line for each setting that pydantic refused.

    Args:
        error: What pydantic raised.
        model: The class that was validating.
        prefix: The key of the section that it was validating.
        known: Every key that a suggestion may name.
        origins: The file and line of each key that the user gave.
    """
    messages: dict[Key, str] = {}
    rules: dict[Key, list[str]] = {}
    values: dict[Key, Any] = {}
    # A misspelt key also makes the right one missing. It is the cause, so unknown keys come first.
    for finding in sorted(error.errors(), key=lambda finding: finding["type"] != "extra_forbidden"):
        key = _key_at_fault(finding, model, prefix, origins)
        if finding["type"] in ("extra_forbidden", "invalid_key"):
            messages[key] = _unknown_key_message(key, known)
        elif finding["type"] == "missing":
            if not any(other[:-1] == key[:-1] for other in messages):
                messages[key] = f"{dotted(key)} is required"
        else:
            rules.setdefault(key, []).append(_broken_rule(finding))
            values.setdefault(key, finding["input"])
    for key, value in values.items():
        messages[key] = _bad_value_message(key, rules[key], value)
    lines = [locate(origins, key, message) for key, message in messages.items()]
    return ConfigError("\n".join(lines[:_MOST_LINES]))
