"""Steps environments as far as replay's grants allow, and writes what happened as fragments."""

import collections
import logging

import numpy as np

from actors.protocol import Fragment, Grant, Infer, Outputs
from actors.run.role import Role
from actors.run.shared import Subscription
from actors.runtime.actor import handles
from actors.runtime.messages import SUPERVISOR, Address, Fault
from core import columns
from core.algorithms.base import Algorithm, Explorer
from core.columns import Columns
from core.envs.build import EnvSource, build
from core.envs.lanes import Envs, Lanes
from core.models.backends import make_network
from native.recorder import Recorder

log = logging.getLogger(__name__)


class _Track:
    """One policy's lanes in one group, and the log of their steps."""

    def __init__(self, lanes: Lanes, algorithm: Algorithm, rows: int) -> None:
        self.lanes, self.algorithm = lanes, algorithm
        self.choice = columns.allocate(algorithm.choice, lanes.count)
        self.recorder = Recorder(
            lanes.observation, lanes.final, self.choice, lanes.reward, lanes.end, lanes.acting, rows
        )
        self.recorder.record(0)


class _Group:
    """Environments that step together. With two groups, one can step while the other waits for inference."""

    def __init__(self, index: int, seat: int, envs: Envs, tracks: list[_Track]) -> None:
        self.index, self.seat, self.envs, self.tracks = index, seat, envs, tracks
        self.actions = {name: track.choice["action"] for name, track in zip(envs.lanes, tracks, strict=True)}
        self.grants: collections.deque[Grant] = collections.deque()
        self.asked = False  # inference owns the seat
        self.ticks = self.env_steps = self.sequence = 0


class Collector(Role):
    watches = ("replay", "inference", "relay")
    activity = "acting"
    _groups: tuple[_Group, ...] = ()
    _replay: Address | None = None  # on an attached host, the relay is both of these
    _inference: Address | None = None

    def prepare(self) -> None:
        plan, number = self.plan, self.port.address.number
        self._explorer = Explorer(self.seeds.child("explore").generator())
        self._local = plan.inference == "collector"
        algorithms = [policy.algorithm() for policy in plan.policies]
        self._models = [
            Subscription(
                make_network(algorithm.model, policy.acting), self.shared.board("weights", policy.name)
            )
            for algorithm, policy in zip(algorithms, plan.policies, strict=True)
            if self._local
        ]
        self.seed_globals()
        for index in range(plan.groups):
            first = (number * plan.groups + index) * plan.envs
            source = EnvSource(plan.config.env, "collector", self.seeds, plan.envs, first)
            envs = build(source, plan.agents, plan.spaces, self.pulse.activity)
            envs.on_fault = self._fault
            envs.reset()
            tracks = [
                _Track(envs.lanes[policy.name], algorithm, policy.fragment_rows)
                for algorithm, policy in zip(algorithms, plan.policies, strict=True)
            ]
            self._groups += (_Group(index, plan.seat(number, index), envs, tracks),)
        self._seats = {} if self._local else {g.seat: (g, self.shared.seats(g.seat)) for g in self._groups}
        self._slots = [self.shared.fragments(group.seat) for group in self._groups]

    def close(self) -> None:
        for group in self._groups:
            group.envs.close()

    def _fault(self, cause: str) -> None:
        log.error("%s", cause)
        self.port.send(SUPERVISOR, Fault(cause))

    def joined(self, peer: Address) -> None:
        if peer.role != "inference":
            self._replay = peer
        if peer.role != "replay" and not self._local:
            self._inference = peer
        for group in self._groups:
            self._ask(group)

    def left(self, peer: Address) -> None:
        if peer == self._replay:
            self._replay = None
            for group in self._groups:
                group.grants.clear()  # what was logged so far goes to its successor
        if peer == self._inference:
            self._inference = None
            for group in self._groups:
                group.asked = False  # inference keeps no state, so the request is simply repeated

    @property
    def waiting_on(self) -> str | None:
        if not any(group.grants for group in self._groups):
            return "replay for a grant"
        return None if self._local else "learner for inference"

    @handles(Grant)
    def _on_grant(self, sender: Address, grant: Grant) -> None:
        group = self._groups[grant.group]
        group.grants.append(grant)
        explorer = self._explorer
        explorer.env_steps, explorer.collector, explorer.collectors = (
            grant.env_steps,
            grant.collector,
            grant.collectors,
        )
        self._ask(group)

    @property
    def runnable(self) -> bool:
        return self._local and bool(self._groups[0].grants)

    def work(self) -> None:
        (group,) = self._groups
        pairs = list(zip(self._models, group.tracks, strict=True))
        for _ in self.port.turn():
            versions = [model.refresh() for model in self._models]
            if self._tick(
                group, [model.network(track.lanes.observation) for model, track in pairs], versions
            ):
                return

    def _ask(self, group: _Group) -> None:
        inference = self._inference
        if inference and group.grants and not group.asked:
            for track, seat in zip(group.tracks, self._seats[group.seat][1], strict=True):
                for name, column in track.lanes.observation.items():
                    np.copyto(seat.observation[name], column)
            group.asked = True
            last = len(group.grants) == 1 and group.ticks + 1 >= group.grants[0].ticks
            self.port.send(inference, Infer(group.seat, last))

    @handles(Outputs)
    def _on_outputs(self, sender: Address, message: Outputs) -> None:
        group, seats = self._seats[message.seat]
        group.asked = False
        if group.grants:
            self._tick(group, [seat.outputs for seat in seats], message.versions)
            self._ask(group)

    def _tick(self, group: _Group, outputs: list[Columns], versions: list[int]) -> bool:
        """Acts once in every environment of the group. Returns whether that completed a fragment."""
        for track, output in zip(group.tracks, outputs, strict=True):
            track.algorithm.explore(output, track.choice, self._explorer)
        self.port.charge("acting")
        group.env_steps += group.envs.step(group.actions)
        self.port.charge("environments")
        self.proven = True
        group.ticks += 1
        complete = group.ticks >= group.grants[0].ticks
        for track, version in zip(group.tracks, versions, strict=True):
            track.recorder.record(version)
            complete |= track.recorder.full
        if complete:
            self._send(group, group.grants.popleft().slot)
        return complete

    def _send(self, group: _Group, slot: int) -> None:
        out = self._slots[group.index][slot]
        agent_steps = sum(track.recorder.steps for track in group.tracks)
        rows = [track.recorder.flush(to) for track, to in zip(group.tracks, out, strict=True)]
        assert self._replay
        self.port.send(
            self._replay, Fragment(group.index, slot, group.sequence, rows, group.env_steps, agent_steps)
        )
        group.sequence += 1
        group.ticks = group.env_steps = 0
        if episodes := group.envs.finished:
            _, returns, lengths = zip(*episodes, strict=True)
            self.measure("collector/return", sum(returns) / len(episodes), len(episodes))
            self.measure("collector/length", sum(lengths) / len(episodes), len(episodes))
            episodes.clear()
