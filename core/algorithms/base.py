"""What an algorithm provides. It never sees the transport, and imports PyTorch only inside its loss."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from core.columns import Array, Columns, Fields
from core.config.sections import PolicySettings
from core.models.interface import Backend, Data, Trainer
from core.models.native import NativeModel, NativeTrainer
from core.models.spec import ModelSpec
from core.replay.batches import Rounds, Transitions
from core.seeds import Seeds
from core.spaces import Spaces


@dataclass
class Explorer:
    """Who is exploring, and when."""

    rng: np.random.Generator
    env_steps: int = 0
    collector: int = 0
    collectors: int = 1


class Batch(NamedTuple):
    host: Columns  # as replay laid them out
    data: Data  # the same, put on the trainer's device
    env_steps: int  # where schedules stand


class Algorithm(ABC):
    Settings: ClassVar[type[PolicySettings]]
    keeps_target: ClassVar[bool] = False

    model: ModelSpec
    choice: Fields  # what `explore` records for each step: `action`, and anything the update needs
    wants: Transitions | Rounds

    def __init__(self, settings: Any, spaces: Spaces) -> None:
        """Raises `ConfigError` for spaces that the algorithm cannot serve."""
        self.settings, self.spaces = settings, spaces

    @abstractmethod
    def explore(self, outputs: Columns, choice: Columns, explorer: Explorer) -> None:
        """Fills `choice` from the network's `outputs`, a row for each lane."""

    @abstractmethod
    def greedy(self, outputs: Columns) -> Array: ...

    @abstractmethod
    def update(self, trainer: Trainer, batch: Batch) -> Iterator[None]:
        """Trains on what replay sent, yielding after each gradient step so that the learner can answer."""

    @abstractmethod
    def loss(self, model: Any, batch: Data) -> dict[str, Any]:
        """In PyTorch: `loss`, a `priority` for each row if there is one, and scalar metrics."""

    def native_loss(self, model: NativeModel, batch: Data) -> dict[str, float]:
        """The same on kernels: leaves the gradient in `model`, the priorities in `batch`."""
        raise NotImplementedError

    @property
    def native_obstacle(self) -> str | None:
        """Why updates need PyTorch, if they do. A kernel stands only for the loss written beside it."""
        owner = next(c for c in type(self).__mro__ if vars(c).keys() & {"loss", "native_loss"})
        return self.model.native_obstacle or (None if "native_loss" in vars(owner) else "a custom loss")

    def trainer(self, backend: Backend, seeds: Seeds) -> Trainer:
        if backend.native:
            return NativeTrainer(self.model, self.settings, self.native_loss, self.keeps_target, seeds)
        from core.models.pytorch import TorchTrainer

        return TorchTrainer(self.model, self.settings, self.loss, self.keeps_target, seeds, backend)
