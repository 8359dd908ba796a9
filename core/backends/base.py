"""What the two backends' trainers do alike: count steps, share them out, and check what a loss returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from repertory.core.backends.all_reduce import SHARD, AllReduce
from repertory.core.backends.interface import Rates, Training, UpdateListener
from repertory.core.data.columns import Array, Columns, Data, Field, allocate
from repertory.core.errors import ConfigError
from repertory.core.models import running_moments
from repertory.core.models.weights import Weights
from repertory.core.seeds import Seeds


class BaseTrainer(ABC):
    """The part of a `Trainer` that does not depend on what computes.

    `Trainer` documents the public methods.
    """

    def __init__(self, training: Training, seeds: Seeds, all_reduce: AllReduce | None) -> None:
        self.updates = 0
        self.rng = seeds.child("trainer").generator()
        self.listener: UpdateListener | None = None
        self.most_steps: float = 1
        self.notify: Callable[[str], None] = lambda text: None
        self._unfinished = 0  # the number of the last step that was begun with other learners
        self._training = training
        self._all_reduce = all_reduce or AllReduce(0, 1)
        self._group_steps = dict.fromkeys(training.spec.trained, 0)

    def step(self, data: Data, rows: slice, lr: Rates, **scalars: float) -> None:
        # A step that other learners left unfinished is taken again, perhaps because the listener was slow.
        if self.listener and self._unfinished != self.updates + 1:
            self.listener.before_update(self.updates + 1)
        if self._all_reduce.connection:
            self._unfinished = self.updates + 1
            self._step_together(data, rows, lr, scalars)
        else:
            self._step(data, rows, lr, scalars)
        if self.listener:
            self.listener.after_update(self.updates)

    def _step_together(self, data: Data, rows: Any, lr: Rates, scalars: Mapping[str, float]) -> None:
        """Computes this learner's part of a step, and takes the step that all the parts make."""
        data, shards = self._without_shards(data)
        if shards is None and self._all_reduce.shards > 1:
            raise ConfigError(
                "with learner.hosts above 1, a step must know which host has each row. Give"
                " trainer.step columns that come from batch.data or trainer.take, or keep the column"
                f" {SHARD!r} with yours",
                "learner.hosts",
            )
        numbers = range(len(next(iter(data.values()))))
        chosen = numbers[rows] if isinstance(rows, slice) else np.array(numbers)[self._on_cpu(rows)]
        ours, weight = self._all_reduce.part(chosen, shards, self._training.spec.unroll)
        if not len(ours):
            self._shared_step(None, slice(0), 0, lr, scalars)
        elif isinstance(ours, range) and ours.step == 1:
            self._shared_step(data, slice(ours.start, ours.stop), weight, lr, scalars)
        else:
            ours = np.array(ours)
            taken = self.take(data, ours)
            self._shared_step(taken, slice(0, len(ours)), weight, lr, scalars)
            if "priority" in data:
                data["priority"][ours] = taken["priority"]

    @staticmethod
    def _on_cpu(values: Any) -> Array:
        return np.asarray(values.cpu() if hasattr(values, "cpu") else values)

    def _without_shards(self, data: Data) -> tuple[Data, Array | None]:
        """Returns the columns other than `SHARD`, and that one if it is there."""
        if SHARD not in data:
            return data, None
        return {name: column for name, column in data.items() if name != SHARD}, self._on_cpu(data[SHARD])

    def predict(self, data: Data, heads: Sequence[str]) -> Columns:
        data, shards = self._without_shards(data)
        if shards is None or not self._all_reduce.connection:
            return self._outputs(data, heads)
        # Each shard predicts for its own rows, and all get every head's outputs.
        spec = self._training.spec
        fields = {name: Field("float32", (spec.widths.get(name, 1),)) for name in heads}
        outputs = allocate(fields | spec.memory, len(shards))
        if len(ours := np.flatnonzero(shards == self._all_reduce.shard)):
            for name, column in self._outputs(self.take(data, ours), heads).items():
                outputs[name][ours] = column
        for name in heads:
            self._all_reduce.add_up_by_shard(outputs[name])
        return outputs

    def observe(self, name: str, values: Array, shards: Array | None = None) -> Array:
        all_reduce = self._all_reduce
        if all_reduce.shards == 1:
            return self._merge_moments(name, running_moments.of(values))
        by_shard = np.zeros((all_reduce.shards, 3, values.shape[1]))
        ours = values if shards is None else values[shards == all_reduce.shard]
        if len(ours):
            by_shard[all_reduce.shard] = running_moments.of(ours)
        if shards is None:  # They stand for the whole batch, of which only a share is really here.
            by_shard[all_reduce.shard, 0] *= all_reduce.share
        all_reduce.add_up_by_shard(by_shard)
        return self._merge_moments(name, running_moments.joined(by_shard))

    def steps(
        self, data: Data, rows: slice, size: int, lr: Rates, *, target_share: float = 0, **scalars: float
    ) -> Iterator[None]:
        start, stop, _ = rows.indices(len(next(iter(data.values()))))
        while start < stop:
            size = min(size, stop - start)
            if self.listener:
                done = BaseTrainer._steps(self, data, start, size, 1, lr, target_share, scalars)
            else:
                count = int(
                    min((stop - start) // size, self.most_steps if self._training.steps_together else 1)
                )
                done = self._steps(data, start, size, count, lr, target_share, scalars)
            start += done * size
            yield

    def _steps(
        self,
        data: Data,
        start: int,
        size: int,
        count: int,
        lr: Rates,
        target_share: float,
        scalars: Mapping[str, float],
    ) -> int:
        """Takes between 1 and `count` steps, on batches of `size` rows from `start`. Returns how many."""
        self.step(data, slice(start, start + size), lr, **scalars)
        if target_share:
            self.copy_to_target(target_share)
        return 1

    def apply(self, gradient: Any, lr: float) -> None:
        if self.listener:
            self.listener.before_update(self.updates + 1)
        self._apply(gradient, lr)
        if self.listener:
            self.listener.after_update(self.updates)

    def timings(self) -> dict[str, tuple[int, float]]:
        return {}

    def state(self) -> Columns:
        self.weights()  # This raises if they are not finite, so that such weights are never saved.
        state = self._state()
        if self._training.spec.groups:
            state["adam/steps"] = np.array(list(self._group_steps.values()))
        return state

    def load_state(self, state: Mapping[str, Array], updates: int) -> None:
        self.updates = updates
        steps = state["adam/steps"].tolist() if self._training.spec.groups else [updates]
        self._group_steps = dict(zip(self._group_steps, steps, strict=True))
        self._load_state(state)

    def _rates_by_group(self, lr: Rates) -> Mapping[str, float]:
        rates = lr if isinstance(lr, Mapping) else dict.fromkeys(self._group_steps, lr)
        if unknown := rates.keys() - self._group_steps.keys():
            raise ConfigError(
                f"there is a learning rate for {min(unknown)!r}, but the objectives are"
                f" {', '.join(self._group_steps)}"
            )
        return rates

    def _count(self, groups: tuple[str, ...], steps: int) -> None:
        self.updates += steps
        for group in groups:
            self._group_steps[group] += steps

    def _run_loss(self, model: Any, columns: Data, scalars: Data, groups: tuple[str, ...]) -> dict[str, Any]:
        """Returns the loss's results in PyTorch, each as a tensor."""
        import torch

        results = self._training.loss(model, model.batch(columns) | scalars | {"groups": groups})
        if not (isinstance(results, dict) and isinstance(results.get("loss"), torch.Tensor)):
            raise ConfigError("the algorithm's loss must return a dict with a tensor under 'loss'")
        results = {
            name: value
            if isinstance(value, torch.Tensor)
            else torch.full((), float(value), device=results["loss"].device)
            for name, value in results.items()
        }
        for name, value in results.items():
            if name != "priority" and value.numel() != 1:
                raise ConfigError(
                    f"the loss's {name!r} has the shape {list(value.shape)}, but must be one number;"
                    " take its mean"
                )
        return {name: value if name == "priority" else value.reshape(()) for name, value in results.items()}

    @abstractmethod
    def _step(self, data: Data, rows: slice, lr: Rates, scalars: Mapping[str, float]) -> None: ...

    @abstractmethod
    def _shared_step(
        self, data: Data | None, rows: slice, weight: float, lr: Rates, scalars: Mapping[str, float]
    ) -> None:
        """Takes a step with the other learners, to which these adjacent rows, if any, add with this weight.

        The changes that the loss makes to the model's buffers are averaged like the gradients.
        """

    @abstractmethod
    def _outputs(self, data: Data, heads: Sequence[str]) -> Columns:
        """Does `predict` for every row."""

    @abstractmethod
    def _merge_moments(self, name: str, added: Array) -> Array:
        """Counts more moments into those of this name, and returns the result."""

    @abstractmethod
    def take(self, data: Data, rows: Array) -> Data: ...

    @abstractmethod
    def _apply(self, gradient: Any, lr: float) -> None: ...

    @abstractmethod
    def _state(self) -> Columns: ...

    @abstractmethod
    def _load_state(self, state: Mapping[str, Array]) -> None: ...

    @abstractmethod
    def copy_to_target(self, share: float = 1) -> None: ...

    @abstractmethod
    def weights(self) -> Weights: ...
