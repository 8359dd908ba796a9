"""N-step returns, and prioritized replay's weights (Schaul et al., 2016)."""

from tests.textbook.training import scheduled, tensor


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
