"""TD3 (Fujimoto et al., 2018)."""

import copy
from dataclasses import dataclass

import torch

from tests.textbook import critics
from tests.textbook.replay import replayed
from tests.textbook.training import Optimizer


@dataclass(kw_only=True)
class Settings(critics.Settings):
    policy_delay: int = 2
    target_noise: float = 0.2
    target_noise_clip: float = 0.5


def train(run, settings):
    online, critic = critics.build(run, settings, {"policy": len(run.low)})
    target, actor = copy.deepcopy(online), Optimizer(online.heads["policy"].parameters(), settings)
    for batch in replayed(run, settings, "uniform", online, target):
        now, seen = batch.features(online)[0], batch.features(target)[1]
        noise = (settings.target_noise * batch.noise[0]).clamp(
            -settings.target_noise_clip, settings.target_noise_clip
        )
        action = (target("policy", seen).tanh() + noise).clamp(-1, 1)
        ahead = torch.cat([target(name, seen, action) for name in settings.names], 1).amin(1)
        losses = {critic: (critics.regression(run, settings, online, now, batch, ahead), settings.lr)}
        if critic.count % settings.policy_delay == 0:
            losses[actor] = (
                -online("q1", now, online("policy", now).tanh()).mean(),
                settings.actor_lr or settings.lr,
            )
        critics.descend(losses, batch.turn)
        if critic.count % settings.policy_delay == 0:
            critics.follow(target, online, settings.tau)
        yield online
