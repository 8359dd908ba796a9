"""Inference under PyTorch, which can run every model."""

import functools
import logging
from collections.abc import Callable, Hashable, Mapping

import torch

from repertory.core.backends.device import Device, Tensors
from repertory.core.backends.graphs import Graphed
from repertory.core.backends.interface import Acting, Backend
from repertory.core.backends.mirror import Mirror
from repertory.core.data.columns import Array, Columns
from repertory.core.models.modules import Model
from repertory.core.seeds import Seeds

log = logging.getLogger(__name__)


class TorchNetwork:
    """The `Network` of the PyTorch backend."""

    native = False

    def __init__(self, acting: Acting, backend: Backend) -> None:
        self._acting = acting
        self._backend = backend
        self._device = device = Device(backend, serving=True)
        with device.computing():
            self._model = Model(acting.spec, Seeds(0)).to(device.where).eval().requires_grad_(False)
            self._mirror = Mirror(self._model, device)
            self.weights = self._mirror.download()
        self._graphed: dict[Hashable, Graphed[Tensors]] = {}

    def pin(self, memory: Array) -> None:
        self._device.pin(memory)

    def refresh(self) -> None:
        with self._device.computing():
            self._mirror.upload()

    def bound(self, function: Hashable, inputs: Columns, results: Columns) -> Callable[[], bool] | None:
        return None

    def _compute(self, function: Hashable, columns: Tensors) -> Tensors:
        with self._device.precision():
            return self._acting.functions[function].compute(self._model, columns)

    def _compute_in_graph(self, function: Hashable, inputs: Mapping[str, Array]) -> Tensors:
        if function not in self._graphed:
            self._graphed[function] = Graphed(
                "inference",
                functools.partial(self._compute, function),
                self._device,
                roots=[self._acting.owner, self._model],
                forced=self._backend.graphs_forced,
                notify=log.warning,
                pad=True,
            )
        outputs = self._graphed[function]({name: torch.from_numpy(array) for name, array in inputs.items()})
        rows = len(next(iter(inputs.values())))
        return {name: output[:rows] for name, output in outputs.items()}

    def __call__(self, function: Hashable, inputs: Mapping[str, Array]) -> Columns:
        with torch.inference_mode(), self._device.computing():
            if self._backend.graphs:
                outputs = self._compute_in_graph(function, inputs)
            else:
                outputs = self._compute(function, self._device.put(inputs))
            return {
                name: outputs[name].cpu().numpy().astype(field.dtype, order="C")
                for name, field in self._acting.functions[function].outputs.items()
            }
