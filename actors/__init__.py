"""Repertory, a distributed reinforcement-learning runtime. docs/python.md says what is public."""

from typing import TYPE_CHECKING, Any

from actors._shadowing import require_own_packages

require_own_packages()

if TYPE_CHECKING:
    from actors._api import CheckpointError, ConfigError, Result, RunError, load_policy, train

__all__ = ["CheckpointError", "ConfigError", "Result", "RunError", "load_policy", "train"]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that `status` and `stop` start at once."""
    if name not in __all__:
        raise AttributeError(f"module 'actors' has no attribute {name!r}")
    from actors import _api

    return getattr(_api, name)
