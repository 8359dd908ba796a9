"""Samplers, which choose the live steps that make a batch."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from repertory.core import user_code
from repertory.core.data.columns import Array, Columns
from repertory.core.replay.store import live_rows
from repertory.core.settings.replay import SAMPLERS, ReplaySettings
from repertory.native.steps.ring import Ring
from repertory.native.sumtree import SumTree

_FLOOR = 1e-6  # This is added to each priority, so that no step becomes unreachable.


class Sampler(Protocol):
    """Draws from the live steps of a table, which it knows by their rows in the ring."""

    def add(self, rows: Array) -> None:
        """Takes note of steps that have become live."""

    def remove(self, rows: Array) -> None:
        """Takes note of steps that are no longer live."""

    def draw(self, batch: int, batches: int, beta: float) -> tuple[Array, Array | None]:
        """Draws `batches` batches of `batch` steps each.

        Returns:
            Their rows, and their importance weights under the exponent `beta`, or `None` if those are all 1.
        """

    def prioritize(self, rows: Array, priorities: Array) -> None:
        """Takes the priorities that training gave these steps."""

    def state(self) -> Columns:
        """Returns a copy of what `restore` needs."""

    def restore(self, state: Mapping[str, Array]) -> None:
        """Takes over a saved `state`, after the ring has been restored."""


class Proportional:
    """Draws in proportion to priority ** alpha, stratified within each batch. With alpha 0 it is uniform.

    Args:
        peak_elsewhere: Returns the highest priority on other shards.
    """

    def __init__(
        self,
        capacity: int,
        alpha: float,
        rng: np.random.Generator,
        peak_elsewhere: Callable[[], float] = float,
    ) -> None:
        self._peak_elsewhere = peak_elsewhere
        self.tree = SumTree(capacity)
        self.alpha = alpha
        self._rng = rng

    def add(self, rows: Array) -> None:
        """Gives new steps the highest priority that any shard holds now."""
        highest = max(self.tree.maximum, self._peak_elsewhere()) if self.alpha else 1
        self.tree.update(rows, np.full(len(rows), highest or 1, np.float32))

    def remove(self, rows: Array) -> None:
        self.tree.update(rows, np.zeros(len(rows), np.float32))

    def draw(self, batch: int, batches: int, beta: float) -> tuple[Array, Array | None]:
        uniforms = self._rng.random(batch * batches)
        return self.tree.sample(uniforms, batch, beta if self.alpha else 0)

    def scales(self, rows: Array, batch: int, beta: float) -> Array:
        """Returns what `draw` has divided the weights of these rows by: the largest in each batch."""
        least: Array = self.tree._at(rows).reshape(-1, batch).min(1)
        return least.astype(np.float64) ** -beta

    def prioritize(self, rows: Array, priorities: Array) -> None:
        if self.alpha:
            self.tree.update(rows, priorities, self.alpha, _FLOOR)

    def state(self) -> Columns:
        return {"priorities": self.tree.values()}

    def restore(self, state: Mapping[str, Array]) -> None:
        self.tree.update(np.arange(self.tree.capacity), state["priorities"])


class Fifo:
    """Draws the oldest live steps. They stay at the front of the queue until a remover takes them."""

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._keys = np.zeros(0, np.int64)  # in the order that their steps became live
        self._has_removed_keys = False

    def add(self, rows: Array) -> None:
        self._keys = np.concatenate([self._live_keys(), self._ring.keys(rows)])

    def remove(self, rows: Array) -> None:
        self._has_removed_keys |= len(rows) > 0

    def _live_keys(self) -> Array:
        """Returns the queue, first clearing out the keys of any steps that have been removed."""
        if self._has_removed_keys:
            _, live = self._ring.find(self._keys)
            self._keys = self._keys[live]
            self._has_removed_keys = False
        return self._keys

    def draw(self, batch: int, batches: int, beta: float) -> tuple[Array, Array | None]:
        rows, _ = self._ring.find(self._live_keys()[: batch * batches])
        return rows, None

    def prioritize(self, rows: Array, priorities: Array) -> None:
        """Does nothing, since a queue has no use for priorities."""

    def state(self) -> Columns:
        return {"queue": self._live_keys().copy()}

    def restore(self, state: Mapping[str, Array]) -> None:
        self._keys = state["queue"]
        self._has_removed_keys = True


class Custom:
    """Wraps a user's own sampler, and checks that it draws only live steps.

    That sampler's state is not saved. After a restore, a new one is told of all the live steps.
    """

    def __init__(self, reference: Any, ring: Ring, rng: np.random.Generator) -> None:
        sampler_class = user_code.resolve(reference, "replay.sampler")
        self._sampler = sampler_class(ring.capacity, rng)
        self._ring = ring
        self.add = self._sampler.add
        self.remove = self._sampler.remove
        self.prioritize = getattr(self._sampler, "prioritize", lambda rows, priorities: None)

    def draw(self, batch: int, batches: int, beta: float) -> tuple[Array, Array | None]:
        draws = [self._sampler.draw(batch) for _ in range(batches)]
        pairs = (drawn if isinstance(drawn, tuple) else (drawn, np.ones(len(drawn))) for drawn in draws)
        rows, weights = map(np.concatenate, zip(*pairs, strict=True))
        rows = rows.astype(np.int64)
        ring = self._ring
        valid = (
            rows.shape == weights.shape == (batch * batches,)
            and 0 <= rows.min() <= rows.max() < ring.capacity
            and len(ring.find(ring.keys(rows))[0]) == len(rows)
        )
        if not valid:
            raise ValueError(f"replay.sampler must draw {batch} rows that were added and not since removed")
        return rows, weights.astype(np.float32)

    def state(self) -> Columns:
        return {}

    def restore(self, state: Mapping[str, Array]) -> None:
        self.add(live_rows(self._ring))


def make_sampler(
    settings: ReplaySettings, ring: Ring, rng: np.random.Generator, peak_elsewhere: Callable[[], float]
) -> Sampler:
    """Builds the sampler that `replay.sampler` names."""
    if settings.sampler == "fifo":
        return Fifo(ring)
    if settings.sampler in SAMPLERS:
        alpha = settings.alpha if settings.sampler == "prioritized" else 0
        return Proportional(ring.capacity, alpha, rng, peak_elsewhere)
    return Custom(settings.sampler, ring, rng)
