"""The adapter for the array interface, which serves many agents without building dicts.

Such an environment has `agent_names`, and one observation space and action space that all its agents share.
Its observations, actions and rewards are arrays whose first axis is the agent. docs/guide/agents.md
describes it in full.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from repertory.core.data import masks
from repertory.core.data.columns import Array
from repertory.core.data.policy_spaces import ACTING, CENTRAL
from repertory.core.envs.adapters.multi_agent_base import MultiAgentEnvs
from repertory.core.envs.agent_mapping import AgentMapping
from repertory.core.envs.batch_env import BatchEnv
from repertory.core.envs.interface import Source, calling
from repertory.native import TERMINATED, TRUNCATED
from repertory.native.steps.stepper import RESETTING, STEPPING, numbers_in


def has_arrays(env: Any) -> bool:
    """Whether an environment has the array interface."""
    return (
        hasattr(env, "agent_names") and not hasattr(env, "possible_agents") and not isinstance(env, BatchEnv)
    )


def joined_actions(chosen: Mapping[str, Array], positions: Mapping[str, Array], envs: int) -> Array:
    """Joins all the policies' chosen actions into one array of shape [environments, agents, ...]."""
    by_policy = {policy: rows.reshape(envs, -1, *rows.shape[1:]) for policy, rows in chosen.items()}
    action_shape = next(iter(by_policy.values())).shape[2:]
    agents = sum(map(len, positions.values()))
    joined = np.empty((envs, agents, *action_shape), np.result_type(*by_policy.values()))
    for policy, actions in by_policy.items():
        joined[:, positions[policy]] = actions
    return joined


class ArrayEnvs(MultiAgentEnvs):
    """Steps a group of environments that have the array interface."""

    def __init__(self, source: Source, envs: list[Any], agent_mapping: AgentMapping, activity: Array) -> None:
        super().__init__(source, envs, agent_mapping, activity)
        self._names = [str(name) for name in envs[0].agent_names]
        self._positions = agent_mapping.positions(self._names)

        # One environment's observations are checked into these columns, and then dealt out to the lanes.
        spaces = next(iter(agent_mapping.spaces.values()))  # All the agents have the same spaces.
        self._staging = {
            name: column
            for name, column in spaces.blank(len(self._names)).items()
            if name not in (CENTRAL, ACTING)
        }
        self._writers = spaces.writers(self._staging, batched=True)
        self._needs_mask = spaces.mask_in_info

        shape = len(envs), len(self._names)
        self._playing = np.zeros(shape, np.bool_)  # The agent has joined, and has not ended.
        self._took_part = np.zeros(shape, np.bool_)
        self._pending = np.zeros(shape)  # the agent's rewards since it last acted
        self._agent_returns = np.zeros(shape)

    def _begin(self, index: int, seed: int | None) -> None:
        with calling(self._activity, RESETTING, index):
            observations, info = self._members[index].reset(seed=seed)
        self._playing[index] = self._took_part[index] = False
        self._pending[index] = self._agent_returns[index] = 0
        acting = self._per_agent(info.get("acting", True))
        if not acting.any():
            raise ValueError("no agent is acting after reset()")
        self._write_lanes(index, observations, info, acting, end=np.zeros(len(acting), np.int8))

    def _per_agent(self, flags: Any) -> Array:
        """Returns a flag for each agent, given that or one flag for all."""
        return np.broadcast_to(np.asarray(flags, np.bool_), len(self._names))

    def _actions(self, chosen: Mapping[str, Array]) -> Array:
        return joined_actions(chosen, self._positions, self.count)

    def _advance(self, index: int, actions: Array) -> tuple[int, dict[str, float] | None]:
        layout = next(iter(self.lanes.values())).actions
        env_actions = layout.batched(actions[index])
        with calling(self._activity, STEPPING, index):
            observations, rewards, terminated, truncated, info = self._members[index].step(env_actions)

        playing = self._playing[index]
        if np.shape(rewards) not in ((), playing.shape) or not np.isfinite(np.float32(rewards)).all():
            raise ValueError(f"the rewards must be {len(self._names)} finite numbers")
        terminated = self._per_agent(terminated)
        rewards = np.where(playing, rewards, 0)
        self._agent_returns[index] += rewards
        self._pending[index] += rewards

        ended = terminated | self._per_agent(truncated)
        acting = self._per_agent(info.get("acting", playing)) & ~ended
        over = not acting.any()
        leaving = playing & (ended | over)  # The episode's end truncates all that have not terminated.
        end = np.where(terminated, TERMINATED, TRUNCATED) * leaving
        self._write_lanes(index, observations, info, acting, end)
        return 1, numbers_in(info) if over else None

    def _write_lanes(self, index: int, observations: Any, info: Any, acting: Array, end: Array) -> None:
        """Deals one environment's arrays out to the policies' lanes. `acting` and `end` are by agent."""
        if self._needs_mask:
            masks.require_given(info, acting, len(acting))
        for writer in self._writers:
            writer.write(observations, 0, info)
        playing = self._playing[index]
        pending = self._pending[index]
        step_complete = playing & (acting | (end != 0))
        playing[:] = (playing | acting) & (end == 0)
        self._took_part[index] |= acting
        for policy, positions in self._positions.items():
            lanes = self.lanes[policy]
            rows = self._rows(policy, index)
            lanes.acting[rows] = acting[positions]
            self._present[policy][rows] = playing[positions]
            # After a reset, `reward` and `end` must still hold how the episode before it ended.
            np.copyto(lanes.reward[rows], pending[positions], "same_kind", where=step_complete[positions])
            for name, column in self._staging.items():
                lanes.observation[name][rows] = column[positions]
            if end.any():
                lanes.end[rows] = end[positions]
                for name in self._staging:
                    lanes.final[name][rows] = lanes.observation[name][rows]
        pending[step_complete] = 0

    def _returns(self, index: int) -> tuple[Mapping[str, float], Mapping[str, float]]:
        totals = self._agent_returns[index].tolist()
        took_part = self._took_part[index].tolist()
        agents = zip(self._names, totals, took_part, strict=True)
        returns = {name: total for name, total, counts in agents if counts}
        return returns, returns  # Each agent is a seat.
