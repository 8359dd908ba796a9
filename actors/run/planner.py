"""Decides every `auto`, and refuses a run that could not work or would not fit."""

import math
from typing import Literal

from actors.run.footprint import Footprint
from actors.run.plan import Plan, PolicyPlan, in_turns
from actors.run.probe import Findings
from actors.runtime.machine import Machine
from core import algorithms, fragments
from core.algorithms.base import Algorithm
from core.config.sections import Config, ReplaySettings
from core.errors import ConfigError
from core.models.interface import Backend
from core.replay.batches import Rounds
from core.replay.spec import table_spec

_SMALL_MODEL = 200_000  # parameters: up to here, a forward pass costs less than a round trip to the learner
_MAX_AUTO_COLLECTORS = 32  # beyond this, one replay and one learner are the limit
_GUESTS_BYTES, _LEAST_GUESTS, _MOST_GUESTS = 1 << 30, 16, 1024  # for `cluster.max_attached: auto`


def make_plan(config: Config, findings: Findings, machine: Machine) -> Plan:
    if config.stop.mean_return is not None and not config.evaluator.episodes:
        raise ConfigError(
            "stop.mean_return needs the evaluator, but evaluator.episodes is 0", "stop.mean_return"
        )
    _check_cluster(config)
    planner = _Planner(config, findings, machine)
    count, envs = planner.collectors(), planner.envs()
    while True:
        plan = planner.plan(count, envs)
        footprint = Footprint.of(plan)
        if footprint.total <= machine.memory:
            if max(policy.table.rows for policy in plan.policies) >= 2**31:  # its links are int32
                raise ConfigError("a replay table can have at most 2**31 - 1 rows", "replay.capacity")
            return plan
        if config.collector.count == "auto" and count > 1:
            count -= 1
        elif config.collector.count == config.collector.envs == "auto" and envs > 1:
            envs //= 2
        else:
            raise footprint.refusal(machine.memory)


def plan_as_given(config: Config, findings: Findings, machine: Machine) -> Plan:
    """For a config in which another machine has decided the sizes."""
    planner = _Planner(config, findings, machine)
    return planner.plan(planner.collectors(), planner.envs())


def _check_cluster(config: Config) -> None:
    cluster = config.cluster
    if cluster.listen and cluster.mode == "serial":
        raise ConfigError("cluster.listen needs cluster.mode processes, not serial", "cluster.listen")
    if config.collector.count == 0 and not (cluster.listen or cluster.placed):
        raise ConfigError("collector.count is 0, so cluster.listen must let others attach", "collector.count")


class _Planner:
    def __init__(self, config: Config, findings: Findings, machine: Machine) -> None:
        self._config, self._findings, self._cores = config, findings, machine.cores
        self._agents = findings.env.assign(config.all_policies)
        self._algorithms = {
            name: algorithms.find(policy.settings.algorithm)(policy.settings, findings.env.agents[own[0]])
            for (name, policy), own in zip(config.all_policies.items(), self._agents.values(), strict=True)
        }
        self._rounds = {n: a.wants for n, a in self._algorithms.items() if isinstance(a.wants, Rounds)}
        self._in_turns = in_turns(self._rounds.values())
        self._device = self._choose_device()
        self._gpu = self._device != "cpu"

    def _choose_device(self) -> str:
        device, gpus = self._config.learner.device, self._findings.gpus
        if device == "auto":
            return "cuda" if gpus and self._config.learner.native is not True else "cpu"
        if device != "cpu" and int(device.partition(":")[2] or 0) >= gpus:
            raise ConfigError(
                f"learner.device is {device}, but PyTorch finds {gpus or 'no'} GPU", "learner.device"
            )
        return device

    def collectors(self) -> int:
        """One for each core that nothing else needs. Learner and collectors that take turns share all."""
        if self._config.collector.count != "auto":
            return self._config.collector.count
        native = all(self._why_torch(algorithm) is None for algorithm in self._algorithms.values())
        learner = 0 if self._in_turns else 1 if native or self._gpu else self._cores // 2
        return min(max(self._cores - learner - self._cores // 8, 1), _MAX_AUTO_COLLECTORS)

    def envs(self) -> int:
        setting = self._config.collector.envs
        return setting if setting != "auto" else 16 if self._gpu else 8

    def _threads(self, collectors: int) -> int:
        if self._config.learner.threads != "auto":
            return self._config.learner.threads
        if self._gpu or self._config.cluster.mode == "serial" or all(map(self._small, self._algorithms)):
            return 1
        return self._cores if self._in_turns else max(self._cores - collectors, self._cores // 2, 1)

    def _small(self, policy: str) -> bool:
        size = sum(math.prod(field.shape) for field in self._findings.weights[policy].values())
        return size <= _SMALL_MODEL and not self._algorithms[policy].model.convolutional

    def _native_acting(self, algorithm: Algorithm) -> bool:
        return self._config.learner.native is not False and algorithm.model.native_obstacle is None

    def _why_torch(self, algorithm: Algorithm) -> str | None:
        learner = self._config.learner
        reason = algorithm.native_obstacle or (
            "a GPU" if self._gpu else "learner.bf16" if learner.bf16 else None
        )
        if learner.native is True and reason:
            raise ConfigError(f"learner.native is true, but {reason} needs PyTorch", "learner.native")
        return "learner.native is false" if learner.native is False else reason

    def _inference(self) -> Literal["learner", "collector"]:
        if self._config.collector.inference != "auto":
            return self._config.collector.inference
        if all(self._small(name) and self._native_acting(a) for name, a in self._algorithms.items()):
            return "collector"
        return "learner"

    def plan(self, collectors: int, envs: int) -> Plan:
        config, inference, notes = self._config, self._inference(), []
        fixed, overlap = self._findings.env.fixed_size, config.collector.overlap
        if overlap is True and (inference != "learner" or (envs % 2 and not fixed)):
            message = "collector.overlap needs inference in the learner, and an even number of collector.envs"
            raise ConfigError(message, "collector.overlap")
        groups = 1 + (
            overlap is True or (overlap == "auto" and self._gpu and inference == "learner" and envs % 2 == 0)
        )
        if fixed and fixed * groups != envs:
            notes.append(
                f"the factory's vector environment has {fixed} environments, so collector.envs is unused"
            )
        if len(self._rounds) == len(self._algorithms) and config.replay != ReplaySettings():
            notes.append(
                "the replay section is unused: rounds are set by policy.rollout_steps and policy.lag"
            )
        envs = fixed or envs // groups
        fragment = config.collector.fragment
        if fragment == "auto":  # a round is best split evenly, in as few messages as will do
            shares = [
                math.ceil(rounds.steps / (max(collectors, 1) * groups * envs * len(self._agents[name])))
                for name, rounds in self._rounds.items()
            ]
            fragment = math.ceil(min(shares) / math.ceil(min(shares) / 128)) if shares else 32

        def with_room_for(guests: int) -> Plan:
            policies = tuple(
                self._policy(n, collectors, guests, groups, envs, fragment) for n in self._algorithms
            )
            sizes = collectors, groups, envs, fragment
            source = self._findings.env.source
            return Plan(config, policies, *sizes, inference, self._cores, guests, source, tuple(notes))

        if not (config.cluster.listen or config.cluster.placed):
            return with_room_for(0)
        if config.cluster.max_attached != "auto":
            return with_room_for(config.cluster.max_attached)
        some, more = (Footprint.of(with_room_for(guests)).total for guests in (1, 1 + _LEAST_GUESTS))
        fitting = _GUESTS_BYTES * _LEAST_GUESTS // max(more - some, 1)
        return with_room_for(max(min(fitting, _MOST_GUESTS), _LEAST_GUESTS, config.cluster.placed))

    def _policy(
        self, name: str, collectors: int, guests: int, groups: int, envs: int, fragment: int
    ) -> PolicyPlan:
        policy = self._config.all_policies[name]
        algorithm = self._algorithms[name]
        learner = self._config.learner
        lanes, why_torch = envs * len(self._agents[name]), self._why_torch(algorithm)
        step = fragments.step_fields(algorithm.spaces.observation.fields(), algorithm.choice)
        key = "replay" if policy.replay == self._config.replay else f"policies.{name}.replay"
        table = table_spec(
            step,
            algorithm.wants,
            policy.replay,
            lanes=lanes,
            fragment=fragment,
            senders=collectors * groups,
            guests=guests * groups,
            key=key,
        )
        # A capture freezes Python values without a word, so users' code is captured only if they say so.
        ours = not policy.settings.model.custom and type(algorithm).__module__.startswith("core.algorithms.")
        graphs = self._gpu and (ours if learner.cuda_graphs == "auto" else learner.cuda_graphs)
        native, threads = self._native_acting(algorithm), self._threads(collectors)
        return PolicyPlan(
            name=name,
            settings=policy.settings,
            agents=self._agents[name],
            spaces=algorithm.spaces,
            lanes=lanes,
            weights=self._findings.weights[name],
            outputs=algorithm.model.outputs,
            table=table,
            fragment_rows=fragments.fragment_rows(lanes, fragment),
            stacked=self._findings.env.stacked(algorithm.spaces),
            training=Backend(why_torch is None, self._device, threads, graphs, learner.bf16),
            serving=Backend(native and not self._gpu, self._device, threads, graphs, learner.bf16),
            acting=Backend(native, threads=threads if self._config.cluster.mode == "serial" else 1),
            why_torch=why_torch,
        )
