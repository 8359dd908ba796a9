"""The models as PyTorch modules: the reference for the native backend, and the only form of the rest."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from core import references
from core.columns import Field, Fields
from core.errors import ConfigError
from core.models import features
from core.models.spec import NATURE_CNN, ModelSpec
from core.seeds import Seeds
from core.spaces import Space

_ACTIVATIONS = {
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "identity": nn.Identity,
}
_IMAGE_FEATURES = 512


class Flat(nn.Module):
    """One leaf, as `features.Features` encodes it."""

    offsets: Tensor | None

    def __init__(self, leaf: Space) -> None:
        super().__init__()
        self.width, self.scale = features.width(leaf), features.scale(leaf)
        offsets = torch.from_numpy(features.offsets(leaf)) if leaf.categorical else None
        self.register_buffer("offsets", offsets, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x.reshape(len(x), -1)
        if self.offsets is not None:
            return torch.zeros(len(x), self.width, device=x.device).scatter_(1, x.long() + self.offsets, 1.0)
        return x.float() if self.scale == 1 else x.float() * self.scale


class Image(nn.Module):
    """Convolutions, then one wide layer. Channels are whichever of the first and last axes is shorter."""

    def __init__(self, leaf: Space, layers: list[list[int]], orthogonal: bool) -> None:
        super().__init__()
        self.scale, self.channels_last = features.scale(leaf), leaf.shape[2] < leaf.shape[0]
        channels, *sides = (leaf.shape[2], *leaf.shape[:2]) if self.channels_last else leaf.shape
        self.layers = nn.Sequential()
        for out, kernel, stride in layers:
            self.layers.extend([nn.Conv2d(channels, out, kernel, stride), nn.ReLU(inplace=True)])
            channels, sides = out, [(side - kernel) // stride + 1 for side in sides]
            if min(sides) < 1:
                raise ConfigError(f"policy.model.conv leaves nothing of a {leaf} image", "policy.model.conv")
        wide = nn.Linear(channels * math.prod(sides), _IMAGE_FEATURES)
        self.layers.extend([nn.Flatten(), wide, nn.ReLU(inplace=True)])
        for layer in self.layers:
            if orthogonal and isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.orthogonal_(layer.weight, math.sqrt(2))
                nn.init.zeros_(layer.get_parameter("bias"))
        self.layers.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, x: Tensor) -> Tensor:
        x = x.permute(0, 3, 1, 2) if self.channels_last else x
        x = x.contiguous(memory_format=torch.channels_last)  # while it is still bytes
        encoded: Tensor = self.layers(x.float() if self.scale == 1 else x.float().mul_(self.scale))
        return encoded


class Encoder(nn.ModuleList):
    def __init__(self, spec: ModelSpec) -> None:
        leaves, layers = spec.observation.leaves(), spec.settings.conv or NATURE_CNN
        super().__init__(
            Image(leaf, layers, spec.gains is not None) if spec.is_image(leaf) else Flat(leaf)
            for _, _, leaf in leaves
        )
        self.paths = [leaf.path for leaf in leaves]

    def forward(self, observation: Any) -> Tensor:
        parts = []
        for path, module in zip(self.paths, self, strict=True):
            leaf = observation
            for key in path:
                leaf = leaf[key]
            parts.append(module(leaf))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


class Model(nn.Module):
    """Maps a batch of observations, in the structure and dtypes of their space, to a dict of outputs."""

    target: "Model"  # set by a trainer that keeps one; not a submodule

    def __init__(self, spec: ModelSpec, seeds: Seeds) -> None:
        super().__init__()
        self.widths, self.whole = spec.heads, spec.settings.factory is not None
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seeds.child("modules").integer())
            if self.whole:
                factory = references.resolve(spec.settings.factory, "policy.model.factory")
                self.module = factory(spec.observation.to_gymnasium(), dict(spec.heads))
            else:
                self._build(spec, seeds)
        self.constant_names = tuple(spec.constants)
        self.constants = nn.ParameterDict({name: torch.zeros(n) for name, n in spec.constants.items()})
        if self.whole:
            self._check_outputs(spec)

    def _build(self, spec: ModelSpec, seeds: Seeds) -> None:
        if spec.settings.encoder is None:
            self.encoder: nn.Module = Encoder(spec)
        else:
            factory = references.resolve(spec.settings.encoder, "policy.model.encoder")
            self.encoder = factory(spec.observation.to_gymnasium())
        encoded = _try_out(self.encoder, spec.observation)
        if not isinstance(encoded, Tensor) or encoded.ndim != 2:
            raise ConfigError("the encoder must return a tensor [rows, features]", "policy.model.encoder")
        self.heads = nn.ModuleDict()
        for head in spec.heads:
            layers: list[nn.Module] = []
            for before, after in itertools.pairwise(spec.sizes(head, encoded.shape[1])):
                layers += [nn.Linear(before, after), _ACTIVATIONS[spec.activation]()]
            self.heads[head] = nn.Sequential(*layers[:-1])
        initial = spec.initial_heads(encoded.shape[1], seeds.child("heads").generator())
        self.load_state_dict({name: torch.from_numpy(array) for name, array in initial.items()}, strict=False)

    def _check_outputs(self, spec: ModelSpec) -> None:
        outputs = _try_out(self, spec.observation)
        for head, width in spec.heads.items():
            if head not in outputs or outputs[head].shape != (2, width):
                raise ConfigError(
                    f"the model must return a dict whose {head!r} is a tensor [rows, {width}]",
                    "policy.model.factory",
                )

    def forward(self, observation: Any, only: Iterable[str] | None = None) -> dict[str, Tensor]:
        if self.whole:
            result = self.module(observation)
            outputs = dict(result) if isinstance(result, Mapping) else {next(iter(self.widths)): result}
        else:
            encoded = self.encoder(observation)
            outputs = {name: self.heads[name](encoded) for name in only or self.widths if name in self.widths}
        outputs = {name: output.float() for name, output in outputs.items()}  # losses stay float32 under bf16
        for name in self.constant_names:
            outputs[name] = self.constants[name].expand(len(next(iter(outputs.values()))), -1)
        return outputs

    def fields(self) -> Fields:
        return {
            name: Field(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
            for name, tensor in self.state_dict().items()
        }


def _try_out(module: nn.Module, space: Space) -> Any:
    """The module's output for two blank observations, leaving its running statistics as they were."""
    blank = {name: torch.from_numpy(column) for name, column in space.blank(2).items()}
    modes = {child: child.training for child in module.modules()}
    with torch.no_grad():
        output = module.eval()(space.tree(blank.__getitem__))
    for child, training in modes.items():
        child.training = training
    return output
