"""What algorithms and actors ask of a backend: a network that acts, and a trainer that learns."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from repertory.core.data.columns import Array, Columns, Data, Fields
from repertory.core.models.spec import ModelSpec
from repertory.core.models.weights import Weights
from repertory.core.programs.scaling import ScalableProgram
from repertory.core.settings.policy import PolicySettings
from repertory.native.machine.guards import Guard

Rates: TypeAlias = float | Mapping[str, float]  # one learning rate, or one for each parameter group to train


@dataclass(frozen=True)
class Backend:
    """Where and how a model is computed.

    Attributes:
        native: Whether it runs on the native kernels, rather than in PyTorch.
        device: The PyTorch device.
        threads: The number of CPU threads. `None` leaves PyTorch's setting alone.
        graphs: Whether to capture the computation as CUDA graphs, where those do the same.
        bf16: Whether to run forward passes in bfloat16.
        timed: Whether to measure the time of each native instruction, for a profile.
        graphs_forced: Whether to capture it where they may not, too.
    """

    native: bool
    device: str = "cpu"
    threads: int | None = 1
    graphs: bool = False
    bf16: bool = False
    timed: bool = False
    graphs_forced: bool = False


@dataclass(frozen=True)
class Programs:
    """What tracing an algorithm has found. It is plain data, which a process without PyTorch can use.

    Attributes:
        ready_made: Programs by the signature of their function. Those of training are only of built-in code.
        weights: The fields of the model's weights.
        shared_with: Python modules that could change what the programs took for granted. A process that has
            imported any of them does not use the programs, but traces for itself.
        ready_to_train: Whether training needs no program but these.
        acting_obstacle: What keeps acting off the native kernels, in words for the plan.
        training_obstacle: What keeps the updates off them.
        optimizer_obstacle: What keeps only the optimizer's step off them.
        acting_faster: Whether acting is estimated to be faster on them than in PyTorch.
        training_faster: Whether the updates are.
        step_seconds: An estimate of one update's time on one thread.
    """

    ready_made: Mapping[Hashable, ScalableProgram] = field(default_factory=dict)
    weights: Fields | None = None
    shared_with: frozenset[str] = frozenset()
    ready_to_train: bool = False
    acting_obstacle: str | None = None
    training_obstacle: str | None = None
    optimizer_obstacle: str | None = None
    acting_faster: bool = True
    training_faster: bool = True
    step_seconds: float = 0

    @property
    def for_training(self) -> "Programs":
        """The programs that a trainer may use."""
        return self if self.ready_to_train else Programs()

    def acts_natively(self, setting: bool | str) -> bool:
        """Returns whether to act on the native kernels, given the setting `learner.native`."""
        return setting is not False and not self.acting_obstacle and (setting is True or self.acting_faster)


class RowFunction(NamedTuple):
    """A PyTorch function of a model and some columns, in which no row affects another."""

    inputs: Fields
    outputs: Fields
    compute: Callable[[Any, Data], Data]


class Acting(NamedTuple):
    """What a network is built from. Its `owner`, `programs` and `guards` are as in `Training`."""

    spec: ModelSpec
    functions: Mapping[Any, RowFunction]
    owner: object = None
    programs: Programs = Programs()
    guards: Sequence[Guard] = ()


class Training(NamedTuple):
    """What a trainer is built from.

    Attributes:
        spec: The model.
        settings: The policy's settings, for those of the optimizer.
        loss: Maps the model and a batch to the loss's results.
        predict: Maps the model, a batch and the names of some outputs to those outputs.
        target: Whether to keep a target network.
        optimizers: The optimizer of each parameter group that has one of its own.
        owner: The object whose methods `loss` and `predict` are.
        programs: What tracing has found.
        guards: What must hold for its programs to be used.
        tensors: Whether the columns on the device must be tensors, because a user's code may take them for
            such.
        steps_together: Whether `Trainer.steps` may take several steps between two yields.
    """

    spec: ModelSpec
    settings: PolicySettings
    loss: Callable[[Any, Data], dict[str, Any]]
    predict: Callable[[Any, Data, Sequence[str]], Data]
    target: bool
    optimizers: Mapping[str, Any]
    owner: object
    programs: Programs
    guards: Sequence[Guard]
    tensors: bool
    steps_together: bool

    def optimizer_of(self, group: str) -> Any:
        return self.optimizers.get(group) or self.settings.optimizer


class Network(Protocol):
    """A model that only acts. To change its weights, write to `weights` and then call `refresh`."""

    weights: Weights
    native: bool

    def pin(self, memory: Array) -> None:
        """Prepares for observations to come from this memory."""

    def refresh(self) -> None:
        """Takes up a change to `weights`."""

    def __call__(self, function: Hashable, inputs: Mapping[str, Array]) -> Columns:
        """Runs one of its row functions on C-contiguous inputs, and returns new arrays."""

    def bound(self, function: Hashable, inputs: Columns, results: Columns) -> Callable[[], bool] | None:
        """Returns a native function that makes that call on these very arrays, if it has one ready.

        The function returns whether it could. It lasts until the network is next refreshed or called.
        """


class UpdateListener(Protocol):
    """An object that a trainer calls around each of its gradient steps, which are numbered from 1."""

    def before_update(self, number: int) -> None:
        """Is called before the step with this number."""

    def after_update(self, number: int) -> None:
        """Is called after the step with this number."""


class Trainer(Protocol):
    """A model with its optimizers and any target network, which minimises the algorithm's loss.

    `Algorithm.update` is given one. It has the same methods on the native path and under PyTorch, so an
    update that uses only these works on both.
    """

    updates: int
    """The number of gradient steps that have been taken."""
    rng: np.random.Generator
    """A generator for the update's own random draws, which is seeded from the run's seed."""
    listener: UpdateListener | None
    """The object that is called around each gradient step, through which the learner runs hooks."""
    most_steps: float
    """The most steps that `steps` may take before it next yields, which the learner sets."""
    notify: Callable[[str], None]
    """Tells the user if some of the work has to leave the native kernels."""

    # What an algorithm's update calls.

    def put(self, columns: Mapping[str, Array]) -> Data:
        """Starts moving columns to the trainer's device.

        Args:
            columns: NumPy arrays by name. They must not change while the result is in use, since it may
                share their memory.

        Returns:
            The columns in the form that `step` takes. Add them to a batch with `batch.data | result`.
        """

    def fetch(self, column: Any) -> Array:
        """Returns a column from the device as a NumPy array, which may share its memory.

        Args:
            column: One column of `batch.data`, or of what `put` or `take` returned.
        """

    def take(self, data: Data, rows: Array) -> Data:
        """Returns a copy of some rows of every column, such as for shuffling them.

        Args:
            data: Columns on the device.
            rows: The numbers of the rows to take, in order, as an int64 array.
        """

    def predict(self, data: Data, heads: Sequence[str]) -> Columns:
        """Runs the model on every row, without training it.

        Args:
            data: Columns on the device, with the observation.
            heads: The names of the outputs to compute.

        Returns:
            Each of those outputs as a float32 NumPy array `[rows, width]`. With a recurrent model, each row
                starts from its own stored state, and `state` has the next one.
        """

    def step(self, data: Data, rows: slice, lr: Rates, **scalars: float) -> None:
        """Takes one gradient step on the algorithm's loss.

        If the loss returns a `priority`, it is written to those rows of `data["priority"]`. With several
        learners, each computes a share of the rows, and all take the same step.

        Args:
            data: Columns on the device, such as `batch.data`.
            rows: The rows of `data` that make this step's batch.
            lr: The learning rate, or a dict with one for each of the algorithm's `objectives`. One that is
                left out is not trained. The loss finds the names of the others in `batch["groups"]`.
            **scalars: Numbers that the loss finds in its batch under these names, as tensors. Pass anything
                that changes from step to step in this way, so that the loss can stay on the native kernels.
        """

    def steps(
        self, data: Data, rows: slice, size: int, lr: Rates, *, target_share: float = 0, **scalars: float
    ) -> Iterator[None]:
        """Takes a gradient step on each batch in turn. Use it as `yield from trainer.steps(...)`.

        Args:
            data: Columns on the device, such as `batch.data`.
            rows: The rows of `data` that make all the batches.
            size: The number of rows in each batch. The last has what remains.
            lr: The learning rate, as for `step`.
            target_share: The share of the way that the target network moves after each step.
            **scalars: Numbers that the loss finds in its batch, as for `step`.
        """

    def copy_to_target(self, share: float = 1) -> None:
        """Moves the target network toward the model. The algorithm must set `keeps_target`.

        Args:
            share: The share of the way to move: 1 for a copy, or a small number for a moving average.
        """

    def observe(self, name: str, values: Array, shards: Array | None = None) -> Array:
        """Counts values into running moments of the model.

        Args:
            name: Which of `ModelSpec.moments` to update.
            values: A NumPy array `[rows, width]`.
            shards: With `learner.hosts` above 1, the column `from shard` for those rows. Without it, values
                that were computed from observations give only an estimate of the whole batch's moments.

        Returns:
            The new moments as float32 `[3, width]`: each column's count, mean and variance.
        """

    def gradient(self, data: Data, out: Array, **scalars: float) -> None:
        """Computes the gradient of the loss without taking a step, so that another trainer can `apply` it.

        Args:
            data: Columns on the device. All their rows make the batch.
            out: A flat float32 NumPy array. The gradient is written to its start, and after it the model's
                buffers as the loss left them.
            **scalars: Numbers that the loss finds in its batch under these names.
        """

    def apply(self, gradient: Any, lr: float) -> None:
        """Takes one step along a gradient that another trainer computed, and takes over its buffers.

        Args:
            gradient: What that trainer's `gradient` wrote, on this one's device.
            lr: The learning rate.
        """

    # What the runtime calls.

    def pin(self, memory: Array) -> None:
        """Prepares for batches to come from this memory."""

    def put_ahead(self, columns: Mapping[str, Array]) -> Callable[[], Data]:
        """Starts a `put` that the steps under way do not wait for. Returns a function for its result."""

    def computing(self) -> AbstractContextManager[Any]:
        """Returns the context in which an algorithm's update must run."""

    def metrics(self) -> dict[str, float]:
        """Returns the mean of each of the loss's scalars, and of `grad_norm`, since the last call."""

    def timings(self) -> dict[str, tuple[int, float]]:
        """Returns the count of instructions and the seconds of each native operation, if it is timed."""

    def weights(self) -> Weights:
        """Returns the current weights, which are valid until the next step.

        Raises:
            FloatingPointError: They hold NaN or infinity.
        """

    def load_weights(self, weights: Mapping[str, Array]) -> None:
        """Loads weights into the model, where any that are not given stay, and copies it to its target."""

    def state(self) -> Columns:
        """Returns a copy of the weights, the target and the optimizers' state, alike on both backends."""

    def load_state(self, state: Mapping[str, Array], updates: int) -> None:
        """Takes over a saved `state`, and goes on counting from `updates`."""
