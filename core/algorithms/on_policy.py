"""The update that PPO, APPO and IMPALA share: compute a round's targets once, then make passes over it."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated

import numpy as np
from pydantic import Field

from repertory.core.algorithms.actor_critic import ActorCritic, ActorCriticSettings
from repertory.core.algorithms.base import sequences_in
from repertory.core.algorithms.context import Batch
from repertory.core.backends.all_reduce import SHARD, dealt
from repertory.core.backends.interface import Trainer
from repertory.core.data.columns import Array, Columns
from repertory.core.data.fragments import RUNNING_RETURN
from repertory.core.data.policy_spaces import Spaces
from repertory.core.errors import ConfigError
from repertory.core.models import running_moments
from repertory.core.replay.batches import Rounds
from repertory.core.settings.types import Count, Flag, Whole
from repertory.native import STEP

Lag = Annotated[Whole, Field(le=256)]
Steps = Annotated[Count, Field(lt=2**48)]


class OnPolicySettings(ActorCriticSettings):
    """The keys under `policy` that PPO, APPO and IMPALA share."""

    lag: Lag = 0
    """The number of rounds by which collecting may run ahead of training. At 0, the collectors and the
    learner take turns."""
    unroll_len: Annotated[Count, Field(le=4096)] = 16
    """With a recurrent model, the number of steps that a gradient goes back through."""
    normalize_advantage: Flag = True
    """Whether to standardise the advantages over each round, to a mean of 0 and a standard deviation of 1."""
    normalize_rewards: Flag = False
    """Whether to divide rewards, for learning only, by the running standard deviation of the episodes'
    discounted returns so far."""


class OnPolicy(ActorCritic):
    """An actor-critic that trains on rounds of fresh steps. A subclass says what its `targets` are.

    Args:
        settings: The config's `policy` section.
        spaces: The policy's spaces.
        steps: The number of steps in a round.
        epochs: The number of passes over each round.
    """

    settings: OnPolicySettings
    wants: Rounds

    def __init__(self, settings: OnPolicySettings, spaces: Spaces, steps: int, epochs: int) -> None:
        super().__init__(settings, spaces, unroll=settings.unroll_len if settings.model.recurrent else 1)
        if settings.batch_size > steps:
            raise ConfigError(
                f"policy.batch_size ({settings.batch_size}) exceeds policy.rollout_steps ({steps}),"
                " which counts a round's steps over all environments",
                "policy.rollout_steps",
            )
        if settings.model.recurrent:  # A batch and a round must each be a whole number of sequences.
            sequences_in(settings, "batch_size")
            if hasattr(settings, "rollout_steps"):
                sequences_in(settings, "rollout_steps")
        self._epochs = epochs
        self.wants = Rounds(steps, settings.lag, updates=epochs * math.ceil(steps / settings.batch_size))

    @property
    def moments(self) -> tuple[str, ...]:
        if self.settings.normalize_rewards:
            return (*super().moments, "returns")
        return super().moments

    @abstractmethod
    def targets(self, trainer: Trainer, batch: Batch, reward: Array) -> Columns:
        """Computes the columns that stay fixed while a round is trained on.

        Args:
            trainer: The model, as it is before the round's first update.
            batch: The round.
            reward: The reward of each row, normalised if the settings ask for that.

        Returns:
            For every row, the `advantage`, the critic's `old_value` and the critic's `target`. A
                `log_prob`, if there is one, replaces the one that was recorded.
        """

    def clip(self, batch: Batch) -> float:
        """Returns how far the probability ratio may move from 1 in this round. By default it has no limit."""
        return math.inf

    def _passes(self, trainer: Trainer, batch: Batch) -> Iterator[object]:
        """Yields before each pass that is to be made over the round."""
        yield from range(self._epochs)

    def update(self, trainer: Trainer, batch: Batch) -> Iterator[None]:
        """Computes the round's targets, and then makes each pass over it in shuffled minibatches."""
        settings = self.settings
        mark = batch.host["mark"]
        steps = np.flatnonzero(mark == STEP)  # The other rows close segments, and are not trained on.

        reward = batch.host["reward"]
        if settings.normalize_rewards:
            moments = trainer.observe("returns", batch.host[RUNNING_RETURN][steps, None])
            scaled = reward * running_moments.scale(moments)
            reward = np.clip(scaled, -running_moments.LIMIT, running_moments.LIMIT)

        targets = self.targets(trainer, batch, reward)
        if settings.normalize_advantage:
            advantage = targets["advantage"]
            targets["advantage"] = (advantage - advantage[steps].mean()) / (advantage[steps].std() + 1e-8)
        if settings.model.recurrent:
            # A sequence may run on into another segment, which must start from its own stored state.
            targets["restart"] = np.append(True, mark[:-1] != STEP)

        data = batch.data | trainer.put(targets)
        sequences = steps.reshape(-1, self.model.unroll)  # Without a recurrent model, each is one step.

        def arguments() -> dict[str, float]:
            entropy_weight = batch.at(settings.entropy)
            return {"lr": batch.at(settings.lr), "clip": self.clip(batch), "entropy_weight": entropy_weight}

        for _ in self._passes(trainer, batch):
            order = trainer.rng.permutation(len(sequences))
            if SHARD in batch.host:
                size = settings.batch_size // self.model.unroll
                order = dealt(order, batch.host[SHARD][sequences[:, 0]], size)
            shuffled = trainer.take(data, sequences[order].ravel())
            yield from self.wiring.steps(trainer, shuffled, range(len(steps)), settings.batch_size, arguments)
