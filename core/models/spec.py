"""A model's architecture, described without PyTorch."""

import itertools
import math
from dataclasses import dataclass, field

import numpy as np

from core.columns import Columns, Field, Fields
from core.config.sections import ModelSettings
from core.spaces import Space
from native.mlp import ACTIVATIONS

NATURE_CNN = [[32, 8, 4], [64, 4, 2], [64, 3, 1]]  # channels, kernel, stride
_NATURE_MIN_SIDE = 36


@dataclass(frozen=True)
class ModelSpec:
    """An encoder of the observation, then a separate MLP for each of `heads`."""

    observation: Space
    settings: ModelSettings
    heads: dict[str, int]  # name -> width
    acting: tuple[str, ...]  # the outputs that choosing an action needs
    default_activation: str
    constants: dict[str, int] = field(default_factory=dict)  # learned outputs that ignore the observation
    gains: dict[str, float] | None = None  # each head's last layer, for orthogonal weights

    @property
    def activation(self) -> str:
        return self.settings.activation or self.default_activation

    @property
    def outputs(self) -> Fields:
        return {name: Field("float32", ((self.heads | self.constants)[name],)) for name in self.acting}

    def is_image(self, leaf: Space) -> bool:
        if leaf.kind != "Box" or len(leaf.shape) != 3:
            return False
        if self.settings.conv is not None:
            return bool(self.settings.conv)
        return leaf.dtype == "uint8" and sorted(leaf.shape)[1] >= _NATURE_MIN_SIDE

    @property
    def convolutional(self) -> bool:
        return not self.settings.custom and any(
            self.is_image(leaf.space) for leaf in self.observation.leaves()
        )

    @property
    def hidden(self) -> list[int]:
        default = [] if self.convolutional else [64, 64]
        return default if self.settings.hidden is None else self.settings.hidden

    @property
    def plain(self) -> bool:
        """Whether it is only MLPs on the flattened observation."""
        return not (self.settings.custom or self.convolutional)

    @property
    def native_obstacle(self) -> str | None:
        if not self.plain:
            return "a custom model" if self.settings.custom else "a convolutional model"
        return None if self.activation in ACTIVATIONS else f"the {self.activation} activation"

    def sizes(self, head: str, inputs: int) -> list[int]:
        return [inputs, *self.hidden, self.heads[head]]

    def head_fields(self, inputs: int) -> Fields:
        """The weights after the encoder, named and ordered as in the PyTorch module's state dict."""
        fields = {}
        for head in self.heads:
            for layer, (before, after) in enumerate(itertools.pairwise(self.sizes(head, inputs))):
                fields[f"heads.{head}.{2 * layer}.weight"] = Field("float32", (after, before))
                fields[f"heads.{head}.{2 * layer}.bias"] = Field("float32", (after,))
        return fields | {f"constants.{name}": Field("float32", (n,)) for name, n in self.constants.items()}

    def initial_heads(self, inputs: int, rng: np.random.Generator) -> Columns:
        """For both backends: orthogonal if there are `gains`, else as `torch.nn.Linear` draws them."""
        weights = {name: np.zeros(f.shape, np.float32) for name, f in self.head_fields(inputs).items()}
        for head, layer in itertools.product(self.heads, range(len(self.hidden) + 1)):
            weight, bias = (weights[f"heads.{head}.{2 * layer}.{part}"] for part in ("weight", "bias"))
            if self.gains is None:
                bound = weight.shape[1] ** -0.5
                weight[:], bias[:] = (rng.uniform(-bound, bound, array.shape) for array in (weight, bias))
            else:
                q, r = np.linalg.qr(rng.standard_normal(sorted(weight.shape, reverse=True)))
                q *= np.sign(np.diag(r)) * (self.gains[head] if layer == len(self.hidden) else math.sqrt(2))
                weight[:] = q if q.shape == weight.shape else q.T
        return weights
