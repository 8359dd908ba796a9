"""A3C (Mnih et al., 2016): a gradient is taken at the weights that acted, and applied to the newest."""

from dataclasses import dataclass

import torch

from tests.textbook import actor_critic
from tests.textbook.training import chunks, scheduled


@dataclass(kw_only=True)
class Settings(actor_critic.Settings):
    lr: float | dict = 1e-3
    entropy: float = 0.01
    gae_lambda: float = 1


def train(run, settings):
    agent = actor_critic.ActorCritic(run, settings)
    fragments = iter(chunks(run.steps, run.lanes * run.fragment))
    for turn in run.turns:
        agent.publish()
        lr = scheduled(settings.lr, turn.env_steps, agent.adam.count)
        for _ in range(turn.updates):
            steps = next(fragments)
            worker = agent.published[steps[0].acted_by]
            log_prob, entropy, value = agent.opinion(worker, steps)
            advantages = agent.gae(worker, steps, value.detach(), settings.gae_lambda)
            loss = agent.loss(log_prob * advantages, (value.detach() + advantages - value) ** 2, entropy)
            agent.adam.step(torch.autograd.grad(loss, list(worker.parameters())), lr)
            yield agent.network
