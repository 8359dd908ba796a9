"""Hindsight experience replay (Andrychowicz et al., 2017), which gives steps the goals that they reached."""

from typing import Protocol

import numpy as np

from repertory.core.data.columns import Array, Columns, allocate
from repertory.core.replay.batches import Transitions
from repertory.core.replay.store import Store
from repertory.core.settings.replay import HindsightSettings
from repertory.native import STEP, TERMINATED

ACHIEVED = "observation['achieved_goal']"
DESIRED = "observation['desired_goal']"


class Goals(Protocol):
    """What an environment says of a row of achieved goals, given desired ones and the kept `info`."""

    def rewards(self, achieved: Array, desired: Array, info: Columns) -> Array:
        """Returns the reward of each row."""

    def terminations(self, achieved: Array, desired: Array, info: Columns) -> Array:
        """Returns whether each row's goals end its episode."""


class Hindsight:
    """Rewrites some of a batch's transitions as if their episodes had had other goals.

    The stored steps stay as they are. Every reward of an n-step return is computed again, and the return ends
    where the new goal would have ended the episode. An episode that ended on reaching its own goal goes on
    under the new one, so it is bootstrapped from. Any other termination stands.

    Args:
        reward_clip: The limit of a reward's size, if it has one.
    """

    def __init__(
        self,
        settings: HindsightSettings,
        wants: Transitions,
        goals: Goals,
        reward_clip: float | None,
        rng: np.random.Generator,
    ) -> None:
        self._settings = settings
        self._wants = wants
        self._goals = goals
        self._reward_clip = reward_clip or np.inf
        self._rng = rng

    def __call__(self, store: Store, rows: Array, out: Columns) -> None:
        """Relabels the transitions in `out`, which start at these rows of the store."""
        settings, n_step, gamma = self._settings, self._wants.window, self._wants.gamma
        places = np.flatnonzero(self._rng.random(len(rows)) * (settings.goals + 1) >= 1)
        if not len(places):
            return
        rows = rows[places]
        shares = np.ones(len(rows)) if settings.strategy == "final" else self._rng.random(len(rows))
        goal_rows = store.ring.among(rows, shares, settings.horizon, settings.strategy == "episode")
        goal = _gathered(store, ACHIEVED, goal_rows).astype(out[DESIRED].dtype)

        paths, marks = store.ring.around(rows, 0, n_step)
        total, discount, reached = np.zeros(len(rows)), np.ones(len(rows)), rows.copy()
        going = np.arange(len(rows))  # the transitions whose return has not ended
        for time in range(1, n_step + 1):
            reached[going] = after = paths[going, time]
            achieved = _gathered(store, ACHIEVED, after)
            info = {name: _gathered(store, name, after) for name in store.fields if name.startswith("info[")}
            reward = self._goals.rewards(achieved, goal[going], info)
            total[going] += discount[going] * reward.clip(-self._reward_clip, self._reward_clip)

            ends = self._goals.terminations(achieved, goal[going], info)
            if len(ended := np.flatnonzero(marks[going, time] == TERMINATED)):
                own_goal = _gathered(store, DESIRED, paths[going[ended], time - 1])
                its_info = {name: column[ended] for name, column in info.items()}
                ends[ended] |= ~self._goals.terminations(achieved[ended], own_goal, its_info)
            discount[going] *= gamma * ~ends
            going = going[~ends & (marks[going, time] == STEP)]
            if not len(going):
                break

        out["reward"][places], out["discount"][places] = total, discount
        for name, field in store.fields.items() if n_step > 1 else ():  # The return may have ended sooner.
            if field.role == "observation":
                out[f"next_{name}"][places] = _gathered(store, name, reached)
        out[DESIRED][places] = out[f"next_{DESIRED}"][places] = goal


def _gathered(store: Store, name: str, rows: Array) -> Array:
    values = allocate({name: store.fields[name]}, len(rows))[name]
    store.gather(name, rows, values)
    return values
