import torch
from torch import nn


class Whole(nn.Module):
    """A model for `Cue`, with state that is not a parameter."""

    def __init__(self, observation_space, outputs):
        super().__init__()
        self.embedding = nn.Embedding(int(observation_space["cue"].n), 16)
        self.norm = nn.BatchNorm1d(16)
        self.heads = nn.ModuleDict({name: nn.Linear(16, width) for name, width in outputs.items()})

    def forward(self, observation):
        features = self.norm(self.embedding(observation["cue"] + 1))
        return {name: head(features) for name, head in self.heads.items()}


class CueEncoder(nn.Embedding):
    def __init__(self, observation_space):
        super().__init__(3, 8)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, observation):
        if self.training:
            self.calls = self.calls + 1  # rebound, not changed in place
        return super().forward(observation["cue"] + 1)


class NoisyCueEncoder(nn.Embedding):
    def __init__(self, observation_space):
        super().__init__(3, 8)

    def forward(self, observation):
        features = super().forward(observation["cue"] + 1)
        return features + 0.01 * torch.randn_like(features) if self.training else features


def wrong_width(observation_space, outputs):
    return nn.Linear(observation_space.shape[0], 7)
