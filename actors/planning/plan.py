"""The plan: a config with every `auto` decided and every size known, which is all that an actor needs."""

import functools
import logging
import pickle
import socket
import time
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from repertory.actors.planning.replay_checks import DataSize
from repertory.actors.run_directory.claim import Claim
from repertory.actors.runtime.messages import Address
from repertory.actors.runtime.unit_runner import Unit
from repertory.core import user_code
from repertory.core.algorithms import lookup
from repertory.core.algorithms.base import Algorithm
from repertory.core.backends.interface import Backend, Programs
from repertory.core.data import fragments
from repertory.core.data.action_layout import ActionLayout
from repertory.core.data.columns import Fields, Limits
from repertory.core.data.policy_spaces import Spaces
from repertory.core.envs.agent_mapping import AgentMapping
from repertory.core.replay.interface import BatchSpec
from repertory.core.replay.spec import TableSpec
from repertory.core.seeds import Seeds
from repertory.core.settings.config import Config
from repertory.core.settings.endpoint import Endpoint
from repertory.core.settings.policy import PolicySettings


@dataclass(frozen=True)
class PolicyPlan:
    """What has been decided for one policy that has a network.

    Attributes:
        agents: The agents that the policy plays.
        frozen: Whether it only acts, and is never trained.
        lanes: How many lanes it has in one group of environments.
        stored_lanes: How many lanes its fragments have. With joint steps, each is a whole team.
        weights: The shapes of its network's weights.
        acting_bytes: The parts of those that acting can read, which are all that collectors are given.
        inputs: What its network takes to explore, for each lane.
        outputs: What its network then gives, for each lane.
        logged: What a collector records in each row.
        log_rows: The most rows that a collector records for one fragment.
        held: How many steps of an unfinished episode a collector may keep back.
        table: Its table in replay, and the batches that the learner takes from it.
        stacked: The columns that are stacks of frames.
        training: The backend of its updates.
        serving: The backend of its inference in the learner.
        acting: The backend of its inference in a collector or the evaluator.
        why_torch: Why its updates need PyTorch, or None if the native kernels make them.
        why_acting_torch: Why its acting on a CPU does, or None.
        programs: What the probe's tracing found.
        acts_whole: Whether a collector's network runs the whole of a built-in `act`, as `Algorithm.way`
            explains.
    """

    name: str
    settings: PolicySettings
    agents: tuple[str, ...]
    frozen: bool
    spaces: Spaces
    lanes: int
    stored_lanes: int
    weights: Fields
    acting_bytes: tuple[slice, ...]
    inputs: Fields
    outputs: Fields
    logged: Fields
    log_rows: int
    held: int
    reward_clip: float | None
    table: TableSpec
    stacked: tuple[str, ...]
    training: Backend
    serving: Backend
    acting: Backend
    why_torch: str | None
    why_acting_torch: str | None
    programs: Programs
    acts_whole: bool

    def algorithm(self) -> Algorithm:
        """Makes a new instance of the policy's algorithm, with settings of its own that it may change."""
        algorithm = lookup.find(self.settings.algorithm)(self.settings.model_copy(), self.spaces)
        algorithm.wiring.adopt(self.programs)
        return algorithm

    @property
    def fragment(self) -> Fields:
        """The fields of a fragment that is sent to replay."""
        return fragments.fragment_fields(self.table.step, self.stacked)

    @property
    def fragment_rows(self) -> int:
        """How many rows a fragment slot holds. A gradient is sent as one step and its closing row."""
        return 2 if self.table.wants.writer else self.log_rows

    @functools.cached_property
    def limits(self) -> Limits:
        """The range of valid values, by column, against which what hosts send is checked."""
        leaves = self.spaces.observation.leaves()
        observations = {name: leaf.bounds for name, _, leaf in leaves if leaf.categorical}
        return observations | ActionLayout(self.spaces.action).limits

    @property
    def batch(self) -> Fields:
        """The fields of a batch that is sent to the learner."""
        return self.table.wants.fields(self.table.step)

    @property
    def batch_rows(self) -> int:
        """How many rows a batch slot holds."""
        return self.table.wants.rows(self.table.batches)


@dataclass(frozen=True)
class Plan:
    """What has been decided for one launch. Every process of the run gets a copy.

    Attributes:
        policies: The policies that have a network, which leaves out the scripted ones.
        collectors: How many collectors run on this machine.
        groups: How many groups of environments each collector has.
        envs: How many environments each group has.
        fragment: How many ticks make a fragment.
        inference: Where the networks that choose actions run.
        cores: How many cores the run may use.
        max_attached: For how many attached collectors channels are kept.
        source: A digest of the environment's code, by which a host can tell that its own differs.
        better_vector: A value of `env.vector` that would step the environments faster, if there is one.
        data: The size of the data set, if this machine reads one.
        notes: Remarks that are printed with the plan.
        warnings: Remarks that even a quiet run shows.
        run_dir: The run directory as it was at the launch. It can be moved, so write to `current_run_dir()`.
        claim: The launcher's hold on the run directory.
        controlled: Whether the run trains only as far as `repertory.Run` asks.
        resumed: Whether the run continues from a checkpoint.
        env_steps_before: The env steps of that checkpoint.
        profiled: Whether the run is made with `--profile`.
        started: The monotonic time of the launch, less the seconds that earlier launches ran.
        registered: The Gymnasium specs that the caller has registered, pickled.
        listen: The address at which the head listens for hosts.
        url: Where the clients of an external run reach it.
        listener: The descriptor of the launcher's socket at either, which each gateway or external collector
            is given.
        key_file: The key that the head and its hosts share.
        launch: An identifier that tells this launch from any other.
        attached: Whether this is an attached host's part of the run.
        shard: Whether that host has tables and learners of its own.
        stream: What sets that host's seeds apart from those of other hosts.
    """

    config: Config
    policies: tuple[PolicyPlan, ...]
    agent_mapping: AgentMapping
    collectors: int
    groups: int
    envs: int
    fragment: int
    inference: Literal["learner", "collector"]
    cores: int
    max_attached: int = 0
    source: str | None = None
    better_vector: str | None = None
    data: DataSize | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    # The session fills these in, as it starts the run.
    run_dir: Path = Path()
    claim: Claim | None = None
    controlled: bool = False
    resumed: bool = False
    env_steps_before: int = 0
    profiled: bool = False
    started: float = field(default_factory=time.monotonic)
    registered: Mapping[str, bytes] = field(default_factory=dict)
    # These matter only to a run that hosts or clients can reach.
    listen: Endpoint | None = None
    url: str | None = None
    listener: int | None = None
    key_file: Path = Path()
    launch: str = field(default_factory=lambda: uuid.uuid4().hex)
    attached: bool = False
    shard: bool = False
    stream: tuple[int, ...] = ()

    def current_run_dir(self) -> Path:
        """Returns where the run directory is now. Raises `OSError` if it has gone."""
        return self.claim.find() if self.claim else self.run_dir

    @property
    def public_address(self) -> str | None:
        """Where the head listens, as another host would give it."""
        if not self.listen:
            return None
        if self.listen.is_wildcard:
            return str(self.listen._replace(host=socket.gethostname()))
        return str(self.listen)

    def seconds(self) -> float:
        """Returns how long the run has been running, over all its launches."""
        return time.monotonic() - self.started

    def channel(self, collector: int, group: int) -> int:
        """Returns the number of the channel of one collector's group.

        The groups that step at one time get neighbouring numbers.
        """
        return group * (self.collectors + self.max_attached) + collector

    def tickets(self, collector: Address) -> list[int]:
        """Returns the tickets for the channels of one incarnation of a collector, by group."""
        channels = (self.channel(collector.number, group) for group in range(self.groups))
        return [channel + collector.incarnation * self.channels for channel in channels]

    def collector_at(self, channel: int) -> int:
        """Returns the number of the collector that a channel belongs to."""
        return channel % (self.collectors + self.max_attached)

    @property
    def channels(self) -> int:
        """How many channels there are, counting those that are kept for attached collectors."""
        return self.groups * (self.collectors + self.max_attached)

    @property
    def scorer(self) -> str:
        """The name of the actor that scores the learner's candidates."""
        return "collector-0" if self.config.env.external else "evaluator"

    @property
    def trains(self) -> bool:
        """Whether this machine has replay and a learner."""
        return self.shard or not self.attached

    @property
    def in_turns(self) -> bool:
        """Whether collecting stops while the learner trains."""
        return in_turns(policy.table.wants for policy in self.policies)

    def metric(self, role: str, policy: PolicyPlan, name: str) -> str:
        """Returns a metric's full name, which has the policy in it if the config lists `policies`."""
        return f"{role}/{policy.name}/{name}" if self.config.policies else f"{role}/{name}"

    @property
    def seeds(self) -> Seeds:
        """The root of this machine's random seeds."""
        return Seeds(self.config.seed, self.stream)

    @property
    def units(self) -> list[Unit]:
        """The units of actors that this machine's supervisor runs.

        They stop in falling order of stage. The learner stops after the collectors and replay, so that its
        final checkpoint has the final counts.
        """
        collectors = [Unit((f"collector-{i}",), stage=2, stop_seconds=3) for i in range(self.collectors)]
        relay = Unit(("relay",), stage=1, stop_seconds=3)
        if not self.trains:
            return [relay, *collectors]

        # The replicas outlast the first learner, which could not otherwise finish an update with them.
        units = [
            Unit((f"learner-{rank}",), stage=-1, stop_seconds=3, restart_group="learners")
            for rank in range(1, self.config.learner.count)
        ]
        learner = ("learner", "inference") if self.inference == "learner" else ("learner",)
        if self.shard:
            units.append(Unit(learner, stage=0, stop_seconds=3, restart_group="learners"))
            return [*units, Unit(("replay",), stage=1, stop_seconds=3), relay, *collectors]
        waiting = (
            self.config.cluster.timeout if self.config.learner.hosts > 1 else 0
        )  # for a shard that hangs
        units.append(Unit(learner, stage=0, stop_seconds=20 + waiting, restart_group="learners"))
        units.append(Unit(("replay",), stage=1, stop_seconds=300 if self.config.checkpoint.replay else 3))
        units += collectors
        if self.max_attached:
            units.append(Unit(("gateway",), stage=2, stop_seconds=3))
        if self.config.evaluator.episodes and not self.config.env.external:
            units.append(Unit(("evaluator",), stage=2, stop_seconds=3))
        return units

    def prepare_process(self) -> None:
        """Readies this process to run actors: makes the user's code findable, and sets the log level."""
        prepare_process(self.config, self.registered)
        if self.config.cluster.mode != "serial":  # In serial mode the process is the caller's.
            logging.getLogger().setLevel(self.config.metrics.log_level.upper())


def in_turns(wants: Iterable[BatchSpec]) -> bool:
    """Says whether collecting stops while the learner trains, given the batches that each policy wants."""
    return any(spec.most_lag == 0 for spec in wants)


def prepare_process(config: Config, registered: Mapping[str, bytes]) -> None:
    """Makes the user's modules and registered environments findable in this process."""
    user_code.extend_path(config.import_paths)
    for module in config.env.imports:
        user_code.import_module(module, "env.imports")
    if registered:
        import gymnasium

        for name in registered.keys() - gymnasium.registry.keys():
            gymnasium.registry[name] = pickle.loads(registered[name])
