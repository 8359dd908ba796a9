"""What happened in a run. All of it comes from the environment, but for the learner's random choices."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tests.textbook.training import scheduled


@dataclass
class View:
    """What one agent could be shown at one moment."""

    observation: np.ndarray
    mask: np.ndarray | None
    central: np.ndarray | None = None  # for a centralised critic


@dataclass(eq=False)
class Step:
    before: View
    choices: list[int]  # one for each group of choices
    reals: np.ndarray  # as the environment was given them
    reward: float
    after: View
    terminated: bool
    acted_by: int  # the number of updates behind the newest weights that had been published
    previous: "Step | None"  # in the same episode
    next: "Step | None" = None
    last: bool = False  # of its episode, whether terminated or truncated
    members: dict = field(
        default_factory=dict
    )  # of a team's joint step: by agent, the steps of those that act

    def onward(self, count):
        """This step and those after it: `count` in all, unless the episode ends first."""
        return [self] if count == 1 or self.next is None else [self, *self.next.onward(count - 1)]

    def backward(self, count):
        """Up to `count` steps before this one, oldest first."""
        return [*self.previous.backward(count - 1), self.previous] if count and self.previous else []


@dataclass
class Turn:
    """One turn of the learner: a round, or a few batches, or a few gradients. Schedules stand still in it."""

    env_steps: int  # taken before it began
    steps: list[Step]  # those drawn from replay, or those of the round, in order
    shuffle: Callable[[int], np.ndarray]  # the next random order of so many things
    noise: Callable[[int, int], np.ndarray]  # (steps, reals) -> normals for their actions, and for the next
    updates: int = 0
    first_update: int = 0  # the number of updates before it
    weights: list[float] = field(default_factory=list)  # of the steps, if they were drawn from a data set

    def at(self, setting):
        return scheduled(setting, self.env_steps, self.first_update)


@dataclass
class Run:
    shape: tuple[int, ...]  # of an observation
    groups: list[int]  # the number of choices in each
    low: np.ndarray  # of the reals
    high: np.ndarray
    lanes: int
    fragment: int
    replay: dict
    initial: dict = field(default_factory=dict)  # the weights that were drawn at random
    steps: list[Step] = field(default_factory=list)  # in the order that they were taken
    turns: list[Turn] = field(default_factory=list)

    def unscaled(self, reals):
        """With the bounds at -1 and 1."""
        return 2 * (reals - self.low) / (self.high - self.low) - 1
