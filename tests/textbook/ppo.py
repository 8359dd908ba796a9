"""PPO's clipped objective (Schulman et al., 2017)."""

from dataclasses import dataclass

import torch

from tests.textbook.actor_critic import ActorCritic, OnPolicySettings, standardized
from tests.textbook.training import chunks, scheduled


@dataclass(kw_only=True)
class Settings(OnPolicySettings):
    lr: float | dict = 1e-3
    entropy: float | dict = 0.01
    log_std: float = -1
    normalize_rewards: bool = True
    batch_size: int = 256
    rollout_steps: int = 2048
    epochs: int = 10
    gae_lambda: float = 0.95
    clip: float | dict = 0.2
    value_clip: float | None = None
    target_kl: float | None = None


def by_gae(agent, steps, old, behaviour):
    advantages = agent.gae(agent.network, steps, old.value, agent.settings.gae_lambda)
    return advantages, old.value + advantages


def train(run, settings, estimate=by_gae):
    agent = ActorCritic(run, settings)
    network, adam = agent.network, agent.adam
    unroll = settings.unroll_len if network.cell else 1
    for turn in agent.rounds(settings.rollout_steps):
        lr, clip = (scheduled(each, turn.env_steps, adam.count) for each in (settings.lr, settings.clip))
        bonus = scheduled(settings.entropy, turn.env_steps, adam.count)
        with torch.no_grad():
            old, behaviour = agent.opinion(network, turn.steps), agent.behaviour(turn.steps)
        advantages, targets = estimate(agent, turn.steps, old, behaviour)
        if settings.normalize_advantage:
            advantages = standardized(advantages)
        sequences = chunks(range(len(turn.steps)), unroll)
        for _ in range(settings.epochs):
            order = [row for index in turn.shuffle(len(sequences)) for row in sequences[index]]
            for rows in chunks(order, settings.batch_size):
                new = agent.opinion(network, [turn.steps[row] for row in rows], unroll)
                ratio = (new.log_prob - behaviour[rows]).exp()
                gain = torch.min(ratio * advantages[rows], ratio.clamp(1 - clip, 1 + clip) * advantages[rows])
                errors = (new.value - targets[rows]) ** 2
                if limit := settings.value_clip:
                    held = old.value[rows] + (new.value - old.value[rows]).clamp(-limit, limit)
                    errors = torch.max(errors, (held - targets[rows]) ** 2)
                adam.step(adam.gradient(agent.loss(gain, errors, new.entropy, bonus)), lr)
                yield network
            with torch.no_grad():
                moved = agent.opinion(network, turn.steps).log_prob - old.log_prob
            if settings.target_kl and (moved.exp() - 1 - moved).mean() > settings.target_kl:
                break
