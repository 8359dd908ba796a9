"""One policy's replay table, which takes fragments from collectors and serves batches to the learner."""

import collections
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from repertory.core.data.columns import Array, Columns, prefixed, unprefixed
from repertory.core.data.fragments import lineage_start
from repertory.core.replay.limiters import Ratio, TableCounts, Turns
from repertory.core.replay.removers import Reuse, Staleness
from repertory.core.replay.samplers import make_sampler
from repertory.core.replay.spec import TableSpec
from repertory.core.replay.store import Store, live_rows
from repertory.native import CUT, STEP, TERMINATED, TRUNCATED


class Draw(NamedTuple):
    """What one call of `Table.sample` drew, which is handed back to `Table.trained`."""

    keys: Array  # int64 [steps drawn]: their keys in the ring, which outlast their rows
    rows: int  # the number of rows that were written for the learner
    batches: int


class Table:
    """A store of steps, with a sampler, removers and a limiter.

    A step is *live* while it may be drawn: from when enough of what follows it has arrived, until it is
    removed or overwritten. A table cannot deadlock, since it holds collectors back only while a batch can
    be served or is being trained on.

    Attributes:
        counts: What the limiter decides by.
        version: The version of the learner's weights, which rises by one for each batch trained on.
        beta: The schedule of the importance weights' exponent, which a live run may replace.
        dropped: The numbers of `stale` steps and of `late_priorities` that were discarded.
        lag: The mean age of the steps in the last fragment, in versions.
    """

    def __init__(self, spec: TableSpec, rng: np.random.Generator) -> None:
        settings = spec.settings
        self.spec = spec
        self.store = Store(spec.step, spec.rows, spec.wants.window, spec.stacked)
        self.counts = TableCounts()
        self.version = 0
        self.beta = settings.beta
        self.dropped: collections.Counter[str] = collections.Counter()
        self.lag = 0.0
        self._ring = self.store.ring
        self._batch_steps = spec.wants.steps
        self._sampler = make_sampler(settings, self._ring, rng)
        self._reuse = Reuse(spec.rows, settings.max_reuse) if settings.max_reuse else None
        self._staleness = None if settings.max_staleness is None else Staleness(self.store.columns["version"])
        # Short episodes can use up frames faster than rows. A step then goes when its oldest frame does.
        self._frame_ages = {name: Staleness(self.store.columns[name][:, 0]) for name in spec.stacked}

    @property
    def size(self) -> int:
        """The number of live steps."""
        return self._ring.size

    # The collectors' side.

    def admits(self, promised: int, wanted: int) -> int:
        """Returns how many of `wanted` steps may be collected now, beyond those already `promised`."""
        if room := self.spec.limiter.inserts(self.counts, self.size, promised, wanted):
            return room
        if promised or self.counts.untrained or self.servable():
            return 0
        return wanted  # Nothing else can happen, so waiting would be a deadlock.

    def insert(self, fragment: Columns, tails: Array) -> int:
        """Stores a fragment, and returns its number of steps.

        `tails` says where each of the sender's lanes left off. It starts as `no_tails`, and is updated here.
        """
        evicted, newly_live = self.store.append(fragment, tails)
        self._untrack(evicted)
        self._track(newly_live)
        self._drop_frameless()
        versions = fragment["version"][fragment["mark"] == STEP]
        if len(versions) and versions.min() >= lineage_start(self.version):
            self.lag = max(float((self.version - versions).mean()), 0)
        limiter = self.spec.limiter
        if isinstance(limiter, Turns) and self.counts.inserted >= limiter.warmup:
            self.counts.episodes += int(np.isin(fragment["mark"], (TERMINATED, TRUNCATED)).sum())
        self.counts.inserted += len(versions)
        return len(versions)

    def close(self, tails: Array) -> None:
        """Ends the lanes of a sender that is gone. Its unfinished episodes count as truncated."""
        self._track(self._ring.close(tails))
        self._drop_frameless()

    # The learner's side.

    @property
    def training_owed(self) -> bool:
        """Whether training has yet to catch up with what was inserted.

        Without a ratio there is no amount to catch up with, so nothing is owed.
        """
        unlimited = isinstance(self.spec.limiter, Ratio) and self.spec.limiter.ratio is None
        return not unlimited and bool(self.counts.untrained or self.servable())

    def servable(self) -> int:
        """Returns how many batches `sample` could give now, first dropping steps too stale for them."""
        batches = int(min(self.spec.limiter.samples(self.counts) / self._batch_steps, self.spec.batches))
        if batches <= 0:
            return 0
        if self._staleness:
            # This is the version that would train on the last of these batches.
            trained_by = self.version + self.counts.untrained // self._batch_steps + batches - 1
            floor = max(trained_by - (self.spec.settings.max_staleness or 0), lineage_start(self.version))
            stale = self._staleness.older_than(floor)
            self._remove(stale)
            self.dropped["stale"] += len(stale)
        if self._reuse:
            return min(batches, self.size // self._batch_steps)
        return batches if self.size else 0

    def sample(self, batches: int, env_steps: int, out: Columns) -> Draw:
        """Draws this many batches, and lays them out in `out`. `env_steps` is for the schedule of beta."""
        updates = self.version - lineage_start(self.version)
        beta = self.beta.at(env_steps, updates)
        weights: Array | None
        if self._reuse:
            drawn = [self._draw_within(self._reuse, beta) for _ in range(batches)]
            rows, weights = map(np.concatenate, zip(*drawn, strict=True))
        else:
            rows, weights = self._sampler.draw(self._batch_steps, batches, beta)
        self.counts.sampled += len(rows)
        self.counts.untrained += len(rows)
        keys = self._ring.keys(rows)
        written = self.spec.wants.fill(self.store, rows, weights, out)
        return Draw(keys, written, batches)

    def _draw_within(self, reuse: Reuse, beta: float) -> tuple[Array, Array]:
        """Draws one batch's rows and weights, drawing again for any step that goes over its limit of uses."""
        rows = []
        weights = []
        missing = self._batch_steps
        while missing:
            drawn, weight = self._sampler.draw(missing, 1, beta)
            if weight is None:
                weight = np.ones(missing, np.float32)
            allowed, used_up = reuse.use(drawn)
            self._remove(used_up)
            rows.append(drawn[allowed])
            weights.append(weight[allowed])
            missing -= len(rows[-1])
        return np.concatenate(rows), np.concatenate(weights)

    def trained(self, draw: Draw, priorities: Array | None) -> None:
        """Records that the learner has trained on `draw`, and gives its steps their new priorities."""
        self.counts.untrained -= len(draw.keys)
        self.version += draw.batches
        if priorities is None:
            return
        rows, positions = self._ring.find(draw.keys, were_live=True)
        gone = len(draw.keys) - len(rows)  # These were removed or overwritten while the learner had them.
        self._sampler.prioritize(rows, priorities[positions] if gone else priorities)
        self.dropped["late_priorities"] += gone

    def switch_learner(self, version: int) -> None:
        """Starts serving a new learner, whose weights have this version.

        The batches that the learner before it had not answered are written off.
        """
        self.counts.untrained = 0
        if self._staleness and self.spec.wants.most_lag is None:
            # Replayed steps keep their age. A round does not: it must come from the weights that train on it.
            self.store.columns["version"] += version - self.version
            self._staleness = Staleness(self.store.columns["version"])
            self._staleness.add(live_rows(self._ring))
        self.version = version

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

    def bookkeeping(self) -> Columns:
        """Returns a copy of everything but the store's columns, for the rows that are `filled`."""
        rows = max(self.filled, 1)
        state = {name: array[:rows] for name, array in self._row_state().items()}
        state["counts"] = np.array([self.counts.inserted, self.version])
        state["owed"] = np.array([self.spec.limiter.samples(self.counts)], np.float64)
        return state

    def _row_state(self) -> Columns:
        """Returns a copy of what the ring, the sampler and the count of uses know of each row."""
        state = prefixed("ring/", self._ring.state()) | self._sampler.state()
        if self._reuse:
            state["uses"] = self._reuse.uses.copy()
        return state

    def restore(self, state: Mapping[str, Array], overwritten: int) -> None:
        """Takes over a saved table's `bookkeeping`, once the store's columns have been read back.

        Args:
            state: What `bookkeeping` returned.
            overwritten: The number of rows that were inserted while the columns were being saved. The oldest
                steps may have lost their data to those, so they are removed.
        """
        ring = self._ring
        state = dict(state)
        for name, blank in self._row_state().items():  # Only the filled rows were saved.
            if name in state:
                state[name] = np.concatenate([state[name], blank[len(state[name]) :]])
        ring.restore(unprefixed("ring/", state))
        self._sampler.restore(state)

        inserted, self.version = state["counts"].tolist()
        self.counts = self.spec.limiter.resumed(inserted, state["owed"].item())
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
