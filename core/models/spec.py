"""A model's architecture, described without PyTorch, so that either backend can build it."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from repertory.core.data.columns import Array, Columns, Field, Fields
from repertory.core.data.spaces import Leaf, Space
from repertory.core.errors import ConfigError
from repertory.core.models import features, images
from repertory.core.seeds import Seeds
from repertory.core.settings.policy import ModelSettings

STATE = "state"  # the name of a recurrent model's state, among both its inputs and its outputs
SAMPLES = "_samples"  # what follows a head's name, in that of the output which has all its samples
ONE_GROUP = "all"  # the name of the only parameter group of a model that declares none

_Modules: TypeAlias = Callable[[], Mapping[str, Any]]


@dataclass(frozen=True)
class ModelSpec:
    """The description of an algorithm's network, from which Repertory builds it wherever it is needed.

    The network is an encoder of the observation, then a recurrent cell if the settings ask for one, and then
    a separate MLP for each head. Most algorithms need only the first five arguments.

    Args:
        observation: The observation space, `spaces.observation`.
        settings: The config's `policy.model` section, `settings.model`.
        heads: The network's outputs, as `{name: width}`.
        acting: The names of the heads and constants that choosing an action needs. Only these are passed
            to `explore` and `greedy`. A mask is applied to the first.
        default_activation: The MLPs' activation, such as `"relu"` or `"tanh"`, unless the settings name one.
        constants: Learned outputs that ignore the observation, as `{name: starting values}`.
        gains: For orthogonal initial weights, the gain of each head's last layer. Without it, weights are
            drawn as `torch.nn.Linear` draws them.
        default_hidden: The widths of the MLPs' hidden layers, unless the settings give them.
        extras: The heads that take more inputs beside the encoding, as `{name: number of extra inputs}`.
        groups: The parts that each objective trains, as `{name: parts}`. `Algorithm` sets this from its
            `objectives`.
        moments: The running moments that are kept with the weights: `"observation"`, `"returns"` or both.
            Pass `Algorithm.moments`, so that `policy.normalize_observations` works.
        unroll: With a recurrent cell, the number of consecutive rows that make one sequence in training.
        burn_in: The number of each sequence's first rows that only warm up the state.
        modules: A function that builds more PyTorch modules to train, as `{name: module}`.
        masked: Whether an action mask is in force, and so is not an input of the default encoder.
            `Algorithm` sets this.
        state: Without a recurrent cell, the width of a state that `Algorithm.act` carries from step to step.
        samples: The heads that give several numbers for each column, such as quantiles, as `{name: count}`.
            The output `name` is then their mean, and `name_samples` is `[rows, width, count]`.

    Raises:
        ConfigError: Two outputs have the same name, or `policy.model.factory` is set together with a
            recurrent cell.
    """

    observation: Space
    settings: ModelSettings
    heads: dict[str, int]
    acting: tuple[str, ...]
    default_activation: str
    constants: dict[str, list[float]] = field(default_factory=dict)
    gains: dict[str, float] | None = None
    default_hidden: tuple[int, ...] = (64, 64)
    extras: dict[str, int] = field(default_factory=dict)
    groups: dict[str, tuple[str, ...]] | None = None
    moments: tuple[str, ...] = ()
    unroll: int = 1
    burn_in: int = 0
    modules: Callable[[], Mapping[str, Any]] | None = None
    masked: bool = False
    state: int = 0
    samples: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        names = [*self.heads, *self.constants, *self.memory]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ConfigError(f"the model has two outputs named {twice!r}; rename one", "policy.algorithm")
        if self.settings.factory is not None and self.settings.recurrent:
            message = "policy.model.factory cannot serve here, since heads take a recurrent cell's output"
            raise ConfigError(f"{message}; use policy.model.encoder", "policy.model.factory")

    def __deepcopy__(self, _: Any) -> "ModelSpec":
        return self

    def plus(
        self,
        heads: Mapping[str, int] | None = None,
        constants: Mapping[str, list[float]] | None = None,
        modules: Callable[[], Mapping[str, Any]] | None = None,
        state: int = 0,
    ) -> "ModelSpec":
        """Returns a copy with more parameters, which are trained and saved with the rest.

        Use it to give a loss of your own something more to train.

        Args:
            heads: More outputs of the network, as `{name: width}`.
            constants: More learned outputs that ignore the observation, as `{name: starting values}`.
            modules: A function that returns `{name: torch module}`. The loss finds those in `model.added`.
            state: The width of a state that your `act` carries from step to step.
        """
        gains = self.gains
        if gains and heads:
            gains = dict.fromkeys(heads, 1.0) | gains
        return dataclasses.replace(
            self,
            heads={**self.heads, **(heads or {})},
            constants={**self.constants, **(constants or {})},
            gains=gains,
            modules=_both(self.modules, modules),
            state=self.state + state,
        )

    # Inputs and outputs.

    @property
    def widths(self) -> dict[str, int]:
        """The width of every head and constant."""
        return self.heads | {name: len(start) for name, start in self.constants.items()}

    @property
    def last_layers(self) -> dict[str, int]:
        """How many numbers each head computes, counting all its samples."""
        return {name: width * self.samples.get(name, 1) for name, width in self.heads.items()}

    @property
    def memory(self) -> Fields:
        """The field of the recurrent state, or no fields without one."""
        if not self.settings.recurrent:
            return {STATE: Field("float32", (self.state,))} if self.state else {}
        parts = 2 if self.settings.recurrent == "lstm" else 1  # An LSTM has its output and its contents.
        return {STATE: Field("float32", (parts * self.settings.memory,))}

    @property
    def inputs(self) -> Fields:
        """The columns that acting gives the network: the observation's leaves, and any state."""
        return self.observation.fields() | self.memory

    @property
    def outputs(self) -> Fields:
        """The columns that acting gets from the network: those named in `acting`, and any next state."""
        return {name: Field("float32", (self.widths[name],)) for name in self.acting} | self.memory

    @property
    def trained(self) -> dict[str, tuple[str, ...]]:
        """The parameter groups: `groups`, or else one that has every head and constant."""
        return self.groups or {ONE_GROUP: tuple(self.widths)}

    def group_of(self, parameter: str) -> str:
        """Returns the parameter group of the named parameter. What no group names is in the first."""
        kind, _, rest = parameter.partition(".")
        part = rest.partition(".")[0] if kind in ("heads", "constants", "added") else kind
        return next(
            (group for group, parts in self.trained.items() if part in parts), next(iter(self.trained))
        )

    @property
    def separate(self) -> bool:
        """Whether a user's whole model is built for each head, since their inputs or objectives differ."""
        return self.settings.factory is not None and bool(self.extras or self.groups)

    # The encoder.

    @property
    def encoded(self) -> Space:
        """The part of the observation that the default encoder sees."""
        if self.masked and self.settings.revision != 1:
            return self.observation.unmasked
        return self.observation

    def convolutions(self, leaf: Space) -> images.Convolutions | None:
        """Returns how the default encoder convolves this leaf, or `None` if it flattens it."""
        return images.convolutions(leaf, self.encoded, self.settings)

    @property
    def convolutional(self) -> bool:
        """Whether the default encoder is in use, and convolves some leaf."""
        if self.settings.custom or not self.heads:
            return False
        return any(self.convolutions(leaf.space) for leaf in self.encoded.leaves())

    @property
    def standardized(self) -> list[Leaf]:
        """The leaves that running moments standardise: those of floats, except images and the mask."""
        if "observation" not in self.moments:
            return []
        floats = [leaf for leaf in self.encoded.leaves() if leaf.space.dtype.startswith("float")]
        return [leaf for leaf in floats if not self._is_image(leaf.space)]

    def _is_image(self, leaf: Space) -> bool:
        """Returns whether a leaf counts as a picture, whose values are left unstandardised."""
        convolved = not self.settings.custom and self.convolutions(leaf) is not None
        if self.settings.revision == 1:
            return convolved or len(leaf.shape) > 2
        probably_convolved = self.settings.custom and len(leaf.shape) > 2
        return images.has_picture_bounds(leaf) and (convolved or probably_convolved)

    # The heads.

    @property
    def activation(self) -> str:
        """The name of the MLPs' activation."""
        return self.settings.activation or self.default_activation

    @property
    def hidden(self) -> list[int]:
        """The widths of each MLP's hidden layers.

        By default there are none after a lone image, whose own wide layer is enough. They are needed if other
        inputs must be combined with the image.
        """
        if self.settings.hidden is not None:
            return self.settings.hidden
        alone = len(self.encoded.leaves()) == 1 or self.settings.revision == 1
        if self.convolutional and alone and not self.extras:
            return []
        return list(self.default_hidden)

    def sizes(self, head: str, inputs: int) -> list[int]:
        """Returns the widths of a head's MLP from input to output, after an encoding `inputs` wide."""
        return [inputs + self.extras.get(head, 0), *self.hidden, self.last_layers[head]]

    # Whose code it is.

    @property
    def users_code(self) -> bool:
        """Whether some module in the network is a user's own."""
        return self.settings.custom or self.modules is not None

    @property
    def plain(self) -> bool:
        """Whether the network is only MLPs on the flattened observation."""
        return not (self.users_code or self.convolutional or self.settings.recurrent)

    # The weights.

    @property
    def moment_fields(self) -> Fields:
        """The fields of the running moments that have anything to cover."""
        widths = {"observation": sum(leaf.space.size for leaf in self.standardized), "returns": 1}
        return {name: Field("float32", (3, widths[name])) for name in self.moments if widths[name]}

    def acting_weights(self, weights: Fields) -> Fields:
        """Returns a model's weights without those of the heads that are not among `acting`.

        Args:
            weights: The fields of all its weights.
        """
        left_out = tuple(f"heads.{head}." for head in self.heads if head not in self.acting)
        return {name: field for name, field in weights.items() if not name.startswith(left_out)}

    def head_fields(self, inputs: int) -> Fields:
        """Returns the fields of the weights after an encoding `inputs` wide.

        They are named and ordered as in the PyTorch state dict, where activations are numbered too.
        """
        fields = {}
        for head in self.heads:
            for layer, (before, after) in enumerate(itertools.pairwise(self.sizes(head, inputs))):
                fields[self._name(head, layer, "weight")] = Field("float32", (after, before))
                fields[self._name(head, layer, "bias")] = Field("float32", (after,))
                if self.settings.layer_norm and layer < len(self.hidden):
                    fields |= {
                        self._name(head, layer, kind, norm=True): Field("float32", (after,))
                        for kind in ("weight", "bias")
                    }
        for name, start in self.constants.items():
            fields[f"constants.{name}"] = Field("float32", (len(start),))
        for name, moments in self.moment_fields.items():
            fields[f"moments.{name}"] = moments
        return fields

    def _name(self, head: str, layer: int, kind: str, *, norm: bool = False) -> str:
        return f"heads.{head}.{(3 if self.settings.layer_norm else 2) * layer + norm}.{kind}"

    @property
    def plain_fields(self) -> Fields:
        """The fields of the weights of a network that is `plain`."""
        return self.head_fields(features.width(self.encoded))

    def initial_plain(self, seeds: Seeds) -> Columns:
        """Draws the first weights of a network that is `plain`."""
        return self.initial_heads(features.width(self.encoded), seeds.child("heads").generator())

    def initial_heads(self, inputs: int, rng: np.random.Generator) -> Columns:
        """Draws the first values of `head_fields`, in NumPy, so that both backends start alike."""
        fields = self.head_fields(inputs)
        weights = {name: np.zeros(field.shape, np.float32) for name, field in fields.items()}
        for name, start in self.constants.items():
            weights[f"constants.{name}"][:] = start
        last_layer = len(self.hidden)
        for head, layer in itertools.product(self.heads, range(last_layer + 1)):
            weight = weights[self._name(head, layer, "weight")]
            bias = weights[self._name(head, layer, "bias")]
            if self.settings.layer_norm and layer < last_layer:
                weights[self._name(head, layer, "weight", norm=True)][:] = 1
            if self.gains is None:  # This is how `torch.nn.Linear` draws them.
                bound = weight.shape[1] ** -0.5
                weight[:] = rng.uniform(-bound, bound, weight.shape)
                bias[:] = rng.uniform(-bound, bound, bias.shape)
            else:
                gain = self.gains[head] if layer == last_layer else math.sqrt(2)
                weight[:] = _orthogonal(weight.shape, gain, rng)
        return weights


def _orthogonal(shape: tuple[int, ...], gain: float, rng: np.random.Generator) -> Array:
    """Draws a matrix whose rows or columns, whichever are fewer, are orthogonal and of length `gain`."""
    q, r = np.linalg.qr(rng.standard_normal(sorted(shape, reverse=True)))
    q *= np.sign(np.diag(r)) * gain
    return q if q.shape == shape else q.T


def _both(first: _Modules | None, second: _Modules | None) -> _Modules | None:
    """Joins two functions that build modules, either of which may be missing."""
    if first and second:
        return lambda: {**first(), **second()}
    return second or first
