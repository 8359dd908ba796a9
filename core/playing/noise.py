"""Draws a policy's exploration noise for many ticks at once, so that a tick only has to copy its share."""

import functools
from collections.abc import Callable

import numpy as np

from repertory.core.algorithms.base import Algorithm
from repertory.core.algorithms.context import Explorer
from repertory.core.data import columns
from repertory.native.steps.ticks import Feed


class NoiseAhead:
    """The noise of a batch of lanes. Unless it is `wanted`, there is none.

    Attributes:
        now: The noise of this tick, a row for each lane.
        advance: The functions that write the next tick's noise to `now`. Call them after `provide`.
    """

    def __init__(self, algorithm: Algorithm, lanes: int, *, wanted: bool) -> None:
        self._algorithm = algorithm
        self._lanes = lanes
        self.now = columns.allocate(algorithm.wiring.noise_fields if wanted else {}, lanes)
        self._feed = Feed(self.now.values())
        self.advance: list[Callable[[], object]] = [self._feed] if wanted else []
        # A user's noise may depend on the lane, or on the tick before, so it is drawn a tick at a time.
        self._ahead = wanted and not algorithm.wiring.overrides("draw_noise")
        if wanted and not self._ahead:
            self.advance.insert(0, functools.partial(self._draw, 1))

    def provide(self, explorer: Explorer, ticks: int) -> None:
        """Makes sure of noise for so many ticks, from this explorer."""
        self._explorer = explorer
        if self._ahead and self._feed.left < ticks:
            self._draw(ticks)

    def drop(self) -> None:
        """Throws away what has been drawn ahead, which may follow a schedule."""
        self._feed.left = 0

    def _draw(self, ticks: int) -> None:
        rows = ticks * self._lanes
        blocks = {name: np.empty((rows, *now.shape[1:]), now.dtype) for name, now in self.now.items()}
        for name, values in self._algorithm.draw_noise(self._explorer, rows).items():
            blocks[name][:] = values
        self._feed.fill(blocks.values(), ticks)
