"""The network of `berth.yaml`, whose policy says how far to move from the position in the standing plan.

The default network learns to ask for the place of a vessel's cargo. Where another vessel lies there, small
moves change no fee, so PPO never finds that the position which the port has already granted costs none.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from repertory.core.envs.shipped.berth import STANDING_POSITION

_WIDTH = 64


class FromStandingPlan(nn.Module):
    """An MLP for each head. The position that a vessel has been granted is added to the one it asks for."""

    def __init__(self, observation_space: Any, heads: Mapping[str, int]) -> None:
        super().__init__()
        self.heads = nn.ModuleDict()
        for name, width in heads.items():
            last = nn.Linear(_WIDTH, width)
            nn.init.zeros_(last.weight)
            nn.init.zeros_(last.bias)
            first = nn.Linear(observation_space.shape[0], _WIDTH)
            self.heads[name] = nn.Sequential(first, nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), last)

    def forward(self, observation: Tensor) -> dict[str, Tensor]:
        outputs = {name: head(observation) for name, head in self.heads.items()}
        position = outputs["policy"][:, :1] + observation[:, STANDING_POSITION, None]
        return outputs | {"policy": torch.cat([position, outputs["policy"][:, 1:]], 1)}
