"""N-step returns, replayed sequences (Kapturowski et al., 2019), and priorities (Schaul et al., 2016)."""

import copy
from dataclasses import dataclass

import torch

from tests.textbook import training
from tests.textbook.network import stored_state
from tests.textbook.training import chunks, scheduled, tensor


@dataclass(kw_only=True)
class Settings(training.Settings):
    n_step: int = 1
    unroll_len: int = 16
    burn_in: int = 8


def n_step(steps, settings):
    """For each: its discounted rewards, the discount of the value that follows them, and where they led."""
    windows = [step.onward(settings.n_step) for step in steps]
    rewards = [
        sum(settings.gamma**k * settings.reward(step) for k, step in enumerate(window)) for window in windows
    ]
    discounts = [0 if window[-1].terminated else settings.gamma ** len(window) for window in windows]
    return tensor(rewards), tensor(discounts), [window[-1].after for window in windows]


class Priorities:
    """A step can be drawn once the `window` steps from it on have been taken, or its episode has ended."""

    def __init__(self, run, window, sampler, alpha=0.6, beta=0.4):
        self.steps, self.window, self.beta = run.steps, window, beta
        self.alpha = alpha if sampler == "prioritized" else 0
        self.priority = {}

    def weights(self, turn, updates, batches):
        """For each of the turn's batches, which are all drawn before any is trained on."""
        taken, highest = self.steps[: turn.env_steps], max(self.priority.values(), default=1)
        for step in taken:
            known = [each for each in step.onward(self.window) if each in taken]
            if len(known) == self.window or known[-1].last:
                self.priority.setdefault(step, highest)
        total, result = sum(priority**self.alpha for priority in self.priority.values()), []
        for batch in batches:
            chances = tensor([self.priority[step] ** self.alpha / total for step in batch])
            weights = (len(self.priority) * chances) ** -scheduled(self.beta, turn.env_steps, updates)
            result.append(weights / weights.max())
        return result

    def update(self, steps, errors):
        self.priority |= {step: float(error) + 1e-6 for step, error in zip(steps, errors, strict=True)}


def unrolled(network, first, settings, published):
    """The features of a step's view and of those after it. The burn-in only warms the stored state up."""
    lead, span = first.backward(settings.burn_in), settings.unroll_len if network.cell else 1
    views = [first.before, *(step.after for step in first.onward(span + settings.n_step - 1))]
    if not network.cell:
        return network.features(views)
    state = stored_state([*lead, first][0], published) if published else None  # Data has no stored states.
    with torch.no_grad():
        for step in lead:
            _, state = network.remember(step.before, state)
    return network.features(views, state)


class Batch:
    """What one update trains on: the steps that were drawn, or with memory the sequences that they begin."""

    def __init__(self, turn, drawn, weights, noise, span, settings, published, priorities):
        self.turn, self.drawn, self.settings, self.published = turn, drawn, settings, published
        self.priorities = priorities
        self.sequences = [first.onward(span) for first in drawn]
        self.steps = [step for sequence in self.sequences for step in sequence]
        self.lengths = [len(sequence) for sequence in self.sequences]
        self.weights = weights.repeat_interleave(torch.tensor(self.lengths))
        self.noise = torch.cat([noise[:, index, :length] for index, length in enumerate(self.lengths)], 1)
        self.rewards, self.discounts, self.reached = n_step(self.steps, settings)
        self.views = [step.before for step in self.steps]

    def features(self, network):
        """Those of each step's view, and of the view that its rewards lead to."""
        now, ahead = [], []
        for first, length in zip(self.drawn, self.lengths, strict=True):
            path = unrolled(network, first, self.settings, self.published)
            now.append(path[:length])
            ahead.append(path[[min(time + self.settings.n_step, len(path) - 1) for time in range(length)]])
        return torch.cat(now), torch.cat(ahead)

    def prioritize(self, errors):
        each = errors.detach().abs().split(self.lengths)
        self.priorities.update(self.drawn, [0.9 * part.max() + 0.1 * part.mean() for part in each])


def replayed(run, settings, sampler, online, *others):
    """Yields each batch, and after each turn counts its views into the moments of all these networks."""
    updates, published = 0, {}
    before, after = (settings.burn_in, settings.n_step) if online.cell else (0, 0)
    span = settings.unroll_len if online.cell else 1
    priorities = Priorities(run, span + settings.n_step - 1, **{"sampler": sampler} | run.replay)
    for turn in run.turns:
        if not turn.weights:
            published[updates] = copy.deepcopy(online)
        turn.first_update, size = updates, settings.batch_size // span
        batches, length = chunks(turn.steps, size), before + span + after
        weights = (
            map(tensor, chunks(turn.weights, size))
            if turn.weights
            else priorities.weights(turn, updates, batches)
        )
        noise = tensor(turn.noise(len(turn.steps) * length, len(run.low))).unflatten(
            1, (len(turn.steps), length)
        )
        for drawn, weight, part in zip(batches, weights, noise[:, :, before:].split(size, 1), strict=True):
            yield Batch(turn, drawn, weight, part, span, settings, published, priorities)
            updates += 1
        for network in (online, *others) if settings.normalize_observations else ():
            network.count(
                [member.before for step in turn.steps for member in step.members.values() or [step]]
            )
