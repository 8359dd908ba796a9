"""What SAC, TD3 and IQL share. All of an update's gradients are taken before any step."""

from dataclasses import dataclass

import torch

from tests.textbook import replay
from tests.textbook.dqn import worth
from tests.textbook.network import Network, masked
from tests.textbook.training import Optimizer, tensor


@dataclass(kw_only=True)
class Settings(replay.Settings):
    batch_size: int = 256
    max_grad_norm: float | None = None
    actor_lr: float | dict | None = None
    critics: int = 2
    tau: float = 0.005

    @property
    def names(self):
        return ["q1", "q2"][: self.critics]


def build(run, settings, outputs, constants=()):
    """The network, and the optimizer of its critics, which also train its encoder and its memory."""
    network = Network(
        run,
        outputs=dict.fromkeys(settings.names, sum(run.groups) or 1) | outputs,
        constants=constants,
        extras=dict.fromkeys(settings.names, len(run.low)),
        **{"activation": "relu", "hidden": (256, 256)} | settings.model,
    )
    parts = [
        network.encoder,
        *filter(None, [network.cell]),
        *(network.heads[name] for name in settings.names),
    ]
    return network, Optimizer([each for part in parts for each in part.parameters()], settings)


def taken_reals(run, batch):
    return tensor([run.unscaled(step.reals) for step in batch.steps])


def of_taken(run, settings, network, features, batch):
    """Each critic's value of the actions that were taken: [critics, steps]."""
    outputs = [network(name, features, taken_reals(run, batch)) for name in settings.names]
    choices = torch.tensor([step.choices for step in batch.steps])
    return torch.stack([worth(q, choices, run.groups) if run.groups else q[:, 0] for q in outputs])


def regression(run, settings, network, features, batch, ahead):
    errors = (
        of_taken(run, settings, network, features, batch) - batch.rewards - batch.discounts * ahead.detach()
    )
    batch.prioritize(errors.abs().mean(0))
    return (batch.weights * errors**2 / 2).mean(1).sum()


def categoricals(run, policy, views):
    logits = masked(policy[:, : sum(run.groups)], views).split(run.groups, 1) if run.groups else []
    return [torch.distributions.Categorical(logits=group) for group in logits]


def choices_log_prob(run, policy, batch):
    choices = torch.tensor([step.choices for step in batch.steps])
    return sum(
        each.log_prob(choices[:, index]) for index, each in enumerate(categoricals(run, policy, batch.views))
    )


def descend(losses, turn):
    """`losses` has, by optimizer, a loss and the setting of its rate."""
    gradients = [adam.gradient(loss) for adam, (loss, _) in losses.items()]
    for (adam, (_, lr)), gradient in zip(losses.items(), gradients, strict=True):
        adam.step(gradient, turn.at(lr))


@torch.no_grad()
def follow(target, online, tau):
    for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
        slow += tau * (fast - slow)
