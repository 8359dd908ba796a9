"""PPO (Schulman et al., 2017): epochs of the clipped objective, on advantages from GAE.

The objective is in `actor_critic`, and the passes over a round are in `on_policy`.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np
from pydantic import Field

from repertory.core.algorithms.context import Batch
from repertory.core.algorithms.on_policy import OnPolicy, OnPolicySettings, Steps
from repertory.core.backends.interface import Trainer
from repertory.core.data import columns
from repertory.core.data.columns import Array, Columns
from repertory.core.data.policy_spaces import Spaces
from repertory.core.settings.schedule import NumberOrSchedule, Schedule
from repertory.core.settings.types import Count, Flag, Fraction, Number, Positive
from repertory.native import STEP, returns


class PPOSettings(OnPolicySettings):
    """PPO's keys under `policy`."""

    lr: Schedule = Field(default=1e-3)  # type: ignore[assignment]
    entropy: NumberOrSchedule = Field(default=0.01)  # type: ignore[assignment]
    log_std: Number = -1
    normalize_rewards: Flag = True
    batch_size: Count = 256
    """The number of steps in one minibatch, and so in one update, over all learners."""
    rollout_steps: Steps = 2048
    """The number of agent steps in a round. It is counted **over all environments**, so adding collectors
    does not change it."""
    epochs: Count = 10
    """The number of passes over each round."""
    gae_lambda: Fraction = 0.95
    """The λ of generalized advantage estimation. Lower values rely more on the critic, and higher values
    more on the rewards that followed."""
    clip: Schedule = Field(default=0.2)  # type: ignore[assignment]
    """How far the probability ratio may move from 1 before the objective clips it. It is a number or a
    schedule."""
    value_clip: Positive | None = None
    """How far the critic's value may move from its value at the start of the round before the loss clips
    it. By default it is not clipped."""
    target_kl: Positive | None = None
    """The passes over a round end early once the policy has moved further than this KL divergence from
    where it began the round. It is measured on the whole round, after each pass. By default there is no
    limit."""


class PPO(OnPolicy):
    """Proximal policy optimization, for any action space.

    The network's head `policy` has the logits of the choices and then the means of the real actions, and
    its head `value` is the critic. Real actions also have the learned constant `log_std`.

    The batches are `Rounds`. Beside the recorded `action` and `log_prob`, the loss finds each step's
    `advantage`, the critic's `old_value` and `target`, and the scalars `clip` and `entropy_weight`. It
    returns `loss` and the metrics `policy_loss`, `value_loss`, `entropy`, `kl` and `clipped`.
    """

    Settings = PPOSettings
    compares_probabilities = True
    settings: PPOSettings

    def __init__(self, settings: PPOSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces, steps=settings.rollout_steps, epochs=settings.epochs)
        self.value_clip = settings.value_clip
        # At lag 0 the critic has the same weights in acting as at the start of training. Acting runs the
        # encoder anyway, so recording the value there saves the learner a pass over the round.
        self.records_value = not (
            settings.lag
            or self.model.plain
            or self.model.memory
            or self.model.extras
            or self.wiring.overrides("explore")
            or self.wiring.overrides("act")
        )
        if self.records_value:
            self.model = dataclasses.replace(self.model, acting=(*self.model.acting, "value"))
            self.choice["value"] = columns.Field("float32")

    def clip(self, batch: Batch) -> float:
        return batch.at(self.settings.clip)

    def _passes(self, trainer: Trainer, batch: Batch) -> Iterator[object]:
        """Yields before each pass, until there have been `epochs` or the policy has moved by `target_kl`."""
        limit = self.settings.target_kl
        if limit is None:
            yield from range(self.settings.epochs)
            return
        steps = batch.host["mark"] == STEP
        first = self.values_and_log_probs(trainer, batch, policy=True)[1][steps]
        yield 0
        for number in range(1, self.settings.epochs):
            log_ratio = self.values_and_log_probs(trainer, batch, policy=True)[1][steps] - first
            if np.mean(np.expm1(log_ratio) - log_ratio) > limit:
                return
            yield number

    def targets(self, trainer: Trainer, batch: Batch, reward: Array) -> Columns:
        """Computes the advantages by GAE. The critic's target is the value plus the advantage."""
        settings = self.settings
        value, _ = self.values_and_log_probs(trainer, batch)
        advantage = returns.gae(reward, value, batch.host["mark"], settings.gamma, settings.gae_lambda)
        return {"advantage": advantage, "old_value": value, "target": value + advantage}
