"""What the two backends' trainers do alike: count steps, call the listener, and check what a loss returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from repertory.core.backends.all_reduce import AllReduce
from repertory.core.backends.interface import Rates, Training, UpdateListener
from repertory.core.data.columns import Array, Columns, Data
from repertory.core.errors import ConfigError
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
        self._training = training
        self._all_reduce = all_reduce
        self._group_steps = dict.fromkeys(training.spec.trained, 0)

    def step(self, data: Data, rows: slice, lr: Rates, **scalars: float) -> None:
        if self.listener:
            self.listener.before_update(self.updates + 1)
        self._step(data, rows, lr, scalars)
        if self.listener:
            self.listener.after_update(self.updates)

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
    def _apply(self, gradient: Any, lr: float) -> None: ...

    @abstractmethod
    def _state(self) -> Columns: ...

    @abstractmethod
    def _load_state(self, state: Mapping[str, Array]) -> None: ...

    @abstractmethod
    def copy_to_target(self, share: float = 1) -> None: ...

    @abstractmethod
    def weights(self) -> Weights: ...
