"""Shows a policy's lanes in each environment as the one lane of a team, whose steps are joint."""

from typing import Any

import numpy as np

from repertory.core.data.columns import Array, Columns
from repertory.core.data.policy_spaces import ACTING, CENTRAL
from repertory.core.envs.interface import Lanes
from repertory.native import TRUNCATED


class JointSteps:
    """Has the arrays that a `Recorder` reads, with a row for each environment.

    The team acts when any of its agents does, and its episode ends when the last of them ends. An agent's
    own columns are views of its lane, so they keep what it last saw while it does not act.

    Args:
        lanes: The agents' lanes.
        choice: What the policy records of each lane.
        acting: The lanes that act, and are to be logged.
        settings: The policy's `TeamSettings`.
    """

    def __init__(self, lanes: Lanes, choice: Columns, acting: Array, settings: Any) -> None:
        agents = lanes.spaces.team
        teams = lanes.count // agents

        def by_team(column: Array) -> Array:
            return column.reshape(teams, agents, *column.shape[1:])

        self._acting, self._reward, self._end = map(by_team, (acting, lanes.reward, lanes.end))
        self._averages = settings.team_reward == "mean"
        self._playing = np.zeros_like(self._acting)  # The agent has acted, and has not ended.
        self._acted = np.zeros_like(self._acting)  # in the team's open step
        # The rewards that have come since the team last acted, and their number.
        self._total, self._count = np.zeros((2, teams))

        self.observation = {name: by_team(column) for name, column in lanes.observation.items()}
        self.final = {name: by_team(column) for name, column in lanes.final.items()}
        self.choice = {name: by_team(column) for name, column in choice.items()}
        self.observation[ACTING] = self._acting
        self.final[ACTING] = np.zeros_like(self._acting)
        self._copies = []  # Every agent is shown the same state, so the first one's is kept.
        for shown in (self.observation, self.final) if CENTRAL in lanes.observation else ():
            first = shown[CENTRAL][:, 0]
            shown[CENTRAL] = first.copy()
            self._copies.append((shown[CENTRAL], first))
        self.reward = np.zeros(teams, np.float32)
        self.end = np.zeros(teams, np.int8)
        self.acting = np.zeros(teams, np.bool_)

    def update(self) -> None:
        """Brings the team's arrays up to date with the lanes, after a tick."""
        ended = self._playing & (self._end != 0)
        rewarded = ended | (self._playing & self._acting)
        self._total += self._reward.sum(1, where=rewarded)
        self._count += rewarded.sum(1)
        self._playing &= ~ended

        # Of the last agents' marks, a failure outranks a truncation, which outranks a termination.
        self.end[:] = (self._end * ended).max(1) * ~self._playing.any(1)
        self.final[ACTING][:] = self._acted & ended & (self._end == TRUNCATED)
        self._acting.any(1, out=self.acting)
        self.reward[:] = self._total / np.maximum(self._count, 1) if self._averages else self._total
        complete = self.acting | (self.end != 0)
        self._total[complete] = self._count[complete] = 0

        self._playing |= self._acting
        np.copyto(self._acted, self._acting, where=self.acting[:, None])
        for own, first in self._copies:
            own[:] = first
