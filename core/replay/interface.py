"""The interface of a batch layout, by which an algorithm tells collectors and replay what it trains on."""

import copy
from collections.abc import Callable
from typing import ClassVar, Protocol

from repertory.core.data.columns import Array, Columns, Fields
from repertory.core.data.rows import Rows
from repertory.core.replay.store import Store
from repertory.core.settings.replay import ReplaySettings


class Writer(Protocol):
    """Turns each fragment, in its collector, into one step that replay stores in place of them all."""

    def fields(self, weights: Fields) -> Fields:
        """Returns the fields of that step, given those of the model's weights."""

    def write(self, fragment: Columns, out: Columns, gradient: Callable[[Array], None]) -> None:
        """Fills the first row of `out`.

        `gradient` writes the fragment's gradient to the array that it is given.
        """


class BatchSpec(Protocol):
    """A layout of batches, which an algorithm names in its `wants`. Subclass this, or a built-in layout.

    Replay's sampler draws stored steps, and `fill` lays them out as the rows that `Algorithm.update` gets. A
    subclass has the attributes `steps`, `window` and `span`, and the methods `fields`, `rows` and `fill`. The
    rest has defaults, for steps that are replayed as the config's `replay` section says. An instance is
    copied to other processes.
    """

    steps: int
    """The number of steps that the sampler draws for one batch."""
    window: int
    """The number of consecutive steps, from a step on, that must be stored before it can be drawn."""
    span: int
    """The number of steps that are trained on for each one that is drawn."""
    record: ClassVar[type[Rows]] = Rows
    """The class of the batch that the loss gets."""
    writer: ClassVar[Writer | None] = None
    """What collectors make of their steps, if they do not send them as they are. A3C has one."""

    def fields(self, step: Fields) -> Fields:
        """Returns the fields of a batch's rows. A float32 `priority` among them is filled from the loss.

        Args:
            step: The fields of a stored step. Tell them apart by their `role`.
        """

    def rows(self, batches: int) -> int:
        """Returns the most rows that some batches can have.

        Args:
            batches: The number of batches.
        """

    def fill(self, store: Store, rows: Array, weights: Array | None, out: Columns) -> int:
        """Lays out the steps that were drawn, in replay, and returns the number of rows that it wrote.

        Args:
            store: The stored steps.
            rows: The store's rows of the drawn steps, as int64, for one batch after another.
            weights: The importance weight of each, or `None` if the sampler gives none.
            out: The columns to fill from their start, which have `fields`.
        """

    def priorities(self, batch: Columns) -> Array | None:
        """Returns a new priority for each drawn step, or `None`. By default it is any column `priority`.

        Args:
            batch: The rows, after the learner has trained on them.
        """
        return batch.get("priority")

    def table(self, settings: ReplaySettings) -> ReplaySettings:
        """Returns the settings of the table that serves this layout. By default they are the config's own.

        Args:
            settings: The config's `replay` section.
        """
        return settings

    def describe(self) -> tuple[str, str] | None:
        """Returns a label and a line for the plan, or `None` to have it describe the `replay` section."""
        return None

    @property
    def most_lag(self) -> int | None:
        """For on-policy batches, the number of them by which collecting may run ahead.

        Otherwise it is `None`.
        """
        return None

    @property
    def replayed(self) -> bool:
        """Whether steps are kept and drawn as the `replay` section says, and not each delivered once."""
        return self.most_lag is None and self.writer is None


def resized(wants: BatchSpec, steps: int) -> BatchSpec:
    """Returns the same layout for batches of another number of drawn steps."""
    other = copy.copy(wants)
    vars(other)["steps"] = steps  # It may be a frozen dataclass.
    return other
