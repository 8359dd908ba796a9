"""The table that keeps its steps in a ring, and draws them with a sampler."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from repertory.core.data.columns import Array, Columns, prefixed, unprefixed
from repertory.core.data.fragments import lineage_start
from repertory.core.replay.base_table import BaseTable, Draw
from repertory.core.replay.interface import resized
from repertory.core.replay.pace import Pace, Stock
from repertory.core.replay.removers import Reuse, Staleness
from repertory.core.replay.samplers import Proportional, make_sampler
from repertory.core.replay.spec import TableSpec
from repertory.core.replay.store import Store, live_rows
from repertory.native import CUT

# Rewrites a batch that has been laid out, given the store and the rows that were drawn.
Relabel: TypeAlias = Callable[[Store, Array, Columns], None]

_NO_SCALES = np.zeros(0)


class Table(BaseTable):
    """A store of steps, with a sampler, removers and a limiter.

    A step is live from when enough of what follows it has arrived, until it is removed or overwritten.
    """

    def __init__(self, spec: TableSpec, rng: np.random.Generator, relabel: Relabel | None = None) -> None:
        super().__init__(spec)
        self._drawn = spec.wants  # the layout of the part of a batch that comes from this store
        self._relabel = relabel
        settings = spec.settings
        self.store = Store(spec.step, spec.rows, spec.wants.window, spec.stacked)
        self._ring = self.store.ring
        self._sampler = sampler = make_sampler(settings, self._ring, rng, lambda: self.peak_elsewhere)
        self._by_priority = sampler if isinstance(sampler, Proportional) and sampler.alpha else None
        self._reuse = Reuse(spec.rows, settings.max_reuse) if settings.max_reuse else None
        self._staleness = None if settings.max_staleness is None else Staleness(self.store.columns["version"])
        # Short episodes can use up frames faster than rows. A step then goes when its oldest frame does.
        self._frame_ages = {name: Staleness(self.store.columns[name][:, 0]) for name in spec.stacked}

    @property
    def size(self) -> int:
        return self._ring.size

    def stock(self) -> Stock:
        if self._by_priority:
            return Stock(self.size, self._by_priority.tree.total, self._by_priority.tree.maximum)
        return super().stock()

    # The collectors' side.

    def _store(self, fragment: Columns, tails: Array) -> None:
        evicted, newly_live = self.store.append(fragment, tails)
        self._untrack(evicted)
        self._track(newly_live)
        self._drop_frameless()

    def let_go(self) -> None:
        """Does nothing, since the store has its own copy."""

    def close(self, tails: Array) -> None:
        self._track(self._ring.close(tails))
        self._drop_frameless()

    # The learner's side.

    def _drop_older_than(self, version: int) -> int:
        assert self._staleness
        stale = self._staleness.older_than(version)
        self._remove(stale)
        return len(stale)

    def _draw(self, batches: int, env_steps: int, out: Columns, part: int | None) -> Draw:
        wants = resized(self._drawn, part) if part else self._drawn
        updates = self.version - lineage_start(self.version)
        beta = self.beta.at(env_steps, updates)
        weights: Array | None
        if self._reuse:
            drawn = [self._draw_within(self._reuse, wants.steps, beta) for _ in range(batches)]
            rows, weights, scales = map(np.concatenate, zip(*drawn, strict=True))
        else:
            rows, weights = self._sampler.draw(wants.steps, batches, beta)
            scales = self._scales(rows, wants.steps, beta)
        keys = self._ring.keys(rows)
        written = wants.fill(self.store, rows, weights, out)
        if self._relabel:
            self._relabel(self.store, rows, out)
        return Draw(written, batches, keys, scales if len(scales) else None)

    def _scales(self, rows: Array, steps: int, beta: float) -> Array:
        """Returns what each batch's weights were divided by, if they have to be joined to other shards'."""
        if self._by_priority and steps < self._drawn.steps:
            return self._by_priority.scales(rows, steps, beta)
        return _NO_SCALES

    def _draw_within(self, reuse: Reuse, steps: int, beta: float) -> tuple[Array, Array, Array]:
        """Draws one batch's rows, weights and scale, drawing again for any step that has no use left."""
        rows = []
        weights = []
        missing = steps
        scale = None
        while missing:
            drawn, weight = self._sampler.draw(missing, 1, beta)
            if weight is None:
                weight = np.ones(missing, np.float32)
            scale = self._scales(drawn, steps, beta) if scale is None else scale
            allowed, used_up = reuse.use(drawn)
            self._remove(used_up)
            rows.append(drawn[allowed])
            weights.append(weight[allowed])
            missing -= len(rows[-1])
        assert scale is not None
        return np.concatenate(rows), np.concatenate(weights), scale

    def trained(self, draw: Draw, priorities: Array | None) -> None:
        super().trained(draw, priorities)
        if priorities is not None and draw.keys is not None:
            self._prioritize(draw.keys, priorities)

    def _prioritize(self, keys: Array, priorities: Array) -> None:
        rows, positions = self._ring.find(keys, were_live=True)
        gone = len(keys) - len(rows)  # These were removed or overwritten while the learner had them.
        self._sampler.prioritize(rows, priorities[positions] if gone else priorities)
        self.dropped["late_priorities"] += gone

    def switch_learner(self, version: int) -> None:
        if self._staleness and self.spec.wants.most_lag is None:
            # Replayed steps keep their age. A round does not: it must come from the weights that train on it.
            self.store.columns["version"] += version - self.version
            self._staleness = Staleness(self.store.columns["version"])
            self._staleness.add(live_rows(self._ring))
        super().switch_learner(version)

    # Keeping the sampler and the removers in step with the ring.

    def _track(self, rows: Array) -> None:
        """Tells the sampler and the removers of steps that have become live."""
        for part in (self._sampler, self._reuse, self._staleness, *self._frame_ages.values()):
            if part:
                part.add(rows)

    def _untrack(self, rows: Array) -> None:
        """Tells the sampler and the removers of steps that are no longer live."""
        if len(rows):
            for part in (self._sampler, self._staleness, *self._frame_ages.values()):
                if part:
                    part.remove(rows)

    def _remove(self, rows: Array) -> None:
        self._ring.remove(rows)
        self._untrack(rows)

    def _drop_frameless(self) -> None:
        """Removes the steps whose oldest frame has been overwritten."""
        for name, ages in self._frame_ages.items():
            rows = ages.older_than(self.store.frame_rings[name].floor)
            if len(rows):
                self._remove(rows)

    # Saving and restoring.

    @property
    def filled(self) -> int:
        """The number of the ring's rows that have ever been written, which are its first ones."""
        return min(self._ring.head, self.spec.rows)

    def bookkeeping(self, pace: Pace) -> Columns:
        """Returns a copy of all but the store's columns, for the rows that are `filled`, with the counts."""
        rows = max(self.filled, 1)
        state = {name: array[:rows] for name, array in self._row_state().items()}
        state["counts"] = np.array([pace.counts.inserted, self.version])
        state["owed"] = np.array([self.spec.limiter.samples(pace.counts)], np.float64)
        return state

    def _row_state(self) -> Columns:
        """Returns a copy of what the ring, the sampler and the count of uses know of each row."""
        state = prefixed("ring/", self._ring.state()) | self._sampler.state()
        if self._reuse:
            state["uses"] = self._reuse.uses.copy()
        return state

    def restore(self, state: Mapping[str, Array], overwritten: int, pace: Pace) -> None:
        """Takes over a saved table's `bookkeeping`, once the store's columns have been read back.

        Args:
            state: What `bookkeeping` returned.
            overwritten: The number of rows that were inserted while the columns were being saved. The oldest
                steps may have lost their data to those, so they are removed.
            pace: Is given the saved counts.
        """
        ring = self._ring
        state = dict(state)
        for name, blank in self._row_state().items():  # Only the filled rows were saved.
            if name in state:
                state[name] = np.concatenate([state[name], blank[len(state[name]) :]])
        ring.restore(unprefixed("ring/", state))
        self._sampler.restore(state)

        inserted, self.version = state["counts"].tolist()
        pace.counts = self.spec.limiter.resumed(inserted, state["owed"].item())
        if self._reuse and "uses" in state:  # The limit may be lower now, but a live step has a use left.
            self._reuse.uses[:] = np.minimum(state["uses"], (self.spec.settings.max_reuse or 1) - 1)
        for ages in (self._staleness, *self._frame_ages.values()):
            if ages:
                ages.add(live_rows(ring))

        # The saved run's senders are gone, so no segment that was cut will be continued.
        self.close(ring.keys(np.flatnonzero(state["ring/mark"] == CUT)))
        oldest = ring.head - ring.capacity
        spoiled, _ = ring.find(np.arange(oldest, min(oldest + overwritten, ring.head)))
        self._remove(spoiled)
