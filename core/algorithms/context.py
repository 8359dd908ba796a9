"""The objects that an algorithm's methods are given, beside the model and the trainer."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from repertory.core.data.columns import Columns, Data
from repertory.core.settings.schedule import Schedule


@dataclass
class Explorer:
    """The context of exploration: a random generator, the run's progress, and which collector is acting."""

    rng: np.random.Generator
    """The generator to draw from, which is seeded from the run's seed."""
    env_steps: int = 0
    """The env steps that the run has taken so far, over all collectors."""
    collector: int = 0
    """This collector's number, counting from 0."""
    collectors: int = 1
    """The number of collectors that the run has at present."""
    updates: int = 0
    """The updates that have been made so far."""

    @classmethod
    def settled(cls, rng: np.random.Generator) -> "Explorer":
        """Makes an explorer for which every schedule has reached its end.

        Args:
            rng: The generator to draw from.
        """
        return cls(rng, env_steps=2**62, updates=2**62)


class Batch(NamedTuple):
    """The steps that replay sent for one call of `Algorithm.update`.

    The algorithm's `wants` decides which columns there are. With `Transitions` or `Sequences`, the rows
    of several updates may arrive together, one batch after another.
    """

    host: Columns
    """The columns as NumPy arrays, as replay laid them out."""
    data: Data
    """The same columns on the trainer's device, ready for `Trainer.step`."""
    env_steps: int
    """The env steps that the run has taken so far, by which schedules are read."""
    updates: int = 0
    """The updates that have been made so far, for schedules that count updates."""

    def at(self, schedule: Schedule | float) -> float:
        """Returns the value that a schedule has at this point of the run.

        Args:
            schedule: A setting that may change over the run, such as `settings.lr`.
        """
        return schedule if isinstance(schedule, int | float) else schedule.at(self.env_steps, self.updates)
