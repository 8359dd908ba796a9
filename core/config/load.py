"""Loads a config from a file or a dict, applies overrides to it, and validates it."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repertory.core.config import nervex, raw_values, yaml_text
from repertory.core.config.error_messages import located
from repertory.core.config.former_defaults import unrecorded_settings
from repertory.core.config.validation import validate
from repertory.core.config.yaml_text import Origins
from repertory.core.errors import ConfigError
from repertory.core.settings.config import Config
from repertory.core.settings.scalars import scalar

SHIPPED = Path(__file__).resolve().parents[2] / "configs"


@dataclass(frozen=True)
class LoadedConfig:
    """A validated config, and where it came from.

    Attributes:
        config: The settings.
        origins: The file and line of each key, for errors that are found later, against the environment
            or the machine.
        name: The file's name without its suffix, or `run` for a dict.
        home: The config's folder. For a dict or a shipped config, it is the working directory.
        translation: For a nerveX config, a line for each of its keys that says how it was taken.
    """

    config: Config
    origins: Origins
    name: str
    home: Path = Path()
    translation: tuple[str, ...] = ()


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """Turns a command line's `key.path=value` arguments into values by dotted key."""
    overrides = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not key:
            raise ConfigError(f"{argument!r} should have the form key.path=value")
        if len(text) > yaml_text.MAX_BYTES:
            raise ConfigError(f"{key}: a value may hold at most {yaml_text.MAX_BYTES // 1024} KiB")
        if text.startswith(("[", "{", '"', "'")):
            overrides[key], _ = yaml_text.parse(text, key, lines=False)
        else:
            overrides[key] = scalar(text)
    return overrides


def parse_values(key: str, text: str) -> list[Any]:
    """Turns a command line's `a,b,c` into values for that key."""
    if re.search(r"""[][{"']""", text):  # With brackets or quotes, a comma may be inside a value.
        values: list[Any] = yaml_text.parse(f"[{text}]", key, lines=False)[0]
        return values
    return [scalar(value.strip()) for value in text.split(",") if value.strip()]


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    *,
    saved: bool = False,
) -> LoadedConfig:
    """Loads and validates a config, translating it first if it is nerveX's.

    Args:
        source: The path of a YAML file, the name of a shipped config, or a dict.
        overrides: Values by dotted key, which are laid over the config.
        saved: Whether a run saved the config, so that a key which it lacks keeps its former default.

    Raises:
        ConfigError: If the config cannot be read or is not valid.
    """
    origins: Origins = {}
    if isinstance(source, Mapping):
        data = raw_values.plain(source, key=(), origins=origins, place="")
        name = "run"
        home = Path.cwd()
    else:
        path = find_config(Path(source))
        data, origins = yaml_text.read(path, str(source))
        origins[()] = str(source)
        name = path.stem
        home = Path.cwd() if path.parent == SHIPPED else path.absolute().parent
        if not isinstance(data, dict):
            raise ConfigError(f"{source}: a config is a YAML mapping, with at least `env` and `policy`")
    try:
        translation: list[str] = []
        if nervex.recognises(data):
            data, translation = nervex.translate(data, origins)
        if saved:
            data = raw_values.merged(data, {"policy": unrecorded_settings(data)})
        raw_values.apply_overrides(data, overrides, origins)
        config = validate(data, origins, home)
    except ConfigError as error:
        raise located(error, origins) from None
    return LoadedConfig(config, origins, name, home, tuple(translation))


def find_config(path: Path) -> Path:
    """Returns `path` if it is a file, and otherwise the shipped config of that name."""
    if path.exists() and not path.is_dir():
        return path
    shipped = {file.name: file for file in sorted(SHIPPED.glob("*.yaml"))}
    if found := shipped.get(str(path)) or shipped.get(f"{path}.yaml"):
        return found
    if path.is_dir():
        raise ConfigError(f"{path} is a directory, not a config; to continue a run, use --resume")
    raise ConfigError(f"{path} is neither a file nor a shipped config ({', '.join(shipped)})")
