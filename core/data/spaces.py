"""Gymnasium spaces as plain data, which a checkpoint can hold and every process can compare."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from repertory.core.data.columns import Array, Columns, Field, Fields, allocate
from repertory.core.errors import ConfigError
from repertory.native.steps.stepper import Writer

if TYPE_CHECKING:
    import gymnasium

MASK = "action_mask"  # the key of a mask, in an observation or in `info`


class Leaf(NamedTuple):
    """A part of a space that is not a Tuple or a Dict. Its values are stored in one column.

    Attributes:
        name: The name of its column, such as `observation['camera'][0]`.
        path: The keys that lead to it from the whole space, such as `("camera", 0)`.
        space: Its own space.
    """

    name: str
    path: tuple[str | int, ...]
    space: "Space"


@dataclass(frozen=True)
class Space:
    """A Gymnasium space as plain, immutable data.

    A Tuple or a Dict has only `parts`. Any other space is a *leaf*, and has the other attributes instead.

    Attributes:
        kind: The name of Gymnasium's class.
        dtype: The name of a leaf's NumPy dtype.
        shape: The shape of one of a leaf's values.
        low: The least value of each entry, flattened. It has just one value if all are the same.
        high: The greatest value of each entry, in the same form. Both bounds are inclusive.
        parts: The key and the space of each part. A Tuple's keys are 0, 1 and so on.
    """

    kind: Literal["Box", "Discrete", "MultiDiscrete", "MultiBinary", "Tuple", "Dict"]
    dtype: str = ""
    shape: tuple[int, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    parts: tuple[tuple[str | int, "Space"], ...] = ()

    @classmethod
    def of(cls, space: Any, name: str) -> "Space":
        """Converts a Gymnasium space.

        Args:
            space: The Gymnasium space.
            name: What to call the space in an error.

        Raises:
            ConfigError: The space is empty, or of a kind that Repertory cannot serve.
        """
        from gymnasium import spaces

        def leaf(kind: Any, low: Any, high: Any) -> Space:
            if 0 in space.shape:
                raise ConfigError(f"{name} is {space}, which is empty", "env")
            shape = tuple(map(int, space.shape))
            return cls(kind, str(space.dtype), shape, _flat_bound(low), _flat_bound(high))

        def tree(kind: Any, parts: Mapping[Any, Any]) -> Space:
            if not parts:
                raise ConfigError(f"{name} is an empty {kind}", "env")
            converted = tuple((key, cls.of(part, f"{name}[{key!r}]")) for key, part in parts.items())
            return cls(kind, parts=converted)

        match space:
            case spaces.Box():
                return leaf("Box", space.low, space.high)
            case spaces.Discrete():
                return leaf("Discrete", space.start, int(space.start) + int(space.n) - 1)
            case spaces.MultiDiscrete():
                return leaf("MultiDiscrete", space.start, space.start + (space.nvec - 1))
            case spaces.MultiBinary():
                return leaf("MultiBinary", 0, 1)
            case spaces.Tuple():
                return tree("Tuple", dict(enumerate(space.spaces)))
            case spaces.Dict():
                return tree("Dict", space.spaces)
        if type(space).__module__.startswith("gym."):
            raise ConfigError(
                f"{name} space comes from the old `gym` package; declare it with gymnasium.spaces, or"
                " convert the environment with Shimmy",
                "env",
            )
        raise ConfigError(
            f"{name} is a {type(space).__name__} space, which Repertory cannot serve; wrap the environment"
            " to use Box, Discrete, MultiDiscrete, MultiBinary, Tuple or Dict",
            "env",
        )

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Space":
        """Builds a space again from its JSON form.

        Args:
            data: What `dataclasses.asdict` made of a space.
        """
        parts = tuple((key, cls.from_json(part)) for key, part in data["parts"])
        return cls(
            kind=data["kind"],
            dtype=data["dtype"],
            shape=tuple(data["shape"]),
            low=tuple(data["low"]),
            high=tuple(data["high"]),
            parts=parts,
        )

    def to_gymnasium(self) -> "gymnasium.Space[Any]":
        """Returns the Gymnasium space that this one describes."""
        from gymnasium import spaces

        if self.kind == "Tuple":
            return spaces.Tuple([part.to_gymnasium() for _, part in self.parts])
        if self.kind == "Dict":
            return spaces.Dict([(key, part.to_gymnasium()) for key, part in self.parts])  # type: ignore[misc]
        low, high = self.bounds
        dtype = np.dtype(self.dtype).type
        if self.kind == "Discrete":
            return spaces.Discrete(self.choices, start=int(low))
        if self.kind == "MultiDiscrete":
            return spaces.MultiDiscrete(high - low + 1, dtype, start=low)
        if self.kind == "MultiBinary":
            return spaces.MultiBinary(self.shape[0] if len(self.shape) == 1 else self.shape)
        return spaces.Box(low, high, dtype=dtype)

    def __str__(self) -> str:
        if self.parts:
            parts = ", ".join(f"{key}: {part}" for key, part in self.parts)
            return f"{self.kind}({parts})"
        if self.kind == "Discrete":
            start = f", start={self.low[0]}" if self.low[0] else ""
            return f"Discrete({self.choices}{start})"
        shape = "x".join(map(str, self.shape))
        return f"{self.kind}({shape} {self.dtype})"

    @property
    def size(self) -> int:
        """The number of entries in one of a leaf's values."""
        return math.prod(self.shape)

    @property
    def categorical(self) -> bool:
        """Whether the values name categories, as those of a Discrete and a MultiDiscrete do."""
        return self.kind in ("Discrete", "MultiDiscrete")

    @property
    def choices(self) -> int:
        """The number of values that a Discrete space has."""
        return int(self.high[0] - self.low[0]) + 1

    @property
    def counts(self) -> Array:
        """The number of values that each entry of a leaf of integers can take, as int64 of shape `[size]`."""
        low, high = (bound.ravel().astype(np.int64) for bound in self.bounds)
        return high - low + 1

    @functools.cached_property
    def groups(self) -> tuple[int, ...]:
        """The size of each choice group of an action space. A Box has none."""
        if self.parts:
            return tuple(itertools.chain.from_iterable(part.groups for _, part in self.parts))
        return () if self.kind == "Box" else tuple(self.counts.tolist())

    @property
    def mask(self) -> "Space | None":
        """The part of an observation space that says which actions are allowed, or None if it has none."""
        return dict(self.parts).get(MASK)

    @property
    def unmasked(self) -> "Space":
        """The observation space without its mask, unless the mask is all that it has."""
        others = tuple((key, part) for key, part in self.parts if key != MASK)
        return dataclasses.replace(self, parts=others) if others else self

    @functools.cached_property
    def bounds(self) -> tuple[Array, Array]:
        """A leaf's least and greatest values, as arrays of its own shape and dtype."""
        low = np.resize(np.array(self.low, self.dtype), self.shape)
        high = np.resize(np.array(self.high, self.dtype), self.shape)
        return low, high

    def leaves(self, name: str = "observation", path: tuple[str | int, ...] = ()) -> list[Leaf]:
        """Lists the leaves of the space, depth first.

        Args:
            name: The name of the whole space, with which each leaf's name starts.
            path: The keys with which each leaf's path starts.
        """
        if not self.parts:
            return [Leaf(name, path, self)]
        leaves = []
        for key, part in self.parts:
            leaves += part.leaves(f"{name}[{key!r}]", (*path, key))
        return leaves

    def fields(self, name: str = "observation") -> Fields:
        """Returns the dtype and shape of each leaf's column, by the column's name.

        Args:
            name: The name of the whole space, with which each column's name starts.
        """
        return {leaf.name: Field(leaf.space.dtype, leaf.space.shape) for leaf in self.leaves(name)}

    def blank(self, rows: int, name: str = "observation") -> Columns:
        """Allocates columns that a network can take before any observation is written to them.

        They hold the value within bounds that is nearest to zero, and for a category its least value.

        Args:
            rows: The number of rows in each column.
            name: The name of the whole space, with which each column's name starts.
        """
        columns = allocate(self.fields(name), rows)
        for leaf in self.leaves(name):
            low, high = leaf.space.bounds
            if leaf.space.categorical:
                columns[leaf.name][:] = low
            elif (low > 0).any() or (high < 0).any():
                columns[leaf.name][:] = np.clip(np.zeros_like(low), low, high)
        return columns

    def tree(self, column: Callable[[str], Any], name: str = "observation") -> Any:
        """Arranges columns in the space's own structure of dicts and tuples.

        Args:
            column: A function from a column's name to the value to put in that leaf's place.
            name: The name of the whole space, with which each column's name starts.
        """
        if not self.parts:
            return column(name)
        parts = {key: part.tree(column, f"{name}[{key!r}]") for key, part in self.parts}
        return parts if self.kind == "Dict" else tuple(parts.values())

    def writers(self, columns: Columns, *, batched: bool = False) -> list[Writer]:
        """Makes a writer for each leaf, which checks that leaf of an observation and copies it to its column.

        Args:
            columns: The columns to write to, as `blank` gives them.
            batched: Whether each write brings a batch for all rows. The writers then see a whole column as
                their row 0.
        """
        writers = []
        for name, path, space in self.leaves():
            column = columns[name][None] if batched else columns[name]
            if space.categorical:
                low, high = (np.resize(bound, column[0].size).astype(np.int64) for bound in space.bounds)
                writers.append(Writer(name, path, column, low=low, high=high + 1))
            else:
                writers.append(Writer(name, path, column))
        return writers


def _flat_bound(bound: Any) -> tuple[float, ...]:
    """Flattens a bound, to just one value if all its entries are the same."""
    values = np.ravel(bound)
    if (values == values[0]).all():
        values = values[:1]
    return tuple(values.tolist())
