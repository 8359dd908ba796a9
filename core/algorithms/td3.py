"""TD3 (Fujimoto et al., 2018), with n-step returns and priorities."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from pydantic import Field

from repertory.core.algorithms.context import Batch, Explorer
from repertory.core.algorithms.objectives import Objective, TargetUpdate
from repertory.core.algorithms.off_policy import ActionCritics, ActionCriticsSettings
from repertory.core.backends.interface import Trainer
from repertory.core.data.action_layout import ActionLayout
from repertory.core.data.columns import Data
from repertory.core.data.policy_spaces import Spaces
from repertory.core.data.rows import Rows
from repertory.core.settings.schedule import Schedule
from repertory.core.settings.types import Count, NonNegative, Reference, Whole


class TD3Settings(ActionCriticsSettings):
    """TD3's keys under `policy`."""

    policy_delay: Count = 2
    """The number of updates of the critics for each update of the policy and each move of the targets."""
    action_noise: Schedule = Field(default=0.1)  # type: ignore[assignment]
    """The standard deviation of the noise that is added to each action while collecting, as a number or a
    schedule. The action's bounds count as -1 and 1."""
    target_noise: NonNegative = 0.2
    """The standard deviation of the noise that is added to the next action in a critic's target."""
    target_noise_clip: NonNegative = 0.5
    """The noise in a critic's target is clipped to plus or minus this value."""
    random_steps: Whole = 1000
    """The number of env steps at the start of a run in which actions are uniformly random."""
    explore: Reference | None = None
    """A function of your own, as `module:function`, that chooses actions in place of adding noise to the
    policy's."""


class TD3(ActionCritics):
    """Twin delayed deterministic policy gradient, for continuous actions with finite bounds.

    The action is the tanh of the network's head `policy`. The critics `q1` and `q2` take the action as well
    as the observation, so call them as `model["q1"](observation, action)`.

    The batches are `Transitions`, or `Sequences` with a recurrent model, and their actions lie between -1
    and 1. Its objectives are `critic` and `actor`. `loss` returns their sum, `priority`, and the metrics
    `critic_loss` and `q`. When the policy trains, it adds `actor_loss`.
    """

    Settings = TD3Settings
    derived = ("next_noise", "groups")
    settings: TD3Settings

    def __init__(self, settings: TD3Settings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.model = self._with_critics(heads={"policy": self.actions.reals}, acting=("policy",))
        self.objectives = {
            "critic": Objective(self._critic_loss, self._critics),
            "actor": Objective(self._actor_loss, "policy", settings.actor_lr, every=settings.policy_delay),
        }
        self.target_update = TargetUpdate(share=settings.tau, every=settings.policy_delay)

    @classmethod
    def cannot_serve(cls, actions: ActionLayout) -> str | None:
        return "it needs a Box of floats" if actions.groups else super().cannot_serve(actions)

    def draw_noise(self, explorer: Explorer, rows: int) -> dict[str, Any]:
        """Draws whole actions for the first `random_steps` env steps, and after that the noise to add."""
        shape = (rows, self.actions.reals)
        if explorer.env_steps < self.settings.random_steps:
            return {"values": explorer.rng.uniform(-1, 1, shape), "by_policy": False}
        deviation = self.settings.action_noise.at(explorer.env_steps, explorer.updates)
        return {"values": deviation * explorer.rng.standard_normal(shape, np.float32), "by_policy": True}

    def act(self, model: Any, observation: Any, state: Any, mask: Any, noise: Any) -> Data:
        """Takes the policy's action, and adds the noise to it when exploring."""
        outputs: Data = model(observation, self.model.acting, state)
        action = outputs["policy"].tanh()
        if noise is not None:
            action = (noise["by_policy"][:, None] * action + noise["values"]).clamp(-1, 1)
        return outputs | {"action": action}

    def update(self, trainer: Trainer, batch: Batch) -> Iterator[None]:
        """Adds the noise of the next actions to the batch, so that the losses draw nothing."""
        settings = self.settings
        noise = settings.target_noise * trainer.rng.standard_normal(batch.host["action"].shape, np.float32)
        noise = noise.clip(-settings.target_noise_clip, settings.target_noise_clip)
        yield from super().update(
            trainer, batch._replace(data=batch.data | trainer.put({"next_noise": noise}))
        )

    def _critic_loss(self, model: Any, batch: Rows) -> Data:
        """Regresses each critic on the n-step reward plus the value of the target policy's noisy action."""
        import torch

        with torch.no_grad():
            seen = self._next_features(model.target, batch)
            action = (model.target.head("policy", seen).tanh() + batch["next_noise"]).clamp(-1, 1)
            next_value = self._values(model.target, seen, (), action).amin(1)
        return self._regression_loss(model, batch, model.features(batch), next_value)

    def _actor_loss(self, model: Any, batch: Rows) -> Any:
        """Maximises the first critic's value of the policy's actions, on the features that critics train."""
        features = batch["encoded"]
        action = model.head("policy", features).tanh()
        return -self._mean_of_trained(batch, self._critic_output(model, "q1", features, action)[:, 0])
