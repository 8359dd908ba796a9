"""APPO: PPO whose collectors run ahead of the learner, with V-trace to correct for their older weights."""

import numpy as np
from pydantic import Field

from repertory.core.algorithms.context import Batch
from repertory.core.algorithms.on_policy import Lag, Steps
from repertory.core.algorithms.ppo import PPO, PPOSettings
from repertory.core.backends.interface import Trainer
from repertory.core.data.columns import Array, Columns
from repertory.core.settings.schedule import NumberOrSchedule, Schedule
from repertory.core.settings.types import Count, Flag, Fraction, Number, Positive
from repertory.native import returns


class APPOSettings(PPOSettings):
    """APPO's keys under `policy`."""

    lr: Schedule = Field(default=5e-4)  # type: ignore[assignment]
    entropy: NumberOrSchedule = Field(default=0)  # type: ignore[assignment]
    log_std: Number = 0
    normalize_rewards: Flag = False
    rollout_steps: Steps = 1024
    lag: Lag = 2
    epochs: Count = 4
    gae_lambda: Fraction = 0.95
    """The λ of the V-trace targets. Lower values rely more on the critic, and higher values more on the
    rewards that followed."""
    rho_max: Positive = 1
    """V-trace's upper limit on the importance weight of a step's own temporal-difference error."""
    c_max: Positive = 1
    """V-trace's upper limit on the importance weights of the trace, which carries later errors back to
    earlier steps."""


class APPO(PPO):
    """Asynchronous PPO, whose collectors go on stepping while the learner updates.

    It has PPO's network, batches and loss. Only the advantages and the critic's targets differ: they come
    from V-trace, which corrects for the older weights that chose the actions.
    """

    Settings = APPOSettings
    settings: APPOSettings

    def targets(self, trainer: Trainer, batch: Batch, reward: Array) -> Columns:
        """Computes the critic's targets by V-trace, and each advantage from the next step's target."""
        settings = self.settings
        value, log_prob = self.values_and_log_probs(trainer, batch, policy=True)
        target, _ = returns.vtrace(
            reward,
            value,
            log_ratio=log_prob - batch.host["log_prob"],
            mark=batch.host["mark"],
            gamma=settings.gamma,
            lam=settings.gae_lambda,
            rho_max=settings.rho_max,
            c_max=settings.c_max,
        )
        # V-trace's own advantage has an importance weight. Here the objective's ratio is that weight.
        next_target = np.roll(target, -1)
        advantage = reward + np.float32(settings.gamma) * next_target - value
        return {"advantage": advantage, "old_value": value, "target": target}
