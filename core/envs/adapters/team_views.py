"""What the `team` critics see: every agent's latest observation, side by side."""

from collections.abc import Mapping

import numpy as np

from repertory.core.data.columns import Array
from repertory.core.data.policy_spaces import CENTRAL
from repertory.core.envs.agent_mapping import AgentMapping
from repertory.core.envs.interface import Lanes
from repertory.core.models.features import Features


class TeamViews:
    """Writes those views into the lanes. They have zeros for absent agents, and for the other team."""

    def __init__(self, agent_mapping: AgentMapping, lanes: Mapping[str, Lanes]) -> None:
        self._agent_mapping = agent_mapping
        self._lanes = lanes
        self._seeing = agent_mapping.with_critic("team")
        self._features = {policy: Features(agent_mapping.team_view(policy)) for policy in lanes}

    def write(self, present: Mapping[str, Array], restarted: Array) -> None:
        """Brings the views up to date after a tick.

        Args:
            present: For each policy, the lanes whose agent has acted, or is to act, and has not ended.
            restarted: The environments that were reset at this tick.
        """
        if not self._seeing:
            return
        current_parts = []  # for each policy, [environments, its agents * their features]
        final_parts = []
        feature_teams = []  # for each policy, the team that each of those features belongs to
        for policy, lanes in self._lanes.items():
            features = self._features[policy]
            current = features(lanes.observation) * present[policy][:, None]
            # After a reset, `current` is of a new episode, and has no place in the last view of the old one.
            same_episode = np.repeat(~restarted, lanes.count // len(restarted))[:, None]
            ended = lanes.end[:, None] != 0
            final = np.where(ended, features(lanes.final), current * same_episode)
            current_parts.append(current.reshape(len(restarted), -1))
            final_parts.append(final.reshape(len(restarted), -1))
            feature_teams.append(np.repeat(self._agent_mapping.team_of(policy), current.shape[1]))
        all_current = np.concatenate(current_parts, axis=1)[:, None]  # [environments, 1, all features]
        all_final = np.concatenate(final_parts, axis=1)[:, None]
        all_teams = np.concatenate(feature_teams)
        for policy in self._seeing:
            lanes = self._lanes[policy]
            visible = self._agent_mapping.team_of(policy)[:, None] == all_teams  # [agents, all features]
            lanes.observation[CENTRAL][:] = (all_current * visible).reshape(lanes.count, -1)
            lanes.final[CENTRAL][:] = (all_final * visible).reshape(lanes.count, -1)
