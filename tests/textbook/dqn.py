"""DQN (Mnih et al., 2015), double (van Hasselt et al., 2016), dueling (Wang et al., 2016), and R2D2."""

import copy
from dataclasses import dataclass

import torch

from tests.textbook import training
from tests.textbook.network import Network, masked, stored_state
from tests.textbook.replay import Priorities, n_step
from tests.textbook.training import Optimizer, chunks, scheduled


@dataclass(kw_only=True)
class Settings(training.Settings):
    lr: float | dict = 2e-3
    n_step: int = 3
    double: bool = True
    dueling: bool = False
    huber: float = 1
    target_every: int = 100
    unroll_len: int = 16
    burn_in: int = 8


def q_values(network, features, settings):
    q = network("q", features)
    return network("value", features) + q - q.mean(1, keepdim=True) if settings.dueling else q


def worth(q, choices, groups):
    """An action is worth the sum of what its choices are, one from each group."""
    rows = torch.arange(len(q))
    return sum(group[rows, choices[:, index]] for index, group in enumerate(q.split(groups, 1)))


def td_errors(steps, q, online_ahead, target_ahead, groups, settings):
    rewards, discounts, reached = n_step(steps, settings)
    chooser = masked(online_ahead if settings.double else target_ahead, reached)
    best = torch.stack([group.argmax(1) for group in chooser.split(groups, 1)], 1)
    targets = rewards + discounts * worth(target_ahead, best, groups).detach()
    return worth(q, torch.tensor([step.choices for step in steps]), groups) - targets


def transition_errors(steps, online, target, groups, settings):
    *_, reached = n_step(steps, settings)
    q = q_values(online, online.features([step.before for step in steps]), settings)
    ahead = [q_values(network, network.features(reached), settings) for network in (online, target)]
    return td_errors(steps, q, *ahead, groups, settings)


def sequence_errors(first, online, target, groups, settings, published):
    """From a stored state, the burn-in only warms the state up (Kapturowski et al., 2019)."""
    lead, trained = first.backward(settings.burn_in), first.onward(settings.unroll_len)
    path = first.onward(settings.unroll_len + settings.n_step - 1)
    views = [first.before, *(step.after for step in path)]

    def unrolled(network):
        state = stored_state([*lead, first][0], published)
        with torch.no_grad():
            for step in lead:
                _, state = network.remember(step.before, state)
        return q_values(network, network.features(views, state), settings)

    q, ahead = unrolled(online), [min(time + settings.n_step, len(path)) for time in range(len(trained))]
    return td_errors(trained, q[: len(trained)], q[ahead], unrolled(target)[ahead], groups, settings)


def train(run, settings):
    outputs = {"q": sum(run.groups)} | ({"value": 1} if settings.dueling else {})
    online = Network(run, outputs, **{"activation": "relu"} | settings.model)
    target, adam = copy.deepcopy(online), Optimizer(online.parameters(), settings)
    span, published = settings.unroll_len if online.cell else 1, {}
    replay = Priorities(run, span + settings.n_step - 1, **{"sampler": "prioritized"} | run.replay)
    for turn in run.turns:
        published[adam.count] = copy.deepcopy(online)
        lr, batches = (
            scheduled(settings.lr, turn.env_steps, adam.count),
            chunks(turn.steps, settings.batch_size // span),
        )
        for batch, weights in zip(batches, replay.weights(turn, adam.count, batches), strict=True):
            if online.cell:
                each = [sequence_errors(s, online, target, run.groups, settings, published) for s in batch]
                replay.update(batch, [0.9 * e.abs().max().item() + 0.1 * e.abs().mean().item() for e in each])
                errors, weights = torch.cat(each), weights.repeat_interleave(torch.tensor([*map(len, each)]))
            else:
                errors = transition_errors(batch, online, target, run.groups, settings)
                replay.update(batch, errors.detach().abs())
            delta, size = settings.huber, errors.abs()
            losses = torch.where(size <= delta, size**2 / 2, delta * (size - delta / 2))
            adam.step(adam.gradient((weights * losses).mean()), lr)
            if adam.count % settings.target_every == 0:
                target.load_state_dict(online.state_dict())
            yield online
        for network in (online, target) if settings.normalize_observations else ():
            network.count([step.before for step in turn.steps])
