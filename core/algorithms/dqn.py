"""DQN (Mnih et al., 2015), with double Q-learning, dueling heads, n-step returns and priorities.

With a recurrent model it replays sequences from their stored state, as R2D2 does (Kapturowski et al., 2019).
With quantiles it is QR-DQN (Dabney et al., 2018).
"""

import inspect
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from repertory.core.algorithms.acting import by_choice_group, joined, masked_logits, sample
from repertory.core.algorithms.context import Explorer
from repertory.core.algorithms.objectives import TargetUpdate
from repertory.core.algorithms.off_policy import NSteps, OffPolicy, OffPolicySettings
from repertory.core.data.action_layout import ActionLayout
from repertory.core.data.columns import Data
from repertory.core.data.policy_spaces import Spaces
from repertory.core.models.spec import SAMPLES
from repertory.core.replay.batches import Sequences
from repertory.core.settings.schedule import Schedule, at_most_one
from repertory.core.settings.types import UNSET, Count, Flag, Fraction, NonNegative, Positive, Reference
from repertory.native import FORBIDDEN

_LEAST_EPSILON = 1e-30  # stands for 0, which cannot be divided by
_EpsilonShape = Literal["linear", "exponential", "cosine", "piecewise", "function", "per_collector"]


class Epsilon(Schedule):
    """The chance of a random action: a schedule, or a constant for each collector as in Ape-X."""

    schedule: _EpsilonShape = "linear"  # type: ignore[assignment]
    """How epsilon changes. It may have the shape of any schedule, or be `per_collector`, which gives each
    collector a constant of its own, as in Ape-X."""
    start: NonNegative = 1
    """The value of epsilon at the start of the run."""
    end: NonNegative = 0.05
    """The final value of epsilon."""
    steps: Count = 10_000
    """The length of epsilon's schedule, counted in `unit`."""
    base: Fraction = 0.4
    """The first collector's epsilon under `per_collector`. Collector i of the N that are present, counting
    from 0, uses base^(1 + spread·i/(N-1))."""
    spread: NonNegative = 7
    """How much the collectors' epsilons differ under `per_collector`. The last collector uses
    base^(1 + spread)."""

    @property
    def constant(self) -> bool:
        return self.schedule != "per_collector" and super().constant

    def of(self, explorer: Explorer) -> float:
        """Returns epsilon for this collector, at this point of the run."""
        if self.schedule != "per_collector":
            return self.at(explorer.env_steps, explorer.updates)
        exponent = 1 + self.spread * explorer.collector / max(explorer.collectors - 1, 1)
        return float(self.base**exponent)


class DQNSettings(OffPolicySettings):
    """DQN's keys under `policy`."""

    lr: Schedule = Field(default=2e-3)  # type: ignore[assignment]
    n_step: NSteps = 3
    """The number of rewards that a target adds up before it bootstraps. It has fewer only at the end of an
    episode."""
    double: Flag = True
    """Whether to use double Q-learning, in which the online network chooses the next action and the target
    network gives its value."""
    dueling: Flag = False
    """Whether Q-values are made from two MLPs, one for the observation's value and one for each action's
    advantage."""
    huber: Positive = 1
    """The threshold of the Huber loss, which is quadratic in smaller errors and linear in larger ones."""
    target_every: Count = 100
    """The number of updates between copies of the online network to the target network."""
    epsilon: Annotated[Epsilon, AfterValidator(at_most_one)] = UNSET
    """The chance of a random action while collecting. It is a number, or a schedule with the keys
    `epsilon.*`."""
    explore: Reference | None = None
    """A function of your own, as `module:function`, that chooses actions in place of epsilon-greedy
    exploration."""
    quantiles: Annotated[Count, Field(le=1000)] | None = None
    """If this is set, the network learns so many quantiles of each action's return, and acts by their
    mean. By default it learns only the mean."""


class DQN(OffPolicy):
    """Deep Q-learning from replay, for a finite set of actions.

    The network's head `q` has a column for each choice. With `dueling` it holds advantages, and there is a
    second head, `value`. If an action has several choice groups, its value is the sum of the values of its
    choices, so each choice group is maximised by itself. With `quantiles`, the outputs `q` and `value` are
    means, and `q_samples` and `value_samples` have a third axis for the quantiles.

    The batches are `Transitions`, or `Sequences` with a recurrent model. The loss returns `loss`,
    `priority` and the metric `q`.
    """

    Settings = DQNSettings
    derived = ("groups",)
    settings: DQNSettings

    def __init__(self, settings: DQNSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces, settings.n_step)
        heads = {"q": self.actions.logits}
        if settings.dueling:
            heads["value"] = 1
        # A subclass that declares this key and has its own loss means something of its own by it.
        declarer = next(cls for cls in type(settings).__mro__ if "quantiles" in inspect.get_annotations(cls))
        own_key = declarer is not DQNSettings and self.wiring.overrides("loss")
        self._quantile_count = None if own_key else settings.quantiles
        samples = dict.fromkeys(heads, self._quantile_count) if self._quantile_count else {}
        # Advantages have the same greedy action as Q-values, so acting needs no `value`.
        self.model = self._replay_model(heads, acting=("q",), samples=samples)
        self.target_update = TargetUpdate(every=settings.target_every)

    @classmethod
    def cannot_serve(cls, actions: ActionLayout) -> str | None:
        return "it needs a finite set of actions" if actions.reals else None

    def draw_noise(self, explorer: Explorer, rows: int) -> dict[str, Any]:
        """Draws a uniform number for each choice group, and divides it by epsilon.

        Below 1, it is uniform again.
        """
        epsilon = max(self.settings.epsilon.of(explorer), _LEAST_EPSILON)
        return {"chance": explorer.rng.random((rows, self.actions.groups)) / epsilon}

    def act(self, model: Any, observation: Any, state: Any, mask: Any, noise: Any) -> Data:
        """Chooses epsilon-greedily, in each choice group by itself."""
        outputs: Data = model(observation, self.model.acting, state)
        choices = []
        for group, q in enumerate(by_choice_group(masked_logits(outputs["q"], mask), self.actions)):
            choice = q.argmax(1)
            if noise is not None:
                chance = noise["chance"][:, group]
                choice = sample((q > FORBIDDEN).float(), chance).where(chance < 1, choice)
            choices.append(choice)
        return outputs | {"action": joined(choices)}

    def loss(self, model: Any, batch: Any) -> dict[str, Any]:
        """Computes the importance-weighted Huber loss between Q(s, a) and its n-step target."""
        return self._regression_loss(batch, *self._taken_and_next(model, batch))

    def _taken_and_next(self, model: Any, batch: Any) -> tuple[Any, Any]:
        """Returns the value of each row's action, and that of the best action where its reward leads.

        Each is `[rows]`, or `[rows, quantiles]`.
        """
        import torch

        batch = self._safe_batch(model, batch)
        online_q = self._q_from_heads(model.run(batch))

        # The target network values the next action. With double Q-learning, the online one chooses it.
        with torch.no_grad(), model.evaluating():
            if isinstance(self.wants, Sequences):  # A step's next observation is a later row of its sequence.
                next_rows = self._next_rows(batch)
                next_q = self._q_from_heads(model.target.run(batch))[next_rows]
                choosing_q = online_q[next_rows] if self.settings.double else next_q
            else:
                next_observation = model.next_observation(batch)
                next_q = self._q_from_heads(model.target(next_observation))
                choosing_q = model(next_observation, ["q"])["q"] if self.settings.double else next_q
            allowed_q = masked_logits(_expected(choosing_q), self._next_mask(batch))
            next_action = [group.argmax(1) for group in by_choice_group(allowed_q, self.actions)]
            next_value = self._of_choices(next_q, next_action)
        return self._of_choices(online_q, self._taken_actions(batch)[0]), next_value

    def _regression_loss(self, batch: Any, q: Any, next_value: Any) -> dict[str, Any]:
        """Returns the loss of these values against their n-step targets, with its metric and priorities."""
        import torch

        target = self._n_step_targets(batch, next_value)
        delta = self.settings.huber
        if count := self._quantile_count:
            # Each quantile is pulled toward every quantile of the target, more weakly on its rarer side.
            pairs = (q[:, :, None].expand(-1, -1, count), target[:, None].expand(-1, count, -1))
            levels = (torch.arange(count, device=q.device) + 0.5)[:, None] / count
            pull = (levels - (pairs[1] < pairs[0]).float()).abs()
            losses = pull * torch.nn.functional.huber_loss(*pairs, reduction="none", delta=delta)
            losses = losses.sum((1, 2)) / (count * delta)
            q, target = q.mean(1), target.mean(1)
        else:
            losses = torch.nn.functional.huber_loss(q, target, reduction="none", delta=delta)
        loss = (batch["weight"] * losses).mean()
        return {"loss": loss, "q": q.detach().mean(), "priority": (q.detach() - target).abs()}

    def _state_value(self, model: Any, observation: Any, state: Any, mask: Any) -> Any:
        """Returns the Q-value of the best action that is allowed."""
        q = masked_logits(_expected(self._q_from_heads(model(observation, None, state))), mask)
        return sum(group.amax(1) for group in by_choice_group(q, self.actions))

    def _q_from_heads(self, outputs: Data) -> Any:
        """Returns the Q-value of every choice, or its quantiles. With dueling, that is V + A - mean(A)."""
        suffix = SAMPLES if self._quantile_count else ""
        q = outputs[f"q{suffix}"]
        if self.settings.dueling:
            return q - q.mean(1, keepdim=True) + outputs[f"value{suffix}"]
        return q


def _expected(q: Any) -> Any:
    """Returns Q-values `[rows, choices]`, given those or their quantiles."""
    return q.mean(2) if q.ndim == 3 else q
