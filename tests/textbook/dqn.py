"""DQN (Mnih et al., 2015), double (van Hasselt et al., 2016), dueling (Wang et al., 2016), and R2D2.

With quantiles it is QR-DQN (Dabney et al., 2018).
"""

import copy
from dataclasses import dataclass

import torch

from tests.textbook import replay
from tests.textbook.network import Network, masked
from tests.textbook.training import Optimizer


@dataclass(kw_only=True)
class Settings(replay.Settings):
    lr: float | dict = 2e-3
    n_step: int = 3
    double: bool = True
    dueling: bool = False
    huber: float = 1
    target_every: int = 100
    quantiles: int | None = None


def build(run, settings, **more):
    count = settings.quantiles or 1
    outputs = {"q": count * sum(run.groups)} | ({"value": count} if settings.dueling else {})
    return Network(run, outputs, **{"activation": "relu"} | settings.model, **more)


def q_values(network, features, settings):
    """[steps, choices, quantiles]"""
    q = network("q", features).unflatten(1, (-1, settings.quantiles or 1))
    return network("value", features)[:, None] + q - q.mean(1, keepdim=True) if settings.dueling else q


def worth(q, choices, groups):
    """An action is worth the sum of what its choices are, one from each group."""
    rows = torch.arange(len(q))
    return sum(group[rows, choices[:, index]] for index, group in enumerate(q.split(groups, 1)))


def best_worth(online_q, target_q, views, groups, settings):
    chooser = masked((online_q if settings.double else target_q).mean(2), views)
    best = torch.stack([group.argmax(1) for group in chooser.split(groups, 1)], 1)
    return worth(target_q, best, groups).detach()


def values(batch, online, target, groups, settings):
    """Of each step's action, and of the best one where its rewards lead: [steps, quantiles]."""
    now, ahead = (q_values(online, features, settings) for features in batch.features(online))
    target_q = q_values(target, batch.features(target)[1], settings)
    taken = torch.tensor([step.choices for step in batch.steps])
    return worth(now, taken, groups), best_worth(ahead, target_q, batch.reached, groups, settings)


def huber(errors, delta):
    return torch.where(errors.abs() <= delta, errors**2 / 2, delta * (errors.abs() - delta / 2))


def train(run, settings, online=None, values=values):
    online = online or build(run, settings)
    target, adam = copy.deepcopy(online), Optimizer(online.parameters(), settings)
    for batch in replay.replayed(run, settings, "prioritized", online, target):
        q, ahead = values(batch, online, target, run.groups, settings)
        targets = batch.rewards[:, None] + batch.discounts[:, None] * ahead
        batch.prioritize(q.mean(1) - targets.mean(1))
        losses = huber(q - targets, settings.huber)[:, 0]
        if count := settings.quantiles:
            losses = 0
            for index in range(count):
                errors = targets - q[:, index, None]
                level = (2 * index + 1) / (2 * count)
                pull = torch.where(errors < 0, 1 - level, level)
                losses = losses + (pull * huber(errors, settings.huber) / settings.huber).mean(1)
        adam.step(adam.gradient((batch.weights * losses).mean()), batch.turn.at(settings.lr))
        if adam.count % settings.target_every == 0:
            target.load_state_dict(online.state_dict())
        yield online
