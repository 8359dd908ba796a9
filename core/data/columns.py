"""Columns: named arrays with one row per step or lane. All bulk data has this form."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from repertory.core.errors import ConfigError

Array: TypeAlias = NDArray[Any]
Columns: TypeAlias = dict[str, Array]
Data: TypeAlias = dict[str, Any]  # columns in the backend's own form, on its device

CACHE_LINE = 64  # bytes


class Field(NamedTuple):
    """Declares a column, as in `self.choice = {"action": self.actions.field, "log_prob": Field("float32")}`.

    Attributes:
        dtype: The name of its NumPy dtype.
        shape: The shape of one row.
        role: What it holds. A `BatchSpec` goes by this, and never by a column's name. `observation` is
            anything that an agent is shown, which a closing row has too. `reward` is the reward, and
            `version` is for replay alone. Everything else that is stored with a step, such as its action, is
            `data`.
    """

    dtype: str
    shape: tuple[int, ...] = ()
    role: Literal["observation", "reward", "version", "data"] = "data"

    @property
    def nbytes(self) -> int:
        """The size of one row in bytes."""
        return np.dtype(self.dtype).itemsize * math.prod(self.shape)


Fields: TypeAlias = dict[str, Field]
Limits: TypeAlias = dict[str, tuple[Array, Array]]  # the least and greatest row of columns that index things


def merged(*parts: Fields) -> Fields:
    """Joins several sets of fields into one.

    Raises:
        ConfigError: Two fields have the same name, so one would silently replace the other.
    """
    fields: Fields = {}
    for part in parts:
        clash = next((name for name in part if name in fields), None)
        if clash:
            raise ConfigError(
                f"a column named {clash!r} is already in use; give another name to the one that your"
                " algorithm or policy.on_episode adds",
                "policy",
            )
        fields |= part
    return fields


def allocate(fields: Fields, rows: int) -> Columns:
    """Returns a column of zeros for each field."""
    return {name: np.zeros((rows, *field.shape), field.dtype) for name, field in fields.items()}


def aligned_zeros(size: int) -> Array:
    """Returns zeroed bytes that start on a cache line."""
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size]


def _padded_size(field: Field, rows: int) -> int:
    """Returns a column's size in bytes, rounded up to whole cache lines."""
    lines = (field.nbytes * rows + CACHE_LINE - 1) // CACHE_LINE
    return lines * CACHE_LINE


def nbytes(fields: Fields, rows: int) -> int:
    """Returns how many bytes of memory `view` needs for these columns."""
    return sum(_padded_size(field, rows) for field in fields.values())


def view(fields: Fields, rows: int, memory: NDArray[np.uint8]) -> Columns:
    """Lays columns over `memory`, without copying. Each starts on a cache line."""
    columns = {}
    start = 0
    for name, field in fields.items():
        raw = memory[start : start + field.nbytes * rows]
        columns[name] = raw.view(field.dtype).reshape(rows, *field.shape)
        start += _padded_size(field, rows)
    return columns


def first(columns: Mapping[str, Array], rows: int) -> Columns:
    """Returns a view of the first rows of each column."""
    return {name: column[:rows] for name, column in columns.items()}


def prefixed(prefix: str, arrays: Mapping[str, Array]) -> Columns:
    """Returns the same arrays, with a prefix before each name."""
    return {prefix + name: array for name, array in arrays.items()}


def unprefixed(prefix: str, arrays: Mapping[str, Array]) -> Columns:
    """Returns the arrays whose names have the prefix, named without it. It is the inverse of `prefixed`."""
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
