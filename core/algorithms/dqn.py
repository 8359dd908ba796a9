"""DQN (Mnih et al., 2015), with double Q-learning, dueling heads, n-step returns and priorities."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from core import columns
from core.algorithms.base import Algorithm, Batch, Explorer
from core.columns import Array, Columns
from core.config.fields import Count, Flag, Fraction, NonNegative
from core.config.schedule import Schedule, at_most_one
from core.config.sections import UNSET, PolicySettings
from core.errors import ConfigError
from core.models.interface import Data, Trainer
from core.models.native import NativeModel
from core.models.spec import ModelSpec
from core.replay.batches import Transitions
from core.spaces import Spaces
from native import actions, losses


class Epsilon(Schedule):
    """A schedule, or as in Ape-X: collector i of N keeps base ** (1 + spread * i / (N - 1))."""

    schedule: Literal["linear", "exponential", "per_collector"] = "linear"  # type: ignore[assignment]
    start: NonNegative = 1
    end: NonNegative = 0.05
    steps: Count = 20_000
    base: Fraction = 0.4
    spread: NonNegative = 7

    @property
    def constant(self) -> bool:
        return self.schedule != "per_collector" and super().constant

    def of(self, explorer: Explorer) -> float:
        if self.schedule != "per_collector":
            return self.at(explorer.env_steps)
        return float(self.base ** (1 + self.spread * explorer.collector / max(explorer.collectors - 1, 1)))


class DQNSettings(PolicySettings):
    n_step: Annotated[Count, Field(le=1000)] = 3
    double: Flag = True
    dueling: Flag = False
    target_every: Count = 100  # updates
    epsilon: Annotated[Epsilon, AfterValidator(at_most_one)] = UNSET


class DQN(Algorithm):
    Settings = DQNSettings
    keeps_target = True
    settings: DQNSettings

    def __init__(self, settings: DQNSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        if spaces.action.kind != "Discrete":
            other = "; ppo can" if spaces.action.kind == "Box" else ""
            raise ConfigError(f"dqn cannot serve the action space {spaces.action}{other}", "policy.algorithm")
        # With dueling, `q` holds advantages. The greedy action is the same, so acting needs no more.
        heads = {"q": spaces.action.choices} | ({"value": 1} if settings.dueling else {})
        self.model = ModelSpec(spaces.observation, settings.model, heads, ("q",), "relu")
        self.choice = {"action": columns.Field("int64")}
        self.wants = Transitions(settings.batch_size, settings.n_step, settings.gamma)

    def explore(self, outputs: Columns, choice: Columns, explorer: Explorer) -> None:
        q, epsilon = outputs["q"], self.settings.epsilon.of(explorer)
        actions.epsilon_greedy(q, epsilon, explorer.rng.random(len(q)), choice["action"])

    def greedy(self, outputs: Columns) -> Array:
        best: Array = outputs["q"].argmax(1)
        return best

    def update(self, trainer: Trainer, batch: Batch) -> Iterator[None]:
        size, lr = self.settings.batch_size, self.settings.lr.at(batch.env_steps)
        for start in range(0, len(batch.host["action"]), size):
            trainer.step(batch.data, slice(start, start + size), lr)
            if trainer.updates % self.settings.target_every == 0:
                trainer.copy_to_target()
            yield

    def loss(self, model: Any, batch: Data) -> dict[str, Any]:
        import torch

        def values(outputs: Data) -> Any:
            q = outputs["q"]
            return q - q.mean(1, keepdim=True) + outputs["value"] if self.settings.dueling else q

        with torch.no_grad():
            ahead = values(model.target(batch["next_observation"]))
            chooser = model(batch["next_observation"], ["q"])["q"] if self.settings.double else ahead
            target = batch["reward"] + batch["discount"] * ahead.gather(1, chooser.argmax(1, True))[:, 0]
        q = values(model(batch["observation"])).gather(1, batch["action"][:, None])[:, 0]
        loss = (batch["weight"] * torch.nn.functional.huber_loss(q, target, reduction="none")).mean()
        return {"loss": loss, "q": q.detach().mean(), "priority": (q.detach() - target).abs()}

    def native_loss(self, model: NativeModel, batch: Data) -> dict[str, float]:
        settings, next_observation = self.settings, batch["next_observation"]
        ahead = self._native_values(model.target, next_observation)
        chooser = model.forward("q", next_observation) if settings.double else ahead
        q = self._native_values(model, batch["observation"])
        gradient, loss, mean_q = losses.dqn(
            q,
            batch["action"],
            batch["reward"],
            batch["discount"],
            batch["weight"],
            chooser,
            ahead,
            batch["priority"],
        )
        if settings.dueling:
            total = gradient.sum(1, keepdims=True)
            model.backward("value", total)
            gradient -= total / gradient.shape[1]
        model.backward("q", gradient)
        return {"loss": loss, "q": mean_q}

    def _native_values(self, model: NativeModel, observation: Array) -> Array:
        q = model.forward("q", observation)
        if self.settings.dueling:
            q += model.forward("value", observation) - q.mean(1, keepdims=True)
        return q
