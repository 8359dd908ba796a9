"""The functions that a network runs for an algorithm: its `act`, or only the outputs to choose from."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from repertory.core.backends.interface import Network, RowFunction
from repertory.core.data.action_layout import ActionLayout
from repertory.core.data.columns import Columns, Data, Field, Fields, allocate, unprefixed
from repertory.core.errors import ConfigError
from repertory.core.models.spec import STATE, ModelSpec
from repertory.native import FORBIDDEN

MASK = "mask"  # the input that has a flag for each choice
NOISE = "noise:"  # what the name of each input from `draw_noise` starts with
FAULT = "fault"  # the output that numbers, from 1, the first of a row's results that is not finite, or is 0


class Way(NamedTuple):
    """The signature of one of those functions.

    Attributes:
        kind: `outputs` gives the network's acting outputs. `greedy` and `exploring` run `act`, without and
            with noise. `choosing` runs the exploring `act` on outputs that are given, in place of the
            network.
        masked: Whether it takes a mask.
    """

    kind: Literal["outputs", "greedy", "exploring", "choosing"]
    masked: bool = False


class Actor(Protocol):
    """What these functions need of an algorithm."""

    settings: Any
    actions: ActionLayout
    choice: Fields
    wiring: Any

    @property
    def model(self) -> ModelSpec: ...


class ActingFunctions(Mapping[Way, RowFunction]):
    """An algorithm's row function for each way of acting, which is built when it is first asked for."""

    def __init__(self, algorithm: Actor) -> None:
        self._algorithm = algorithm
        self._built: dict[Way, RowFunction] = {}

    def __getitem__(self, way: Way) -> RowFunction:
        if way not in self._built:
            self._built[way] = _row_function(self._algorithm, way)
        return self._built[way]

    def __iter__(self) -> Iterator[Way]:
        return iter(self._built)

    def __len__(self) -> int:
        return len(self._built)


def _row_function(algorithm: Actor, way: Way) -> RowFunction:
    spec = algorithm.model
    if way.kind == "outputs":
        return RowFunction(spec.inputs, spec.outputs, _outputs)
    inputs = spec.outputs if way.kind == "choosing" else spec.inputs
    if way.masked:
        inputs |= {MASK: Field("bool", (algorithm.actions.logits,))}
    if way.kind == "greedy":
        results = {"action": algorithm.actions.field} | spec.memory
    else:
        inputs |= {NOISE + name: field for name, field in algorithm.wiring.noise_fields.items()}
        results = (
            algorithm.choice
            | {name: spec.outputs[name] for name in algorithm.settings.keep_outputs}
            | spec.memory
        )
    return RowFunction(
        inputs,
        results | {FAULT: Field("float32")},
        functools.partial(
            _act, algorithm, way.kind, results, algorithm.wiring.overrides("act"), algorithm.wiring.act_method
        ),
    )


class Chooser:
    """Explores by a built-in `act`, on outputs that the network has given already."""

    def __init__(self, algorithm: Actor, network: Network) -> None:
        self._algorithm = algorithm
        self._network = network
        self._way = Way("choosing")
        self._fields = _row_function(algorithm, self._way).inputs
        self._inputs: dict[int, Columns] = {}  # by the number of rows

    def __call__(self, outputs: Columns, choice: Columns, noise: Mapping[str, Any]) -> None:
        rows = len(choice["action"])
        if rows not in self._inputs:
            self._inputs[rows] = allocate(self._fields, rows)
        inputs = self._inputs[rows]
        for name in inputs.keys() & outputs.keys():
            inputs[name][:] = outputs[name]
        for name, values in noise.items():
            inputs[NOISE + name][:] = values
        results = self._network(self._way, inputs)
        if np.count_nonzero(results[FAULT]):
            raise fault_error(self._algorithm, int(results[FAULT].max()))
        for name in self._algorithm.choice:
            choice[name][:] = results[name]


def fault_error(algorithm: Actor, fault: int) -> FloatingPointError:
    """Returns the error that a value of `FAULT` stands for."""
    return FloatingPointError(
        f"the network's {_checked_names(algorithm)[fault - 1]} output holds NaN or infinity"
    )


def _checked_names(algorithm: Actor) -> list[str]:
    """Returns the names of the results of `act` that `FAULT` numbers."""
    return list(dict.fromkeys([*algorithm.model.acting, *algorithm.choice]))


def _outputs(model: Any, columns: Data) -> Data:
    outputs: Data = model.run(model.batch(columns), model.spec.acting)
    return outputs


def _act(
    algorithm: Actor, kind: str, fields: Fields, users: bool, act: Any, model: Any, columns: Data
) -> Data:
    import torch

    noise = None if kind == "greedy" else unprefixed(NOISE, columns)
    if kind == "choosing":
        returned = act(lambda *_, **__: dict(columns), None, None, columns.get(MASK), noise)
    else:
        returned = act(
            model, model.batch(columns)["observation"], columns.get(STATE), columns.get(MASK), noise
        )
    returned = returned if isinstance(returned, Mapping) else {"action": returned}

    first = next(iter(columns.values()))
    rows = len(first)
    results = {}
    for name, field in fields.items():
        # A subclass of a built-in algorithm may declare a column that nothing fills.
        blank = None if users else first.new_zeros(rows, *field.shape)
        value = returned.get(name, blank)
        if not isinstance(value, torch.Tensor) or value.numel() != rows * int(np.prod(field.shape)):
            shape = ", ".join(["rows", *map(str, field.shape)])
            raise ConfigError(
                f"the algorithm's act must return {name!r} as a tensor [{shape}]", "policy.algorithm"
            )
        results[name] = value.reshape(rows, *field.shape)

    fault = first.new_zeros(rows, dtype=torch.float32)
    for number, name in reversed(list(enumerate(_checked_names(algorithm), 1))):
        if name in returned and returned[name].is_floating_point():
            values = returned[name].reshape(rows, -1)
            fault = fault.where((values - values).sum(1) == 0, number)
    return results | {FAULT: fault}


def masked_logits(logits: Any, mask: Any) -> Any:
    """Returns logits or Q-values, with `FORBIDDEN` for each choice whose flag in the mask is 0.

    There may be no mask.
    """
    return logits if mask is None else logits.masked_fill(mask.flatten(1) == 0, FORBIDDEN)


def by_choice_group(logits: Any, actions: ActionLayout) -> Sequence[Any]:
    """Splits columns that have one for each choice into those of each choice group."""
    return logits.split(actions.sizes.tolist(), 1) if actions.groups > 1 else [logits][: actions.groups]


def joined(choices: Sequence[Any], reals: Any = None) -> Any:
    """Returns actions as rows: the choice of each choice group, and then the reals."""
    import torch

    parts = [choice[:, None] for choice in choices]
    if reals is not None and reals.shape[1]:
        parts = [*(part.float() for part in parts), reals]
    return torch.cat(parts, 1)


def sample(weights: Any, uniform: Any) -> Any:
    """Turns a uniform number for each row into a column, drawn in proportion to the row's weights."""
    totals = weights.cumsum(1)
    return (totals[:, :-1] <= uniform[:, None] * totals[:, -1:]).sum(1)
