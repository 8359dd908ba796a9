"""SAC (Haarnoja et al., 2018), with a tuned temperature, n-step returns and priorities.

Settings, metrics and objectives follow the paper in calling the policy the "actor".
"""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from repertory.core.algorithms.base import Algorithm
from repertory.core.algorithms.context import Batch, Explorer
from repertory.core.algorithms.objectives import Objective, TargetUpdate
from repertory.core.backends.interface import Trainer
from repertory.core.data.action_layout import ActionLayout
from repertory.core.data.columns import Data
from repertory.core.data.policy_spaces import Spaces
from repertory.core.data.rows import TransitionRows
from repertory.core.errors import ConfigError
from repertory.core.models.spec import ModelSpec
from repertory.core.replay.batches import Transitions
from repertory.core.settings.policy import PolicySettings
from repertory.core.settings.schedule import Schedule
from repertory.core.settings.types import Auto, Count, Flag, Number, Positive, Reference, Whole

_LOG_STD_RANGE = (-20, 2)
_HALF_LOG_TAU = 0.5 * math.log(math.tau)  # log(2π) / 2, the constant in a Gaussian's log-density


class SACSettings(PolicySettings):
    """SAC's keys under `policy`."""

    batch_size: Count = 256
    max_grad_norm: Positive | None = None
    """The largest norm of a gradient, above which it is scaled down. It applies separately to the critics,
    the policy and the temperature. By default there is no limit."""
    actor_lr: Schedule | None = None
    """The policy's learning rate, as a number or a schedule. By default it is `lr`, the critics' rate."""
    temperature_lr: Schedule | None = None
    """The temperature's learning rate, as a number or a schedule. By default it is `lr`, the critics'
    rate."""
    critics: Literal[1, 2] = 2
    """The number of critics, 1 or 2. With two, the targets and the policy use the lower of their values."""
    tau: Annotated[Positive, Field(le=1)] = 0.005
    """The share of the way that the target networks move toward the critics after each update."""
    policy_delay: Count = 1
    """The number of updates of the critics for each update of the policy and the temperature."""
    n_step: Annotated[Count, Field(le=1000)] = 1
    """The number of rewards that a target adds up before it bootstraps. It has fewer only at the end of an
    episode."""
    temperature: Positive = 1
    """The initial temperature, which is the weight of the policy's entropy against the reward."""
    tune_temperature: Flag = True
    """Whether the temperature is learned, so that the policy's entropy moves toward `target_entropy`."""
    target_entropy: Number | Auto = "auto"
    """The entropy that a tuned temperature aims for. With `auto` it is minus the number of action
    dimensions."""
    random_steps: Whole = 1000
    """The number of env steps at the start of a run in which actions are uniformly random."""
    explore: Reference | None = None
    """A function of your own, as `module:function`, that chooses actions in place of sampling from the
    policy."""

    def replay_defaults(self) -> dict[str, Any]:
        """Returns the paper's replay: a million steps, sampled uniformly, with one update for each step."""
        return {"sampler": "uniform", "capacity": 1_000_000, "samples_per_insert": self.batch_size}


class SAC(Algorithm):
    """Soft actor-critic from replay, for continuous actions with finite bounds.

    The network's head `policy` has the means and then the log deviations of a Gaussian, whose samples are
    squashed by tanh. The critics `q1` and `q2` take the action as well as the observation, so call them as
    `model["q1"](observation, action)`. The constant `log_temperature` is learned too.

    The batches are `Transitions`, whose actions lie between -1 and 1. Its objectives are `critic`, `actor`
    and `temperature`. `loss` returns their sum, `priority`, and the metrics `critic_loss`, `q` and
    `temperature`. When the policy trains, it adds `actor_loss` and `entropy`.
    """

    Settings = SACSettings
    keeps_target = True
    scales_actions = True
    squashes = True
    starts_from: ClassVar[Mapping[str, str]] = {"log_temperature": "temperature"}
    derived = ("noise", "next_noise", "groups")
    settings: SACSettings

    def __init__(self, settings: SACSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        if settings.model.recurrent:
            raise ConfigError("sac cannot use a recurrent model; ppo and appo can", "policy.model.recurrent")
        reals = self.actions.reals
        self._critics = ("q1", "q2")[: settings.critics]
        self._target_entropy = -reals if settings.target_entropy == "auto" else settings.target_entropy
        self.model = ModelSpec(
            spaces.observation,
            settings.model,
            heads=dict.fromkeys(self._critics, 1) | {"policy": 2 * reals},
            acting=("policy",),
            default_activation="relu",
            default_hidden=(256, 256),
            constants={"log_temperature": [math.log(settings.temperature)]},
            extras=dict.fromkeys(self._critics, reals),
            moments=self.moments,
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
        self.wants = Transitions(settings.batch_size, settings.n_step, settings.gamma)

    @classmethod
    def cannot_serve(cls, actions: ActionLayout) -> str | None:
        if actions.groups or actions.integral:
            return "it needs a Box of floats"
        return None if actions.bounded else "it needs finite bounds"

    def draw_noise(self, explorer: Explorer, rows: int) -> dict[str, Any]:
        """Draws whole actions for the first `random_steps` env steps, and after that the policy's noise."""
        shape = (rows, self.actions.reals)
        at_random = explorer.env_steps < self.settings.random_steps
        values = (
            explorer.rng.uniform(-1, 1, shape)
            if at_random
            else explorer.rng.standard_normal(shape, np.float32)
        )
        return {"values": values, "at_random": at_random}

    def act(self, model: Any, observation: Any, state: Any, mask: Any, noise: Any) -> Data:
        """Samples from the policy. Its greedy action is the tanh of its mean."""
        outputs: Data = model(observation, self.model.acting)
        if noise is None:
            return outputs | {"action": outputs["policy"][:, : self.actions.reals].tanh()}
        action, _ = _squashed_gaussian(outputs["policy"], noise["values"])
        return outputs | {"action": action.where(noise["at_random"][:, None] == 0, noise["values"])}

    def update(self, trainer: Trainer, batch: Batch) -> Iterator[None]:
        """Adds the noise of the policy's samples to the batch, so that the losses draw nothing."""
        shape = (2, len(batch.host["action"]), self.actions.reals)
        noise, next_noise = trainer.rng.standard_normal(shape, np.float32)
        data = batch.data | trainer.put({"noise": noise, "next_noise": next_noise})
        yield from super().update(trainer, batch._replace(data=data))

    def loss(self, model: Any, batch: Any) -> dict[str, Any]:
        """Computes the objectives that are due.

        The temperature's trains, but is left out of the value of `loss`.
        """
        results = super().loss(model, batch)
        results["loss"] = results["loss"] - results.pop("temperature_loss", 0)
        return results

    def _critic_loss(self, model: Any, batch: TransitionRows) -> Data:
        """Regresses each critic on the n-step reward plus the soft value of the next observation."""
        import torch

        next_observation = model.next_observation(batch)
        with torch.no_grad(), model.evaluating():
            temperature = model["log_temperature"][0].exp()
            next_action, next_log_prob = self._sample(
                model, model.encode(next_observation), batch["next_noise"]
            )
            next_q = self._values(model.target, model.target.encode(next_observation), next_action)
            next_value = next_q.amin(1) - temperature * next_log_prob
            target = batch.reward + batch.discount * next_value.where(batch.discount != 0, 0)

        encoded = model.encode(batch.observation)
        q = self._values(model, encoded, batch.action)
        error = q - target[:, None]
        loss = 0.5 * (batch.weight * error.square().sum(1)).mean()
        return {
            "loss": loss,
            "q": q.mean(),
            "priority": error.abs().mean(1),
            "temperature": temperature,
            "encoded": encoded,
        }

    def _actor_loss(self, model: Any, batch: TransitionRows) -> Data:
        """Maximises the soft value of the policy's own actions, on the encoding that the critics train."""
        action, log_prob = self._sample(model, batch["encoded"], batch["noise"])
        value = self._values(model, batch["encoded"], action).amin(1)
        return {"loss": (batch["temperature"] * log_prob - value).mean(), "entropy": -log_prob.mean()}

    def _temperature_loss(self, model: Any, batch: TransitionRows) -> Any:
        """Lowers the temperature while the entropy is above its target, and raises it while it is below."""
        return model["log_temperature"][0] * (batch["entropy"] - self._target_entropy)

    def _state_value(self, model: Any, observation: Any, state: Any, mask: Any) -> Any:
        """Returns the lower of the critics' values of the greedy action."""
        action = self.act(model, observation, state, mask, None)["action"]
        return self._values(model, model.encode(observation), action).amin(1)

    def _sample(self, model: Any, encoded: Any, noise: Any) -> tuple[Any, Any]:
        """Returns the policy's actions for this noise, and their log-probabilities."""
        return _squashed_gaussian(model.head("policy", encoded), noise)

    def _values(self, network: Any, encoded: Any, action: Any) -> Any:
        """Returns each critic's value of the actions, as a tensor [rows, critics]."""
        import torch

        return torch.cat([network.head(name, encoded, action) for name in self._critics], 1)


def _squashed_gaussian(policy: Any, noise: Any) -> tuple[Any, Any]:
    """Turns the policy's output and standard normal noise into actions and their log-probabilities."""
    import torch

    mean, log_std = policy.chunk(2, 1)
    log_std = log_std.clamp(*_LOG_STD_RANGE)
    raw = mean + log_std.exp() * noise
    # This is log(1 - tanh(raw)^2), in a form that stays finite where the tanh rounds to 1.
    log_slope = 2 * (math.log(2) - raw - torch.nn.functional.softplus(-2 * raw))
    log_prob = -(0.5 * noise.square() + log_std + _HALF_LOG_TAU + log_slope).sum(1)
    return raw.tanh(), log_prob
