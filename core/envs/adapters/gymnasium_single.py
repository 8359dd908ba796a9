"""The adapter for plain Gymnasium environments."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from repertory.core.data.columns import Array
from repertory.core.data.policy_spaces import Spaces
from repertory.core.envs.atari import LifeCounter
from repertory.core.envs.interface import Envs, Lanes, Source
from repertory.native import LOST
from repertory.native.steps.stepper import Stepper


class SingleEnvs(Envs):
    """Steps a group of Gymnasium environments, one lane each, in the native `Stepper`'s loop."""

    def __init__(self, source: Source, envs: list[Any], policy: str, spaces: Spaces, activity: Array) -> None:
        super().__init__(source, envs, len(envs), activity)
        self._policy = policy
        self._resting: set[int] = set()
        self._lanes = lanes = Lanes(spaces, len(envs))
        self.lanes = {policy: lanes}
        self._life_counter = LifeCounter(lanes) if source.by_lives else None
        self._stepper = Stepper(
            envs=envs,
            observation=spaces.writers(lanes.observation),
            final=spaces.writers(lanes.final, final=True),
            reward=lanes.reward,
            end=lanes.end,
            acting=lanes.acting,
            totals=self.totals,
            activity=activity,
            finished=self.finished.singles,
        )

    def _reset(self, member: int, seed: int | None) -> None:
        if seed is not None:
            self._members[member].action_space.seed(seed)
        self._stepper.reset(member, seed)
        self._lanes.acting[member] = True
        self._resting.discard(member)

    def rest(self, index: int) -> None:
        self._lanes.acting[index] = False
        self._resting.add(index)

    def step(self, chosen: Mapping[str, Array]) -> int:
        lanes = self._lanes
        actions = lanes.actions.each(chosen[self._policy])
        steps = self.count - len(self._resting)
        first = 0
        while True:  # After a failure, the stepper goes on from the next environment.
            try:
                self._stepper.step(actions, first)
            except Exception as error:
                index = self._stepper.index
                self._recover(index, error)
                if not lanes.end[index]:  # Otherwise the step was whole, and the reset after it failed.
                    lanes.end[index] = LOST
                    steps -= 1
                first = index + 1
            else:
                if self._life_counter:
                    lives = np.array([env.unwrapped.ale.lives() for env in self._members])
                    self._life_counter.update(lives)
                self.has_worked = True
                return steps
