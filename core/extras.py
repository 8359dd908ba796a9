"""Packages that only some runs need."""

import importlib
from typing import Any

from core.errors import UsageError


def missing(what: str, extra: str) -> str:
    return f'{what} needs the `{extra}` extra. In Repertory\'s folder, run: pip install ".[{extra}]"'


def require(module: str, what: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise UsageError(missing(what, extra)) from None
