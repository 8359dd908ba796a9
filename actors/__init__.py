"""The running system: the actors of a run, what supervises them, and the commands.

This folder is the package `repertory.actors`. The files at its top, without its subfolders, are also
installed as the package `actors`, which forwards the first release's names to `repertory`.
"""

import importlib
from typing import TYPE_CHECKING

import repertory

__all__ = [
    "CheckpointError", "ConfigError", "Result", "Run", "RunError",
    "load_policy", "log", "log_scalar", "register", "train",
]  # fmt: skip

if TYPE_CHECKING:
    from repertory import (
        CheckpointError,
        ConfigError,
        Result,
        Run,
        RunError,
        load_policy,
        log,
        log_scalar,
        register,
        train,
    )
else:

    def __getattr__(name: str) -> object:
        if name in ("evaluate", "export", "report"):  # Each is a command's module, which can also be called.
            return importlib.import_module(f"{__name__}.{name}")
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(repertory, name)
