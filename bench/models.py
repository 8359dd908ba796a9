"""The models of the workloads that do not use the default network, written as a user would write them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn


class Normed(nn.Module):
    """A 64x64 MLP for each output, with a LayerNorm after each hidden layer."""

    def __init__(self, space: Any, outputs: Mapping[str, int]) -> None:
        super().__init__()
        self.networks = nn.ModuleDict()
        for name, width in outputs.items():
            self.networks[name] = nn.Sequential(
                *(nn.Linear(space.shape[0], 64), nn.LayerNorm(64), nn.ReLU()),
                *(nn.Linear(64, 64), nn.LayerNorm(64), nn.ReLU()),
                nn.Linear(64, width),
            )

    def forward(self, observation: Tensor) -> dict[str, Tensor]:
        return {name: network(observation) for name, network in self.networks.items()}


class Attention(nn.Module):
    """Encodes a set of tokens with one transformer layer of width 32, and averages them."""

    def __init__(self, space: Any) -> None:
        super().__init__()
        self.embedding = nn.Linear(space.shape[1], 32)
        self.layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        encoded: Tensor = self.layer(self.embedding(tokens))
        return encoded.mean(1)
