"""A `ModelSpec` built as a PyTorch module.

The PyTorch backend runs it as it is, and the native backend runs programs that were traced from it.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from repertory.core import user_code
from repertory.core.data.columns import Data, Field, Fields
from repertory.core.data.policy_spaces import CENTRAL
from repertory.core.data.spaces import MASK, Space
from repertory.core.errors import ConfigError
from repertory.core.models import custom, running_moments
from repertory.core.models.encoder import Encoder
from repertory.core.models.spec import STATE, ModelSpec
from repertory.core.seeds import Seeds
from repertory.core.settings import env_kwargs
from repertory.native import TERMINATED

_ACTIVATIONS = {
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "identity": nn.Identity,
}
_TRIAL_ROWS = 2


class Model(nn.Module):
    """The network that an algorithm's `loss` is given.

    It maps a batch of observations, in the structure and dtypes of their space, to a dict of outputs.

    Attributes:
        spec: The description that it was built from.
        whole: Whether a user's whole model, `module`, takes the place of `encoder` and `heads`.
        encoder: The module that turns observations into features.
        memory: The recurrent cell, if there is one.
        heads: The MLP of each head.
        constants: The learned outputs that ignore the observation.
        added: The modules from `ModelSpec.plus`.
        moments: The running moments, as buffers.
        target: The target network, if the algorithm keeps one. It is not a submodule.
    """

    target: "Model"

    def __init__(self, spec: ModelSpec, seeds: Seeds) -> None:
        super().__init__()
        self.spec = spec
        self.whole = spec.settings.factory is not None and bool(spec.heads) and not spec.separate
        with custom.seeded(seeds.child("modules").integer()):
            if self.whole:
                self.module = _whole_model(spec, spec.observation, spec.heads)
            elif spec.separate:
                self.encoder: nn.Module = nn.Identity()
                self.heads = nn.ModuleDict()
                for head, width in spec.heads.items():
                    space = (
                        _joined_space(spec.observation, spec.extras[head])
                        if head in spec.extras
                        else spec.observation
                    )
                    self.heads[head] = _whole_model(spec, space, {head: width})
            elif spec.heads:
                self._build_parts(spec, seeds)
            self.added = nn.ModuleDict(custom.unshared(spec.modules) if spec.modules else {})
        # Given a dict in place of pairs, `ParameterDict` would sort the names.
        starts = [(name, torch.tensor(start, dtype=torch.float32)) for name, start in spec.constants.items()]
        self.constants = nn.ParameterDict(starts)
        self.moments = nn.Module()
        for name, field in spec.moment_fields.items():
            self.moments.register_buffer(name, torch.zeros(field.shape))
        self._standardized = [(leaf.name, leaf.space.size) for leaf in spec.standardized]
        self._check_groups()

    def _build_parts(self, spec: ModelSpec, seeds: Seeds) -> None:
        """Builds the encoder, any recurrent cell, and the heads."""
        if spec.settings.encoder is None:
            self.encoder = Encoder(spec)
        else:
            self.encoder = _users_module(spec, "encoder", spec.observation.to_gymnasium())
        encoded = _try_out(self.encoder, spec.observation)
        if not isinstance(encoded, Tensor) or encoded.ndim != 2:
            raise ConfigError("the encoder must return a tensor [rows, features]", "policy.model.encoder")
        width = encoded.shape[1]
        if spec.settings.recurrent:
            self.memory = Memory(spec, width)
            width += self.memory.size
        self.heads = nn.ModuleDict()
        for head in spec.heads:
            layers: list[nn.Module] = []
            for before, after in itertools.pairwise(spec.sizes(head, width)):
                if layers and spec.settings.layer_norm:
                    layers.append(nn.LayerNorm(before))
                if layers:
                    layers.append(_ACTIVATIONS[spec.activation]())
                layers.append(nn.Linear(before, after))
            self.heads[head] = nn.Sequential(*layers)
        initial = spec.initial_heads(width, seeds.child("heads").generator())
        self.load_state_dict({name: torch.from_numpy(array) for name, array in initial.items()}, strict=False)

    def _check_groups(self) -> None:
        """Refuses an objective that names a part which the model lacks."""
        parts = [
            *self.spec.widths,
            *self.added,
            *(name for name in ("encoder", "memory") if hasattr(self, name)),
        ]
        for objective, names in (self.spec.groups or {}).items():
            if unknown := set(names) - set(parts):
                message = f"the objective {objective!r} trains {min(unknown)!r}, but the model's parts are"
                message += f" {', '.join(parts)}"
                raise ConfigError(message, "policy.algorithm")

    # Running it.

    def forward(
        self,
        observation: Any,
        only: Iterable[str] | None = None,
        state: Tensor | None = None,
        restart: Tensor | None = None,
        central: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Computes the network's outputs.

        Args:
            observation: A batch of observations, such as `batch["observation"]`.
            only: The heads to compute. By default it is all whose inputs are given.
            state: With a recurrent cell, each row's stored state.
            restart: With a recurrent cell, a flag for each row that takes its stored state, and not the
                state from the row before. Without it, the rows are not sequences, and every row does.
            central: The extra input of a centralised critic.

        Returns:
            A float32 `[rows, width]` tensor for each of those heads and for every constant. With a recurrent
                cell, `state` has each row's next state.
        """
        heads = self.spec.heads
        if self.whole:
            outputs = _named(self.module(self._protected(observation)), heads)
        else:
            outputs = {}
            encoded = self.encode(observation)
            if self.spec.settings.recurrent:
                outputs[STATE] = self.memory(encoded, state, restart)
                encoded = torch.cat([encoded, outputs[STATE][:, : self.memory.size]], 1)
            for name in only or heads:
                if name in heads and (only or central is not None or name not in self.spec.extras):
                    outputs[name] = self.head(name, encoded, central if name in self.spec.extras else None)
        # Losses stay float32 under bf16.
        outputs = {name: out.float() if isinstance(out, Tensor) else out for name, out in outputs.items()}
        rows = next(outputs[name] for name in outputs if name in heads or name == STATE).shape[0]
        for name, constant in self.constants.items():
            # A whole model may give its own in place of a constant, except under revision 1.
            value = constant if self.spec.settings.revision == 1 else outputs.get(name, constant)
            outputs[name] = value.expand(rows, constant.shape[0])
        return outputs

    def run(self, batch: Data, only: Iterable[str] | None = None) -> dict[str, Tensor]:
        """Calls `forward` with a batch's observation, and with any state or extra input that it has."""
        outputs: dict[str, Tensor] = self(
            batch["observation"], only, batch.get(STATE), batch.get("restart"), batch.get(CENTRAL)
        )
        return outputs

    def encode(self, observation: Any) -> Any:
        """Returns the encoder's features of a batch of observations, `[rows, features]`."""
        return self.encoder(self._protected(observation))

    def head(self, name: str, encoded: Tensor, extra: Tensor | None = None) -> Tensor:
        """Computes one head from the features, and from `extra` if the head takes more inputs."""
        if self.spec.separate:
            inputs = self._protected(encoded if extra is None else _join(encoded, extra))
            output: Tensor = _named(self.heads[name](inputs), [name])[name]
        else:
            output = self.heads[name](encoded if extra is None else torch.cat([encoded, extra], 1))
        return output.float()

    def __getitem__(self, name: str) -> Any:
        """Returns a named part: an added module, a constant, or a head as a function of an observation.

        A head with extra inputs takes those as a second argument, as in `model["q1"](observation, action)`.
        """
        if name in self.spec.heads:
            return functools.partial(self._output, name)
        if name in self.added or name in self.constants:
            return (self.added if name in self.added else self.constants)[name]
        raise KeyError(f"the model has no part {name!r}, only {', '.join([*self.spec.widths, *self.added])}")

    def _output(self, name: str, observation: Any, extra: Tensor | None = None) -> Tensor:
        if self.spec.settings.recurrent:
            raise ConfigError(
                f"model[{name!r}] has no state to start from; with a recurrent cell, call model.run(batch)"
            )
        output: Tensor = self(observation, [name], central=extra)[name]
        return output

    @contextlib.contextmanager
    def training_only(self, group: str) -> Iterator[None]:
        """Returns a context whose results have gradients only in the parameters of one group."""
        others = [
            each
            for name, each in self.named_parameters()
            if each.requires_grad and self.spec.group_of(name) != group
        ]
        for parameter in others:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in others:
                parameter.requires_grad_(True)

    def evaluating(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context for passes that are not trained on: no dropout, and no change to statistics."""
        return custom.evaluating(self) if self.spec.users_code else contextlib.nullcontext()

    def _protected(self, observation: Any) -> Any:
        """Copies the observation if a user's module will get it, since that may change its input in place."""
        return custom.map_leaves(torch.clone, observation) if self.spec.settings.custom else observation

    # Preparing a batch for it.

    def batch(self, columns: Mapping[str, Tensor]) -> Data:
        """Adds `observation` and `next_observation`, standardised and in the structure of their space."""
        space = self.spec.observation
        batch: Data = dict(columns)
        for prefix in ("", "next_"):
            name = f"{prefix}observation"
            if space.leaves(name)[0].name in batch:
                leaves = {**columns, **self._standardize(columns, prefix)}
                batch[name] = space.tree(leaves.get, name)
        return batch

    def _standardize(self, columns: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
        """Returns standardised copies of the leaves that the running moments cover."""
        if not self._standardized:
            return {}
        count, mean, variance = self.moments.get_buffer("observation").unbind()
        scale = torch.where(count > 0, (variance + running_moments.EPSILON).rsqrt(), 1)
        result = {}
        start = 0
        for name, size in self._standardized:
            span = slice(start, start + size)
            leaf = columns[prefix + name]
            flat = (leaf.reshape(-1, size).float() - mean[span]) * scale[span]
            flat = flat.clamp(-running_moments.LIMIT, running_moments.LIMIT)
            result[prefix + name] = flat.reshape(leaf.shape).to(leaf.dtype)
            start += size
        return result

    def next_observation(self, batch: Data) -> Any:
        """Returns the next observations of a batch of `Transitions`, in a form that is safe to run.

        A user's module need not cope with a terminal observation, which may have nothing to attend to, say.
        So where the discount is 0 and the value counts for nothing, it gets the step's own observation.
        """
        if not self.spec.settings.custom:
            return batch["next_observation"]
        bootstraps = batch["discount"] != 0

        def choose(following: Tensor, present: Tensor) -> Tensor:
            flags = bootstraps.reshape(-1, *[1] * (present.ndim - 1))
            return torch.where(flags, following, present)

        return custom.map_leaves(choose, batch["next_observation"], batch["observation"])

    def without_terminals(self, batch: Data) -> Data:
        """Returns a batch of `Sequences` in a form that is safe to run.

        For a user's module, each terminal observation is replaced by the first observation of its sequence.
        """
        if not self.spec.settings.custom:
            return batch
        rows = torch.arange(len(batch["mark"]), device=batch["mark"].device)
        first_rows = rows - rows % self.spec.unroll
        rows = torch.where(batch["mark"] == TERMINATED, first_rows, rows)
        return batch | {"observation": custom.map_leaves(lambda leaf: leaf[rows], batch["observation"])}

    # Its weights.

    def fields(self) -> Fields:
        """Returns the dtype and shape of each entry of the state dict.

        Raises:
            ConfigError: An entry is not a tensor that NumPy can hold.
        """
        fields = {}
        for name, value in self.state_dict().items():
            if not isinstance(value, Tensor) or value.dtype == torch.bfloat16:
                kind = value.dtype if isinstance(value, Tensor) else type(value).__name__
                message = f"{name} in the model's state dict is a {kind}, which cannot be shared or saved"
                raise ConfigError(f"{message}; make it a float32 parameter or buffer", "policy.model")
            fields[name] = Field(str(value.dtype).removeprefix("torch."), tuple(value.shape))
        return fields


class Memory(nn.Module):
    """A recurrent cell whose state is one row. An LSTM's has the output and then the cell's contents."""

    def __init__(self, spec: ModelSpec, inputs: int) -> None:
        super().__init__()
        self.size = spec.settings.memory
        self.unroll = spec.unroll
        self.burn_in = spec.burn_in
        cell_class = nn.LSTMCell if spec.settings.recurrent == "lstm" else nn.GRUCell
        self.cell = cell_class(inputs, self.size)

    def forward(self, inputs: Tensor, stored: Tensor, restart: Tensor | None) -> Tensor:
        """Returns each row's next state.

        Without `restart`, each row starts from its `stored` state. With it, the rows are sequences of
        `unroll` steps. A row then takes its stored state only if it is a sequence's first or `restart` is
        set, and otherwise goes on from the row before.
        """
        if restart is None:
            return self._advance(inputs, stored)
        by_time = [column.unflatten(0, (-1, self.unroll)).unbind(1) for column in (inputs, stored, restart)]
        states: list[Tensor] = []
        for time, (step_inputs, step_stored, step_restart) in enumerate(zip(*by_time, strict=True)):
            state = torch.where(step_restart[:, None], step_stored, states[-1]) if states else step_stored
            if time == self.burn_in:  # No gradient goes back into the burn-in.
                state = state.detach()
            states.append(self._advance(step_inputs, state))
        return torch.stack(states, 1).flatten(0, 1)

    def _advance(self, inputs: Tensor, state: Tensor) -> Tensor:
        if isinstance(self.cell, nn.GRUCell):
            return self.cell.forward(inputs, state)
        output = state[:, : self.size]
        contents = state[:, self.size :]
        return torch.cat(self.cell(inputs, (output, contents)), 1)


def _join(observation: Any, extra: Tensor) -> Any:
    """Returns an observation with a head's extra input, in the space that `_joined_space` gives."""
    if isinstance(observation, Tensor) and observation.ndim == 2 and observation.is_floating_point():
        return torch.cat([observation, extra.to(observation.dtype)], 1)
    return {"observation": observation, "action": extra}


def _joined_space(observation: Space, extra: int) -> Space:
    """Returns the space of a head that also takes `extra` numbers: one longer vector, or else a Dict."""
    more = Space("Box", "float32", (extra,), (-math.inf,), (math.inf,))
    if observation.kind == "Box" and len(observation.shape) == 1 and observation.dtype.startswith("float"):
        low, high = (
            tuple(np.append(*pair).tolist()) for pair in zip(observation.bounds, more.bounds, strict=True)
        )
        return Space("Box", observation.dtype, (observation.size + extra,), low, high)
    return Space("Dict", parts=(("observation", observation), ("action", more)))


def _try_out(module: nn.Module, space: Space) -> Any:
    """Returns the module's output for blank observations, leaving its running statistics as they were."""
    blank = {name: torch.from_numpy(column) for name, column in space.blank(_TRIAL_ROWS).items()}
    observation = space.tree(blank.__getitem__)
    if space.mask:
        observation[MASK] = custom.map_leaves(torch.ones_like, observation[MASK])
    with torch.no_grad(), custom.evaluating(module):
        return module(observation)


def _named(result: Any, heads: Iterable[str]) -> dict[str, Any]:
    """Returns a whole model's result as a dict. A bare tensor stands for the first head."""
    return dict(result) if isinstance(result, Mapping) else {next(iter(heads)): result}


def _whole_model(spec: ModelSpec, space: Space, heads: dict[str, int]) -> nn.Module:
    """Builds a user's whole model, and refuses it unless it gives every head at the right width."""
    module = _users_module(spec, "factory", space.to_gymnasium(), dict(heads))
    outputs = _named(_try_out(module, space), heads)
    for head, width in heads.items():
        if getattr(outputs.get(head), "shape", None) != (_TRIAL_ROWS, width):
            raise ConfigError(
                f"the model must return a dict whose {head!r} is a tensor [rows, {width}]",
                "policy.model.factory",
            )
    return module


def _users_module(spec: ModelSpec, setting: str, *arguments: Any) -> nn.Module:
    """Calls the function that a setting of the model names, and returns a module that nothing else holds."""
    key = f"policy.model.{setting}"
    function = user_code.resolve(getattr(spec.settings, setting), key)
    if spec.settings.kwargs:
        user_code.require_takes(
            function,
            "policy.model.kwargs",
            *("the space", "the outputs")[: len(arguments)],
            **spec.settings.kwargs,
        )
    module = custom.unshared(lambda: function(*arguments, **env_kwargs.copied(spec.settings.kwargs)))
    if not isinstance(module, nn.Module):
        raise ConfigError(f"{key} must return a torch.nn.Module, not a {type(module).__name__}", key)
    return module
