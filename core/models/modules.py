"""A `ModelSpec` built as a PyTorch module.

The PyTorch backend runs it as it is, and the native backend runs programs that were traced from it.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from repertory.core.data.columns import Data, Field, Fields
from repertory.core.data.policy_spaces import CENTRAL
from repertory.core.errors import ConfigError
from repertory.core.models import custom, factories, running_moments
from repertory.core.models.encoder import Encoder
from repertory.core.models.memory import Memory
from repertory.core.models.spec import SAMPLES, STATE, ModelSpec
from repertory.core.seeds import Seeds
from repertory.native import TERMINATED

_ACTIVATIONS = {
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "identity": nn.Identity,
}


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
                self.module = factories.whole_model(spec, spec.observation, spec.last_layers)
            elif spec.separate:
                self.encoder: nn.Module = nn.Identity()
                self.heads = nn.ModuleDict()
                for head, width in spec.last_layers.items():
                    space = (
                        factories.joined_space(spec.observation, spec.extras[head])
                        if head in spec.extras
                        else spec.observation
                    )
                    self.heads[head] = factories.whole_model(spec, space, {head: width})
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
            self.encoder = factories.users_module(spec, "encoder", spec.observation.to_gymnasium())
        encoded = factories.try_out(self.encoder, spec.observation)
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
            outputs = factories.named(self.module(self._protected(observation)), heads)
        else:
            encoded, outputs = self._remembering(observation, state, restart)
            for name in only or heads:
                if name in heads and (only or central is not None or name not in self.spec.extras):
                    outputs[name] = self.head(name, encoded, central if name in self.spec.extras else None)
        # Losses stay float32 under bf16.
        outputs = {name: out.float() if isinstance(out, Tensor) else out for name, out in outputs.items()}
        rows = next(outputs[name] for name in outputs if name in heads or name == STATE).shape[0]
        for name, count in self.spec.samples.items():
            if name in outputs:
                outputs[name + SAMPLES] = outputs[name].reshape(rows, heads[name], count)
                outputs[name] = outputs[name + SAMPLES].mean(2)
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

    def features(self, batch: Data) -> Any:
        """Returns what the heads see of a batch: the encoder's features, and any recurrent cell's output."""
        return self._remembering(batch["observation"], batch.get(STATE), batch.get("restart"))[0]

    def _remembering(self, observation: Any, state: Any, restart: Any) -> tuple[Any, dict[str, Tensor]]:
        """Returns what the heads see, and with a recurrent cell each row's next state, under its name."""
        encoded = self.encode(observation)
        if not self.spec.settings.recurrent:
            return encoded, {}
        state = self.memory(encoded, state, restart)
        return torch.cat([encoded, state[:, : self.memory.size]], 1), {STATE: state}

    def head(self, name: str, encoded: Tensor, extra: Tensor | None = None) -> Tensor:
        """Computes one head from the features, and from `extra` if the head takes more inputs."""
        if self.spec.separate:
            inputs = self._protected(encoded if extra is None else factories.join(encoded, extra))
            output: Tensor = factories.named(self.heads[name](inputs), [name])[name]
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
