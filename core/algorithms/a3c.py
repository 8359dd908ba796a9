"""A3C (Mnih et al., 2016): each collector computes a gradient, and the learner applies them as they come.

The loss is in `actor_critic`.
"""

import math
from collections.abc import Iterator

import numpy as np
from pydantic import Field

from repertory.core.algorithms.actor_critic import ActorCritic, ActorCriticSettings
from repertory.core.algorithms.context import Batch
from repertory.core.backends.interface import Trainer
from repertory.core.data.columns import Array
from repertory.core.data.policy_spaces import Spaces
from repertory.core.errors import ConfigError
from repertory.core.replay.batches import Gradients
from repertory.core.settings.schedule import NumberOrSchedule, Schedule
from repertory.core.settings.types import Fraction
from repertory.native import STEP, returns


class A3CSettings(ActorCriticSettings):
    """A3C's keys under `policy`."""

    lr: Schedule = Field(default=1e-3)  # type: ignore[assignment]
    entropy: NumberOrSchedule = Field(default=0.01)  # type: ignore[assignment]
    gae_lambda: Fraction = 1
    """The λ of generalized advantage estimation. A value of 1 gives the paper's n-step returns."""


class A3C(ActorCritic):
    """The asynchronous advantage actor-critic, whose collectors send gradients in place of steps.

    It has PPO's network, and its loss finds the same columns. The loss follows the plain policy gradient,
    and runs in each collector, on one fragment at a time. A3C cannot use a recurrent model, or normalise
    observations.
    """

    Settings = A3CSettings
    settings: A3CSettings

    def __init__(self, settings: A3CSettings, spaces: Spaces) -> None:
        unsupported = {
            "policy.model.recurrent": settings.model.recurrent,
            "policy.normalize_observations": settings.normalize_observations,
        }
        for key, used in unsupported.items():
            if used:
                raise ConfigError(f"a3c cannot use {key}; impala and appo can", key)
        super().__init__(settings, spaces)
        self.wants = Gradients()

    def digest(self, trainer: Trainer, fragment: Batch, gradient: Array) -> None:
        """Computes the fragment's advantages by GAE, and the gradient of the loss on its steps."""
        settings = self.settings
        mark = fragment.host["mark"]
        value, log_prob = self.values_and_log_probs(trainer, fragment, policy=True)
        advantage = returns.gae(fragment.host["reward"], value, mark, settings.gamma, settings.gae_lambda)
        targets = {
            "advantage": advantage,
            "old_value": value,
            "target": value + advantage,
            "log_prob": log_prob,
        }
        data = fragment.data | trainer.put(targets)
        steps = trainer.take(data, np.flatnonzero(mark == STEP))
        trainer.gradient(steps, gradient, clip=math.inf, entropy_weight=fragment.at(settings.entropy))

    def update(self, trainer: Trainer, batch: Batch) -> Iterator[None]:
        """Applies each of the collectors' gradients as one update."""
        for gradient in batch.data["gradient"]:
            trainer.apply(gradient, batch.at(self.settings.lr))
            yield
