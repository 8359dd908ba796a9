"""Implicit Q-learning (Kostrikov et al., 2022), which asks its critics only about recorded actions."""

import math
from typing import Annotated, Any

from pydantic import Field

from repertory.core.algorithms.acting import joined, sample
from repertory.core.algorithms.objectives import Objective, TargetUpdate
from repertory.core.algorithms.off_policy import ActionCritics, ActionCriticsSettings
from repertory.core.data.columns import Data
from repertory.core.data.policy_spaces import Spaces
from repertory.core.data.rows import Rows
from repertory.core.settings.data import OfflineSettings
from repertory.core.settings.schedule import Schedule
from repertory.core.settings.types import NonNegative, Positive

_LOG_STD_RANGE = (-5, 2)


class IQLSettings(ActionCriticsSettings, OfflineSettings):
    """IQL's keys under `policy`."""

    lr: Schedule = Field(default=3e-4)  # type: ignore[assignment]
    expectile: Annotated[Positive, Field(lt=1)] = 0.7
    """The value of an observation is this expectile of the values of the actions that the data took there.
    At 0.5 it is their mean, and toward 1 it is that of the best."""
    beta: NonNegative = 3
    """The policy imitates each step with the weight exp(`beta` times its advantage). At 0 it imitates all
    steps alike. The advantage is in units of reward, so larger rewards need a smaller value."""
    max_weight: Positive = 100
    """No step is imitated with a larger weight than this."""


class IQL(ActionCritics):
    """Implicit Q-learning from a data set, for choices, and for continuous actions with finite bounds.

    The network's head `policy` has the logits of the choices, and then a number for each real, whose tanh is
    the mean of a Gaussian with the learned constant `log_std`. The critics `q1` and `q2` are as in `SAC`, and
    the head `value` has the value of the observation.

    The batches are `Transitions`, or `Sequences` with a recurrent model. Its objectives are `critic`, `value`
    and `actor`. `loss` returns their sum, `priority`, and the metrics `critic_loss`, `value_loss`,
    `actor_loss`, `q` and `capped`, which is the share of steps that have `max_weight`.
    """

    Settings = IQLSettings
    derived = ("groups",)
    settings: IQLSettings

    def __init__(self, settings: IQLSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        layout = self.actions
        constants = {"log_std": [0.0] * layout.reals} if layout.reals else {}
        self.model = self._with_critics(
            heads={"value": 1, "policy": layout.logits + layout.reals},
            acting=("policy", *constants),
            constants=constants,
        )
        self.objectives = {
            "critic": Objective(self._critic_loss, self._critics),
            "value": Objective(self._value_loss, "value"),
            "actor": Objective(self._actor_loss, ("policy", *constants), settings.actor_lr),
        }
        self.target_update = TargetUpdate(share=settings.tau)

    def act(self, model: Any, observation: Any, state: Any, mask: Any, noise: Any) -> Data:
        """Samples from the policy. Its greedy action has the likeliest choices, and its means."""
        if noise is None:
            return self.act_greedily(model, observation, state, mask, noise)
        outputs: Data = model(observation, self.model.acting, state)
        choices = [
            sample(group.exp(), noise["uniform"][:, index])
            for index, group in enumerate(self._choice_log_probs(outputs["policy"], mask))
        ]
        reals = None
        if self.actions.reals:
            mean = outputs["policy"][:, self.actions.logits :].tanh()
            reals = (mean + outputs["log_std"].clamp(*_LOG_STD_RANGE).exp() * noise["normal"]).clamp(-1, 1)
        return outputs | {"action": joined(choices, reals)}

    def _critic_loss(self, model: Any, batch: Rows) -> Data:
        """Regresses each critic on the n-step reward plus the value of the next observation."""
        import torch

        features = model.features(batch)
        with torch.no_grad(), model.evaluating():
            next_value = model.head("value", self._next_features(model, batch, features))[:, 0]
        return self._regression_loss(model, batch, features, next_value)

    def _value_loss(self, model: Any, batch: Rows) -> Data:
        """Fits the value to an upper expectile of the target critics' values of the data's actions."""
        import torch

        with torch.no_grad():
            q = self._values(model.target, model.target.features(batch), *self._taken_actions(batch)).amin(1)
        advantage = q - model.head("value", batch["encoded"])[:, 0]
        weight = (self.settings.expectile - (advantage < 0).float()).abs()
        return {"loss": (batch["weight"] * weight * advantage.square()).mean(), "advantage": advantage}

    def _actor_loss(self, model: Any, batch: Rows) -> Data:
        """Maximises the likelihood of the data's actions, each weighted by its advantage."""
        policy = model.head("policy", batch["encoded"])
        log_prob = self._taken_log_prob(policy, batch)
        if self.actions.reals:
            log_std = model["log_std"].clamp(*_LOG_STD_RANGE)
            z = (self._taken_actions(batch)[1] - policy[:, self.actions.logits :].tanh()) * (-log_std).exp()
            log_prob = log_prob - (0.5 * z.square() + log_std + 0.5 * math.log(math.tau)).sum(1)
        exponent, most = self.settings.beta * batch["advantage"], math.log(self.settings.max_weight)
        return {
            "loss": -(batch["weight"] * exponent.clamp(max=most).exp() * log_prob).mean(),
            "capped": self._mean_of_trained(batch, (exponent > most).float()),
        }
