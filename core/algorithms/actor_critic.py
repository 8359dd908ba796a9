"""What PPO, APPO, IMPALA and A3C share: the policy's distribution, a critic, and one loss.

That loss is PPO's clipped objective. Without clipping, and with the ratio taken against the policy's own
present probabilities, its gradient is the plain policy gradient. So the four algorithms differ only in the
columns that they feed it.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from repertory.core.algorithms.acting import by_choice_group, joined, masked_logits, sample
from repertory.core.algorithms.base import Algorithm
from repertory.core.algorithms.context import Batch
from repertory.core.backends.interface import Trainer
from repertory.core.data import columns
from repertory.core.data.action_layout import ActionLayout
from repertory.core.data.columns import Array, Columns, Data
from repertory.core.data.policy_spaces import CENTRAL, Spaces
from repertory.core.errors import ConfigError, UsageError
from repertory.core.models.spec import STATE, ModelSpec
from repertory.core.settings.policy import PolicySettings
from repertory.core.settings.schedule import NumberOrSchedule, Schedule
from repertory.core.settings.types import Flag, NonNegative, Number, Positive
from repertory.native import STEP, TERMINATED

_HALF_LOG_TAU = 0.5 * math.log(math.tau)  # log(2π) / 2, the constant in a Gaussian's log-density


class ActorCriticSettings(PolicySettings):
    """The keys under `policy` that PPO, APPO, IMPALA and A3C share."""

    live_keys = ("gamma", "gae_lambda", "vtrace_lambda", "rho_max", "c_max", "epochs", "target_kl")

    lr: Schedule = Field(default=5e-4)  # type: ignore[assignment]
    max_grad_norm: Positive | None = 0.5
    adam_eps: Positive = 1e-5
    value_weight: NonNegative = 0.5
    """The weight of the critic's mean squared error in the loss."""
    entropy: NumberOrSchedule = Field(default=0)  # type: ignore[assignment]
    """The weight of the entropy bonus in the loss, as a number or a schedule. A larger weight keeps the
    policy more random."""
    log_std: Number = 0
    """The initial logarithm of each continuous action's standard deviation, which is then learned."""
    scale_actions: Flag = False
    """Whether continuous actions are scaled for the environment, so that -1 and 1 stand for the bounds of
    their Box."""
    critic: Literal["own", "state", "team"] = "own"
    """What the critic sees. With `own` it sees the agent's observation. A centralised critic also sees the
    environment's global state with `state`, or the observations of the agent's team with `team`."""


class ActorCritic(Algorithm):
    """A stochastic policy and a critic, trained by one loss.

    Each choice group is a softmax, and each real action is a Gaussian whose deviation ignores the
    observation. The parts of an action are independent, so their log-probabilities add up.

    Args:
        settings: The config's `policy` section.
        spaces: The policy's spaces.
        unroll: With a recurrent model, the number of rows in each sequence that is trained on.
    """

    settings: ActorCriticSettings
    starts_from: ClassVar[Mapping[str, str]] = {"log_std": "log_std"}
    derived = ("advantage", "old_value", "target", "restart", "clip", "entropy_weight", "groups")
    value_clip: float | None = None
    """How far a value may move from `old_value` before the loss clips it, or `None` for no limit."""
    records_value = False
    """Whether `act` records the critic's value, so that the update need not compute it again."""

    def __init__(self, settings: ActorCriticSettings, spaces: Spaces, unroll: int = 1) -> None:
        super().__init__(settings, spaces)
        layout = self.actions
        self.scales_actions = settings.scale_actions and layout.reals > 0
        constants = {"log_std": [settings.log_std] * layout.reals} if layout.reals else {}
        self.model = ModelSpec(
            spaces.observation,
            settings.model,
            heads={"policy": layout.logits + layout.reals, "value": 1},
            acting=("policy", *constants),
            default_activation="tanh",
            constants=constants,
            gains={"policy": 0.01, "value": 1.0},
            extras={"value": spaces.seen[CENTRAL].shape[0]} if CENTRAL in spaces.seen else {},
            moments=self.moments,
            unroll=unroll,
        )
        # The action is kept as it was sampled, since the clipped one has another log-probability.
        self.choice = {"action": layout.field, "log_prob": columns.Field("float32")}

    @classmethod
    def cannot_serve(cls, actions: ActionLayout) -> str | None:
        return "a Box must hold floats" if actions.integral else None

    def act(self, model: Any, observation: Any, state: Any, mask: Any, noise: Any) -> Data:
        """Samples each action from the policy, and gives its log-probability."""
        if noise is None:
            return self.act_greedily(model, observation, state, mask, noise)
        layout = self.actions
        outputs: Data = model(observation, self.model.acting, state)
        logits = by_choice_group(masked_logits(outputs["policy"][:, : layout.logits], mask), layout)
        choices = [
            sample(group.log_softmax(1).exp(), noise["uniform"][:, index])
            for index, group in enumerate(logits)
        ]
        reals = (
            outputs["policy"][:, layout.logits :] + outputs["log_std"].exp() * noise["normal"]
            if layout.reals
            else None
        )
        action = joined(choices, reals)
        log_prob, _ = self._log_prob_and_entropy(outputs, action, mask)
        return outputs | {"action": action, "log_prob": log_prob}

    def log_prob_and_entropy(self, outputs: Data, batch: Data) -> tuple[Any, Any]:
        """Evaluates the policy's distribution at the actions that were taken, in PyTorch.

        Override it together with `act` or `explore` to use another distribution.

        Args:
            outputs: The network's outputs for the batch. `policy` has the logits of the choices and then
                the means of the real actions, and `log_std` has the log deviations of the real actions.
            batch: The rows as tensors, with their `action` and any mask.

        Returns:
            The log-probability of each row's action, and the entropy of each row's distribution. Both are
                tensors of shape `[rows]`.
        """
        return self._log_prob_and_entropy(outputs, batch["action"], batch[self.mask] if self.mask else None)

    def _log_prob_and_entropy(self, outputs: Data, action: Any, mask: Any) -> tuple[Any, Any]:
        layout = self.actions
        policy = outputs["policy"]
        action = action.reshape(len(policy), -1)
        log_prob = entropy = 0
        for index, group in enumerate(
            by_choice_group(masked_logits(policy[:, : layout.logits], mask), layout)
        ):
            log_probs = group.log_softmax(1)
            log_prob = log_prob + log_probs.gather(1, action[:, index, None].long())[:, 0]
            entropy = entropy - (log_probs.exp() * log_probs).sum(1)
        if layout.reals:
            log_std = outputs["log_std"]
            mean = policy[:, layout.logits :]
            z = (action[:, layout.groups :] - mean) * (-log_std).exp()
            log_prob = log_prob - (0.5 * z.square() + log_std + _HALF_LOG_TAU).sum(1)
            entropy = entropy + (log_std + 0.5 + _HALF_LOG_TAU).sum(1)
        return log_prob, entropy

    def loss(self, model: Any, batch: Data) -> dict[str, Any]:
        """Computes the clipped policy loss, plus the critic's squared error, minus the entropy bonus."""
        outputs = model.run(batch)
        log_prob, entropy = self.log_prob_and_entropy(outputs, batch)

        old_log_prob = batch["log_prob"] if self.compares_probabilities else log_prob.detach()
        log_ratio = log_prob - old_log_prob
        ratio = log_ratio.exp()
        advantage = batch["advantage"]
        clip = batch["clip"]
        objective = (advantage * ratio).minimum(advantage * ratio.clamp(1 - clip, 1 + clip))
        policy_loss = -objective.mean()

        value = outputs["value"][:, 0]
        error = (value - batch["target"]).square()
        if limit := self.value_clip:
            clipped_value = value.clamp(batch["old_value"] - limit, batch["old_value"] + limit)
            error = error.maximum((clipped_value - batch["target"]).square())
        value_loss = error.mean()

        change = ratio.detach() - 1
        weight = batch["entropy_weight"] if "entropy_weight" in batch else self._constant_entropy_weight()
        return {
            "loss": policy_loss + self.settings.value_weight * value_loss - weight * entropy.mean(),
            "policy_loss": policy_loss,
            "kl": (change - log_ratio.detach()).mean(),
            "clipped": (change.abs() > clip).float().mean(),
            "entropy": entropy.mean(),
            "value_loss": value_loss,
        }

    def _constant_entropy_weight(self) -> float:
        """Returns the setting, for a user's `update` that does not pass it as a scalar."""
        if isinstance(self.settings.entropy, Schedule):
            raise ConfigError(
                "policy.entropy is a schedule, so the algorithm's own update must pass"
                " entropy_weight=batch.at(self.settings.entropy) to the trainer",
                "policy.entropy",
            )
        return self.settings.entropy

    def _choice_probabilities(self, model: Any, observation: Any, state: Any, mask: Any) -> Sequence[Any]:
        if self.wiring.overrides("log_prob_and_entropy"):
            raise UsageError("this policy has a distribution of its own; compute it from `module`")
        logits = model(observation, ["policy"], state)["policy"][:, : self.actions.logits]
        return [group.softmax(1) for group in by_choice_group(masked_logits(logits, mask), self.actions)]

    def values_and_log_probs(
        self, trainer: Trainer, batch: Batch, *, policy: bool = False
    ) -> tuple[Array, Array]:
        """Evaluates every row of a batch of segments under the trainer's present weights.

        Args:
            trainer: The model to evaluate with.
            batch: A round or a fragment.
            policy: Whether to compute the log-probabilities too. Otherwise they are the recorded ones.

        Returns:
            Each row's value, which is 0 for a terminal observation, and the log-probability of each row's
                action. Both are float32 `[rows]`.
        """
        return self.appraise(trainer, batch, policy=policy)

    def appraise(self, trainer: Trainer, batch: Batch, *, policy: bool = False) -> tuple[Array, Array]:
        """Does the work of `values_and_log_probs`. A subclass may override either of the two."""
        host = batch.host
        closing_rows = np.flatnonzero(host["mark"] != STEP)
        # A user's module need not cope with a terminal observation, so it gets the row before in its place.
        terminal = host["mark"] == TERMINATED
        safe_rows = np.arange(len(terminal)) - terminal

        outputs: Columns = {}
        if self.records_value and not policy:
            value = host["value"].copy()
        else:
            data = trainer.take(batch.data, safe_rows) if self.model.settings.custom else batch.data
            outputs = trainer.predict(data, ("value", "log_prob") if policy else ("value",))
            value = outputs["value"][:, 0]

        # A closing row has no recorded value and no recorded state. Its state follows from the row before.
        if STATE in outputs or not outputs:
            state = {STATE: outputs[STATE][closing_rows - 1]} if outputs else {}
            closing = trainer.take(batch.data, safe_rows[closing_rows]) | trainer.put(state)
            value[closing_rows] = trainer.predict(closing, ("value",))["value"][:, 0]
        value[terminal] = 0

        return value, outputs["log_prob"][:, 0] if policy else host["log_prob"]

    def _predicted(self, model: Any, batch: Any, names: Sequence[str]) -> Data:
        """Computes the network's outputs, and as `log_prob` the log-probability of each row's action."""
        if "log_prob" not in names:
            return super()._predicted(model, batch, names)
        outputs: Data = model.run(batch, (*names, *self.model.acting))
        return outputs | {"log_prob": self.log_prob_and_entropy(outputs, batch)[0][:, None]}
