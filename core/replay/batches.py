"""The built-in layouts of batches, and how the drawn steps are laid out in each."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from repertory.core.data import fragments
from repertory.core.data.columns import Array, Columns, Field, Fields, merged
from repertory.core.data.rows import RoundRows, SequenceRows, TransitionRows
from repertory.core.replay.interface import BatchSpec
from repertory.core.replay.store import Store
from repertory.core.settings.replay import ReplaySettings
from repertory.native import STEP

_TARGETS = dict.fromkeys(("discount", "weight", "priority"), Field("float32"))
_MARK = {"mark": Field("int8")}
# As in R2D2, this share of a sequence's priority comes from its largest error, and the rest from its mean.
_MAX_ERROR_SHARE = 0.9


def _delivered(step: Fields) -> Fields:
    """Returns a step's fields without those that only replay itself reads."""
    return {name: field for name, field in step.items() if field.role != "version"}


def _gather(store: Store, rows: Array, out: Columns, *roles: str) -> int:
    """Copies these rows of each stored column that has one of the roles to `out`, and returns their count."""
    for name, field in store.fields.items():
        if field.role in roles:
            store.gather(name, rows, out[name])
    return len(rows)


@dataclass(frozen=True)
class Transitions(BatchSpec):
    """Asks replay for batches of single n-step transitions, as DQN and SAC use.

    Several batches may reach `update` together, one after another. Each row is one transition, which
    covers the k ≤ n steps that its episode had left. It has these columns:

    | column | meaning |
    |---|---|
    | `observation` | the observation that the action was chosen from |
    | `action` | the action; the other columns of `Algorithm.choice` are there too |
    | `reward` | the discounted sum of the k rewards |
    | `discount` | `gamma` to the power k, or 0 if the episode terminated |
    | `next_observation` | the observation that the k steps led to |
    | `weight` | the importance weight, which is 1 unless the sampler gives another |
    | `priority` | the place for the `priority` that the loss returns |

    A Dict or Tuple observation has a column for each leaf, such as `observation['position']`, and the loss
    also gets it put together again under `observation`. The columns from `policy.keep_info`,
    `policy.keep_outputs` and `policy.on_episode` are there as well. Each column of `info` has a `next_` form.

    Args:
        steps: The number of transitions in one batch.
        window: The n of the n-step returns.
        gamma: The discount factor.
    """

    steps: int
    window: int
    gamma: float
    span = 1
    record = TransitionRows

    def fields(self, step: Fields) -> Fields:
        """Returns the fields of a batch, given those of a stored step."""
        following = {f"next_{name}": field for name, field in step.items() if field.role == "observation"}
        return merged(_delivered(step), following, _TARGETS)

    def rows(self, batches: int) -> int:
        """Returns the number of rows in this many batches."""
        return batches * self.steps

    def fill(self, store: Store, rows: Array, weights: Array | None, out: Columns) -> int:
        """Writes the transitions that start at the drawn `rows` to `out`, and returns the rows written."""
        count = len(rows)
        sums, discounts, reached = store.windows(rows, self.window, self.gamma)
        out["reward"][:count] = sums
        out["discount"][:count] = discounts
        out["weight"][:count] = 1 if weights is None else weights
        for name, field in store.fields.items():
            if field.role == "observation":
                store.gather(name, reached, out[f"next_{name}"])
        return _gather(store, rows, out, "observation", "data")


@dataclass(frozen=True)
class Sequences(BatchSpec):
    """Asks replay for batches of sequences of consecutive steps, as a recurrent DQN uses.

    Each sequence is built around a step that was drawn. It has `burn_in` rows that lead up to that step,
    then `span` rows to train on, and then `n_step` rows that complete their targets. Where the episode is
    too short for that, its first or last row is repeated.

    The sequences lie one after another, so reshape a column to `[-1, length, ...]` to separate them. Several
    batches may reach `update` together. A row has these columns:

    | column | meaning |
    |---|---|
    | `observation`, `action` | as in `Transitions`, with every other column that was stored |
    | `state` | with a recurrent model, the state that the collector had before this step |
    | `reward`, `discount` | the n-step reward and discount, as in `Transitions` |
    | `ahead` | how many rows further on the observation lies that `reward` and `discount` lead to |
    | `mark` | `repertory.native.STEP`, or on a closing row the way that the steps ended |
    | `restart` | true up to and including the first real row, where the stored `state` should be taken |
    | `weight` | the importance weight on the steps to train on, and 0 elsewhere |
    | `priority` | the place for the `priority` that the loss returns |

    The weights are scaled so that a weighted mean over all rows is the mean over the steps to train on.

    Args:
        steps: The number of sequences in one batch.
        span: The number of steps to train on in each sequence.
        burn_in: The number of steps before those, which only warm up a recurrent state.
        n_step: The n of the n-step returns.
        gamma: The discount factor.
    """

    steps: int
    span: int
    burn_in: int
    n_step: int
    gamma: float
    record = SequenceRows

    @property
    def window(self) -> int:  # type: ignore[override]
        """The number of steps that a sequence needs, from the drawn one on."""
        return self.span + self.n_step - 1

    @property
    def length(self) -> int:
        """The number of rows in one sequence."""
        return self.burn_in + self.span + self.n_step

    def fields(self, step: Fields) -> Fields:
        """Returns the fields of a batch, given those of a stored step."""
        links = {"ahead": Field("int64"), "restart": Field("bool")}
        return merged(_delivered(step), _TARGETS, _MARK, links)

    def rows(self, batches: int) -> int:
        """Returns the number of rows in this many batches."""
        return batches * self.steps * self.length

    def fill(self, store: Store, rows: Array, weights: Array | None, out: Columns) -> int:
        """Writes the sequences around the drawn `rows` to `out`, and returns the rows written."""
        # `paths` has the store's row for each place in each sequence. It and `marks` are [sequences, length].
        paths, marks = store.ring.around(rows, self.burn_in, self.window)
        # The oldest rows may have lost their frames. The first row that has them all takes their places.
        has_frames = store.has_frames(paths)
        first = np.take_along_axis(paths, has_frames.argmax(1)[:, None], 1)
        paths = np.where(has_frames, paths, first)

        time = np.arange(self.length)
        trained = (marks == STEP) & (time >= self.burn_in) & (time < self.burn_in + self.span)
        importance = 1 if weights is None else weights[:, None]
        weight = (trained * importance).reshape(-1, self.rows(1))  # [batches, rows in a batch]
        trained_share = trained.reshape(weight.shape).mean(1, keepdims=True)

        last = np.minimum((marks == STEP).sum(1, keepdims=True), self.length - 1)  # the last real row's place
        sums, discounts, _ = store.windows(paths.ravel(), self.n_step, self.gamma)
        computed = {
            "reward": sums,
            "discount": discounts,
            "weight": weight / trained_share,
            "ahead": np.clip(last - time, 0, self.n_step),
            "restart": (paths == first) & (time <= self.burn_in),
            "mark": marks,
        }
        for name, column in computed.items():
            out[name][: paths.size] = column.ravel()
        return _gather(store, paths.ravel(), out, "observation", "data")

    def priorities(self, batch: Columns) -> Array | None:
        """Returns each sequence's new priority, a mix of the largest and the mean error of its steps."""
        trained = slice(self.burn_in, self.burn_in + self.span)
        real = batch["mark"].reshape(-1, self.length)[:, trained] == STEP
        errors = batch["priority"].reshape(-1, self.length)[:, trained] * real
        from_max = _MAX_ERROR_SHARE * errors.max(1)
        from_mean = (1 - _MAX_ERROR_SHARE) * errors.sum(1) / real.sum(1)
        return np.asarray(from_max + from_mean, np.float32)


@dataclass(frozen=True)
class Rounds(BatchSpec):
    """Asks replay for on-policy rounds, as PPO, APPO and IMPALA use.

    A round is the oldest `steps` steps, and each step is delivered once. They are laid out as segments:
    consecutive steps of one episode, and then a closing row that holds the observation they led to. So a
    step's next observation is always in the next row, and a round has more rows than steps. The functions of
    `repertory.native.returns` take this layout. A row has these columns:

    | column | meaning |
    |---|---|
    | `observation`, `action` | as in `Transitions`, with every other column that was stored |
    | `state` | with a recurrent model, the state that the collector had before this step |
    | `reward` | the step's own reward |
    | `mark` | `repertory.native.STEP`, or on a closing row `TERMINATED`, `TRUNCATED` or `CUT` |

    On a closing row, only the observation and the mark have a meaning.

    Args:
        steps: The number of steps in a round, over all environments.
        lag: The number of rounds by which collecting may run ahead. No step was chosen by weights more than
            this many rounds older than those that train on it.
        updates: The number of gradient steps that `update` makes on each round.
    """

    steps: int
    lag: int
    updates: int
    window = 1
    span = 1
    record = RoundRows

    def fields(self, step: Fields) -> Fields:
        """Returns the fields of a round, given those of a stored step."""
        return merged(_delivered(step), _MARK)

    def rows(self, batches: int) -> int:
        """Returns the most rows that this many rounds can have: at worst, every step has a closing row."""
        return 2 * batches * self.steps

    def fill(self, store: Store, rows: Array, weights: Array | None, out: Columns) -> int:
        """Writes the drawn `rows` to `out` as segments, and returns the rows written."""
        order, marks = store.ring.segments(rows)
        out["mark"][: len(order)] = marks
        return _gather(store, order, out, "observation", "data", "reward")

    def table(self, settings: ReplaySettings) -> ReplaySettings:
        """Returns the settings of a queue that holds the rounds which may be collected ahead."""
        return ReplaySettings(sampler="fifo", capacity=(1 + self.lag) * self.steps, max_staleness=self.lag)

    def describe(self) -> tuple[str, str]:
        return "rounds", f"{self.steps:,} agent steps and {self.updates:,} updates, lag at most {self.lag}"

    @property
    def most_lag(self) -> int:
        return self.lag


class _GradientWriter:
    """The `Writer` that sends a fragment's gradient."""

    def fields(self, weights: Fields) -> Fields:
        return fragments.gradient_fields(weights)

    def write(self, fragment: Columns, out: Columns, gradient: Callable[[Array], None]) -> None:
        gradient(out["gradient"][0])


@dataclass(frozen=True)
class Gradients(BatchSpec):
    """Asks replay for gradients, as A3C uses.

    A collector turns each fragment into one gradient, which travels as a step with the one column `gradient`
    and is delivered once.
    """

    steps = 1
    window = 1
    span = 1
    writer = _GradientWriter()

    def fields(self, step: Fields) -> Fields:
        """Returns the fields of a batch, given those of a stored gradient."""
        return _delivered(step)

    def rows(self, batches: int) -> int:
        """Returns the number of rows in this many batches, each of which is one gradient."""
        return batches

    def fill(self, store: Store, rows: Array, weights: Array | None, out: Columns) -> int:
        """Writes the drawn gradients to `out`, and returns the rows written."""
        return _gather(store, rows, out, "data")

    def table(self, settings: ReplaySettings) -> ReplaySettings:
        return ReplaySettings(sampler="fifo")

    def describe(self) -> tuple[str, str]:
        return "gradients", "one from each fragment, computed by its collector"
