"""What follows a gradient: clipping, the optimizer's step, the target's move and the metrics' sums."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from repertory.core.backends import optimizers
from repertory.core.backends.interface import Training
from repertory.core.backends.native.flat_model import TARGET, FlatModel
from repertory.core.backends.optimizers import Rule
from repertory.core.data.columns import Array, Columns, prefixed, unprefixed
from repertory.core.models.weights import Weights
from repertory.core.programs.executable import Executable
from repertory.core.programs.program import WEIGHTS
from repertory.core.programs.schedule import Schedule
from repertory.core.programs.values import Builder, Value
from repertory.core.tracing.function import Runtime, TracedFunction
from repertory.native.machine.runner import Routine

GRADIENT = "gradient"
METRICS = "metrics"
_MOST_METRICS = 4096


@dataclass
class Tally:
    """A routine that adds the latest metrics to `sums`, and counts itself in the last of them."""

    routine: Routine
    names: tuple[str, ...]
    sums: Array


class Descent:
    """Keeps the gradient and the optimizers' state, and builds the routines that use them.

    An optimizer that the kernels do not have is a PyTorch object, whose `step` is traced like any user's
    code.

    Attributes:
        gradient: A place for the gradient of each parameter that is trained.
        rates: float64, the learning rate of each parameter group, which routines read when they run.
        in_pytorch: The optimizers that are PyTorch's objects, by parameter group.
    """

    def __init__(self, training: Training, model: FlatModel, runtime: Runtime) -> None:
        self._model = model
        self._runtime = runtime
        self._limit = training.settings.max_grad_norm or math.inf
        weights = model.parts[WEIGHTS]
        fields = {name: weights.fields[name] for name, trained in model.parameters.items() if trained}
        self.gradient = Weights(fields)
        self._numbers = {name: number for number, name in enumerate(fields)}
        self._groups = {
            group: [name for name in fields if training.spec.group_of(name) == group]
            for group in training.spec.trained
        }

        self._rules: dict[str, Rule] = {}  # by parameter
        self.in_pytorch: dict[str, optimizers.TorchOptimizer] = {}
        for group, names in self._groups.items():
            self._add_optimizer(training, group, names)
        prefixes = sorted({prefix for rule in self._rules.values() for prefix in rule.moments})
        self._moments = {prefix: Weights(fields) for prefix in prefixes}
        self._steps = np.zeros(
            len(fields)
        )  # As in PyTorch, each parameter counts the steps that it had a gradient in.
        self.rates = np.zeros(len(self._groups))
        self.target_share = np.zeros(1, np.float32)
        self.metrics = np.zeros(_MOST_METRICS, np.float32)
        model.arrays |= {prefix: part.bytes for prefix, part in self._moments.items()}
        model.arrays |= {GRADIENT: self.gradient.bytes, METRICS: self.metrics, "steps": self._steps}
        model.arrays |= {"rates": self.rates, "target share": self.target_share}
        self.traced = TracedFunction(
            "the optimizer", self._step_in_pytorch, _OptimizerHost(model, self), runtime
        )

    def _add_optimizer(self, training: Training, group: str, names: list[str]) -> None:
        reference = training.optimizer_of(group)
        if rule := optimizers.named_rule(reference, training.settings):
            self._rules |= dict.fromkeys(names, rule)
        elif names:
            parameters = dict(self._model.module.named_parameters())
            optimizer = optimizers.TorchOptimizer(
                reference, training.settings, {name: parameters[name] for name in names}
            )
            if (rules := optimizer.rules()) is None or not optimizer.let_go():
                self.in_pytorch[group] = optimizer
            else:
                self._rules |= rules

    # Routines.

    def tally(
        self, metrics: tuple[str, ...], groups: Iterable[str] = (), having: Iterable[str] = ()
    ) -> Tally:
        """Builds a routine that trains these groups, of which the parameters `having` have gradients."""
        builder = Builder()
        with_gradients = set(having)
        squares = [
            self._descend(builder, group, [name for name in self._groups[group] if name in with_gradients])
            for group in groups
        ]
        names = (*metrics, "grad_norm") if squares else metrics
        builder.origin = "metrics"
        totals = builder.slot("sums", "float64", 0, len(names) + 1)
        latest = builder.slot(METRICS, "float32", 0, len(names) + 1)
        if squares:
            latest.narrow(0, len(metrics), 1).assign(sum(squares[1:], squares[0]).apply("sqrt"))
        latest.narrow(0, len(names), 1).assign(1)
        totals.assign(totals + latest)
        sums = np.zeros(len(names) + 1)
        return Tally(self._routine(builder, {"sums": sums}), names, sums)

    def _descend(self, builder: Builder, group: str, names: list[str]) -> Value:
        """Emits one group's step, and returns the square of its gradient's norm."""
        builder.origin = "clipping"
        spans = [builder.slot(GRADIENT, "float32", *span) for span in self.gradient.spans(names)]
        squares = sum((span.reduce("squares") for span in spans), builder.constant(np.zeros(1), "float32"))
        factor = (self._limit / (squares.apply("sqrt") + 1e-6)).apply("minimum", 1)
        if group in self.in_pytorch:
            for span in spans:
                span.assign(span * factor)
            return squares

        builder.origin = "optimizer"
        rate = builder.slot("rates", "float64", list(self._groups).index(group), 1)
        steps = builder.slot("steps", "float64", 0, len(self._steps))
        steps.assign(steps + builder.constant(np.isin(list(self._numbers), names), "float64"))
        for name in filter(self._rules.__contains__, names):
            rule = self._rules[name]
            (weights,), (place,) = (
                part.spans([name]) for part in (self._model.parts[WEIGHTS], self.gradient)
            )
            gradient, *moments = (builder.slot(slot, "float32", *place) for slot in (GRADIENT, *rule.moments))
            step = steps.narrow(0, self._numbers[name], 1)
            _STEPS[rule.kind](
                builder.slot(WEIGHTS, "float32", *weights),
                gradient,
                moments,
                factor,
                rate * rule.rate,
                step,
                **rule.options,
            )
        return squares

    def target_routine(self) -> Routine:
        """Builds a routine that moves the target's parameters by `target_share`, and copies its buffers."""
        builder = Builder()
        builder.origin = "target"
        weights = self._model.parts[WEIGHTS]
        share = builder.slot("target share", "float32", 0, 1)
        for span in weights.spans(self._model.parameters):
            target, source = (builder.slot(slot, "float32", *span) for slot in (TARGET, WEIGHTS))
            target.assign(target.apply("lerp", source, share))
        for name in self._model.buffers:
            target, source = (
                builder.slot(slot, "uint8", weights.starts[name], weights.fields[name].nbytes)
                for slot in (TARGET, WEIGHTS)
            )
            target.assign(source)
        return self._routine(builder, {})

    def _routine(self, builder: Builder, own: Mapping[str, Array]) -> Routine:
        executable = self._runtime.prepared(Executable(Schedule(builder)))
        executable.bind({**self._model.arrays, **own})
        return executable.routine

    # Optimizers in PyTorch.

    def step_in_pytorch(self, groups: Iterable[str], having: tuple[str, ...]) -> None:
        """Steps these groups' optimizers that are PyTorch's objects, once their gradients are clipped."""
        for group in filter(self.in_pytorch.__contains__, groups):
            self.in_pytorch[group].set_rate(float(self.rates[list(self._groups).index(group)]))
            self.traced((group, having), {}, 0, 0)

    def _step_in_pytorch(self, signature: tuple[str, tuple[str, ...]], _: Any) -> None:
        group, having = signature
        optimizer = self.in_pytorch[group]
        for name, parameter in optimizer.parameters.items():
            parameter.grad = (
                self._model.tensor(GRADIENT, self.gradient.arrays[name]) if name in having else None
            )
        optimizer.step()
        for parameter in optimizer.parameters.values():
            parameter.grad = None
        self._model.settle()

    # Saving and loading.

    def state(self) -> Columns:
        state: Columns = {}
        for prefix, part in self._moments.items():
            state |= prefixed(
                prefix,
                {
                    name: part.arrays[name].copy()
                    for name, rule in self._rules.items()
                    if prefix in rule.moments
                },
            )
        for optimizer in self.in_pytorch.values():
            state |= optimizer.state()
        return state

    def load_state(self, state: Mapping[str, Array], steps: Mapping[str, int]) -> None:
        """Takes over a saved state.

        `steps` has the count of each group. A parameter that it lacks starts afresh.
        """
        for prefix, part in self._moments.items():
            saved = unprefixed(prefix, state)
            part.assign({name: saved.get(name, np.zeros_like(array)) for name, array in part.arrays.items()})
        for group, names in self._groups.items():
            for name in filter(self._rules.__contains__, names):
                saved_whole = all(prefix + name in state for prefix in self._rules[name].moments)
                self._steps[self._numbers[name]] = steps[group] * saved_whole
        for group, optimizer in self.in_pytorch.items():
            optimizer.load_state(state, steps[group])


class _OptimizerHost:
    """The `Host` of an optimizer's traced step, whose Python state is the optimizer's."""

    def __init__(self, model: FlatModel, descent: Descent) -> None:
        self.arrays = model.arrays
        self.tensors = model.tensors
        self._optimizers = descent.in_pytorch

    def roots(self) -> Iterator[Any]:
        return (each.optimizer for each in self._optimizers.values())


# Each of these emits the step that the optimizer of its name takes in PyTorch.


def _adam(
    weights: Value,
    gradient: Value,
    moments: list[Value],
    factor: Value,
    rate: Value,
    step: Value,
    **options: Any,
) -> None:
    decays = (0, options["weight_decay"]) if options["decoupled"] else (options["weight_decay"], 0)
    weights.builder.emit(
        "adam",
        "float32",
        [weights, *moments, gradient, factor, rate, step],
        *options["betas"],
        options["eps"],
        *decays,
    )


def _penalised(gradient: Value, factor: Value, weights: Value, decay: float) -> Value:
    return weights.apply("multiply_add", decay, gradient * factor) if decay else gradient * factor


def _rmsprop(
    weights: Value,
    gradient: Value,
    moments: list[Value],
    factor: Value,
    rate: Value,
    step: Value,
    **options: Any,
) -> None:
    gradient = _penalised(gradient, factor, weights, options["weight_decay"])
    squares, *velocity = moments
    squares.assign(squares.apply("lerp", gradient * gradient, 1 - options["alpha"]))
    direction = gradient / (squares.apply("sqrt") + options["eps"])
    for each in velocity:
        direction = each.assign(each.apply("multiply_add", options["momentum"], direction))
    weights.assign(direction.apply("multiply_add", -rate.to("float32"), weights))


def _sgd(
    weights: Value,
    gradient: Value,
    moments: list[Value],
    factor: Value,
    rate: Value,
    step: Value,
    **options: Any,
) -> None:
    direction = gradient = _penalised(gradient, factor, weights, options["weight_decay"])
    for velocity in moments:
        velocity.assign(velocity.apply("multiply_add", options["momentum"], gradient))
        direction = (
            velocity.apply("multiply_add", options["momentum"], gradient) if options["nesterov"] else velocity
        )
    weights.assign(direction.apply("multiply_add", -rate.to("float32"), weights))


_STEPS: dict[str, Callable[..., None]] = {"adam": _adam, "rmsprop": _rmsprop, "sgd": _sgd}
