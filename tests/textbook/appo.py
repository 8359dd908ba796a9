"""PPO on V-trace's targets. The clipped ratio stands in for the weight of an advantage's first step."""

from dataclasses import dataclass

from tests.textbook import ppo


@dataclass(kw_only=True)
class Settings(ppo.Settings):
    lr: float | dict = 5e-4
    entropy: float | dict = 0
    log_std: float = 0
    normalize_rewards: bool = False
    rollout_steps: int = 1024
    lag: int = 2
    epochs: int = 4
    rho_max: float = 1
    c_max: float = 1


def by_vtrace(agent, steps, old, behaviour):
    settings, ratio = agent.settings, (old.log_prob - behaviour).exp()
    rho, c = ratio.clamp(max=settings.rho_max), ratio.clamp(max=settings.c_max)
    targets, backed_up = agent.vtrace(agent.network, steps, old.value, settings.gae_lambda, rho, c)
    return backed_up - old.value, targets


def train(run, settings):
    return ppo.train(run, settings, by_vtrace)
