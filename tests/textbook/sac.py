"""SAC with a tuned temperature (Haarnoja et al., 2018), and over choices (Christodoulou, 2019)."""

import copy
import math
from dataclasses import dataclass

import numpy as np
import torch

from tests.textbook import critics
from tests.textbook.replay import replayed
from tests.textbook.training import Optimizer


@dataclass(kw_only=True)
class Settings(critics.Settings):
    temperature_lr: float | dict | None = None
    policy_delay: int = 1
    temperature: float = 1
    tune_temperature: bool = True
    target_entropy: float | None = None


def judged(run, settings, policy, network, features, noise, views):
    """The lower critic's value of what the policy would do, and its entropy."""
    mean, log_std = policy[:, sum(run.groups) :].tensor_split(2, 1)
    normal = torch.distributions.Normal(mean, log_std.clamp(-20, 2).exp(), validate_args=False)
    raw = mean + normal.scale * noise
    entropy = -(normal.log_prob(raw) - (1 - raw.tanh() ** 2).log()).sum(1)
    q = torch.stack([network(name, features, raw.tanh()) for name in settings.names]).amin(0)
    if not run.groups:
        return q[:, 0], entropy
    groups = critics.categoricals(run, policy, views)
    value = sum((each.probs * part).sum(1) for each, part in zip(groups, q.split(run.groups, 1), strict=True))
    return value, entropy + sum(each.entropy() for each in groups)


def wanted_entropy(run, settings, views):
    if settings.target_entropy is not None:
        return settings.target_entropy
    masks = [np.ones(sum(run.groups)) if view.mask is None else view.mask for view in views]
    allowed = [part.sum() for mask in masks for part in np.split(mask, np.cumsum(run.groups))[:-1]]
    return sum(map(math.log, allowed)) / len(views) / 2 - len(run.low)


def train(run, settings):
    outputs = {"policy": sum(run.groups) + 2 * len(run.low)}
    online, critic = critics.build(
        run, settings, outputs, {"log_temperature": [math.log(settings.temperature)]}
    )
    target, log_temperature = copy.deepcopy(online), online.constants["log_temperature"]
    actor, tuner = (
        Optimizer(online.heads["policy"].parameters(), settings),
        Optimizer([log_temperature], settings),
    )
    for batch in replayed(run, settings, "uniform", online, target):
        temperature, (now, ahead) = log_temperature.exp().item(), batch.features(online)
        seen = batch.features(target)[1]
        value, entropy = judged(
            run, settings, online("policy", ahead), target, seen, batch.noise[1], batch.reached
        )
        loss = critics.regression(run, settings, online, now, batch, value + temperature * entropy)
        losses = {critic: (loss, settings.lr)}
        if critic.count % settings.policy_delay == 0:
            value, entropy = judged(
                run, settings, online("policy", now), online, now, batch.noise[0], batch.views
            )
            losses[actor] = -(value + temperature * entropy).mean(), settings.actor_lr or settings.lr
            if settings.tune_temperature:
                excess = entropy.mean().item() - wanted_entropy(run, settings, batch.views)
                losses[tuner] = log_temperature[0] * excess, settings.temperature_lr or settings.lr
        critics.descend(losses, batch.turn)
        critics.follow(target, online, settings.tau)
        yield online
