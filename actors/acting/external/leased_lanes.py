"""Lanes that clients lease for an episode, and that their calls are written into."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from repertory.actors.serving.calls import Call
from repertory.core.data.columns import Array
from repertory.core.data.policy_spaces import CENTRAL
from repertory.core.envs.adapters.team_views import TeamViews
from repertory.core.envs.agent_mapping import AgentMapping
from repertory.core.playing.opponents import NOBODY
from repertory.native import LOST, TRUNCATED

_UNLOGGED = 0  # any owner but `NOBODY`, whose lanes a `FragmentWriter` logs


@dataclass(eq=False)
class Lease:
    """One environment's lanes, while an episode has them.

    Attributes:
        env: The environment's index.
        logged: Whether the episode's last actions were logged, so that their steps are open.
        pending: For each agent that has acted and has not ended, its rewards since it acted.
    """

    env: int
    logged: bool = False
    pending: dict[str, float] = field(default_factory=dict)

    def earn(self, rewards: Mapping[str, float]) -> None:
        """Adds rewards to those for the agents' last actions."""
        for agent in self.pending.keys() & rewards.keys():
            self.pending[agent] += rewards[agent]


class LeasedLanes:
    """Writes clients' calls into lanes, as an environment's adapter writes its steps.

    A tick is `clear`, then `write` or `lose` for some of the leases, then `complete`.

    Attributes:
        lanes: Each policy's lanes.
        owners: For each policy's `FragmentWriter`, which of its lanes are not to be logged.
        cut: For each policy, the lanes whose logging broke off at this tick, though their agent goes on.
    """

    def __init__(self, agent_mapping: AgentMapping, count: int) -> None:
        self.lanes = agent_mapping.lanes(count)
        self.owners = {policy: np.full(lanes.count, NOBODY) for policy, lanes in self.lanes.items()}
        self.cut = {policy: np.zeros_like(lanes.acting) for policy, lanes in self.lanes.items()}
        self._present = {policy: np.zeros_like(lanes.acting) for policy, lanes in self.lanes.items()}
        self._agents = agent_mapping.agents
        self._places = {
            agent: (policy, place)
            for policy, agents in self._agents.items()
            for place, agent in enumerate(agents)
        }
        self._seeing_state = agent_mapping.with_critic("state")
        self._team_views = TeamViews(agent_mapping, self.lanes)
        self._none_restarted = np.zeros(count, np.bool_)
        self._free = list(reversed(range(count)))
        self._released: list[int] = []  # at this tick, and free from the next

    def lease(self) -> Lease:
        return Lease(self._free.pop())

    def row(self, lease: Lease, agent: str) -> tuple[str, int]:
        """Returns the policy that plays an agent, and the agent's lane in a lease."""
        policy, place = self._places[agent]
        return policy, lease.env * len(self._agents[policy]) + place

    def _rows(self, lease: Lease, policy: str) -> slice:
        agents = len(self._agents[policy])
        return slice(lease.env * agents, (lease.env + 1) * agents)

    def clear(self) -> None:
        """Begins a tick, at which no lane acts or ends yet."""
        for policy, lanes in self.lanes.items():
            lanes.acting[:] = False
            lanes.end[:] = 0
            self.cut[policy][:] = False
        self._free += self._released
        self._released.clear()

    def write(self, lease: Lease, call: Call, *, logged: bool) -> bool:
        """Writes a call to act or to end, `logged` or not. Returns whether that stores a step."""
        stored = lease.logged and logged
        if lease.logged and not logged:
            for agent in lease.pending:
                policy, row = self.row(lease, agent)
                self.lanes[policy].end[row] = LOST
                self.cut[policy][row] = agent not in call.ends
        for policy, owners in self.owners.items():
            owners[self._rows(lease, policy)] = NOBODY if logged else _UNLOGGED
        lease.logged = logged

        if (state := getattr(call.body, "state", None)) is not None:
            for policy in self._seeing_state:
                self.lanes[policy].observation[CENTRAL][self._rows(lease, policy)] = state
        ends = [self._end(lease, agent, call) for agent in call.ends if agent in lease.pending]
        for agent in call.acting:
            policy, row = self.row(lease, agent)
            lanes = self.lanes[policy]
            for name, value in call.seen[agent].items():
                lanes.observation[name][row] = value
            lanes.reward[row] = lease.pending.get(agent, 0)
            lanes.acting[row] = self._present[policy][row] = True
            lease.pending[agent] = 0
        if call.kind == "end":
            self._released.append(lease.env)
        return stored and (bool(call.acting) or any(end != LOST for end in ends))

    def _end(self, lease: Lease, agent: str, call: Call) -> int:
        """Writes an agent's last reward and observation, and returns the mark that its episode ends with."""
        policy, row = self.row(lease, agent)
        lanes = self.lanes[policy]
        seen = call.seen.get(agent, {})
        for name, column in lanes.observation.items():
            lanes.final[name][row] = seen.get(name, column[row])
        lanes.reward[row] = lease.pending.pop(agent)
        # What would have followed a truncated step is estimated from the observation that it led to.
        unknown = call.ends[agent] == TRUNCATED and not seen
        lanes.end[row] = LOST if unknown or lanes.end[row] == LOST else call.ends[agent]
        self._present[policy][row] = False
        return int(lanes.end[row])

    def lose(self, lease: Lease) -> None:
        """Truncates an abandoned episode at its last observation, and frees its lanes."""
        for policy, lanes in self.lanes.items():
            lanes.end[self._rows(lease, policy)] = LOST
            self._present[policy][self._rows(lease, policy)] = False
        self._released.append(lease.env)

    def complete(self) -> None:
        """Ends a tick."""
        self._team_views.write(self._present, self._none_restarted)

    def actions(self, lease: Lease, call: Call, chosen: Mapping[str, Array]) -> dict[str, Any]:
        """Returns the action of each agent that acts in a call, given each policy's for all its lanes."""
        actions = {}
        for agent in call.acting:
            policy, row = self.row(lease, agent)
            own = call.own_actions.get(agent)
            (actions[agent],) = self.lanes[policy].actions.each(
                chosen[policy][row : row + 1] if own is None else own[None]
            )
        return actions
