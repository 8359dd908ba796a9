"""Behaviour cloning (Pomerleau, 1988): supervised learning of the actions in a data set."""

from collections.abc import Mapping
from typing import Any, Literal

from repertory.core.algorithms.context import Explorer
from repertory.core.algorithms.off_policy import OffPolicy, OffPolicySettings
from repertory.core.data.action_layout import ActionLayout
from repertory.core.data.columns import Data
from repertory.core.data.policy_spaces import Spaces
from repertory.core.errors import ConfigError
from repertory.core.settings.data import OfflineSettings
from repertory.core.settings.types import Count, Flag


class BCSettings(OffPolicySettings, OfflineSettings):
    """Behaviour cloning's keys under `policy`."""

    batch_size: Count = 256
    like: Literal["sac", "ppo"] = "sac"
    """The clone has the policy network of this algorithm, so that its weights can start a run of it. `sac`
    suits TD3 and IQL too, and `ppo` suits APPO, IMPALA and A3C. Only `ppo` takes reals without bounds."""
    scale_actions: Flag = False
    """With `like: ppo`, whether -1 and 1 stand for the bounds of the actions' Box, as in PPO's key of this
    name. With `like: sac` they always do."""

    def replay_defaults(self) -> dict[str, Any]:
        """Returns uniform sampling."""
        return {"sampler": "uniform"}


class BC(OffPolicy):
    """Behaviour cloning from a data set, for any action space.

    The network's head `policy` has the logits of the choices, and then a number for each real. With
    `like: sac`, the real is that number's tanh. It does not explore.

    The batches are `Transitions`, or `Sequences` with a recurrent model. The loss returns `loss`, and each
    step's own as its `priority`.
    """

    Settings = BCSettings
    keeps_target = False
    derived = ("groups",)
    settings: BCSettings

    def __init__(self, settings: BCSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces, n_step=1)
        layout = self.actions
        self.squashes = settings.like == "sac"
        if self.squashes and not layout.bounded:
            message = (
                f"policy.like is sac, which needs finite bounds, but {spaces.action} lacks them; use ppo"
            )
            raise ConfigError(message, "policy.like")
        self.scales_actions = (self.squashes or settings.scale_actions) and layout.reals > 0
        self.model = self._replay_model(
            heads={"policy": layout.logits + layout.reals},
            acting=("policy",),
            default_activation="relu" if self.squashes else "tanh",
            default_hidden=(256, 256) if self.squashes else (64, 64),
        )

    @classmethod
    def cannot_serve(cls, actions: ActionLayout) -> str | None:
        return "a Box must hold floats" if actions.integral else None

    def draw_noise(self, explorer: Explorer, rows: int) -> Mapping[str, Any]:
        """Draws nothing."""
        return {}

    def act(self, model: Any, observation: Any, state: Any, mask: Any, noise: Any) -> Data:
        """Takes the likeliest choices, and the reals as they are predicted."""
        return self.act_greedily(model, observation, state, mask, noise)

    def loss(self, model: Any, batch: Any) -> dict[str, Any]:
        """Computes the cross-entropy of the choices, plus the squared error of the reals."""
        policy = model.run(self._safe_batch(model, batch), ["policy"])["policy"]
        errors = -self._taken_log_prob(policy, batch)
        if self.actions.reals:
            reals = policy[:, self.actions.logits :]
            errors = errors + (
                (reals.tanh() if self.squashes else reals) - self._taken_actions(batch)[1]
            ).square().sum(1)
        errors = errors.where(batch["weight"] > 0, 0)  # A closing row's action may be one that is forbidden.
        return {"loss": (batch["weight"] * errors).mean(), "priority": errors.detach()}
