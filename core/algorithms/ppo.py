"""PPO (Schulman et al., 2017), with the clipped objective and GAE, for Discrete and Box actions."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from core import columns
from core.algorithms.base import Algorithm, Batch, Explorer
from core.columns import Array, Columns
from core.config.fields import Count, Flag, Fraction, NonNegative, Positive, Whole
from core.config.schedule import Schedule
from core.config.sections import PolicySettings
from core.errors import ConfigError
from core.models.interface import Data, Trainer
from core.models.native import NativeModel
from core.models.spec import ModelSpec
from core.replay.batches import Rounds
from core.spaces import Spaces
from native import STEP, actions, losses, returns

_HALF_LOG_TAU = 0.5 * math.log(math.tau)


class PPOSettings(PolicySettings):
    lr: Schedule = Field(default=5e-4)  # type: ignore[assignment]
    batch_size: Count = 256
    max_grad_norm: Positive | None = 0.5
    adam_eps: Positive = 1e-5
    rollout_steps: Annotated[Count, Field(lt=2**48)] = 2048  # agent steps in a round, over all lanes
    lag: Annotated[Whole, Field(le=16)] = 0  # rounds by which collecting may run ahead of training
    epochs: Count = 10
    gae_lambda: Fraction = 0.95
    clip: Schedule = Field(default=0.2)  # type: ignore[assignment]
    value_clip: Positive | None = None
    value_weight: NonNegative = 0.5
    entropy: NonNegative = 0
    normalize_advantage: Flag = True


class PPO(Algorithm):
    Settings = PPOSettings
    settings: PPOSettings

    def __init__(self, settings: PPOSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        space = spaces.action
        self.discrete = space.kind == "Discrete"
        if not (self.discrete or (space.kind == "Box" and space.dtype.startswith("float"))):
            message = f"ppo cannot serve the action space {space}; it takes Discrete, or a Box of floats"
            raise ConfigError(message, "policy.algorithm")
        if settings.batch_size > settings.rollout_steps:
            raise ConfigError(
                f"policy.batch_size ({settings.batch_size}) exceeds policy.rollout_steps"
                f" ({settings.rollout_steps}), which counts a round's steps over all environments",
                "policy.rollout_steps",
            )
        heads = {"policy": space.choices if self.discrete else space.size, "value": 1}
        constants = {} if self.discrete else {"log_std": space.size}
        gains = {"policy": 0.01, "value": 1.0}
        acting = ("policy", *constants)
        self.model = ModelSpec(spaces.observation, settings.model, heads, acting, "tanh", constants, gains)
        # The action is kept as it was sampled: its log-probability is not that of the clipped one.
        action = columns.Field("int64") if self.discrete else columns.Field("float32", (space.size,))
        self.choice = {"action": action, "log_prob": columns.Field("float32")}
        updates = settings.epochs * math.ceil(settings.rollout_steps / settings.batch_size)
        self.wants = Rounds(settings.rollout_steps, settings.lag, updates)

    def explore(self, outputs: Columns, choice: Columns, explorer: Explorer) -> None:
        policy, rng = outputs["policy"], explorer.rng
        if self.discrete:
            actions.categorical(policy, rng.random(len(policy)), choice["action"], choice["log_prob"])
        else:
            noise = rng.standard_normal(policy.shape, np.float32)
            actions.gaussian(policy, outputs["log_std"], noise, choice["action"], choice["log_prob"])

    def greedy(self, outputs: Columns) -> Array:
        return outputs["policy"].argmax(1) if self.discrete else outputs["policy"]

    def update(self, trainer: Trainer, batch: Batch) -> Iterator[None]:
        settings, mark = self.settings, batch.host["mark"]
        value = trainer.predict(batch.data, "value")[:, 0]
        advantage = returns.gae(batch.host["reward"], value, mark, settings.gamma, settings.gae_lambda)
        target, steps = value + advantage, np.flatnonzero(mark == STEP)
        if settings.normalize_advantage:
            advantage = (advantage - advantage[steps].mean()) / (advantage[steps].std() + 1e-8)
        data = batch.data | trainer.put({"advantage": advantage, "old_value": value, "target": target})
        lr, clip = settings.lr.at(batch.env_steps), settings.clip.at(batch.env_steps)
        for _ in range(settings.epochs):
            shuffled = trainer.take(data, trainer.rng.permutation(steps))
            for start in range(0, len(steps), settings.batch_size):
                trainer.step(shuffled, slice(start, start + settings.batch_size), lr, clip=clip)
                yield

    def loss(self, model: Any, batch: Data) -> dict[str, Any]:
        settings, outputs = self.settings, model(batch["observation"])
        if self.discrete:
            log_probs = outputs["policy"].log_softmax(1)
            log_prob = log_probs.gather(1, batch["action"][:, None])[:, 0]
            entropy = -(log_probs.exp() * log_probs).sum(1).mean()
        else:
            log_std = outputs["log_std"]
            z = (batch["action"] - outputs["policy"]) * (-log_std).exp()
            log_prob = -(0.5 * z.square() + log_std + _HALF_LOG_TAU).sum(1)
            entropy = (log_std + 0.5 + _HALF_LOG_TAU).sum(1).mean()
        log_ratio, advantage, clip = log_prob - batch["log_prob"], batch["advantage"], batch["clip"]
        ratio = log_ratio.exp()
        policy_loss = -(advantage * ratio).minimum(advantage * ratio.clamp(1 - clip, 1 + clip)).mean()
        value = outputs["value"][:, 0]
        error = (value - batch["target"]).square()
        if limit := settings.value_clip:
            held = value.clamp(batch["old_value"] - limit, batch["old_value"] + limit)
            error = error.maximum((held - batch["target"]).square())
        change = ratio.detach() - 1
        kl, clipped = (change - log_ratio.detach()).mean(), (change.abs() > clip).float().mean()
        return self._summary(policy_loss, entropy, kl, clipped, value_loss=error.mean())

    def native_loss(self, model: NativeModel, batch: Data) -> dict[str, float]:
        settings, observation = self.settings, batch["observation"]
        policy = model.forward("policy", observation)
        rest = batch["action"], batch["log_prob"], batch["advantage"], batch["clip"], settings.entropy
        if self.discrete:
            gradient, *terms = losses.ppo_categorical(policy, *rest)
        else:
            gradient, spread, *terms = losses.ppo_gaussian(
                policy, model.forward("log_std", observation), *rest
            )
            model.backward("log_std", spread)
        model.backward("policy", gradient)
        value, limit = model.forward("value", observation), settings.value_clip or math.inf
        gradient, error = losses.value_error(
            value, batch["old_value"], batch["target"], limit, settings.value_weight
        )
        model.backward("value", gradient)
        return self._summary(*terms, value_loss=error)

    def _summary(self, *terms: Any, value_loss: Any) -> dict[str, Any]:
        named = dict(
            zip(("policy_loss", "entropy", "kl", "clipped"), terms, strict=True), value_loss=value_loss
        )
        bonus = self.settings.entropy * named["entropy"]
        return {"loss": named["policy_loss"] + self.settings.value_weight * value_loss - bonus, **named}
