"""Makes the JSON Schema and the manual's tables from the settings' declarations and descriptions."""

import ast
import functools
import inspect
import itertools
import json
import textwrap
import typing
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from pydantic import BaseModel, TypeAdapter
from pydantic.fields import FieldInfo

from repertory.core import registry
from repertory.core.algorithms import lookup
from repertory.core.config.error_messages import section_of
from repertory.core.settings.config import ENTRY_KEYS, Config, PolicyEntry
from repertory.core.settings.env import Wrapper
from repertory.core.settings.external import ExternalAgent
from repertory.core.settings.policy import PolicySettings
from repertory.core.settings.replay import HindsightSettings
from repertory.core.settings.schedule import Schedule

# A number such as 100_000, which is text to an editor's YAML parser.
_NUMERAL = {"type": "string", "pattern": r"^[-+]?[0-9][0-9_.]*([eE][-+]?[0-9]+)?$"}
_REFERENCE = {"type": "string", "pattern": r"^[\w.]+:[\w.]+$"}
# Pydantic's names for the bounds of a number, and JSON Schema's.
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


@functools.cache
def _docstrings(model: type) -> dict[str, str]:
    """Returns the string under each field that the class itself declares, on one line.

    Pydantic could read these when it builds a class, but parsing the source would slow every start.
    """
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(model))).body
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(field.target): " ".join(str(after.value.value).split())
        for field, after in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign)
        and isinstance(after, ast.Expr)
        and isinstance(after.value, ast.Constant)
    }


def _description(model: type[BaseModel], name: str) -> str:
    """Returns a setting's description, from the nearest class in the hierarchy that gives one."""
    for owner in model.__mro__:
        if issubclass(owner, BaseModel) and owner is not BaseModel and name in _docstrings(owner):
            return _docstrings(owner)[name]
    return ""


def _default(model: type[BaseModel], name: str) -> Any:
    field = model.model_fields[name]
    return None if field.is_required() else field.get_default(call_default_factory=True)


def _as_people_write(schema: Any) -> Any:
    """Widens pydantic's schema to what the loader takes: a numeral for a number, and one name for a list."""
    if isinstance(schema, list):
        return [_as_people_write(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {_BOUNDS.get(key, key): _as_people_write(value) for key, value in schema.items()}
    if schema.get("type") in ("integer", "number"):
        return {"anyOf": [schema, _NUMERAL]}
    if schema.get("type") == "array" and schema["items"].get("type") == "string":
        return {"anyOf": [schema, {"type": "string"}]}
    return schema


def _value_schema(field: FieldInfo) -> dict[str, Any]:
    """Returns the schema of a setting that is not a section."""
    annotation: Any = Annotated[(field.annotation, *field.metadata)] if field.metadata else field.annotation
    form: dict[str, Any] = _as_people_write(TypeAdapter(annotation).json_schema())
    return form


def _section_schema(field: FieldInfo, section: type[BaseModel]) -> dict[str, Any]:
    """Returns the schema of a section or a list of sections, with any short form that the section has."""
    form = _object(section)
    if issubclass(section, Schedule):
        form = {"anyOf": [form, {"type": "number"}, _NUMERAL, _REFERENCE]}
    elif section is HindsightSettings:
        form = {"anyOf": [form, {"type": "boolean"}]}
    elif section is Wrapper:
        form = {"anyOf": [form, {"type": "string"}]}
    elif section is ExternalAgent:
        names = {"type": "array", "items": {"type": "string"}}
        form = {"anyOf": [{"type": "object", "additionalProperties": form}, names]}
    return {"type": "array", "items": form} if typing.get_origin(field.annotation) is list else form


def _property(model: type[BaseModel], name: str) -> dict[str, Any]:
    """Returns the schema of one setting, with its description and its default."""
    field = model.model_fields[name]
    section = section_of(model, name)
    form = _value_schema(field) if section is None else _section_schema(field, section)
    described = {"description": _description(model, name), **form}
    default = _default(model, name)
    if default not in (None, {}):
        described["default"] = default
    return described


def _object(model: type[BaseModel], names: Sequence[str] = ()) -> dict[str, Any]:
    """Returns the schema of a section with those of its keys, or by default with all of them."""
    properties = {name: _property(model, name) for name in names or model.model_fields}
    return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}


def _policy_schema() -> dict[str, Any]:
    """Returns the schema of `policy`, whose keys are those of the algorithm that it names."""
    names = list(registry.ALGORITHMS)
    algorithm = {
        "description": _description(PolicySettings, "algorithm"),
        "anyOf": [{"enum": names}, {"type": "string"}],
    }
    rules = [
        {"if": {"properties": {"algorithm": {"const": name}}}, "then": {"$ref": f"#/$defs/{name}"}}
        for name in names
    ]
    return {
        "description": _description(Config, "policy"),
        "type": "object",
        "required": ["algorithm"],
        "properties": {"algorithm": algorithm},
        "allOf": rules,
    }


def _policies_schema(algorithms: dict[str, Any]) -> dict[str, Any]:
    """Returns the schema of `policies`, whose entries may have the keys of any of the `algorithms`."""
    properties = {}
    for name, algorithm in algorithms.items():
        for key in algorithm["properties"]:
            properties[key] = {"$ref": f"#/$defs/{name}/properties/{key}"}
    properties |= _object(PolicyEntry, ENTRY_KEYS)["properties"]
    properties["replay"] = {"$ref": "#/properties/replay"}
    return {
        "description": _description(Config, "policies"),
        "type": ["object", "null"],
        "additionalProperties": {"type": ["object", "null"], "properties": properties},
    }


def schema() -> dict[str, Any]:
    """Returns the JSON Schema of a config file, for editors."""
    algorithms = {name: _object(lookup.find(name).Settings) for name in registry.ALGORITHMS}
    config = _object(Config, [name for name in Config.model_fields if name not in ("policy", "policies")])
    config["properties"]["policy"] = _policy_schema()
    config["properties"]["policies"] = _policies_schema(algorithms)
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "Repertory config"}
    required = {"required": ["policy"], "anyOf": [{"required": ["env"]}, {"required": ["data"]}]}
    return header | config | {"type": "object", **required, "$defs": algorithms}


def _default_cell(model: type[BaseModel], name: str) -> str:
    default = _default(model, name)
    if default in (None, {}, []):
        return ""
    text = json.dumps(default).strip('"')
    return f"`{text}`"


def _rows(model: type[BaseModel], names: list[str], *, nested: bool, prefix: str = "") -> Iterator[str]:
    for name in names:
        yield f"| `{prefix}{name}` | {_default_cell(model, name)} | {_description(model, name)} |"
        section = section_of(model, name)
        if section and nested and section is not Schedule:
            inner = f"{prefix}{name}.{'<agent>.' if section is ExternalAgent else ''}"
            yield from _rows(section, list(section.model_fields), nested=True, prefix=inner)


def table(model: type[BaseModel], names: list[str] | None = None, *, nested: bool = True) -> str:
    """Returns a Markdown table of those keys of a section, or by default of all of them.

    If `nested`, the keys of the sections inside it have rows too.
    """
    rows = _rows(model, names or list(model.model_fields), nested=nested)
    return "\n".join(["| key | default | meaning |", "|---|---|---|", *rows])


def algorithm_table(name: str) -> str:
    """Returns the table of an algorithm's own keys, and of the shared ones whose default it changes."""
    model = lookup.find(name).Settings
    shared = PolicySettings.model_fields
    names = [
        key
        for key in model.model_fields
        if key not in shared or _default(model, key) != _default(PolicySettings, key)
    ]
    return table(model, names)
