"""Any action space as a policy sees it: some groups of choices, then some real numbers."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from repertory.core.data.columns import Array, Columns, Field, Limits
from repertory.core.data.spaces import Space
from repertory.native import FORBIDDEN
from repertory.native.steps.actions import new_leaf, scale, take_leaf

_UNBOUNDED = 1e30  # A bound this large stands for no bound, as the largest float32 often does.
_NATIVE_DTYPES = tuple(map(np.dtype, ("float32", "int64", "float64")))


class ActionLayout:
    """Describes an action space as flat rows of numbers, and converts actions to and from them.

    With it, an algorithm handles every action space in one way. A space is made of *choice groups*, from
    each of which the policy picks one choice, and of *reals*. A Discrete is one choice group, each entry
    of a MultiDiscrete or a MultiBinary is one, and each entry of a Box is a real.

    A *chosen* action is one row: an index from 0 for each choice group, then the reals. A network's
    *outputs* are one row too: a logit or Q-value for each choice, group after group, then the reals.

    Args:
        space: The action space.

    Attributes:
        space: The action space.
        sizes: The number of choices in each choice group, as int64 of shape `[groups]`.
        starts: Where each choice group starts among the logits, as int64 of shape `[groups]`.
        groups: The number of choice groups.
        logits: The number of choices in all choice groups together.
        reals: The number of reals.
        field: The dtype and shape of a chosen action. It is int64 if there are no reals, and float32
            otherwise. Its shape is `()` for a Discrete, and `(groups + reals,)` for any other space.
        spans: The slice of a chosen action that each leaf of the space takes, by the leaf's name.
        bounded: Whether every real has both a lower and an upper bound.
        scalable: Whether at least one real has both, so that `scaled` has something to scale.
    """

    def __init__(self, space: Space) -> None:
        self.space = space
        leaves = space.leaves("action")
        choices = [leaf for leaf in leaves if leaf.space.kind != "Box"]
        self._boxes = [leaf for leaf in leaves if leaf.space.kind == "Box"]
        self._leaves = choices + self._boxes  # in the order of a chosen action

        self.spans: dict[str, slice] = {}
        start = 0
        for leaf in self._leaves:
            self.spans[leaf.name] = slice(start, start + leaf.space.size)
            start += leaf.space.size

        self.sizes = np.array(space.groups, np.int64)
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.groups = len(self.sizes)
        self.logits = int(self.sizes.sum())
        self.reals = sum(leaf.space.size for leaf in self._boxes)
        shape = () if space.kind == "Discrete" else (self.groups + self.reals,)
        self.field = Field("float32" if self.reals else "int64", shape)

        low, high = self._real_bounds = self._bounds_of_reals()
        finite = np.isfinite(low) & np.isfinite(high) & (np.maximum(-low, high) < _UNBOUNDED)
        self.bounded = bool(finite.all())
        self.scalable = bool(finite.any())
        # With a middle of 0 and a half-width of 1, `scaled` leaves choices and unbounded reals as they are.
        low = np.where(finite, low, -1)
        high = np.where(finite, high, 1)
        self._middle = np.append(np.zeros(self.groups), (high + low) / 2)
        self._half_width = np.append(np.ones(self.groups), (high - low) / 2)

    def _bounds_of_reals(self) -> tuple[Array, Array]:
        """Returns the lower and the upper bounds, each as float64 of shape [reals]."""
        low = high = np.zeros(0)
        for leaf in self._boxes:
            leaf_low, leaf_high = leaf.space.bounds
            low = np.append(low, leaf_low)
            high = np.append(high, leaf_high)
        return low, high

    @property
    def integral(self) -> bool:
        """Whether some Box holds integers, which are neither choices nor real numbers."""
        return any(not leaf.space.dtype.startswith("float") for leaf in self._boxes)

    @property
    def limits(self) -> Limits:
        """The least and the greatest chosen action, under the key `action`. The reals are unlimited."""
        low = np.append(np.zeros(self.groups), np.full(self.reals, -np.inf))
        high = np.append(self.sizes - 1, np.full(self.reals, np.inf))
        return {"action": (low.reshape(self.field.shape), high.reshape(self.field.shape))}

    def split(self, chosen: Array) -> tuple[Array, Array]:
        """Separates the choices from the reals.

        Args:
            chosen: Chosen actions, a row each.

        Returns:
            The choices, as int64 of shape `[rows * groups]`, and the reals, of shape `[rows, reals]`.
        """
        if not self.reals:
            return chosen.reshape(-1), np.zeros((len(chosen), 0), np.float32)
        choices = chosen[:, : self.groups].astype(np.int64).ravel()
        reals = np.ascontiguousarray(chosen[:, self.groups :])
        return choices, reals

    def masked(self, outputs: Array, mask: Array) -> Array:
        """Applies action masks to a network's outputs.

        Args:
            outputs: Rows that start with a logit or Q-value for each choice.
            mask: For each row, a flag for each choice, which is 0 if the choice is not allowed.

        Returns:
            A copy of `outputs`, with `repertory.native.FORBIDDEN` for each choice that is not allowed.
        """
        result = outputs.copy()
        result[:, : self.logits][mask.reshape(len(mask), -1) == 0] = FORBIDDEN
        return result

    def forbidden(self, chosen: Array, mask: Array) -> Array:
        """Finds the actions that break their masks.

        A choice group in which the mask allows nothing is not counted.

        Args:
            chosen: Chosen actions, a row each.
            mask: For each row, a flag for each choice, which is 0 if the choice is not allowed.

        Returns:
            A bool array of shape `[rows]`, true where the action makes a choice that is not allowed.
        """
        allowed = mask.reshape(len(mask), -1) != 0
        choices = chosen.reshape(len(chosen), -1)[:, : self.groups].astype(np.int64)
        choice_allowed = np.take_along_axis(allowed, self.starts + choices, 1)
        any_allowed = np.logical_or.reduceat(allowed, self.starts, axis=1)
        return np.asarray((any_allowed & ~choice_allowed).any(1))

    def best(self, outputs: Array) -> Array:
        """Chooses greedily from a network's outputs.

        Args:
            outputs: The outputs, of shape `[rows, logits + reals]`.

        Returns:
            Chosen actions, with the largest choice of each choice group, and the reals as they are.
        """
        if self.space.kind == "Discrete":
            return np.asarray(outputs.argmax(1))
        groups = zip(self.starts, self.sizes, strict=True)
        choices = [outputs[:, start : start + size].argmax(1)[:, None] for start, size in groups]
        reals = outputs[:, self.logits :]
        return np.concatenate([*choices, reals], axis=1).astype(self.field.dtype)

    def scaled(self, chosen: Array) -> Array:
        """Maps each bounded real from [-1, 1] to its bounds.

        Args:
            chosen: Chosen actions, a row each.

        Returns:
            A new float64 array, in which the choices and the unbounded reals keep their values.
        """
        result: Array = self._middle + self._half_width * chosen
        return result

    def unscaled(self, scaled: Array) -> Array:
        """Maps each bounded real from its bounds to [-1, 1]. It is the inverse of `scaled`.

        Args:
            scaled: Chosen actions whose reals lie within their bounds, a row each.
        """
        result: Array = (scaled - self._middle) / np.where(self._half_width, self._half_width, 1)
        return result

    def clipped(self, chosen: Array) -> Array:
        """Limits each real to its bounds, as is done for the environment.

        Args:
            chosen: Chosen actions, a row each, after any scaling.
        """
        if not self.reals:
            return chosen
        return np.concatenate(
            [chosen[:, : self.groups], chosen[:, self.groups :].clip(*self._real_bounds)], 1
        )

    def scaler(self, out: Array) -> Callable[[Array], None]:
        """Returns a native function that writes `scaled` of its argument, which is `as_rows`, to `out`."""
        return functools.partial(scale, self._middle, self._half_width, out)

    def chosen(self, action: Any) -> Array:
        """Converts one action from the environment's form to a chosen action. It is the inverse of `each`.

        Args:
            action: An action as the environment takes it. A real may lie outside its bounds.

        Returns:
            The chosen action, of shape `field.shape`.

        Raises:
            ValueError: The action is not one of this space.
        """
        parts = []
        for _, path, leaf in self._leaves:
            value = np.ravel(functools.reduce(operator.getitem, path, action))
            low, high = leaf.bounds
            is_box = leaf.kind == "Box"
            dtype_kinds = "biuf" if is_box else "biu"
            fits = value.size == leaf.size and value.dtype.kind in dtype_kinds
            if fits and is_box:
                fits = bool(np.isfinite(value).all())
            elif fits:
                fits = bool(((low.ravel() <= value) & (value <= high.ravel())).all())
            if not fits:
                raise ValueError(f"{action!r} is not an action of {self.space}")
            parts.append(value if is_box else value - low.ravel())
        return np.concatenate(parts).reshape(self.field.shape)

    def random(self, rows: int, mask: Array | None, rng: np.random.Generator) -> Array:
        """Draws actions uniformly from those that are allowed.

        Args:
            rows: How many actions to draw.
            mask: For each row, a flag for each choice. None allows every choice.
            rng: The generator to draw from.

        Returns:
            Chosen actions. Each real lies between its bounds, or between -1 and 1 if it is unbounded.
        """
        outputs = rng.random((rows, self.logits + self.reals), np.float32)
        outputs[:, self.logits :] = 2 * outputs[:, self.logits :] - 1
        if mask is not None:
            outputs = self.masked(outputs, mask)
        chosen = self.best(outputs)
        return self.scaled(chosen) if self.reals else chosen

    def batched(self, chosen: Array) -> Any:
        """Converts chosen actions to the batch that a vector environment takes.

        Args:
            chosen: Chosen actions, a row each.

        Returns:
            New arrays, in the space's structure of dicts and tuples. The reals are clipped to their bounds.
        """
        return self.space.tree(self._by_leaf(chosen).__getitem__, "action")

    def each(self, chosen: Array) -> Any:
        """Converts chosen actions to the actions that single environments take.

        Args:
            chosen: Chosen actions, a row each.

        Returns:
            A list or an array with one action for each row. The reals are clipped to their bounds.
            Discrete actions are Python ints, with which environments step fastest.
        """
        if self.space.kind == "Discrete":
            start = self.space.low[0]
            if start:
                chosen = chosen + int(start)
            return chosen.tolist()
        by_leaf = self._by_leaf(chosen)
        if not self.space.parts:
            return by_leaf["action"]
        actions = []
        for values in zip(*by_leaf.values(), strict=True):
            row = dict(zip(by_leaf, values, strict=True))
            actions.append(self.space.tree(row.__getitem__, "action"))
        return actions

    def _by_leaf(self, chosen: Array) -> dict[str, Array]:
        """Splits chosen actions into a new array for each leaf, in that leaf's shape, dtype and range."""
        rows = self.as_rows(chosen, len(chosen))
        return {name: take(rows) for name, take in self._takers.items()}

    @functools.cached_property
    def _takers(self) -> dict[str, Callable[[Array], Array]]:
        pairs = zip(self._leaves, self._takings, strict=True)
        return {
            name: functools.partial(new_leaf, *arguments, leaf.shape, np.dtype(leaf.dtype))
            for (name, _, leaf), arguments in pairs
        }

    @property
    def quick_each(self) -> Callable[[Array], Any]:
        """The quickest function that does what `each` does, for actions that are as `act` makes them."""
        if self.space.kind == "Discrete" and not self.space.low[0]:
            return np.ndarray.tolist
        return self.each if self.space.parts or self.space.kind == "Discrete" else self._takers["action"]

    @staticmethod
    def as_rows(chosen: Array, rows: int) -> Array:
        """Returns so many chosen actions in a form that the native functions take."""
        dtype = chosen.dtype if chosen.dtype in _NATIVE_DTYPES else np.float64
        return np.ascontiguousarray(chosen, dtype).reshape(rows, -1)

    def writers(self, out: Columns) -> list[Callable[[Array], object]]:
        """Returns functions that together write `batched` of their argument, which is `as_rows`, to `out`.

        Args:
            out: A column for each leaf.
        """
        pairs = zip(self._leaves, self._takings, strict=True)
        return [functools.partial(take_leaf, *arguments, out[leaf.name]) for leaf, arguments in pairs]

    @functools.cached_property
    def _takings(self) -> list[tuple[int, Array, Array | None]]:
        """For each leaf, the first arguments of `take_leaf`."""
        takings: list[tuple[int, Array, Array | None]] = []
        for name, _, leaf in self._leaves:
            first = self.spans[name].start
            if leaf.kind == "Box":
                low, high = (bound.ravel().astype(np.float64) for bound in leaf.bounds)
                takings.append((first, low, high))
            else:
                takings.append((first, leaf.bounds[0].ravel().astype(np.int64), None))
        return takings
