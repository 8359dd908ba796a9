"""The PyTorch backend, which runs every model. Nothing is read back from the device inside an update."""

import copy
import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from core.columns import Array, Columns, prefixed, under
from core.config.sections import PolicySettings
from core.models.device import Device, Graphed, Tensors
from core.models.interface import Backend, Data, Loss
from core.models.modules import Model
from core.models.spec import ModelSpec
from core.models.weights import Weights
from core.seeds import Seeds

_MOMENTS = {"adam/first/": "exp_avg", "adam/second/": "exp_avg_sq"}


def _host(tensor: Tensor) -> Array:
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).numpy()


class _Mirror:
    """A module's state and a `Weights`, copied either way."""

    def __init__(self, model: Model) -> None:
        self.weights = Weights(model.fields())
        self._model = model
        self._host = {name: torch.from_numpy(array) for name, array in self.weights.arrays.items()}

    def upload(self) -> None:
        for name, tensor in self._model.state_dict().items():
            tensor.copy_(self._host[name])

    def download(self) -> Weights:
        for name, tensor in self._model.state_dict().items():  # afresh: a module may rebind its buffers
            self._host[name].copy_(tensor)
        return self.weights


class TorchNetwork:
    def __init__(self, spec: ModelSpec, backend: Backend) -> None:
        self._spec, self._device = spec, Device(backend)
        with self._device.computing():
            self._model = Model(spec, Seeds(0)).to(self._device.where).eval().requires_grad_(False)
        self._mirror = _Mirror(self._model)
        self.weights = self._mirror.weights
        self._run: Callable[[Tensors], Tensors] = self._forward
        if backend.graphs:
            self._run = Graphed(self._forward, self._device.capture, pad=True)

    def pin(self, memory: Array) -> None:
        self._device.pin(memory)

    def refresh(self) -> None:
        with self._device.computing():
            self._mirror.upload()

    def _forward(self, columns: Tensors) -> Tensors:
        with self._device.precision():
            outputs: Tensors = self._model(
                self._spec.observation.tree(columns.__getitem__), self._spec.acting
            )
        return outputs

    def __call__(self, observation: Mapping[str, Array]) -> Columns:
        with torch.inference_mode(), self._device.computing():
            outputs = self._run(self._device.put(observation))
            return {name: outputs[name].contiguous().cpu().numpy() for name in self._spec.acting}


class TorchTrainer:
    def __init__(
        self,
        spec: ModelSpec,
        settings: PolicySettings,
        loss: Loss,
        target: bool,
        seeds: Seeds,
        backend: Backend,
    ) -> None:
        self.updates, self.rng = 0, seeds.child("trainer").generator()
        self._spec, self._settings, self._loss = spec, settings, loss
        self._device = device = Device(backend)
        with device.computing():
            self._model = model = Model(spec, seeds).to(device.where)
            self._mirrors = {"weights/": _Mirror(model)}
            if target:
                vars(model)["target"] = copy.deepcopy(model).eval().requires_grad_(False)
                self._mirrors["target/"] = _Mirror(model.target)
            # Tensors, so that a captured graph sees them change.
            self._scalars = {"lr": torch.zeros((), device=device.where)}
        self._parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._optimizer = torch.optim.Adam(
            self._parameters.values(),
            lr=self._scalars["lr"],
            eps=settings.adam_eps,
            weight_decay=settings.weight_decay,
            fused=True,
            capturable=device.cuda,
        )
        self._run: Callable[[Tensors], Tensors] = self._step
        if backend.graphs:
            self._run = Graphed(self._step, device.capture, pad=False)
        self._names: list[str] = []
        self._sums: Tensor | None = None
        self._summed = 0

    def pin(self, memory: Array) -> None:
        self._device.pin(memory)

    def put(self, columns: Mapping[str, Array]) -> Data:
        return self._device.put(columns)

    def fetch(self, column: Tensor) -> Array:
        with self._device.computing():
            return column.cpu().numpy()

    def take(self, data: Data, rows: Array) -> Data:
        index = self._device.put({"rows": rows})["rows"]
        with self._device.computing():
            return {name: column.index_select(0, index) for name, column in data.items()}

    def _structured(self, columns: Tensors) -> Data:
        batch: Data = dict(columns)
        for name in ("observation", "next_observation"):
            if self._spec.observation.leaves(name)[0].name in batch:
                batch[name] = self._spec.observation.tree(batch.pop, name)
        return batch

    def predict(self, data: Data, head: str) -> Array:
        rows, size, outputs = len(next(iter(data.values()))), max(self._settings.batch_size, 256), []
        self._model.eval()
        with torch.no_grad(), self._device.computing(), self._device.precision():
            for start in range(0, rows, size):
                batch = self._structured(
                    {name: column[start : start + size] for name, column in data.items()}
                )
                outputs.append(self._model(batch["observation"], [head])[head])
            result = torch.cat(outputs).cpu().numpy()
        self._model.train()
        return result

    def _step(self, columns: Tensors) -> Tensors:
        self._optimizer.zero_grad()
        with self._device.precision():
            results = self._loss(self._model, self._structured(columns) | self._scalars)
        results["loss"].backward()
        limit = self._settings.max_grad_norm or math.inf
        results["grad_norm"] = torch.nn.utils.clip_grad_norm_(self._parameters.values(), limit, foreach=True)
        self._optimizer.step()
        outputs = {"priority": results.pop("priority").detach()} if "priority" in results else {}
        self._names = list(results)
        with torch.no_grad():
            return outputs | {"metrics": torch.stack(list(results.values()))}

    def step(self, data: Data, rows: slice, lr: float, **scalars: float) -> None:
        with self._device.computing():
            for name, value in (scalars | {"lr": lr}).items():
                if name not in self._scalars:
                    self._scalars[name] = torch.zeros((), device=self._device.where)
                self._scalars[name].fill_(value)
            batch = {name: column[rows] for name, column in data.items()}
            outputs = self._run(batch)
            if "priority" in outputs:
                batch["priority"].copy_(outputs["priority"])
            self._sums = (
                outputs["metrics"].clone() if self._sums is None else self._sums.add_(outputs["metrics"])
            )
        self.updates += 1
        self._summed += 1

    def copy_to_target(self) -> None:
        with self._device.computing():
            self._model.target.load_state_dict(self._model.state_dict())

    def metrics(self) -> dict[str, float]:
        if self._sums is None:
            return {}
        means = dict(zip(self._names, (self.fetch(self._sums) / self._summed).tolist(), strict=True))
        self._sums, self._summed = None, 0
        return means | self._device.metrics()

    def weights(self) -> Weights:
        with self._device.computing(), torch.no_grad():
            if not torch.nn.utils.get_total_norm(list(self._parameters.values())).isfinite():
                raise FloatingPointError(f"the weights hold NaN or infinity after update {self.updates}")
            return self._mirrors["weights/"].download()

    def load_weights(self, weights: Mapping[str, Array]) -> None:
        for mirror in self._mirrors.values():
            self._upload(mirror, weights)

    def _upload(self, mirror: _Mirror, weights: Mapping[str, Array]) -> None:
        mirror.weights.assign(weights)
        with self._device.computing():
            mirror.upload()

    def state(self) -> Columns:
        self.weights()
        state: Columns = {} if self._device.cuda else {"random/torch": torch.get_rng_state().numpy()}
        with self._device.computing():
            for prefix, mirror in self._mirrors.items():
                state |= prefixed(prefix, mirror.download().copy())
            for prefix, moment in _MOMENTS.items():
                for name, parameter in self._parameters.items():
                    kept = self._optimizer.state.get(parameter)
                    state[prefix + name] = _host(kept[moment] if kept else torch.zeros_like(parameter))
        return state

    def load_state(self, state: Mapping[str, Array], updates: int) -> None:
        self.updates = updates
        for prefix, mirror in self._mirrors.items():
            self._upload(mirror, under(prefix, state))
        if "random/torch" in state:
            torch.set_rng_state(torch.tensor(state["random/torch"]))
        with self._device.computing():
            for name, parameter in self._parameters.items():
                # `empty_like` keeps the parameter's memory format, which the fused kernel assumes.
                self._optimizer.state[parameter] = {
                    moment: torch.empty_like(parameter).copy_(torch.tensor(state[prefix + name]))
                    for prefix, moment in _MOMENTS.items()
                } | {"step": torch.tensor(float(updates), device=self._device.where)}
