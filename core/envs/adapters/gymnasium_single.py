"""The adapter for plain Gymnasium environments."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from repertory.core.data.columns import Array
from repertory.core.data.policy_spaces import Spaces
from repertory.core.envs.atari import LifeCounter
from repertory.core.envs.interface import Envs, Lanes, Source
from repertory.native.steps.stepper import Stepper


class SingleEnvs(Envs):
    """Steps a group of Gymnasium environments, one lane each, in the native `Stepper`'s loop."""

    def __init__(self, source: Source, envs: list[Any], policy: str, spaces: Spaces, activity: Array) -> None:
        super().__init__(source, envs, len(envs), activity)
        self._policy = policy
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
            on_error=self._recover,
        )

    def _reset(self, member: int, seed: int | None) -> None:
        if seed is not None:
            self._members[member].action_space.seed(seed)
        self._stepper.reset(member, seed)
        self._lanes.acting[member] = True

    def rest(self, index: int) -> None:
        self._lanes.acting[index] = False

    def step(self, chosen: Mapping[str, Array]) -> int:
        steps = self._stepper.step(self._lanes.actions.each, chosen[self._policy])
        if self._life_counter:
            self._life_counter.update(np.array([env.unwrapped.ale.lives() for env in self._members]))
        self.has_worked = True
        return steps

    def bound_step(self, chosen: Mapping[str, Array]) -> Callable[[], int]:
        if self._life_counter or not self.has_worked:
            return super().bound_step(chosen)
        return functools.partial(self._stepper.step, self._lanes.actions.quick_each, chosen[self._policy])
