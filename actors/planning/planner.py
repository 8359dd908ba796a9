"""Makes a plan from a config: decides every `auto`, and refuses a run that could not work or fit."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from repertory.actors.planning import cluster_checks
from repertory.actors.planning.backend_choice import BackendChooser
from repertory.actors.planning.plan import Plan, PolicyPlan, in_turns
from repertory.actors.planning.probe import ProbeResult
from repertory.actors.planning.resource_needs import MemoryEstimate
from repertory.actors.planning.unused_settings import unmet_budgets, unused_settings
from repertory.actors.runtime.system.resource_limits import Machine
from repertory.core.algorithms import lookup
from repertory.core.algorithms.base import Algorithm
from repertory.core.data import fragments
from repertory.core.errors import ConfigError
from repertory.core.models.weights import byte_spans
from repertory.core.replay.batches import Transitions
from repertory.core.replay.spec import TableSpec, mixed_spec, recorded_spec, table_spec
from repertory.core.settings.config import Config
from repertory.core.settings.replay import ReplaySettings

_MAX_AUTO_COLLECTORS = 32  # Beyond this, one replay and one learner are the limit.
_MAX_TABLE_ROWS = 2**31 - 1  # A table links its rows by int32.

# For `collector.envs: auto`.
_ENVS_WITH_CPU = 8
_ENVS_WITH_GPU = 16
_EXTERNAL_ENVS = 64

# For `collector.fragment: auto`.
_REPLAY_TICKS = 32
_GRADIENT_TICKS = 16
_EXTERNAL_STEPS = 256  # Few of an external run's lanes act at a tick, so its fragments go by steps.
_MAX_ROUND_TICKS = 128
_IN_PLACE_STEPS = 4096  # for a `BatchEnv`, in which fewer steps can cost less than their messages

# For `cluster.max_attached: auto`, which keeps as many channels as fit in `_ATTACHED_BYTES`.
_ATTACHED_BYTES = 1 << 30
_LEAST_ATTACHED = 16
_MOST_ATTACHED = 1024


def make_plan(config: Config, probed: ProbeResult, machine: Machine) -> Plan:
    """Plans a run on `machine`, with fewer collectors or environments if it would not otherwise fit.

    Raises:
        ConfigError: The settings contradict each other, or the run needs more than the machine has.
    """
    _check_evaluator(config)
    cluster_checks.check_cluster(config)
    cluster_checks.check_shards(config)
    config = config.at_revisions(probed.revisions)
    planner = _Planner(config, probed, machine)
    plan = _largest_that_fits(planner, config, machine.memory)
    if max(policy.table.rows for policy in plan.policies) > _MAX_TABLE_ROWS:
        raise ConfigError("a replay table can have at most 2**31 - 1 rows", "replay.capacity")
    cluster_checks.check_gpu_interface(plan)
    return _with_warnings(plan, probed, planner.algorithms)


def plan_as_given(config: Config, probed: ProbeResult, machine: Machine, collectors: int | None) -> Plan:
    """Plans an attached host's part in a run, with the sizes that its head has decided.

    It has so many collectors. By default it has as many as the head, so that shards hold alike, or if the
    head has none, one for each core that a learner leaves.
    """
    planner = _Planner(config, probed, machine)
    return planner.plan(
        planner.collectors(), planner.envs(), collectors or planner.collectors() or planner.free_cores()
    )


def _check_evaluator(config: Config) -> None:
    if config.evaluator.episodes and not (config.env.given or config.env.external):
        message = "evaluator.episodes needs an environment to score in; give env.id or env.factory"
        raise ConfigError(message, "evaluator.episodes")
    if config.evaluator.episodes:
        return
    if config.stop.mean_return is not None:
        message = "stop.mean_return needs the evaluator, but evaluator.episodes is 0"
        raise ConfigError(message, "stop.mean_return")
    if config.league.opponents:
        raise ConfigError("a league needs the evaluator, but evaluator.episodes is 0", "league.opponents")


def _largest_that_fits(planner: "_Planner", config: Config, memory: int) -> Plan:
    """Lowers the number of collectors, then of environments, as far as they are `auto`, until a plan fits."""
    collectors = planner.collectors()
    envs = planner.envs()
    while True:
        plan = planner.plan(collectors, envs)
        estimate = MemoryEstimate.of(plan)
        if estimate.total <= memory:
            return plan
        if config.collector.count == "auto" and collectors > 1:
            collectors -= 1
        elif config.collector.count == config.collector.envs == "auto" and envs > 1:
            envs //= 2
        else:
            raise estimate.refusal(memory)


def _with_warnings(plan: Plan, probed: ProbeResult, algorithms: Mapping[str, Algorithm]) -> Plan:
    """Adds a warning to the plan for each concern about it, or refuses it for a fatal one.

    What would refuse a new run only warns on a resume, since whatever was launched can be resumed.
    """
    concerns = [*probed.concerns, *unused_settings(plan, probed.env, algorithms), *unmet_budgets(plan)]
    for concern in concerns:
        if concern.fatal and not probed.resuming:
            raise ConfigError(str(concern), concern.key)
    return dataclasses.replace(plan, warnings=tuple(map(str, concerns)))


class _Sizes(NamedTuple):
    """The numbers from which the size of every buffer follows. They mean what they do in `Plan`."""

    collectors: int
    groups: int
    envs: int
    fragment: int
    max_attached: int = 0


class _Planner:
    """Makes the plan of one config on one machine, for any number of collectors and environments.

    Attributes:
        algorithms: The algorithm of each policy that has a network, by the policy's name.
    """

    def __init__(self, config: Config, probed: ProbeResult, machine: Machine) -> None:
        self._config = config
        self._probed = probed
        self._cores = machine.cores
        self._memory = machine.memory
        self._agents = probed.agent_mapping.agents
        self.algorithms: dict[str, Algorithm] = {}
        for name in probed.weights:
            settings = config.entry(name).settings
            algorithm_class = lookup.find(settings.algorithm)
            self.algorithms[name] = algorithm_class(settings, probed.agent_mapping.spaces[name])

        wanted = {
            name: algorithm.wants
            for name, algorithm in self.algorithms.items()
            if not config.entry(name).frozen
        }
        if not wanted:
            raise ConfigError("every policy is frozen or scripted, so there is nothing to train", "policies")
        self._rounds = {name: spec for name, spec in wanted.items() if spec.most_lag is not None}
        self._in_turns = in_turns(self._rounds.values())
        self._collectors_compute_gradients = any(spec.writer for spec in wanted.values())
        self._check_compatibility()
        self._backends = BackendChooser(
            config, probed, self.algorithms, cores=machine.cores, in_turns=self._in_turns
        )

    def collectors(self) -> int:
        """Returns `collector.count`, which for `auto` is one for each core that nothing else needs."""
        if self._config.data.offline:
            return 0
        if self._config.env.external:
            return 1
        if self._config.collector.count != "auto":
            return self._config.collector.count
        return self.free_cores()

    def free_cores(self) -> int:
        """Returns for how many collectors there are cores beside the learner."""
        light = all(map(self._backends.is_light, self.algorithms))
        if self._in_turns:  # The learner and the collectors never work at once, so they share every core.
            learner_cores = 0
        elif light or self._backends.on_gpu:
            learner_cores = 1
        else:
            learner_cores = self._cores // 2
        other_cores = self._cores // 8
        free_cores = self._cores - learner_cores - other_cores
        return min(max(free_cores, 1), _MAX_AUTO_COLLECTORS)

    def envs(self) -> int:
        """Returns `collector.envs`, the number of environments in each collector, with `auto` decided."""
        if self._config.collector.envs != "auto":
            return self._config.collector.envs
        if self._config.env.external:
            return _EXTERNAL_ENVS
        return _ENVS_WITH_GPU if self._backends.on_gpu else _ENVS_WITH_CPU

    def plan(self, collectors: int, envs_per_collector: int, collectors_here: int | None = None) -> Plan:
        """Decides all else, given these two numbers of the head. An attached host gives `collectors_here`."""
        inference = self._inference()
        groups = self._groups(inference, envs_per_collector)
        envs = self._probed.env.fixed_size or envs_per_collector // groups
        sizes = _Sizes(collectors, groups, envs, fragment=self._fragment(collectors, groups, envs))
        if collectors_here:
            sizes = sizes._replace(collectors=collectors_here)
        else:
            sizes = sizes._replace(max_attached=self._max_attached(sizes, inference))
        plan = self._assemble(sizes, inference)
        return dataclasses.replace(plan, notes=self._notes(sizes, envs_per_collector))

    def _check_compatibility(self) -> None:
        """Refuses the settings that cannot go with this algorithm or this environment."""

        def refusal(key: str, reason: str) -> ConfigError:
            return ConfigError(f"{key} {reason}", key)

        collector = self._config.collector
        if self._collectors_compute_gradients and collector.inference == "learner":
            raise refusal(
                "collector.inference", "cannot be learner with a3c, whose collectors hold the weights"
            )
        if self._collectors_compute_gradients and self._config.learner.in_group:
            key = "learner.count" if self._config.learner.count > 1 else "learner.hosts"
            raise refusal(key, "must be 1 with a3c: its collectors compute the gradients")
        if collector.manager == "subprocess" and self._probed.env.vector:
            raise refusal(
                "collector.manager", "cannot be subprocess with a vector environment, which steps all or none"
            )

    def _inference(self) -> Literal["learner", "collector"]:
        if self._config.data.offline:  # Nothing acts but the evaluator.
            return "collector"
        if self._config.env.external:  # Clients get their answers whatever the learner is doing.
            return "collector"
        if self._config.collector.inference != "auto":
            return self._config.collector.inference
        if self._collectors_compute_gradients:
            return "collector"
        return self._backends.cheapest_inference()

    def _groups(self, inference: str, envs_per_collector: int) -> int:
        """Returns 2 if a collector steps one group while the other waits for its actions, and else 1."""
        overlap = self._config.collector.overlap
        even = envs_per_collector % 2 == 0
        if overlap is True:
            if inference == "learner" and (even or self._probed.env.fixed_size):
                return 2
            message = "collector.overlap needs inference in the learner, and an even number of collector.envs"
            raise ConfigError(message, "collector.overlap")
        if overlap == "auto" and self._backends.on_gpu and inference == "learner" and even:
            return 2
        return 1

    def _fragment(self, collectors: int, groups: int, envs: int) -> int:
        """Returns how many ticks make a fragment."""
        if isinstance(self._config.collector.fragment, int):
            return self._config.collector.fragment
        if self._config.env.external and not self._rounds:
            return math.ceil(_EXTERNAL_STEPS / (2 if self._collectors_compute_gradients else 1) / envs)
        if self._collectors_compute_gradients:
            return _GRADIENT_TICKS
        if not self._rounds:
            return _REPLAY_TICKS
        # The shortest round is split evenly, into as few fragments as will do.
        all_envs = max(collectors, 1) * groups * envs
        round_ticks = min(
            math.ceil(rounds.steps / self._lanes(name, all_envs)) for name, rounds in self._rounds.items()
        )
        most_ticks = _MAX_ROUND_TICKS
        if self._probed.env.in_place:
            lanes = sum(self._lanes(name, envs) for name in self._agents)
            most_ticks = max(most_ticks, _IN_PLACE_STEPS // lanes)
        fragments_per_round = math.ceil(round_ticks / most_ticks)
        return math.ceil(round_ticks / fragments_per_round)

    def _max_attached(self, sizes: _Sizes, inference: Literal["learner", "collector"]) -> int:
        """Returns for how many attached collectors channels are kept."""
        cluster = self._config.cluster
        if not self._config.listens:
            return 0
        if cluster.max_attached != "auto":
            return cluster.max_attached

        def memory_with(max_attached: int) -> int:
            plan = self._assemble(sizes._replace(max_attached=max_attached), inference)
            return MemoryEstimate.of(plan).total

        with_one = memory_with(1)
        cost_of_least = memory_with(1 + _LEAST_ATTACHED) - with_one
        fitting = _ATTACHED_BYTES * _LEAST_ATTACHED // max(cost_of_least, 1)
        return max(min(fitting, _MOST_ATTACHED), _LEAST_ATTACHED, cluster.ray_collectors)

    def _notes(self, sizes: _Sizes, envs_per_collector: int) -> tuple[str, ...]:
        """Returns what the user may want to know about these sizes."""
        notes = []
        fixed = self._probed.env.fixed_size
        if fixed and fixed * sizes.groups != envs_per_collector:
            notes.append(
                f"the factory's vector environment has {fixed} environments, so collector.envs is unused"
            )
        if self._config.learner.hosts > 1 and self._config.checkpoint.replay:
            notes.append("checkpoint.replay saves only the head's share of replay")
        for name, rounds in self._rounds.items():
            lanes = self._lanes(name, sizes.envs)
            dropped = -rounds.steps % lanes  # These are left over from the round's last tick.
            if rounds.most_lag == 0 and dropped > rounds.steps / 10:
                notes.append(
                    f"a round drops up to {dropped:,} steps; make its size a multiple of {lanes:,} lanes"
                )
        return tuple(notes)

    def _lanes(self, name: str, envs: int) -> int:
        """Returns how many lanes the fragments of the policy `name` have, for so many environments."""
        return envs * (1 if self._probed.agent_mapping.spaces[name].team else len(self._agents[name]))

    def _assemble(self, sizes: _Sizes, inference: Literal["learner", "collector"]) -> Plan:
        return Plan(
            config=self._config,
            policies=tuple(self._policy_plan(name, sizes, inference) for name in self.algorithms),
            agent_mapping=self._probed.agent_mapping,
            collectors=sizes.collectors,
            groups=sizes.groups,
            envs=sizes.envs,
            fragment=sizes.fragment,
            inference=inference,
            cores=self._cores,
            max_attached=sizes.max_attached,
            source=self._probed.env.source,
            better_vector=self._probed.env.better_vector,
            data=self._probed.data,
        )

    def _policy_plan(self, name: str, sizes: _Sizes, inference: str) -> PolicyPlan:
        entry = self._config.entry(name)
        algorithm = self.algorithms[name]
        acts_whole = inference == "collector" and self._backends.why_acting_torch(name) is None
        exploring = algorithm.wiring.acting().functions[
            algorithm.wiring.way(exploring=True, whole=acts_whole)
        ]
        lanes = self._lanes(name, sizes.envs)

        collector = self._config.collector
        whole_episodes = collector.fragment == "episode" or entry.settings.on_episode
        held = collector.longest_episode if whole_episodes else 0

        sends_gradients = algorithm.wants.writer and not entry.frozen
        whole_stacks = sends_gradients or algorithm.spaces.team
        stacked = () if whole_stacks else self._probed.env.stacked(algorithm.spaces)

        weights = self._probed.weights[name]
        # A user's own `act` may call any part of the model.
        needs_all = algorithm.wants.writer or algorithm.wiring.overrides("act")
        acting_weights = weights if needs_all else algorithm.model.acting_weights(weights)

        reward_clip = entry.settings.reward_clip
        if reward_clip == "auto":
            reward_clip = 1 if self._probed.env.atari else None

        return PolicyPlan(
            name=name,
            settings=entry.settings,
            agents=self._agents[name],
            frozen=entry.frozen,
            spaces=algorithm.spaces,
            lanes=sizes.envs * len(self._agents[name]),
            stored_lanes=lanes,
            weights=weights,
            acting_bytes=byte_spans(weights, acting_weights),
            inputs=exploring.inputs,
            outputs=exploring.outputs,
            logged=fragments.fragment_fields(self._probed.steps[name]),
            log_rows=fragments.fragment_rows(lanes, sizes.fragment, held),
            held=held,
            reward_clip=reward_clip,
            table=self._table(name, sizes, held=held, stacked=stacked),
            stacked=stacked,
            training=self._backends.training(name, sizes.collectors),
            serving=self._backends.serving(name, sizes.collectors),
            acting=self._backends.acting(name, sizes.collectors),
            why_torch=self._backends.why_torch(name),
            why_acting_torch=self._backends.why_acting_torch(name),
            programs=self._probed.programs[name],
            acts_whole=acts_whole,
        )

    def _table(self, name: str, sizes: _Sizes, *, held: int, stacked: tuple[str, ...]) -> TableSpec:
        """Returns the specification of a policy's table in replay."""
        entry = self._config.entry(name)
        lanes = self._lanes(name, sizes.envs)
        wants = self.algorithms[name].wants
        replay = entry.replay
        if entry.frozen:  # Its table gets nothing, and holds nobody back.
            wants = Transitions(1, 1, 0)
            replay = ReplaySettings(capacity=lanes * sizes.fragment, warmup=1, samples_per_insert=None)

        recorded, data = None, self._config.data
        if self._probed.data and not entry.frozen:
            step, rows = self._probed.steps[name], self._probed.data.rows
            recorded = recorded_spec(step, wants, replay, data, rows=rows, memory=self._memory)
            if data.offline:
                return recorded

        own = table_spec(
            wants.writer.fields(self._probed.weights[name]) if wants.writer else self._probed.steps[name],
            wants,
            replay,
            lanes=lanes,
            fragment=sizes.fragment,
            senders=sizes.collectors * sizes.groups,
            attached_groups=sizes.max_attached * sizes.groups,
            held=held,
            stacked=stacked,
            key="replay" if entry.replay == self._config.replay else f"policies.{name}.replay",
            shards=1 if entry.frozen else self._config.learner.hosts,
        )
        if wants.most_lag is not None:  # A recurrent model trains on runs of a round's steps.
            own = dataclasses.replace(own, unit=self.algorithms[name].model.unroll)
        return mixed_spec(own, recorded, data.share) if recorded else own
