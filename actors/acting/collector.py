"""A collector steps environments as far as replay's grants allow, and writes what happened as fragments."""

import collections
import logging
from collections.abc import Iterable, Mapping

import numpy as np

from repertory.actors.acting.fragment_writer import FragmentWriter, GradientWriter
from repertory.actors.acting.opponent_pool import OpponentPool
from repertory.actors.acting.subprocess_envs import SubprocessEnvs
from repertory.actors.acting.tick_loop import Prepared, run_ticks
from repertory.actors.planning.planned_actor import PlannedActor
from repertory.actors.planning.shared_layout import InferenceSlot, Subscription
from repertory.actors.protocol.channel import Fragment, Grant, Infer, Outputs
from repertory.actors.runtime.actor import handles
from repertory.actors.runtime.messages import Address
from repertory.core.algorithms.context import Explorer
from repertory.core.backends.select import make_network
from repertory.core.data.columns import Array, Columns
from repertory.core.envs import calls
from repertory.core.envs.build import build
from repertory.core.envs.factory import EnvFactory
from repertory.core.envs.interface import EnvGroup
from repertory.core.playing.opponents import OpponentLanes, scripted_policies

log = logging.getLogger(__name__)


class Group:
    """Holds environments that step together, and the fragment that they are part way through.

    With two groups, one can step while the other waits for inference.
    """

    def __init__(self, channel: int, envs: EnvGroup) -> None:
        self.channel = channel
        self.envs = envs
        self.writers: list[FragmentWriter] = []  # [policy]
        self.fragment_slots: list[list[Columns]] = []  # [slot][policy]
        self.inference_slots: list[InferenceSlot] = []  # [policy], if inference runs in the learner
        self.opponent_lanes: OpponentLanes | None = None
        self.grants: collections.deque[Grant] = collections.deque()  # unanswered, the oldest first
        self.outdated = False  # its environments are of an earlier stage of the curriculum
        self.begun = False  # it has had a grant
        self.awaiting_outputs = False  # meanwhile, inference owns the inference slots
        # Of the fragment that is being collected:
        self.sequence = 0
        self.ticks = 0
        self.env_steps = 0

    @property
    def ticks_left(self) -> int:
        """The ticks that the oldest grant still allows, which are at least one."""
        return max(self.grants[0].ticks - self.ticks, 1)


class Collector(PlannedActor):
    """The actor that acts in the training environments, and sends their steps to replay.

    If `collector.inference` is `collector`, it runs the networks itself, in `work`. Otherwise it asks
    the inference actor for each tick's outputs, and takes the tick when they arrive.
    """

    watches: tuple[str, ...] = ("replay", "inference", "relay")
    activity = "acting"
    _groups: tuple[Group, ...] = ()  # set here, since `close` runs even if `prepare` fails
    _replay: Address | None = None  # on a host that only collects, the relay is both of these
    _inference: Address | None = None

    def prepare(self) -> None:
        plan = self.plan
        rng = self.seeds.child("explore").generator()
        self._explorer = Explorer(rng)
        self._infers_locally = plan.inference == "collector"
        self._algorithms = [policy.algorithm() for policy in plan.policies]
        self._env_settings = self.live.config.env  # that the environments have been told of
        self._follow_config()
        self._models = self._make_models() if self._infers_locally else []
        self._versions = [0] * len(self._models)  # of the weights in each
        self._scripts = scripted_policies(plan.config, plan.agent_mapping, rng)
        self._pool = OpponentPool(plan, self.shared, rng) if plan.config.league.opponents else None
        self.seed_globals()
        for index in range(plan.groups):
            self._add_group(index)
        self._groups_by_channel = {group.channel: group for group in self._groups}
        self._env_steps_sent = self.shared.sent()

    def _make_models(self) -> list[Subscription]:
        """Returns a network for each policy, which follows the weights that the learner publishes."""
        models = []
        for algorithm, policy in zip(self._algorithms, self.plan.policies, strict=True):
            network = make_network(algorithm.wiring.acting(), policy.acting)
            buffer = self.shared.buffer("weights", policy.name)
            models.append(Subscription(network, buffer, policy.acting_bytes))
        return models

    def _add_group(self, index: int) -> None:
        """Builds the group with this index, and resets its environments."""
        plan = self.plan
        group = Group(plan.channel(self.port.address.number, index), self._make_envs(index))
        self._groups += (group,)  # before the reset, so that the environments are closed if that fails
        group.envs.reset()
        if self._pool or self._scripts:
            group.opponent_lanes = OpponentLanes(group.envs.lanes, plan.agent_mapping)
        owners = group.opponent_lanes.owners if group.opponent_lanes and self._pool else {}
        group.writers = [
            self._make_writer(at, group, owners.get(policy.name)) for at, policy in enumerate(plan.policies)
        ]
        group.fragment_slots = self.shared.fragments(group.channel)
        if not self._infers_locally:
            group.inference_slots = self.shared.inference_slots(group.channel)

    def _make_envs(self, group_index: int) -> EnvGroup:
        plan = self.plan
        first = (self.port.address.number * plan.groups + group_index) * plan.envs
        factory = EnvFactory(self._env_settings, "collector", self.seeds, count=plan.envs, first=first)
        envs: EnvGroup
        if plan.config.collector.manager == "subprocess":
            envs = SubprocessEnvs(factory, plan, self.heartbeat)
        else:
            envs = build(factory, plan.agent_mapping, self.heartbeat.activity)
        envs.on_fault = self._on_env_fault
        return envs

    def _make_writer(self, policy_index: int, group: Group, owners: Array | None) -> FragmentWriter:
        policy = self.plan.policies[policy_index]
        algorithm = self._algorithms[policy_index]
        lanes = group.envs.lanes[policy.name]
        if policy.table.wants.writer:
            return GradientWriter(policy, algorithm, lanes, owners, self._models[policy_index].network)
        return FragmentWriter(policy, algorithm, lanes, owners)

    def _follow_changes(self) -> None:
        if self.live.refresh():
            self._follow_config()

    def _follow_config(self) -> None:
        """Passes the live config's settings to the algorithms, and its new calls and stage to the groups."""
        config = self.live.config
        for algorithm, policy in zip(self._algorithms, self.plan.policies, strict=True):
            algorithm.wiring.change_settings(config.entry(policy.name).settings)
        before, self._env_settings = self._env_settings, config.env
        for group in self._groups:
            group.outdated |= config.env.stage != before.stage
            group.envs.follow(
                config.env, [] if group.outdated else calls.added(before.calls, config.env.calls)
            )

    def _on_env_fault(self, cause: str) -> None:
        log.error("%s", cause)
        self.report_fault(cause)

    def close(self) -> None:
        for group in self._groups:
            group.envs.close()

    # Peers, and their grants.

    def joined(self, peer: Address) -> None:
        if peer.role == "relay" and self.plan.shard:
            return
        if peer.role in ("replay", "relay"):
            self._replay = peer
        if peer.role in ("inference", "relay") and not self._infers_locally:
            self._inference = peer
        for group in self._groups:
            self._request_inference(group)

    def left(self, peer: Address) -> None:
        if peer == self._replay:
            self._replay = None
            for group in self._groups:
                group.grants.clear()  # what was logged so far goes to its successor
        if peer == self._inference:
            self._inference = None
            for group in self._groups:
                group.awaiting_outputs = False  # inference keeps no state, so the request is simply repeated

    @property
    def waiting_on(self) -> str | None:
        if not any(group.grants for group in self._groups):
            return "replay for a grant"
        return None if self._infers_locally else "learner for inference"

    @handles(Grant)
    def _on_grant(self, sender: Address, grant: Grant) -> None:
        group = self._groups_by_channel[grant.channel % self.plan.channels]
        group.grants.append(grant)
        self._follow_changes()
        if not group.begun:
            self._begin(group)
        self._explorer = Explorer(
            self._explorer.rng, grant.env_steps, grant.collector, grant.collectors, grant.updates
        )
        self._request_inference(group)

    def _begin(self, group: Group) -> None:
        """Gives a group its first opponents, and logs its first observations.

        This waits for the first grant, since only then is a league's pool sure to have been published.
        """
        group.begun = True
        if group.opponent_lanes:
            self._assign_opponents(group, range(group.envs.count))
        for writer in group.writers:
            writer.record(0)

    def _assign_opponents(self, group: Group, envs: Iterable[int]) -> None:
        """Chooses who plays the episodes that these environments have just begun."""
        assert group.opponent_lanes
        for env in envs:
            if self._pool:
                first_side, second_side = self._pool.draw()
                group.opponent_lanes.assign(env, first_side, second_side)
            else:
                group.opponent_lanes.assign(env, self._scripts)

    # With inference in this collector.

    @property
    def runnable(self) -> bool:
        return self._infers_locally and bool(self._groups[0].grants)

    def work(self) -> None:
        (group,) = self._groups  # a second group is only for overlapping with the inference actor
        pairs = list(zip(self._models, group.writers, strict=True))
        self._follow_changes()
        for _ in self.port.turn():
            self._refresh_weights(group, within_fragment=group.ticks > 0)
            policies = [
                Prepared(writer, model.network, version, writer.prepare(self._explorer, group.ticks_left))
                for (model, writer), version in zip(pairs, self._versions, strict=True)
            ]
            if not (group.opponent_lanes or group.outdated) and self._run_ticks(group, policies):
                return
            if self._tick(group, [each.network(*each.call) for each in policies], self._versions):
                return

    def _refresh_weights(self, group: Group, *, within_fragment: bool) -> None:
        for index, (model, writer) in enumerate(zip(self._models, group.writers, strict=True)):
            # A gradient is of one set of weights, so those change only between its fragments.
            if not (within_fragment and isinstance(writer, GradientWriter)):
                self._versions[index] = model.refresh()

    def _run_ticks(self, group: Group, policies: list[Prepared]) -> bool:
        """Takes as many ticks as it can natively. Returns whether that took up the turn or the fragment."""
        most = min(group.ticks_left, self.port.turn_length)
        ticked = run_ticks(policies, group.envs, most, self.port.turn_seconds)
        self.port.charge("environments", ticked.env_seconds)
        group.ticks += ticked.ticks
        group.env_steps += ticked.env_steps
        self.has_worked |= ticked.ticks > 0
        full = any(writer.recorder.full for writer in group.writers)
        if not ticked.stuck and (group.ticks >= group.grants[0].ticks or full):
            self._send_fragment(group)
        return not ticked.stuck

    # With inference in the learner.

    def _request_inference(self, group: Group) -> None:
        """Hands the group's observations to inference, if it has a grant and is not already waiting."""
        if not self._inference or not group.grants or group.awaiting_outputs:
            return
        for writer, slot in zip(group.writers, group.inference_slots, strict=True):
            for name, column in writer.prepare(self._explorer, group.ticks_left)[1].items():
                np.copyto(slot.observation[name], column)
        group.awaiting_outputs = True
        last = len(group.grants) == 1 and group.ticks + 1 >= group.grants[0].ticks
        self.port.send(self._inference, Infer(group.channel, last))

    @handles(Outputs)
    def _on_outputs(self, sender: Address, message: Outputs) -> None:
        group = self._groups_by_channel[message.channel]
        group.awaiting_outputs = False
        if group.grants:
            self._follow_changes()
            self._tick(group, [slot.outputs for slot in group.inference_slots], message.versions)
            self._request_inference(group)

    # Stepping and sending.

    def _tick(self, group: Group, outputs: list[Columns], versions: list[int]) -> bool:
        """Acts once in every environment of the group. Returns whether that completed a fragment."""
        pairs = zip(group.writers, outputs, strict=True)
        actions = {writer.plan.name: writer.batch_policy.act(output) for writer, output in pairs}
        opponent_lanes = group.opponent_lanes
        if opponent_lanes:
            opponent_lanes.act(actions)
        self.port.charge("acting")

        if group.outdated:
            group.outdated = False
            group.envs.rebuild()
        else:
            group.env_steps += group.envs.step(actions)
        if opponent_lanes:
            opponent_lanes.stepped()
            if self._pool:  # without a league, scripts keep their lanes from one episode to the next
                self._assign_opponents(group, [env for env, _, _, _ in group.envs.finished])
                self._measure_episodes(group)
        self.port.charge("environments")

        self.has_worked = True
        group.ticks += 1
        complete = group.ticks >= group.grants[0].ticks
        for writer, version in zip(group.writers, versions, strict=True):
            complete |= writer.record(version)  # a full log ends the fragment early
        if complete:
            self._send_fragment(group)
        return complete

    def _send_fragment(self, group: Group) -> None:
        """Writes what the group has logged to the slot of its oldest grant, and hands the slot to replay."""
        grant = group.grants.popleft()
        rows = []  # [policy]
        agent_steps = 0
        for writer, out in zip(group.writers, group.fragment_slots[grant.slot], strict=True):
            written, steps = writer.flush(out, self._explorer.env_steps)
            rows.append(written)
            agent_steps += steps
        assert self._replay
        self._env_steps_sent[self.port.address.number] += group.env_steps
        fragment = Fragment(grant.channel, grant.slot, group.sequence, rows, group.env_steps, agent_steps)
        self.port.send(self._replay, fragment)
        group.sequence += 1
        group.ticks = 0
        group.env_steps = 0
        self._measure_episodes(group)

    def _measure_episodes(self, group: Group) -> None:
        if finished := group.envs.finished:
            for name, (mean, count) in finished.means().items():
                self.measure(f"collector/{name}", mean, count)
            finished.clear()

    def gauges(self) -> Mapping[str, float]:
        return {
            self.plan.metric("collector", writer.plan, name): value
            for group in self._groups
            for writer in group.writers
            for name, value in writer.metrics().items()
        }
