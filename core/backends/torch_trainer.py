"""Training under PyTorch, which can run every model.

Nothing is read back from the device inside an update, so that a GPU is never left waiting for Python.
"""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from repertory.core.backends.all_reduce import AllReduce
from repertory.core.backends.base import BaseTrainer
from repertory.core.backends.device import Device, Tensors
from repertory.core.backends.gradient_sum import GradientSum, unflatten_into
from repertory.core.backends.graphs import Graphed
from repertory.core.backends.interface import Backend, Rates, Training
from repertory.core.backends.mirror import Mirror
from repertory.core.backends.optimizers import TorchOptimizer
from repertory.core.data.columns import Array, Columns, Data, prefixed, unprefixed
from repertory.core.models import running_moments
from repertory.core.models.modules import Model
from repertory.core.models.weights import Weights
from repertory.core.seeds import Seeds


class _Outcome(NamedTuple):
    """What a gradient step gives: the loss's scalars in the order of their names, and any priorities."""

    names: tuple[str, ...]
    metrics: Tensor
    priority: Tensor | None


class _MetricSums:
    """Sums of the loss's scalars, which stay on the device until their means are asked for."""

    def __init__(self) -> None:
        # Steps may report different sets of scalars. Each set has a vector of sums, and a count of steps.
        self._sums: dict[tuple[str, ...], tuple[Tensor, int]] = {}

    def add(self, names: Sequence[str], values: Tensor) -> None:
        """Counts one step's scalars, which `values` has in the order of `names`."""
        total, count = self._sums.get(tuple(names), (0, 0))
        self._sums[tuple(names)] = (total + values.detach(), count + 1)

    def take_means(self) -> dict[str, float]:
        """Returns each scalar's mean over the steps that reported it, and starts again."""
        totals: dict[str, tuple[float, int]] = {}
        for names, (values, steps) in self._sums.items():
            for name, value in zip(names, values.tolist(), strict=True):
                total, count = totals.get(name, (0, 0))
                totals[name] = (total + value, count + steps)
        self._sums.clear()
        return {name: total / count for name, (total, count) in totals.items()}


class TorchTrainer(BaseTrainer):
    """The `Trainer` of the PyTorch backend."""

    def __init__(
        self, training: Training, seeds: Seeds, backend: Backend, all_reduce: AllReduce | None = None
    ) -> None:
        super().__init__(training, seeds, all_reduce)
        self._spec = spec = training.spec
        self._settings = training.settings
        self._backend = backend
        self._device = device = Device(backend)

        with device.computing():
            self._model = model = Model(spec, seeds).to(device.where)
            self._mirrors = {"weights/": Mirror(model, device)}  # by their prefix in a saved state
            if training.target:
                with torch.no_grad():  # Otherwise a scripted module's copies would depend on their originals.
                    copied = copy.deepcopy(model).eval().requires_grad_(False)
                vars(model)["target"] = copied  # A plain assignment would make it a submodule.
                self._mirrors["target/"] = Mirror(model.target, device)
        self._scalars: Tensors = {}  # They are tensors, so that a captured graph sees them change.

        self._parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._groups: dict[str, Tensors] = {group: {} for group in spec.trained}
        for name, parameter in self._parameters.items():
            self._groups[spec.group_of(name)][name] = parameter
        with device.computing():
            self._optimizers = {
                group: TorchOptimizer(training.optimizer_of(group), training.settings, parameters)
                for group, parameters in self._groups.items()
                if parameters
            }

        # Each set of parameter groups that train together has its own step function.
        self._step_functions: dict[tuple[str, ...], Callable[[Tensors], _Outcome]] = {}
        self._metric_sums = _MetricSums()
        self._kept_buffers: list[Tensor] = []  # as the last call of `gradient` left them
        self._gradient_sums: dict[tuple[str, ...], GradientSum] = {}  # likewise, with other learners

    # Moving and evaluating data.

    def pin(self, memory: Array) -> None:
        self._device.pin(memory)

    def computing(self) -> contextlib.AbstractContextManager[Any]:
        return self._device.computing()

    def put(self, columns: Mapping[str, Array]) -> Data:
        with self._device.computing():
            return self._device.put(columns)

    def put_ahead(self, columns: Mapping[str, Array]) -> Callable[[], Data]:
        return self._device.put_ahead(columns)

    def fetch(self, column: Tensor) -> Array:
        with self._device.computing():
            return column.cpu().numpy()

    def take(self, data: Data, rows: Array) -> Data:
        with self._device.computing():
            index = self._device.put({"rows": rows})["rows"]
            return {
                name: column.index_select(0, torch.from_numpy(rows) if column.is_cpu else index)
                for name, column in data.items()
            }

    def _outputs(self, data: Data, heads: Sequence[str]) -> Columns:
        model = self._model
        rows = len(next(iter(data.values())))
        size = max(min(self._settings.batch_size, 4096), 256)  # This bounds the activations' memory.
        # Without `restart`, the rows are not sequences, and each starts from its own state.
        columns = {name: column for name, column in data.items() if name != "restart"}
        with torch.no_grad(), self._device.computing(), self._device.precision(), model.evaluating():
            parts = []
            for start in range(0, rows, size):
                chunk = {name: column[start : start + size] for name, column in columns.items()}
                parts.append(self._training.predict(model, model.batch(chunk), heads))
            names = [*heads, *self._spec.memory]
            return {name: torch.cat([part[name] for part in parts]).cpu().numpy() for name in names}

    # A gradient step.

    def _step(self, data: Data, rows: slice, lr: Rates, scalars: Mapping[str, float]) -> None:
        with self._device.computing():
            self._set_scalars(scalars)
            groups = self._begin_step(lr)
            if groups not in self._step_functions:
                self._step_functions[groups] = self._make_step_function(groups)
            batch = {name: column[rows] for name, column in data.items()}
            outcome = self._step_functions[groups](batch)
            if outcome.priority is not None:
                batch["priority"].copy_(outcome.priority)
            self._metric_sums.add(outcome.names, outcome.metrics)

    def _shared_step(
        self, data: Data | None, rows: slice, weight: float, lr: Rates, scalars: Mapping[str, float]
    ) -> None:
        assert self._all_reduce.connection
        groups = tuple(self._rates_by_group(lr))
        if groups not in self._gradient_sums:
            parameters = [parameter for group in groups for parameter in self._groups[group].values()]
            self._gradient_sums[groups] = GradientSum(parameters)
        with self._device.computing():
            self._set_scalars(scalars)
            self._drop_gradients()
            before = [buffer.clone() for buffer in self._changing_buffers()]
            results: Tensors = {}
            if data:
                batch = {name: column[rows] for name, column in data.items()}
                with self._device.precision():
                    results = self._run_loss(self._model, batch, self._scalars, groups)
                if "priority" in results:
                    batch["priority"].copy_(results.pop("priority").detach())
            pairs = list(zip(self._changing_buffers(), before, strict=True))
            changes = [
                weight * (new.float() - old.float()).where(new != old, 0).detach() for new, old in pairs
            ]
            loss = weight * results["loss"] if data else None
            self._gradient_sums[groups](self._all_reduce.connection, loss, changes)
            with torch.no_grad():
                for (buffer, old), change in zip(pairs, changes, strict=True):
                    buffer.copy_(old + (change if old.is_floating_point() else change.round().long()))
            self._begin_step(lr)  # only now, since the other learners may not have come
            results["grad_norm"] = self._descend(groups).to(self._device.where)
            with torch.no_grad():
                self._metric_sums.add(tuple(results), torch.stack(list(results.values())))

    def _changing_buffers(self) -> list[Tensor]:
        """Returns the buffers that a loss may change, as batch normalisation does."""
        saved = self._mirrors["weights/"].weights.arrays
        named = self._model.named_buffers()
        return [buffer for name, buffer in named if name in saved and not name.startswith("moments.")]

    def _set_scalars(self, scalars: Mapping[str, float]) -> None:
        for name, value in scalars.items():
            if name not in self._scalars:
                self._scalars[name] = torch.zeros((), device=self._device.where)
            self._scalars[name].fill_(value)

    def _begin_step(self, lr: Rates) -> tuple[str, ...]:
        """Sets the learning rates and counts the step. Returns the parameter groups that it trains."""
        rates = self._rates_by_group(lr)
        for group in rates.keys() & self._optimizers.keys():
            self._optimizers[group].set_rate(rates[group])
        self._count(tuple(rates), 1)
        return tuple(rates)

    def _make_step_function(self, groups: tuple[str, ...]) -> Callable[[Tensors], _Outcome]:
        function = functools.partial(self._step_on_device, groups)
        if not self._backend.graphs:
            return function
        optimizers = [each.optimizer.param_groups for each in self._optimizers.values()]
        return Graphed(
            "the update",
            function,
            self._device,
            roots=[
                self._training.owner,
                self._model,
                vars(self._model).get("target"),
                self._scalars,
                optimizers,
            ],
            forced=self._backend.graphs_forced,
            notify=lambda text: self.notify(text),
        )

    def _step_on_device(self, groups: tuple[str, ...], columns: Tensors) -> _Outcome:
        """Does the part of a step that a graph can capture."""
        results = self._backward(groups, columns)
        results["grad_norm"] = self._descend(groups)
        if self._backend.graphs:
            self._drop_gradients()  # A graph's lie in memory that the next one overwrites.
        priority = results.pop("priority").detach() if "priority" in results else None
        with torch.no_grad():
            return _Outcome(tuple(results), torch.stack(list(results.values())), priority)

    def _drop_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    def _backward(self, groups: tuple[str, ...], columns: Tensors) -> Tensors:
        """Runs the loss and leaves its gradient in the parameters."""
        self._drop_gradients()
        with self._device.precision():
            results = self._run_loss(self._model, columns, self._scalars, groups)
        results["loss"].backward()
        return results

    def _descend(self, groups: tuple[str, ...]) -> Tensor:
        """Clips and steps each of these groups. Returns the joint norm of their gradients before clipping."""
        limit = self._settings.max_grad_norm or math.inf
        norms = [
            torch.nn.utils.clip_grad_norm_(self._groups[group].values(), limit, foreach=True)
            for group in groups
        ]
        for group in filter(self._optimizers.__contains__, groups):
            self._optimizers[group].step()
        return norms[0] if len(norms) == 1 else torch.stack(norms).square().sum().sqrt()

    # A gradient step that is split between a collector and the learner.

    def gradient(self, data: Data, out: Array, **scalars: float) -> None:
        with self._device.computing():
            self._set_scalars(scalars)
            # The published buffers lag by several gradients, which would slow a running mean as much.
            for buffer, kept in zip(self._buffers(), self._kept_buffers, strict=False):
                buffer.copy_(kept)
            results = self._backward(tuple(self._groups), data)
            self._kept_buffers = [buffer.detach().clone() for buffer in self._buffers()]
            self._metric_sums.add(list(results), torch.stack(list(results.values())))
            gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters.values()]
            flat = torch.cat([part.detach().reshape(-1).float() for part in gradients + self._buffers()])
            out[: len(flat)] = flat.cpu().numpy()

    def _apply(self, gradient: Tensor, lr: float) -> None:
        with self._device.computing():
            gradients = [torch.empty_like(parameter) for parameter in self._parameters.values()]
            buffers = self._buffers()
            sent_buffers = [torch.empty_like(buffer, dtype=torch.float32) for buffer in buffers]
            unflatten_into(gradient, gradients + sent_buffers)
            for parameter, part in zip(self._parameters.values(), gradients, strict=True):
                parameter.grad = part
            # Buffers travel as float32. A value that did not change is kept, so that it loses no precision.
            for buffer, sent in zip(buffers, sent_buffers, strict=True):
                buffer.copy_(torch.where(sent == buffer.float(), buffer, sent.to(buffer.dtype)))
            groups = self._begin_step(lr)
            norm = self._descend(groups)
            self._metric_sums.add(["grad_norm"], norm[None])

    def _buffers(self, model: Model | None = None) -> list[Tensor]:
        """Returns the buffers that are among the weights, looked up anew since a module may rebind them."""
        saved = self._mirrors["weights/"].weights.arrays
        return [buffer for name, buffer in (model or self._model).named_buffers() if name in saved]

    # The target, the moments and the metrics.

    def copy_to_target(self, share: float = 1) -> None:
        model = self._model
        target = model.target
        with self._device.computing(), torch.no_grad():
            if share == 1:
                target.load_state_dict(model.state_dict())
                return
            torch._foreach_lerp_(list(target.parameters()), list(model.parameters()), share)
            for target_buffer, buffer in zip(self._buffers(target), self._buffers(), strict=True):
                target_buffer.copy_(buffer)

    def _merge_moments(self, name: str, added: Array) -> Array:
        kept = self._model.moments.get_buffer(name)
        merged = running_moments.merged(self.fetch(kept), added)
        with self._device.computing():
            kept.copy_(torch.from_numpy(merged))
        return merged

    def metrics(self) -> dict[str, float]:
        with self._device.computing():
            means = self._metric_sums.take_means()
        if not means:
            return {}
        return means | self._device.metrics()

    # Saving and loading.

    def weights(self) -> Weights:
        with self._device.computing(), torch.no_grad():
            finite = torch.nn.utils.get_total_norm(list(self._parameters.values())).isfinite()
            weights = self._mirrors["weights/"].download()
            if not finite:
                raise FloatingPointError(f"the weights hold NaN or infinity after update {self.updates}")
            return weights

    def load_weights(self, weights: Mapping[str, Array]) -> None:
        model_mirror = self._mirrors["weights/"]
        if model_mirror.weights.arrays.keys() - weights.keys():
            with self._device.computing():
                weights = model_mirror.download().copy() | dict(weights)
        for mirror in self._mirrors.values():
            self._upload(mirror, weights)

    def _upload(self, mirror: Mirror, weights: Mapping[str, Array]) -> None:
        mirror.weights.assign(weights)
        with self._device.computing():
            mirror.upload()

    def _state(self) -> Columns:
        state: Columns = {}
        with self._device.computing():
            for name, generator in self._device.generators().items():
                state[name] = generator.get_state().numpy()
            for prefix, mirror in self._mirrors.items():
                state |= prefixed(prefix, mirror.download().copy())
            for optimizer in self._optimizers.values():
                state |= optimizer.state()
        return state

    def _load_state(self, state: Mapping[str, Array]) -> None:
        for prefix, mirror in self._mirrors.items():
            self._upload(mirror, unprefixed(prefix, state))
        with self._device.computing():
            for name, generator in self._device.generators().items():
                if name in state:
                    generator.set_state(torch.tensor(state[name]))
            self._step_functions.clear()  # A graph would go on with the optimizer's old tensors.
            self._gradient_sums.clear()  # Learners that take over one state must also send alike.
            for group, optimizer in self._optimizers.items():
                optimizer.load_state(state, self._group_steps[group])
