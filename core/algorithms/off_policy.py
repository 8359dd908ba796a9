"""What the algorithms that learn from replay share: their batches, and critics of an action."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from repertory.core.algorithms.acting import by_choice_group, masked_logits
from repertory.core.algorithms.base import Algorithm, sequences_in
from repertory.core.data.action_layout import ActionLayout
from repertory.core.data.columns import Data
from repertory.core.data.policy_spaces import Spaces
from repertory.core.models.spec import ModelSpec
from repertory.core.replay.batches import Sequences, Transitions
from repertory.core.settings.policy import PolicySettings
from repertory.core.settings.schedule import Schedule
from repertory.core.settings.types import Count, Positive, Whole

NSteps = Annotated[Count, Field(le=1000)]


class OffPolicySettings(PolicySettings):
    """The keys under `policy` of every algorithm that learns from replay."""

    unroll_len: Annotated[Count, Field(le=4096)] = 16
    """With a recurrent model, the number of steps that are trained on in each replayed sequence."""
    burn_in: Annotated[Whole, Field(le=4096)] = 8
    """With a recurrent model, the number of extra steps at the start of each replayed sequence that only
    warm up the recurrent state."""


class OffPolicy(Algorithm):
    """An algorithm whose batches are `Transitions`, or `Sequences` with a recurrent model.

    Args:
        settings: The config's `policy` section.
        spaces: The policy's spaces.
        n_step: The n of the n-step returns.
    """

    keeps_target = True
    wants: Transitions | Sequences

    def __init__(self, settings: OffPolicySettings, spaces: Spaces, n_step: int) -> None:
        super().__init__(settings, spaces)
        if settings.model.recurrent:
            sequences = sequences_in(settings, "batch_size")
            self.wants = Sequences(sequences, settings.unroll_len, settings.burn_in, n_step, settings.gamma)
        else:
            self.wants = Transitions(settings.batch_size, n_step, settings.gamma)

    def _replay_model(self, heads: dict[str, int], acting: tuple[str, ...], **more: Any) -> ModelSpec:
        """Describes a network with these heads, which takes this algorithm's batches."""
        if isinstance(self.wants, Sequences):
            more |= {"unroll": self.wants.length, "burn_in": self.wants.burn_in}
        more = {"default_activation": "relu", "moments": self.moments} | more
        return ModelSpec(self.spaces.observation, self.settings.model, heads, acting, **more)

    def _safe_batch(self, model: Any, batch: Any) -> Any:
        """Returns the batch in a form that any model can run."""
        return model.without_terminals(batch) if isinstance(self.wants, Sequences) else batch

    @staticmethod
    def _next_rows(batch: Any) -> Any:
        """Returns the row of a batch of sequences that each row's reward leads to."""
        import torch

        return torch.arange(len(batch["ahead"]), device=batch["ahead"].device) + batch["ahead"]

    def _mask_of(self, batch: Any) -> Any:
        return batch[self.mask] if self.mask else None

    def _next_mask(self, batch: Any) -> Any:
        if self.mask and isinstance(self.wants, Sequences):
            return batch[self.mask][self._next_rows(batch)]
        return batch.get(f"next_{self.mask}")

    def _next_features(self, network: Any, batch: Any, features: Any = None) -> Any:
        """Returns what a network's heads see of the next observations. `features` are its present ones."""
        if isinstance(self.wants, Sequences):
            return (network.features(batch) if features is None else features)[self._next_rows(batch)]
        return network.encode(network.next_observation(batch))

    def _mean_of_trained(self, batch: Any, values: Any) -> Any:
        """Returns the mean over the steps to train on, without their importance weights."""
        if isinstance(self.wants, Sequences):
            trained = (batch["weight"] > 0).float()
            return (trained * values).sum() / trained.sum()
        return values.mean()

    @staticmethod
    def _n_step_targets(batch: Any, next_value: Any) -> Any:
        """Returns the n-step rewards plus the discounted values, `[rows]` or `[rows, samples]`, after."""
        shape = (-1, *[1] * (next_value.ndim - 1))
        reward, discount = batch["reward"].reshape(shape), batch["discount"].reshape(shape)
        return reward + discount * next_value.where(discount != 0, 0)

    def _taken_actions(self, batch: Any) -> tuple[Sequence[Any], Any]:
        """Returns the actions that were taken: a tensor `[rows]` for each choice group, and the reals."""
        action = batch["action"].reshape(len(batch["action"]), -1)
        groups = self.actions.groups
        return action[:, :groups].long().unbind(1) if groups else (), action[:, groups:]

    def _of_choices(self, values: Any, choices: Sequence[Any]) -> Any:
        """Adds up, over the choice groups, the entries of `[rows, choices, ...]` that `choices` pick."""
        rest = values.shape[2:]
        return sum(
            group.gather(1, chosen.reshape(-1, 1, *[1] * len(rest)).expand(-1, 1, *rest))[:, 0]
            for group, chosen in zip(by_choice_group(values, self.actions), choices, strict=True)
        )

    def _choice_log_probs(self, policy: Any, mask: Any) -> Sequence[Any]:
        """Returns the log-probabilities in each choice group, from the first columns of a policy's output."""
        logits = masked_logits(policy[:, : self.actions.logits], mask)
        return [group.log_softmax(1) for group in by_choice_group(logits, self.actions)]

    def _taken_log_prob(self, policy: Any, batch: Any) -> Any:
        """Returns the log-probability of the choices that were taken, or 0 if there are none."""
        pairs = zip(
            self._choice_log_probs(policy, self._mask_of(batch)), self._taken_actions(batch)[0], strict=True
        )
        return sum(group.gather(1, chosen[:, None])[:, 0] for group, chosen in pairs)

    def _choice_probabilities(self, model: Any, observation: Any, state: Any, mask: Any) -> Sequence[Any]:
        if self.model.acting[0] != "policy":
            return ()
        policy = model(observation, ["policy"], state)["policy"]
        return [group.exp() for group in self._choice_log_probs(policy, mask)]


class ActionCriticsSettings(OffPolicySettings):
    """The keys under `policy` that SAC, TD3 and IQL share."""

    batch_size: Count = 256
    max_grad_norm: Positive | None = None
    """The largest norm of a gradient, above which it is scaled down. It applies separately to each
    objective, such as the critics' and the policy's. By default there is no limit."""
    actor_lr: Schedule | None = None
    """The policy's learning rate, as a number or a schedule. By default it is `lr`, the critics' rate."""
    critics: Annotated[Count, Field(le=2)] = 2
    """The number of critics, 1 or 2. With two, the lower of their values is used."""
    tau: Annotated[Positive, Field(le=1)] = 0.005
    """The share of the way that the target networks move toward the trained ones at each of their moves."""
    n_step: NSteps = 1
    """The number of rewards that a target adds up before it bootstraps. It has fewer only at the end of an
    episode."""

    def replay_defaults(self) -> dict[str, Any]:
        """Returns the papers' replay: a million steps, sampled uniformly, with one update for each step."""
        return {"sampler": "uniform", "capacity": 1_000_000, "samples_per_insert": self.batch_size}


class ActionCritics(OffPolicy):
    """A policy, and one or two critics of its actions, which are the heads `policy`, `q1` and `q2`.

    A critic takes an action's reals beside the observation. It gives a value for each choice, or just one
    if there are no choices. An action is worth the sum of the values of its choices. Reals lie between -1
    and 1.

    Args:
        settings: The config's `policy` section.
        spaces: The policy's spaces.
    """

    scales_actions = True
    squashes = True
    settings: ActionCriticsSettings

    def __init__(self, settings: ActionCriticsSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces, settings.n_step)
        self.scales_actions = self.actions.reals > 0
        self._critics = ("q1", "q2")[: settings.critics]

    @classmethod
    def cannot_serve(cls, actions: ActionLayout) -> str | None:
        if actions.integral:
            return "a Box must hold floats"
        return None if actions.bounded else "it needs finite bounds"

    def _with_critics(self, heads: dict[str, int], acting: tuple[str, ...], **more: Any) -> ModelSpec:
        """Describes a network with the critics, and then these heads."""
        layout = self.actions
        critics = dict.fromkeys(self._critics, max(layout.logits, 1))
        extras = dict.fromkeys(self._critics, layout.reals) if layout.reals else {}
        return self._replay_model(critics | heads, acting, default_hidden=(256, 256), extras=extras, **more)

    def loss(self, model: Any, batch: Any) -> dict[str, Any]:
        """Adds up the objectives that are due."""
        return super().loss(model, self._safe_batch(model, batch))

    def _critic_output(self, network: Any, name: str, features: Any, reals: Any) -> Any:
        """Returns one critic's output, `[rows, choices]` or `[rows, 1]`."""
        return network.head(name, features, reals if self.actions.reals else None)

    def _values(self, network: Any, features: Any, choices: Sequence[Any], reals: Any) -> Any:
        """Returns each critic's value of the actions, as a tensor `[rows, critics]`."""
        import torch

        outputs = [self._critic_output(network, name, features, reals) for name in self._critics]
        return self._of_choices(torch.stack(outputs, 2), choices) if choices else torch.cat(outputs, 1)

    def _regression_loss(self, model: Any, batch: Any, features: Any, next_value: Any) -> Data:
        """Regresses each critic on the n-step return. The later objectives get the features as `encoded`."""
        q = self._values(model, features, *self._taken_actions(batch))
        error = q - self._n_step_targets(batch, next_value)[:, None]
        return {
            "loss": 0.5 * (batch["weight"] * error.square().sum(1)).mean(),
            "q": self._mean_of_trained(batch, q.mean(1)),
            "priority": error.abs().mean(1),
            "encoded": features,
        }

    def _state_value(self, model: Any, observation: Any, state: Any, mask: Any) -> Any:
        """Returns the lower of the critics' values of the greedy action."""
        greedy = self.act(model, observation, state, mask, None)
        features = model.features({"observation": observation, "state": state})
        return self._values(model, features, *self._taken_actions(greedy)).amin(1)
