"""What an algorithm can ask of replay, and how the chosen steps are laid out for it."""

from dataclasses import dataclass

from core.columns import Array, Columns, Field, Fields
from core.replay.store import Store
from native.rows import gather


def _without(fields: Fields, *names: str) -> Fields:
    return {name: field for name, field in fields.items() if name not in names}


@dataclass(frozen=True)
class Transitions:
    """Batches of `steps` n-step transitions, several to a message.

    `reward` is the discounted sum over the k <= n steps that the episode had left, `discount` is
    gamma ** k (0 after termination), and `next_observation` is where they led. `weight` is the
    importance weight. The learner answers in `priority`.
    """

    steps: int
    window: int
    gamma: float
    updates = 1  # for each batch

    def fields(self, step: Fields) -> Fields:
        ahead = {f"next_{name}": field for name, field in step.items() if name.startswith("observation")}
        return (
            _without(step, "version")
            | ahead
            | dict.fromkeys(("discount", "weight", "priority"), Field("float32"))
        )

    def rows(self, batches: int) -> int:
        return batches * self.steps

    def fill(self, store: Store, rows: Array, weights: Array | None, out: Columns) -> int:
        count = len(rows)
        sums, discounts, reached = store.ring.windows(rows, store.columns["reward"], self.gamma)
        out["reward"][:count], out["discount"][:count] = sums, discounts
        out["weight"][:count] = 1 if weights is None else weights
        for name, column in store.columns.items():
            if name not in ("reward", "version"):
                gather(column, rows, out[name])
            if name.startswith("observation"):
                gather(column, reached, out[f"next_{name}"])
        return count


@dataclass(frozen=True)
class Rounds:
    """The oldest `steps` steps, each used once, as segments with a `mark` column.

    None was chosen by weights more than `lag` rounds older than those that train on it.
    """

    steps: int
    lag: int
    updates: int  # for each round
    window = 1

    def fields(self, step: Fields) -> Fields:
        return _without(step, "version") | {"mark": Field("int8")}

    def rows(self, batches: int) -> int:
        return 2 * batches * self.steps  # at worst, every step has its own closing row

    def fill(self, store: Store, rows: Array, weights: Array | None, out: Columns) -> int:
        order, marks = store.ring.segments(rows)
        out["mark"][: len(order)] = marks
        for name, column in store.columns.items():
            if name != "version":
                gather(column, order, out[name])
        return len(order)
