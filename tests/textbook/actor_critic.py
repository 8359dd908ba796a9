"""What the policy-gradient algorithms share: the policy, the critic, and their returns."""

import copy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch.distributions import Categorical, Normal

from tests.textbook import training
from tests.textbook.network import Network, masked, stored_state
from tests.textbook.training import Optimizer, chunks, tensor


@dataclass(kw_only=True)
class Settings(training.Settings):
    lr: float | dict = 5e-4
    max_grad_norm: float | None = 0.5
    adam_eps: float = 1e-5
    value_weight: float = 0.5
    entropy: float = 0
    log_std: float = 0
    scale_actions: bool = False
    critic: str = "own"


@dataclass(kw_only=True)
class OnPolicySettings(Settings):
    lag: int = 0
    unroll_len: int = 16
    normalize_advantage: bool = True
    normalize_rewards: bool = False


class Opinion(NamedTuple):
    """Of some steps, an entry for each."""

    log_prob: torch.Tensor
    entropy: torch.Tensor
    value: torch.Tensor


class ActorCritic:
    def __init__(self, run, settings):
        self.run, self.settings, reals = run, settings, len(run.low)
        self.network = Network(
            run,
            outputs={"policy": sum(run.groups) + reals, "value": 1},
            constants={"log_std": [settings.log_std] * reals} if reals else {},
            extras={} if settings.critic == "own" else {"value": len(run.steps[0].before.central)},
            **{"activation": "tanh"} | settings.model,
        )
        self.adam, self.published, self.returns = Optimizer(self.network.parameters(), settings), {}, []

    def publish(self):
        self.published[self.adam.count] = copy.deepcopy(self.network)

    def features(self, network, steps, unroll):
        """A cell starts from a stored state at every `unroll` steps, and wherever they do not follow on."""
        if not network.cell:
            return network.features([step.before for step in steps])
        stretches = [stretch for sequence in chunks(steps, unroll) for stretch in segments(sequence)]
        return torch.cat(
            [
                network.features([step.before for step in stretch], stored_state(stretch[0], self.published))
                for stretch in stretches
            ]
        )

    def value(self, network, features, views):
        central = [] if self.settings.critic == "own" else [tensor([view.central for view in views])]
        return network("value", features, *central)[:, 0]

    def opinion(self, network, steps, unroll=1):
        run, views, features = (
            self.run,
            [step.before for step in steps],
            self.features(network, steps, unroll),
        )
        logits, means = network("policy", features).split([sum(run.groups), len(run.low)], 1)
        log_prob = entropy = 0
        for index, group in enumerate(masked(logits, views).split(run.groups, 1) if run.groups else ()):
            choice = Categorical(logits=group, validate_args=False)
            log_prob += choice.log_prob(torch.tensor([step.choices[index] for step in steps]))
            entropy += choice.entropy()
        if len(run.low):
            normal = Normal(means, network.constants["log_std"].exp(), validate_args=False)
            reals = np.array([step.reals for step in steps])
            log_prob += normal.log_prob(
                tensor(run.unscaled(reals) if self.settings.scale_actions else reals)
            ).sum(1)
            entropy += normal.entropy().sum(1)
        return Opinion(log_prob, entropy, self.value(network, features, views))

    @torch.no_grad()
    def behaviour(self, steps):
        """The log-probability of each action, under the weights that chose it."""
        actors = {step.acted_by for step in steps}
        log_probs = {actor: self.opinion(self.published[actor], steps).log_prob for actor in actors}
        return tensor([log_probs[step.acted_by][index] for index, step in enumerate(steps)])

    @torch.no_grad()
    def bootstrap(self, network, step):
        """The value of where a step led."""
        state = network.cell and network.remember(step.before, stored_state(step, self.published))[1]
        features = network.features([step.after], state)
        return 0 if step.terminated else self.value(network, features, [step.after]).item()

    def rewards(self, steps):
        """If normalised, by the deviation of every discounted return so far, as Gymnasium's wrapper has it."""
        settings = self.settings
        rewards = np.array([settings.reward(step) for step in steps])
        if not getattr(settings, "normalize_rewards", False):
            return rewards
        for step in steps:
            so_far = reversed([*step.backward(len(self.run.steps)), step])
            self.returns.append(
                sum(settings.gamma**age * settings.reward(each) for age, each in enumerate(so_far))
            )
        return np.clip(rewards / np.sqrt(np.var(self.returns) + 1e-8), -10, 10)

    def vtrace(self, network, steps, values, lam, rho, c):
        """Espeholt et al. (2018): each step's v[t], and r[t] + gamma v[t+1]. At rho = c = 1, TD(lambda)."""
        gamma, rewards, place = self.settings.gamma, self.rewards(steps), {s: i for i, s in enumerate(steps)}
        targets, backed_up = torch.zeros_like(values), torch.zeros_like(values)
        for step in sorted(steps, key=self.run.steps.index, reverse=True):
            t, following = place[step], place.get(step.next)
            if following is None:
                next_value = next_target = self.bootstrap(network, step)
            else:
                next_value, next_target = values[following], targets[following]
            delta = rho[t] * (rewards[t] + gamma * next_value - values[t])
            targets[t] = values[t] + delta + gamma * lam * c[t] * (next_target - next_value)
            backed_up[t] = rewards[t] + gamma * next_target
        return targets, backed_up

    def gae(self, network, steps, values, lam):
        """Schulman et al. (2016), as the sum of (gamma lambda)^k delta[t+k] over the steps at hand."""
        gamma, value = self.settings.gamma, dict(zip(steps, values.tolist(), strict=True))
        delta = {}
        for step, reward in zip(steps, self.rewards(steps), strict=True):
            ahead = value[step.next] if step.next in value else self.bootstrap(network, step)
            delta[step] = reward + gamma * ahead - value[step]
        paths = (enumerate(step.onward(len(steps))) for step in steps)
        return tensor([sum((gamma * lam) ** k * delta.get(each, 0) for k, each in path) for path in paths])

    def loss(self, gain, squared_errors, entropy, bonus=None):
        settings = self.settings
        return (
            settings.value_weight * squared_errors
            - gain
            - (settings.entropy if bonus is None else bonus) * entropy
        ).mean()

    def rounds(self, size):
        """Each turn. A round has `size` steps, each step is in one, and the oldest are `lag` rounds old."""
        ages, used = [], [step for turn in self.run.turns for step in turn.steps]
        assert len(set(used)) == len(used) == len(self.run.steps), "a step was dropped, or used twice"
        for turn in self.run.turns:
            self.publish()
            assert len(turn.steps) == size, f"a round had {len(turn.steps)} steps"
            ages += [sum(updates > step.acted_by for updates in self.published) for step in turn.steps]
            yield turn
            if self.settings.normalize_observations:
                self.network.count([step.before for step in turn.steps])
        assert max(ages) == self.settings.lag, f"the lag came to {max(ages)}"


def segments(steps):
    """Split wherever a step does not follow from the one before it."""
    result = []
    for step in steps:
        if result and result[-1][-1] is step.previous:
            result[-1].append(step)
        else:
            result.append([step])
    return result


def standardized(advantages):
    return (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
