"""SAC with a tuned temperature (Haarnoja et al., 2018). All three gradients are taken before any step."""

import copy
import math
from dataclasses import dataclass

import torch

from tests.textbook import training
from tests.textbook.network import Network
from tests.textbook.replay import Priorities, n_step
from tests.textbook.training import Optimizer, chunks, scheduled, tensor


@dataclass(kw_only=True)
class Settings(training.Settings):
    batch_size: int = 256
    max_grad_norm: float | None = None
    actor_lr: float | dict | None = None
    temperature_lr: float | dict | None = None
    critics: int = 2
    tau: float = 0.005
    policy_delay: int = 1
    n_step: int = 1
    temperature: float = 1
    tune_temperature: bool = True
    target_entropy: float | None = None


def sample(network, features, noise):
    mean, log_std = network("policy", features).chunk(2, 1)
    normal = torch.distributions.Normal(mean, log_std.clamp(-20, 2).exp())
    raw = mean + normal.scale * noise
    return raw.tanh(), (normal.log_prob(raw) - (1 - raw.tanh() ** 2).log()).sum(1)


def critics(network, features, actions):
    """[critics, steps]"""
    return torch.stack([network(name, features, actions)[:, 0] for name in network.heads if name != "policy"])


def train(run, settings):
    reals, names = len(run.low), ["q1", "q2"][: settings.critics]
    online = Network(
        run,
        outputs=dict.fromkeys(names, 1) | {"policy": 2 * reals},
        constants={"log_temperature": [math.log(settings.temperature)]},
        extras=dict.fromkeys(names, reals),
        **{"activation": "relu", "hidden": (256, 256)} | settings.model,
    )
    target, log_temperature = copy.deepcopy(online), online.constants["log_temperature"]
    critic = Optimizer(
        [p for part in (online.encoder, *(online.heads[n] for n in names)) for p in part.parameters()],
        settings,
    )
    actor, tuner = (
        Optimizer(online.heads["policy"].parameters(), settings),
        Optimizer([log_temperature], settings),
    )
    target_entropy = -reals if settings.target_entropy is None else settings.target_entropy
    replay = Priorities(run, settings.n_step, **{"sampler": "uniform"} | run.replay)
    for turn in run.turns:
        rates = {critic: settings.lr, actor: settings.actor_lr, tuner: settings.temperature_lr}
        rates = {
            adam: scheduled(lr or settings.lr, turn.env_steps, critic.count) for adam, lr in rates.items()
        }
        batches = chunks(turn.steps, settings.batch_size)
        noises = tensor(turn.noise(len(turn.steps), reals)).split(settings.batch_size, 1)
        for batch, weights, (noise, next_noise) in zip(
            batches, replay.weights(turn, critic.count, batches), noises, strict=True
        ):
            temperature = log_temperature.exp().item()
            with torch.no_grad():
                rewards, discounts, reached = n_step(batch, settings)
                action, log_prob = sample(online, online.features(reached), next_noise)
                ahead = critics(target, target.features(reached), action).amin(0) - temperature * log_prob
            features = online.features([step.before for step in batch])
            taken = tensor([run.unscaled(step.reals) for step in batch])
            errors = critics(online, features, taken) - (rewards + discounts * ahead)
            replay.update(batch, errors.detach().abs().mean(0))
            losses = {critic: (weights * errors**2 / 2).mean(1).sum()}
            if critic.count % settings.policy_delay == 0:
                action, log_prob = sample(online, features, noise)
                losses[actor] = (temperature * log_prob - critics(online, features, action).amin(0)).mean()
                if settings.tune_temperature:
                    losses[tuner] = -(log_temperature * (log_prob + target_entropy)).mean()
            for adam, gradient in [(adam, adam.gradient(loss)) for adam, loss in losses.items()]:
                adam.step(gradient, rates[adam])
            with torch.no_grad():
                for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
                    slow += settings.tau * (fast - slow)
            yield online
        for network in (online, target) if settings.normalize_observations else ():
            network.count([step.before for step in turn.steps])
