"""The algorithms, one file each. `base.Algorithm` is what they provide."""

from typing import Any

from core import references
from core.algorithms.base import Algorithm
from core.errors import ConfigError

NAMES = {
    name: f"core.algorithms.{name}:{name.upper()}" for name in ("dqn", "ppo", "appo", "impala", "a3c", "sac")
}


def find(reference: Any, key: str = "policy.algorithm") -> type[Algorithm]:
    """The class for a name, a `module:Class`, or the class itself."""
    if isinstance(reference, str) and ":" not in reference:
        if reference.lower() not in NAMES:
            raise ConfigError(f"{key} should be {', '.join(NAMES)} or module:Class, not {reference!r}", key)
        reference = NAMES[reference.lower()]
    found = references.resolve(reference, key)
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        raise ConfigError(f"{key} should name an algorithm, not {reference!r}", key)
    return found
