"""What a run knows of an environment that is outside it, which is only what `env.external` declares."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from repertory.core.data.policy_spaces import Spaces
from repertory.core.data.spaces import Space
from repertory.core.envs.adapters.game import SOLE_AGENT
from repertory.core.envs.env_info import EnvInfo
from repertory.core.envs.mask_detection import with_declared_mask
from repertory.core.errors import ConfigError
from repertory.core.settings.external import ExternalAgent, ExternalSettings

# For each type of space, the arguments that it needs, and those that it may have.
_ARGUMENTS = {
    "Box": ((), ("shape", "low", "high", "dtype")),
    "Discrete": (("n",), ("start",)),
    "MultiDiscrete": (("nvec",), ("start", "dtype")),
    "MultiBinary": (("n",), ()),
    "Tuple": (("spaces",), ()),
    "Dict": (("spaces",), ()),
}


def declared_info(settings: ExternalSettings) -> EnvInfo:
    """Returns the agents and the spaces that the settings declare."""
    agents = {name: _spaces(settings, name, own) for name, own in settings.agents.items()}
    if not agents:
        return EnvInfo({SOLE_AGENT: _spaces(settings, SOLE_AGENT, ExternalAgent())})
    return EnvInfo(agents, seats={name: name for name in agents}, state_size=settings.state_size)


def _spaces(settings: ExternalSettings, agent: str, own: ExternalAgent) -> Spaces:
    def space(name: str) -> Space:
        key = f"env.external.agents.{agent}.{name}" if getattr(own, name) else f"env.external.{name}"
        return Space.of(_built(getattr(own, name) or getattr(settings, name), key), key)

    declared = with_declared_mask(Spaces(space("observation_space"), space("action_space")))
    if not (settings.mask if own.mask is None else own.mask):
        return declared
    if not declared.action.groups:
        raise ConfigError(f"there is a mask, but {declared.action} has no choices", "env.external.mask")
    return declared if declared.mask else declared.with_flags()


def _built(description: Any, key: str) -> spaces.Space[Any]:
    """Builds the Gymnasium space that the setting `key` describes."""
    arguments = dict(description) if isinstance(description, dict) else {}
    kind = arguments.pop("type", None)
    if not (isinstance(kind, str) and kind in _ARGUMENTS):
        raise ConfigError(f"{key} should have a `type`, which is one of {', '.join(_ARGUMENTS)}", key)
    needed, optional = _ARGUMENTS[kind]
    if not set(needed) <= arguments.keys() <= {*needed, *optional}:
        given = ", ".join(map(str, arguments)) or "nothing"
        raise ConfigError(f"{key} is a {kind}, which takes {', '.join(needed + optional)}; not {given}", key)
    try:
        if kind == "Box":
            return _box(**arguments)
        if kind == "Tuple":
            parts = enumerate(arguments["spaces"])
            return spaces.Tuple([_built(part, f"{key}.spaces.{index}") for index, part in parts])
        if kind == "Dict":
            given = arguments["spaces"]
            pairs = sorted(given.items()) if isinstance(given, dict) else given  # as Gymnasium orders them
            return spaces.Dict([(str(name), _built(part, f"{key}.spaces.{name}")) for name, part in pairs])
        space: spaces.Space[Any] = getattr(spaces, kind)(**arguments)
    except ConfigError:
        raise
    except (AssertionError, MemoryError, OverflowError, TypeError, ValueError) as error:
        raise ConfigError(f"{key} is not a valid {kind}: {error}", key) from None
    return space


def _box(shape: Any = None, low: Any = None, high: Any = None, dtype: str = "float32") -> spaces.Box:
    """Builds a Box. A bound that is left out is the widest that the dtype has."""
    kind = np.dtype(dtype)
    widest: tuple[float, float] = (0, 1) if kind.kind == "b" else (-math.inf, math.inf)
    if kind.kind in "iu":
        widest = np.iinfo(kind).min, np.iinfo(kind).max
    bounds = [
        np.array(wide if given is None else given, kind)
        for given, wide in zip((low, high), widest, strict=True)
    ]
    if shape is None and not any(bound.ndim for bound in bounds):
        raise ValueError("it needs a shape, or bounds that are lists")
    shape = np.broadcast_shapes(*(bound.shape for bound in bounds)) if shape is None else shape
    low, high = (np.broadcast_to(bound, shape) for bound in bounds)
    return spaces.Box(low, high, dtype=kind.type)
