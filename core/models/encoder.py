"""The default encoder in PyTorch, which convolves an observation's images and flattens its other leaves."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn

from repertory.core.data.spaces import Space
from repertory.core.errors import ConfigError
from repertory.core.models import features
from repertory.core.models.images import Convolutions
from repertory.core.models.spec import ModelSpec


class Encoder(nn.ModuleList):
    """Encodes each leaf of the observation with a module of its own, and concatenates the results."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        leaves = spec.encoded.leaves()
        for leaf in leaves:
            if convolutions := spec.convolutions(leaf.space):
                self.append(Image(leaf.space, convolutions, orthogonal=spec.gains is not None))
            else:
                self.append(Flat(leaf.space))
        self.paths = [leaf.path for leaf in leaves]

    def forward(self, observation: Any) -> Tensor:
        """Maps a batch of observations, in the structure of their space, to float [rows, features]."""
        parts = []
        for path, module in zip(self.paths, self, strict=True):
            leaf = observation
            for key in path:
                leaf = leaf[key]
            parts.append(module(leaf))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


class Flat(nn.Module):
    """Encodes one leaf without weights, by the rules in `features`."""

    offsets: Tensor | None

    def __init__(self, leaf: Space) -> None:
        super().__init__()
        self.width = features.width(leaf)
        self.scale = features.scale(leaf)
        offsets = torch.from_numpy(features.offsets(leaf)) if leaf.categorical else None
        self.register_buffer("offsets", offsets, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """Maps [rows, *leaf] to float32 [rows, width]."""
        x = x.reshape(x.shape[0], -1)
        if self.offsets is not None:
            one_hot = torch.zeros(x.shape[0], self.width, device=x.device)
            return one_hot.scatter_(1, x.long() + self.offsets, 1.0)
        return x.float() if self.scale == 1 else x.float() * self.scale


class Image(nn.Module):
    """Encodes one leaf with convolutions, and then one wide layer."""

    def __init__(self, leaf: Space, convolutions: Convolutions, orthogonal: bool) -> None:
        super().__init__()
        self.scale = convolutions.scale
        self.axis = convolutions.axis
        last_sides = convolutions.sides(leaf)
        if min(last_sides) < 1:
            raise ConfigError(f"policy.model.conv leaves nothing of a {leaf} image", "policy.model.conv")
        height, width = leaf.shape[self.axis : self.axis + 2]
        channels = leaf.size // (height * width)
        self.planes = (channels, height, width)

        self.layers = nn.Sequential()
        for out_channels, kernel, stride, padding in convolutions.padded_layers:
            self.layers.append(nn.Conv2d(channels, out_channels, kernel, stride, padding))
            self.layers.append(nn.ReLU(inplace=True))
            channels = out_channels
        wide = nn.Linear(channels * math.prod(last_sides), convolutions.features)
        self.layers.extend([nn.Flatten(), wide, nn.ReLU(inplace=True)])
        for layer in self.layers:
            if orthogonal and isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.orthogonal_(layer.weight, math.sqrt(2))
                nn.init.zeros_(layer.get_parameter("bias"))
        self.layers.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

        _, kernel, stride, padding = convolutions.padded_layers[0]
        whole_tiles = stride == 4 and not padding and all(size % 4 == 0 for size in (kernel, height, width))
        channels_first = self.axis == len(leaf.shape) - 2
        self.in_tiles = whole_tiles and channels_first and leaf.dtype == "uint8"

    def forward(self, x: Tensor) -> Tensor:
        """Maps [rows, *leaf] to float [rows, features]."""
        x = x.movedim((self.axis + 1, self.axis + 2), (-2, -1)).reshape(-1, *self.planes)
        if self.in_tiles and not torch.compiler.is_exporting():
            x = self._first_in_tiles(x)
            for layer in itertools.islice(self.layers, 1, None):
                x = layer(x)
            return x
        x = x.contiguous(memory_format=torch.channels_last)  # This is cheaper before bytes become floats.
        x = x.float() if self.scale == 1 else x.to(torch.float32, copy=True).mul_(self.scale)
        encoded: Tensor = self.layers(x)
        return encoded

    def _first_in_tiles(self, x: Tensor) -> Tensor:
        """Computes the first convolution with each 4x4 tile of pixels as more channels, and a stride of 1.

        The result is the same, and comes sooner: pixels move four bytes at a time, and a CPU gets enough
        channels to work on.
        """
        rows, channels, height, width = x.shape
        first = self.layers[0]
        words = x.contiguous().view(torch.int32).view(rows, channels, height // 4, 4, width // 4)
        words = words.permute(0, 2, 4, 1, 3).contiguous()  # [rows, height / 4, width / 4, channels, 4]
        tiles = words.view(torch.uint8).flatten(3).permute(0, 3, 1, 2)  # with 16 times the channels
        weight = nn.functional.pixel_unshuffle(first.get_parameter("weight"), 4) * self.scale
        weight = weight.contiguous(memory_format=torch.channels_last)
        return nn.functional.conv2d(tiles.float(), weight, first.get_parameter("bias"))
