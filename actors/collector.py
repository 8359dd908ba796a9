"""Steps environments as far as replay's grants allow, and writes what happened as fragments."""

import collections
import logging
from collections.abc import Iterable, Mapping

import numpy as np

from actors.protocol import Fragment, Grant, Infer, Outputs
from actors.run.pool import Pool
from actors.run.role import Role
from actors.run.shared import Subscription
from actors.run.simulators import Simulators
from actors.run.track import GradientTrack, Track
from actors.runtime.actor import handles
from actors.runtime.messages import Address
from core.algorithms.base import Explorer
from core.columns import Columns
from core.envs.build import build
from core.envs.lanes import Stepped
from core.envs.source import EnvSource
from core.models.backends import make_network
from core.replay.batches import Gradients
from core.seating import Seating, scripted

log = logging.getLogger(__name__)


class _Group:
    """Environments that step together. With two groups, one can step while the other waits for inference."""

    def __init__(self, index: int, seat: int, envs: Stepped) -> None:
        self.index, self.seat, self.envs = index, seat, envs
        self.tracks: list[Track] = []
        self.grants: collections.deque[Grant] = collections.deque()
        self.seating: Seating | None = None
        self.begun = False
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
        self._algorithms = [policy.algorithm() for policy in plan.policies]
        self._models = [
            Subscription(
                make_network(algorithm.model, policy.acting), self.shared.board("weights", policy.name)
            )
            for algorithm, policy in zip(self._algorithms, plan.policies, strict=True)
            if self._local
        ]
        self._versions = [0] * len(self._models)
        self._scripts = scripted(plan.config, plan.lineup, self._explorer.rng)
        self._pool = Pool(plan, self.shared, self._explorer.rng) if plan.config.league.opponents else None
        self.seed_globals()
        for index in range(plan.groups):
            first = (number * plan.groups + index) * plan.envs
            source = EnvSource(plan.config.env, "collector", self.seeds, plan.envs, first)
            if plan.config.collector.manager == "subprocess":
                envs: Stepped = Simulators(source, plan, self.pulse)
            else:
                envs = build(source, plan.lineup, self.pulse.activity)
            envs.on_fault = self._fault
            self._groups += (group := _Group(index, plan.seat(number, index), envs),)
            envs.reset()
            if self._pool or self._scripts:
                group.seating = Seating(envs.lanes, plan.lineup)
            group.tracks = [self._track(place, group) for place in range(len(plan.policies))]
        self._seats = {} if self._local else {g.seat: (g, self.shared.seats(g.seat)) for g in self._groups}
        self._slots = [self.shared.fragments(group.seat) for group in self._groups]
        self._sent = self.shared.sent()

    def _track(self, index: int, group: _Group) -> Track:
        policy, algorithm = self.plan.policies[index], self._algorithms[index]
        lanes = group.envs.lanes[policy.name]
        owners = group.seating.owners[policy.name] if group.seating and self._pool else None
        if isinstance(policy.table.wants, Gradients):
            return GradientTrack(policy, algorithm, lanes, owners, self._models[index].network)
        return Track(policy, algorithm, lanes, owners)

    def _seat(self, group: _Group, envs: Iterable[int]) -> None:
        """For the episodes that these environments have just begun."""
        assert group.seating
        for env in envs:
            group.seating.seat(env, *self._pool.draw() if self._pool else [self._scripts])

    def _begin(self, group: _Group) -> None:
        """At the first grant, since only then is a league's pool sure to have been published."""
        group.begun = True
        if group.seating:
            self._seat(group, range(group.envs.count))
        for track in group.tracks:
            track.record(0)

    def close(self) -> None:
        for group in self._groups:
            group.envs.close()

    def _fault(self, cause: str) -> None:
        log.error("%s", cause)
        self.report_fault(cause)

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
        if not group.begun:
            self._begin(group)
        self._explorer = Explorer(
            self._explorer.rng, grant.env_steps, grant.collector, grant.collectors, grant.updates
        )
        self._ask(group)

    @property
    def runnable(self) -> bool:
        return self._local and bool(self._groups[0].grants)

    def work(self) -> None:
        (group,) = self._groups
        pairs = list(zip(self._models, group.tracks, strict=True))
        for _ in self.port.turn():
            for index, (model, track) in enumerate(pairs):
                # A gradient is of one set of weights.
                if not (group.ticks and isinstance(track, GradientTrack)):
                    self._versions[index] = model.refresh()
            outputs = [model.network(track.pilot.inputs) for model, track in pairs]
            if self._tick(group, outputs, self._versions):
                return

    def _ask(self, group: _Group) -> None:
        inference = self._inference
        if inference and group.grants and not group.asked:
            for track, seat in zip(group.tracks, self._seats[group.seat][1], strict=True):
                for name, column in track.pilot.inputs.items():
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
        pairs = zip(group.tracks, outputs, strict=True)
        actions = {track.plan.name: track.act(output, self._explorer) for track, output in pairs}
        if seating := group.seating:
            seating.act(actions)
        self.port.charge("acting")
        ended_before = len(group.envs.finished)
        group.env_steps += group.envs.step(actions)
        if seating:
            seating.stepped()
            self._seat(group, [episode[0] for episode in group.envs.finished[ended_before:] if self._pool])
        self.port.charge("environments")
        self.proven = True
        group.ticks += 1
        complete = group.ticks >= group.grants[0].ticks
        for track, version in zip(group.tracks, versions, strict=True):
            complete |= track.record(version)
        if complete:
            self._send(group, group.grants.popleft().slot)
        return complete

    def gauges(self) -> Mapping[str, float]:
        return {
            self.plan.metric("collector", track.plan, name): value
            for group in self._groups
            for track in group.tracks
            for name, value in track.metrics().items()
        }

    def _send(self, group: _Group, slot: int) -> None:
        pairs = zip(group.tracks, self._slots[group.index][slot], strict=True)
        flushed = [track.flush(out, self._explorer.env_steps) for track, out in pairs]
        rows, agent_steps = [rows for rows, _ in flushed], sum(steps for _, steps in flushed)
        assert self._replay
        self._sent[self.port.address.number] += group.env_steps
        self.port.send(
            self._replay, Fragment(group.index, slot, group.sequence, rows, group.env_steps, agent_steps)
        )
        group.sequence += 1
        group.ticks = group.env_steps = 0
        if episodes := group.envs.finished:
            _, returns, lengths, others = zip(*episodes, strict=True)
            self.measure("collector/return", sum(returns) / len(episodes), len(episodes))
            self.measure("collector/length", sum(lengths) / len(episodes), len(episodes))
            for measures in filter(None, others):
                for name, value in measures.items():
                    self.measure(f"collector/{name}", value)
            episodes.clear()
