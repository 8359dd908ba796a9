"""The backend for default MLPs on a CPU, where PyTorch's dispatch would cost more than the arithmetic."""

import collections
import math
from collections.abc import Mapping

import numpy as np

from core.columns import Array, Columns, Fields, prefixed, under
from core.config.sections import PolicySettings
from core.models import features
from core.models.interface import Data, Loss
from core.models.spec import ModelSpec
from core.models.weights import Weights
from core.seeds import Seeds
from native import mlp
from native.rows import gather


def plain_fields(spec: ModelSpec) -> Fields:
    return spec.head_fields(features.width(spec.observation))


class NativeModel:
    """What a native loss is given. `backward` follows the last `forward` of the same output."""

    target: "NativeModel"

    def __init__(self, spec: ModelSpec, *, trained: bool = False) -> None:
        self.weights = Weights(plain_fields(spec))
        self.flat = self.weights.bytes.view(np.float32)
        self.gradient = np.zeros_like(self.flat) if trained else None
        self._constants, self._nets, start = spec.constants, {}, 0
        inputs = features.width(spec.observation)
        shapes = {head: spec.sizes(head, inputs) for head in spec.heads}
        for name, sizes in (shapes | {name: [0, size] for name, size in spec.constants.items()}).items():
            part = slice(start, start := start + int(np.dot(np.add(sizes[:-1], 1), sizes[1:])))
            gradient = None if self.gradient is None else self.gradient[part]
            self._nets[name] = mlp.Mlp(sizes, spec.activation, self.flat[part], gradient)

    def forward(self, output: str, observation: Array) -> Array:
        return self._nets[output].forward(observation[:, :0] if output in self._constants else observation)

    def backward(self, output: str, gradient: Array) -> None:
        self._nets[output].backward(gradient)


class NativeNetwork:
    def __init__(self, spec: ModelSpec) -> None:
        self._model, self._acting = NativeModel(spec), spec.acting
        self._features = features.Features(spec.observation)
        self.weights = self._model.weights

    def pin(self, memory: Array) -> None:
        """There is no device."""

    def refresh(self) -> None:
        """The kernels read `weights` in place."""

    def __call__(self, observation: Mapping[str, Array]) -> Columns:
        inputs = self._features(observation)
        return {name: self._model.forward(name, inputs) for name in self._acting}


class NativeTrainer:
    def __init__(
        self, spec: ModelSpec, settings: PolicySettings, loss: Loss, target: bool, seeds: Seeds
    ) -> None:
        self.updates, self.rng = 0, seeds.child("trainer").generator()
        self._loss = loss
        self._rule = settings.adam_eps, settings.weight_decay, settings.max_grad_norm or math.inf
        self._model = model = NativeModel(spec, trained=True)
        self._parts = {"weights/": model.weights}
        self._parts |= {f"adam/{moment}/": Weights(plain_fields(spec)) for moment in ("first", "second")}
        if target:
            model.target = NativeModel(spec)
            self._parts["target/"] = model.target.weights
        assert model.gradient is not None
        moments = (self._parts[f"adam/{moment}/"].bytes.view(np.float32) for moment in ("first", "second"))
        self._buffers: tuple[Array, ...] = (model.flat, model.gradient, *moments)
        self._observations = {
            name: (features.Features(spec.observation, name), list(spec.observation.fields(name)))
            for name in ("observation", "next_observation")
        }
        self._sums: dict[str, float] = collections.defaultdict(float)
        self._summed = 0
        self.load_weights(
            spec.initial_heads(features.width(spec.observation), seeds.child("heads").generator())
        )

    def pin(self, memory: Array) -> None:
        """There is no device."""

    def put(self, columns: Mapping[str, Array]) -> Data:
        data = dict(columns)
        for name, (encode, leaves) in self._observations.items():
            if leaves[0] in data:
                data[name] = encode({leaf: data.pop(leaf) for leaf in leaves})
        return data

    def fetch(self, column: Array) -> Array:
        return column

    def take(self, data: Data, rows: Array) -> Data:
        taken = {
            name: np.empty((len(rows), *column.shape[1:]), column.dtype) for name, column in data.items()
        }
        for name, column in data.items():
            gather(column, rows, taken[name])
        return taken

    def predict(self, data: Data, head: str) -> Array:
        inputs = data["observation"]  # in pieces whose activations stay in cache
        return np.concatenate(
            [self._model.forward(head, inputs[i : i + 256]) for i in range(0, len(inputs), 256)]
        )

    def step(self, data: Data, rows: slice, lr: float, **scalars: float) -> None:
        batch = {name: column[rows] for name, column in data.items()}
        batch.update(scalars)
        metrics = self._loss(self._model, batch)
        self.updates += 1
        parameters, gradient, first, second = self._buffers
        eps, decay, limit = self._rule
        metrics["grad_norm"] = mlp.adam(
            parameters, gradient, first, second, self.updates, lr, eps, decay, limit
        )
        for name, value in metrics.items():
            self._sums[name] += value
        self._summed += 1

    def copy_to_target(self) -> None:
        self._model.target.flat[:] = self._model.flat

    def metrics(self) -> dict[str, float]:
        means = {name: total / self._summed for name, total in self._sums.items()}
        self._sums.clear()
        self._summed = 0
        return means

    def weights(self) -> Weights:
        if not np.isfinite(self._model.flat).all():
            raise FloatingPointError(f"the weights hold NaN or infinity after update {self.updates}")
        return self._model.weights

    def load_weights(self, weights: Mapping[str, Array]) -> None:
        self._model.weights.assign(weights)
        if "target/" in self._parts:
            self.copy_to_target()

    def state(self) -> Columns:
        self.weights()
        return {
            k: v for prefix, part in self._parts.items() for k, v in prefixed(prefix, part.copy()).items()
        }

    def load_state(self, state: Mapping[str, Array], updates: int) -> None:
        self.updates = updates
        for prefix, part in self._parts.items():
            part.assign(under(prefix, state))
