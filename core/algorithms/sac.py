"""SAC (Haarnoja et al., 2018), with a tuned temperature, n-step returns and priorities.

Over choices it takes the expectation in place of a sample (Christodoulou, 2019). Settings, metrics and
objectives follow the paper in calling the policy the "actor".
"""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from repertory.core.algorithms.acting import by_choice_group, joined, sample
from repertory.core.algorithms.context import Batch, Explorer
from repertory.core.algorithms.objectives import Objective, TargetUpdate
from repertory.core.algorithms.off_policy import ActionCritics, ActionCriticsSettings
from repertory.core.backends.interface import Trainer
from repertory.core.data.columns import Data
from repertory.core.data.policy_spaces import Spaces
from repertory.core.data.rows import Rows
from repertory.core.settings.schedule import Schedule
from repertory.core.settings.types import Auto, Count, Flag, Number, Positive, Reference, Whole
from repertory.native import FORBIDDEN

_LOG_STD_RANGE = (-20, 2)
_HALF_LOG_TAU = 0.5 * math.log(math.tau)  # log(2π) / 2, the constant in a Gaussian's log-density
_ENTROPY_SHARE = 0.5  # of a uniform choice's entropy, which `target_entropy: auto` aims for


class SACSettings(ActionCriticsSettings):
    """SAC's keys under `policy`."""

    temperature_lr: Schedule | None = None
    """The temperature's learning rate, as a number or a schedule. By default it is `lr`, the critics'
    rate."""
    policy_delay: Count = 1
    """The number of updates of the critics for each update of the policy and the temperature."""
    temperature: Positive = 1
    """The initial temperature, which is the weight of the policy's entropy against the reward."""
    tune_temperature: Flag = True
    """Whether the temperature is learned, so that the policy's entropy moves toward `target_entropy`."""
    target_entropy: Number | Auto = "auto"
    """The entropy that a tuned temperature aims for. With `auto` it is -1 for each real of the action, plus
    half the entropy of a uniform draw from the choices that are allowed."""
    random_steps: Whole = 1000
    """The number of env steps at the start of a run in which actions are uniformly random."""
    explore: Reference | None = None
    """A function of your own, as `module:function`, that chooses actions in place of sampling from the
    policy."""


class SAC(ActionCritics):
    """Soft actor-critic from replay, for choices, and for continuous actions with finite bounds.

    The network's head `policy` has the logits of the choices, and then the means and the log deviations of a
    Gaussian, whose samples are squashed by tanh. The critics `q1` and `q2` have a column for each choice.
    They take any reals as well as the observation, so call them as `model["q1"](observation, action)`. The
    constant `log_temperature` is learned too.

    The batches are `Transitions`, or `Sequences` with a recurrent model, and their reals lie between -1 and
    1. Its objectives are `critic`, `actor` and `temperature`. `loss` returns their sum, `priority`, and the
    metrics `critic_loss`, `q` and `temperature`. When the policy trains, it adds `actor_loss` and `entropy`.
    """

    Settings = SACSettings
    starts_from: ClassVar[Mapping[str, str]] = {"log_temperature": "temperature"}
    derived = ("noise", "next_noise", "groups")
    settings: SACSettings

    def __init__(self, settings: SACSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.model = self._with_critics(
            heads={"policy": self.actions.logits + 2 * self.actions.reals},
            acting=("policy",),
            constants={"log_temperature": [math.log(settings.temperature)]},
        )
        delay = settings.policy_delay
        self.objectives = {
            "critic": Objective(self._critic_loss, self._critics),
            "actor": Objective(self._actor_loss, "policy", settings.actor_lr, every=delay),
            "temperature": Objective(
                self._temperature_loss,
                "log_temperature",
                settings.temperature_lr,
                every=delay if settings.tune_temperature else None,
            ),
        }
        self.target_update = TargetUpdate(share=settings.tau)

    def draw_noise(self, explorer: Explorer, rows: int) -> dict[str, Any]:
        """Draws whole actions for the first `random_steps` env steps, and after that the policy's noise."""
        layout, rng = self.actions, explorer.rng
        noise: dict[str, Any] = {"at_random": explorer.env_steps < self.settings.random_steps}
        if layout.reals:
            shape = (rows, layout.reals)
            at_random = noise["at_random"]
            noise["values"] = (
                rng.uniform(-1, 1, shape) if at_random else rng.standard_normal(shape, np.float32)
            )
        if layout.groups:
            noise["uniform"] = rng.random((rows, layout.groups), np.float32)
        return noise

    def act(self, model: Any, observation: Any, state: Any, mask: Any, noise: Any) -> Data:
        """Samples from the policy. Its greedy action has the likeliest choices, and the tanh of its means."""
        if noise is None:
            return self.act_greedily(model, observation, state, mask, noise)
        outputs: Data = model(observation, self.model.acting, state)
        by_policy = noise["at_random"][:, None] == 0
        choices = [
            sample(group.exp().where(by_policy, (group > FORBIDDEN / 2).float()), noise["uniform"][:, index])
            for index, group in enumerate(self._choice_log_probs(outputs["policy"], mask))
        ]
        reals = None
        if self.actions.reals:
            reals, _ = self._squashed_gaussian(outputs["policy"], noise["values"])
            reals = reals.where(by_policy, noise["values"])
        return outputs | {"action": joined(choices, reals)}

    def update(self, trainer: Trainer, batch: Batch) -> Iterator[None]:
        """Adds the noise of the policy's samples to the batch, so that the losses draw nothing."""
        if self.actions.reals:
            shape = (2, len(batch.host["action"]), self.actions.reals)
            noise, next_noise = trainer.rng.standard_normal(shape, np.float32)
            batch = batch._replace(data=batch.data | trainer.put({"noise": noise, "next_noise": next_noise}))
        yield from super().update(trainer, batch)

    def loss(self, model: Any, batch: Any) -> dict[str, Any]:
        """Computes the objectives that are due.

        The temperature's trains, but is left out of the value of `loss`.
        """
        results = super().loss(model, batch)
        results["loss"] = results["loss"] - results.pop("temperature_loss", 0)
        return results

    def _critic_loss(self, model: Any, batch: Rows) -> Data:
        """Regresses each critic on the n-step reward plus the soft value of the next observation."""
        import torch

        features = model.features(batch)
        with torch.no_grad(), model.evaluating():
            temperature = model["log_temperature"][0].exp()
            policy = model.head("policy", self._next_features(model, batch, features))
            seen = self._next_features(model.target, batch)
            value, entropy = self._value_and_entropy(
                policy, model.target, seen, batch.get("next_noise"), self._next_mask(batch)
            )
        next_value = value + temperature * entropy
        return self._regression_loss(model, batch, features, next_value) | {"temperature": temperature}

    def _actor_loss(self, model: Any, batch: Rows) -> Data:
        """Maximises the soft value of the policy's own actions, on the features that the critics train."""
        features = batch["encoded"]
        policy = model.head("policy", features)
        value, entropy = self._value_and_entropy(
            policy, model, features, batch.get("noise"), self._mask_of(batch)
        )
        soft_value = value + batch["temperature"] * entropy
        return {
            "loss": -self._mean_of_trained(batch, soft_value),
            "entropy": self._mean_of_trained(batch, entropy),
        }

    def _temperature_loss(self, model: Any, batch: Rows) -> Any:
        """Lowers the temperature while the entropy is above its target, and raises it while it is below."""
        target: Any = self.settings.target_entropy
        if target == "auto":
            layout = self.actions
            most = float(np.log(layout.sizes).sum())
            if self.mask:
                groups = by_choice_group((batch[self.mask].flatten(1) != 0).float(), layout)
                most = self._mean_of_trained(batch, sum(group.sum(1).clamp(min=1).log() for group in groups))
            target = _ENTROPY_SHARE * most - layout.reals
        return model["log_temperature"][0] * (batch["entropy"] - target)

    def _value_and_entropy(
        self, policy: Any, critics: Any, features: Any, noise: Any, mask: Any
    ) -> tuple[Any, Any]:
        """Returns the lower critic's value of the policy's actions, and their entropy, each `[rows]`.

        The reals are sampled with the noise. Over the choices, both are exact expectations.
        """
        import torch

        reals, entropy = None, 0
        if self.actions.reals:
            reals, log_prob = self._squashed_gaussian(policy, noise)
            entropy = -log_prob
        if not self.actions.groups:
            return self._values(critics, features, (), reals).amin(1), entropy
        q = functools.reduce(
            torch.minimum, [self._critic_output(critics, name, features, reals) for name in self._critics]
        )
        log_probs = torch.cat(list(self._choice_log_probs(policy, mask)), 1)
        probs = log_probs.exp()
        return (probs * q).sum(1), entropy - (probs * log_probs).sum(1)

    def _squashed_gaussian(self, policy: Any, noise: Any) -> tuple[Any, Any]:
        """Turns the policy's output and standard normal noise into reals and their log-probabilities."""
        import torch

        mean, log_std = policy[:, self.actions.logits :].chunk(2, 1)
        log_std = log_std.clamp(*_LOG_STD_RANGE)
        raw = mean + log_std.exp() * noise
        # This is log(1 - tanh(raw)^2), in a form that stays finite where the tanh rounds to 1.
        log_slope = 2 * (math.log(2) - raw - torch.nn.functional.softplus(-2 * raw))
        log_prob = -(0.5 * noise.square() + log_std + _HALF_LOG_TAU + log_slope).sum(1)
        return raw.tanh(), log_prob
