"""Trains on the native kernels: a traced gradient and the optimizer's step, many steps to a call."""

import collections
import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from repertory.core.backends.all_reduce import AllReduce
from repertory.core.backends.base import BaseTrainer
from repertory.core.backends.interface import Backend, Rates, RowFunction, Training
from repertory.core.backends.native.descent import GRADIENT, METRICS, Descent, Tally
from repertory.core.backends.native.flat_model import TARGET, FlatModel
from repertory.core.backends.native.network import RowRunner
from repertory.core.data.columns import Array, Columns, Data, Field, prefixed, unprefixed
from repertory.core.models import running_moments
from repertory.core.models.weights import Weights
from repertory.core.programs.executable import timings
from repertory.core.programs.program import WEIGHTS
from repertory.core.programs.scaling import ScalableProgram
from repertory.core.seeds import Seeds
from repertory.core.tracing.function import Runtime, TracedFunction
from repertory.native.machine.runner import Crew, Routine, run
from repertory.native.steps.rows import gather

_SCALARS = "scalars"
_MOST_SCALARS = 256


class Gradient(NamedTuple):
    """The signature of the loss: the parameter groups to train, and the names of its scalars and columns."""

    groups: tuple[str, ...]
    scalars: tuple[str, ...]
    columns: frozenset[str]


class Prediction(NamedTuple):
    """The signature of `predict`."""

    heads: tuple[str, ...]
    columns: frozenset[str]


class Outcome(NamedTuple):
    """What the loss gave: the names of its metrics, and of the parameters that got a gradient."""

    metrics: tuple[str, ...]
    having: tuple[str, ...]


class NativeTrainer(BaseTrainer):
    """The `Trainer` of the native backend.

    Attributes:
        runtime: How its programs are run.
    """

    def __init__(
        self, training: Training, seeds: Seeds, backend: Backend, all_reduce: AllReduce | None = None
    ) -> None:
        super().__init__(training, seeds, all_reduce)
        threads = backend.threads or 1
        self.runtime = Runtime(
            Crew(threads) if threads > 1 else None, backend.timed, lambda text: self.notify(text)
        )
        self._model = model = FlatModel(
            training.spec, training.owner, seeds=seeds, target=training.target, threads=backend.threads
        )
        if training.tensors or not training.programs.ready_to_train:
            model.roots()  # This imports PyTorch now, and not in the middle of the first update.
        self._descent = Descent(training, model, self.runtime)
        self._scalars = model.arrays[_SCALARS] = np.zeros(_MOST_SCALARS, np.float32)
        self._scalar_places: dict[str, int] = {}  # A scalar stays in the batches until it is set again.
        self._finite = [
            model.arrays[WEIGHTS][4 * first : 4 * (first + size)].view(np.float32)
            for first, size in model.parts[WEIGHTS].spans(model.parameters)
        ]
        self._tallies: dict[Hashable, Tally] = {}
        self._predictions: dict[Prediction, RowFunction] = {}
        self._predictor = RowRunner(
            "predicting",
            model,
            self._predictions,
            training.programs.for_training,
            training.guards,
            self.runtime,
        )
        self._gradient = TracedFunction(
            "the loss", self._backward, _LossHost(self), self.runtime, self._ready_made, training.guards
        )
        self._kept_buffers: Columns = {}  # as the last call of `gradient` left them

    def _ready_made(self, signature: Hashable) -> ScalableProgram | None:
        return self._training.programs.for_training.ready_made.get(signature)

    # Moving and evaluating data.

    def pin(self, memory: Array) -> None:
        """Does nothing, since there is no device to copy to."""

    def computing(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def put_ahead(self, columns: Mapping[str, Array]) -> Callable[[], Data]:
        return lambda: self.put(columns)

    def put(self, columns: Mapping[str, Array]) -> Data:
        if self._training.tensors:
            return {name: sys.modules["torch"].from_numpy(column) for name, column in columns.items()}
        return {name: np.ascontiguousarray(column) for name, column in columns.items()}

    def fetch(self, column: Any) -> Array:
        return np.asarray(column)

    def _arrays(self, data: Data) -> Columns:
        if self._training.tensors:
            return {
                name: column.contiguous().numpy(force=column.requires_grad) for name, column in data.items()
            }
        return data

    def take(self, data: Data, rows: Array) -> Data:
        taken = {}
        for name, column in self._arrays(data).items():
            taken[name] = np.empty((len(rows), *column.shape[1:]), column.dtype)
            gather(column, rows, taken[name])
        return self.put(taken)

    def _outputs(self, data: Data, heads: Sequence[str]) -> Columns:
        # Without `restart`, the rows are not sequences, and each starts from its own state.
        columns = {name: column for name, column in self._arrays(data).items() if name != "restart"}
        signature = Prediction(tuple(heads), frozenset(columns))
        if signature not in self._predictions:
            spec, predict = self._training.spec, self._training.predict
            outputs = {name: Field("float32", (spec.widths.get(name, 1),)) for name in heads} | spec.memory
            self._predictions[signature] = RowFunction(
                {}, outputs, lambda model, tensors: predict(model, model.batch(tensors), signature.heads)
            )
        return self._predict(signature, columns)

    def _predict(self, signature: Prediction, columns: Columns) -> Columns:
        return self._predictor(signature, columns)

    # A gradient step.

    def _backward(self, signature: Gradient, tensors: dict[str, Any]) -> Outcome:
        """Computes the loss in PyTorch, and writes its gradient, metrics and priorities to their slots."""
        import torch

        model, descent = self._model, self._descent
        scalars = {
            name: model.tensor(_SCALARS, self._scalars)[index] for index, name in enumerate(signature.scalars)
        }
        parameters = {
            name: parameter
            for name, parameter in model.module.named_parameters()
            if name in descent.gradient.arrays
        }
        with torch.enable_grad():
            results = self._run_loss(model.module, tensors, scalars, signature.groups)
            results["loss"].backward()
        with torch.no_grad():
            having = tuple(name for name, parameter in parameters.items() if parameter.grad is not None)
            for name in having:
                model.tensor(GRADIENT, descent.gradient.arrays[name]).copy_(parameters[name].grad.to_dense())
            model.module.zero_grad()
            if "priority" in results:
                tensors["priority"].copy_(results.pop("priority"))
            metrics = model.tensor(METRICS, descent.metrics)
            for index, value in enumerate(results.values()):
                metrics[index] = value
            model.settle()
        return Outcome(tuple(results), having)

    def _differentiate(
        self,
        data: Data,
        start: int,
        rows: int,
        runs: int,
        groups: tuple[str, ...],
        scalars: Mapping[str, float],
        then: Any,
    ) -> tuple[int, Outcome]:
        """Computes the gradients of up to `runs` batches, and after each runs the routines from `then`."""
        return self._gradient(
            self._signature(data, groups, scalars), self._arrays(data), start, rows, runs, then
        )

    def _signature(self, data: Data, groups: tuple[str, ...], scalars: Mapping[str, float]) -> Gradient:
        """Writes the scalars to their slot, and returns the signature of the loss."""
        for name, value in scalars.items():
            self._scalars[self._scalar_places.setdefault(name, len(self._scalar_places))] = value
        return Gradient(groups, tuple(self._scalar_places), frozenset(data))

    def _tally(self, groups: tuple[str, ...], outcome: Outcome) -> tuple[Routine, ...]:
        key = (groups, outcome)
        if key not in self._tallies:
            self._tallies[key] = self._descent.tally(outcome.metrics, groups, outcome.having)
        return (self._tallies[key].routine,)

    @functools.cached_property
    def _target_routine(self) -> Routine:
        return self._descent.target_routine()

    def _set_rates(self, lr: Rates) -> tuple[str, ...]:
        """Sets the learning rates, and returns the parameter groups that they are for."""
        rates = self._rates_by_group(lr)
        for index, group in enumerate(self._group_steps):
            self._descent.rates[index] = rates.get(group, 0)
        return tuple(rates)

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
        if self._all_reduce.connection or self._descent.in_pytorch:
            return super()._steps(data, start, size, count, lr, target_share, scalars)
        groups = self._set_rates(lr)
        moves_target = (self._target_routine,) if 0 < target_share < 1 else ()
        self._descent.target_share[0] = target_share
        count = 1 if target_share == 1 else count
        done, _ = self._differentiate(
            data,
            start,
            size,
            count,
            groups,
            scalars,
            lambda outcome: self._tally(groups, outcome) + moves_target,
        )
        self._count(groups, done)
        if target_share == 1:
            self.copy_to_target()
        return done

    def _step(self, data: Data, rows: slice, lr: Rates, scalars: Mapping[str, float]) -> None:
        if not isinstance(rows, slice) or rows.step not in (None, 1):  # A program needs adjacent rows.
            taken = {name: np.ascontiguousarray(column[rows]) for name, column in self._arrays(data).items()}
            self._step(self.put(taken), slice(None), lr, scalars)
            if "priority" in taken:
                self.fetch(data["priority"])[rows] = taken["priority"]
            return
        groups = self._set_rates(lr)
        start, stop, _ = rows.indices(len(next(iter(data.values()))))
        then = functools.partial(self._tally, groups)
        _, outcome = self._differentiate(data, start, stop - start, 1, groups, scalars, then)
        self._finish_step(groups, outcome)

    def _shared_step(
        self, data: Data | None, rows: slice, weight: float, lr: Rates, scalars: Mapping[str, float]
    ) -> None:
        groups, gradient = self._set_rates(lr), self._descent.gradient
        before = [buffer.copy() for buffer in self._changing_buffers]
        outcome = Outcome((), ())
        if data:
            count = rows.stop - rows.start
            _, outcome = self._differentiate(data, rows.start, count, 1, groups, scalars, lambda _: ())
        having = [name in outcome.having for name in gradient.arrays]
        for has, array in zip(having, gradient.arrays.values(), strict=True):
            if not has:  # Another learner's rows may give it one.
                array.fill(0)
        changes = [
            np.subtract(new, old, np.zeros(new.shape), where=new != old, dtype=np.float64).ravel()
            for new, old in zip(self._changing_buffers, before, strict=True)
        ]
        ours = gradient.bytes.view(np.float32)
        flat = np.concatenate([ours, *changes, having], dtype=np.float32)
        flat[: -len(having)] *= np.float32(weight)
        self._all_reduce.add_up(flat)

        ours[:], rest = flat[: len(ours)], flat[len(ours) :]
        for buffer, old in zip(self._changing_buffers, before, strict=True):
            change, rest = rest[: old.size].reshape(old.shape), rest[old.size :]
            buffer[...] = old + (change if old.dtype.kind == "f" else change.round().astype(np.int64))
        outcome = outcome._replace(having=tuple(itertools.compress(gradient.arrays, rest)))
        self._run(self._tally(groups, outcome))
        self._finish_step(groups, outcome)

    @functools.cached_property
    def _changing_buffers(self) -> list[Array]:
        """The buffers that a loss may change, as batch normalisation does."""
        arrays = self._model.parts[WEIGHTS].arrays
        return [arrays[name] for name in self._model.buffers if not name.startswith("moments.")]

    def _finish_step(self, groups: tuple[str, ...], outcome: Outcome) -> None:
        if self._descent.in_pytorch:
            self._descent.step_in_pytorch(groups, outcome.having)
        self._count(groups, 1)

    def _run(self, routines: tuple[Routine, ...]) -> None:
        run(routines, 1, self.runtime.crew, self.runtime.timed)

    # A gradient step that is split between a collector and the learner.

    def gradient(self, data: Data, out: Array, **scalars: float) -> None:
        weights, gradient = self._model.parts[WEIGHTS].arrays, self._descent.gradient.bytes.view(np.float32)
        # The published buffers lag by several gradients, which would slow a running mean as much.
        for name, kept in self._kept_buffers.items():
            weights[name][...] = kept
        gradient.fill(0)
        rows = len(next(iter(data.values())))
        self._differentiate(
            data, 0, rows, 1, tuple(self._group_steps), scalars, functools.partial(self._tally, ())
        )
        self._kept_buffers = {name: weights[name].copy() for name in self._model.buffers}
        flat = np.concatenate(
            [gradient, *(buffer.ravel() for buffer in self._kept_buffers.values())],
            dtype=np.float32,
            casting="unsafe",
        )
        out[: len(flat)] = flat

    def _apply(self, gradient: Any, lr: float) -> None:
        sent, ours = self.fetch(gradient), self._descent.gradient.bytes.view(np.float32)
        start = len(ours)
        ours[:] = sent[:start]
        for name in self._model.buffers:
            buffer = self._model.parts[WEIGHTS].arrays[name]
            values = sent[start : start + buffer.size].reshape(buffer.shape)
            # Buffers travel as float32. A value that did not change is kept, so that it loses no precision.
            np.copyto(buffer, values, "unsafe", where=values != buffer.astype(np.float32))
            start += buffer.size
        groups, outcome = self._set_rates(lr), Outcome((), tuple(self._descent.gradient.arrays))
        self._run(self._tally(groups, outcome))
        self._finish_step(groups, outcome)

    # The target, the moments and the metrics.

    def copy_to_target(self, share: float = 1) -> None:
        if share == 1:
            self._model.arrays[TARGET][:] = self._model.arrays[WEIGHTS]
        else:
            self._descent.target_share[0] = share
            self._run((self._target_routine,))

    def _merge_moments(self, name: str, added: Array) -> Array:
        kept = self._model.parts[WEIGHTS].arrays[f"moments.{name}"]
        kept[:] = running_moments.merged(kept, added)
        return kept.copy()

    def metrics(self) -> dict[str, float]:
        totals: dict[str, Array] = collections.defaultdict(lambda: np.zeros(2))  # each metric's sum and count
        for tally in self._tallies.values():
            if count := tally.sums[-1]:
                for name, total in zip(tally.names, tally.sums, strict=False):
                    totals[name] += (total, count)
                tally.sums.fill(0)
        return {name: float(total / count) for name, (total, count) in totals.items()}

    def timings(self) -> dict[str, tuple[int, float]]:
        return timings(self.runtime.executables)

    # Saving and loading.

    def weights(self) -> Weights:
        if not all(np.isfinite(span).all() for span in self._finite):
            raise FloatingPointError(f"the weights hold NaN or infinity after update {self.updates}")
        return self._model.weights()

    def load_weights(self, weights: Mapping[str, Array]) -> None:
        kept = self._model.weights()
        kept.assign(kept.arrays | dict(weights))
        if self._training.target:
            self.copy_to_target()

    def _state(self) -> Columns:
        state = self._descent.state()
        for slot in self._model.parts:
            state |= prefixed(slot, self._model.weights(slot).copy())
        if not self._training.programs.ready_to_train:
            state["random/torch"] = sys.modules["torch"].get_rng_state().numpy()
        return state

    def _load_state(self, state: Mapping[str, Array]) -> None:
        for slot, part in self._model.parts.items():
            part.assign(unprefixed(slot, state))
        self._descent.load_state(state, self._group_steps)
        if "random/torch" in state and not self._training.programs.ready_to_train:
            sys.modules["torch"].set_rng_state(sys.modules["torch"].tensor(state["random/torch"]))


class _LossHost:
    """The `Host` of the loss, which also writes to the slots of the gradient and the metrics."""

    def __init__(self, trainer: NativeTrainer) -> None:
        self._model, self._descent = trainer._model, trainer._descent
        self.arrays = self._model.arrays
        self.roots = self._model.roots

    def tensors(self) -> Iterator[tuple[Any, str, int]]:
        for array in self._descent.gradient.arrays.values():
            self._model.tensor(GRADIENT, array)
        for slot in (METRICS, _SCALARS):
            self._model.tensor(slot, self.arrays[slot])
        return self._model.tensors()
