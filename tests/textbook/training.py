"""The settings that all algorithms share, and what they do."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch


@dataclass(kw_only=True)
class Settings:
    model: dict = field(default_factory=dict)
    gamma: float = 0.99
    lr: float | dict = 1e-3
    optimizer: str = "adam"
    optimizer_kwargs: dict = field(default_factory=dict)
    batch_size: int = 64
    weight_decay: float = 0
    max_grad_norm: float | None = 10
    adam_eps: float = 1e-8
    normalize_observations: bool = False
    reward_clip: float = math.inf

    def reward(self, step):
        return min(max(step.reward, -self.reward_clip), self.reward_clip)


def tensor(values):
    return torch.tensor(np.array(values, np.float64))


def chunks(things, size):
    return [things[start : start + size] for start in range(0, len(things), size)]


def scheduled(setting, env_steps, updates):
    if not isinstance(setting, dict):
        return setting
    progress = (updates if setting.get("unit") == "updates" else env_steps) / setting["steps"]
    if setting.get("schedule") == "exponential":
        return setting["end"] + (setting["start"] - setting["end"]) * math.exp(-progress)
    return setting["start"] + (setting["end"] - setting["start"]) * min(progress, 1)


class Optimizer:
    """Adam, AdamW, RMSprop or SGD, on a gradient that is first clipped and then given an L2 term."""

    def __init__(self, parameters, settings):
        self.parameters, self.settings, self.count = list(parameters), settings, 0
        self.means = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.squares = [torch.zeros_like(parameter) for parameter in self.parameters]

    def gradient(self, loss):
        return torch.autograd.grad(loss, self.parameters, retain_graph=True)

    @torch.no_grad()
    def step(self, gradient, lr):
        self.count += 1
        norm = math.sqrt(sum(part.square().sum() for part in gradient))
        shrink = min(1, (self.settings.max_grad_norm or math.inf) / norm)
        for parameter, part, mean, square in zip(
            self.parameters, gradient, self.means, self.squares, strict=True
        ):
            kind, decay, eps = self.settings.optimizer, self.settings.weight_decay, self.settings.adam_eps
            slope = shrink * part + (kind != "adamw") * decay * parameter
            if kind == "sgd":
                parameter -= lr * slope
            elif kind == "rmsprop":
                square += 0.01 * (slope**2 - square)
                parameter -= lr * slope / (square.sqrt() + eps)
            else:
                first, second = self.settings.optimizer_kwargs.get("betas", (0.9, 0.999))
                mean += (1 - first) * (slope - mean)
                square += (1 - second) * (slope**2 - square)
                size = (square / (1 - second**self.count)).sqrt() + eps
                parameter *= 1 - (kind == "adamw") * lr * decay
                parameter -= lr * mean / (1 - first**self.count) / size
