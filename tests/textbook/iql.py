"""Implicit Q-learning (Kostrikov et al., 2022)."""

import copy
from dataclasses import dataclass

import torch

from tests.textbook import critics
from tests.textbook.replay import replayed
from tests.textbook.training import Optimizer


@dataclass(kw_only=True)
class Settings(critics.Settings):
    lr: float | dict = 3e-4
    expectile: float = 0.7
    beta: float = 3
    max_weight: float = 100


def train(run, settings):
    reals = len(run.low)
    outputs, constants = (
        {"value": 1, "policy": sum(run.groups) + reals},
        {"log_std": [0] * reals} if reals else {},
    )
    online, critic = critics.build(run, settings, outputs, constants)
    target, valuer = copy.deepcopy(online), Optimizer(online.heads["value"].parameters(), settings)
    actor = Optimizer([*online.heads["policy"].parameters(), *online.constants.values()], settings)
    for batch in replayed(run, settings, "uniform", online, target):
        now, ahead = batch.features(online)
        q = critics.of_taken(run, settings, target, batch.features(target)[0], batch).amin(0).detach()
        advantage = q - online("value", now)[:, 0]
        expectile = torch.where(advantage > 0, settings.expectile, 1 - settings.expectile) * advantage**2

        policy = online("policy", now)
        log_prob = critics.choices_log_prob(run, policy, batch)
        if reals:
            normal = torch.distributions.Normal(policy[:, -reals:].tanh(), online.constants["log_std"].exp())
            log_prob = log_prob + normal.log_prob(critics.taken_reals(run, batch)).sum(1)
        weights = (settings.beta * advantage.detach()).exp().clamp(max=settings.max_weight)

        losses = {
            critic: (
                critics.regression(run, settings, online, now, batch, online("value", ahead)[:, 0]),
                settings.lr,
            ),
            valuer: ((batch.weights * expectile).mean(), settings.lr),
            actor: (-(batch.weights * weights * log_prob).mean(), settings.actor_lr or settings.lr),
        }
        critics.descend(losses, batch.turn)
        critics.follow(target, online, settings.tau)
        yield online
