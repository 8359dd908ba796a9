"""A config with every `auto` decided and every size known: all that a process needs to play its role."""

import functools
import pickle
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from actors.runtime.host import Unit
from core import algorithms, fragments, references
from core.algorithms.base import Algorithm
from core.columns import Fields
from core.config.sections import Config, PolicySettings
from core.models.interface import Backend
from core.replay.spec import TableSpec
from core.seeds import Seeds
from core.spaces import Spaces


@dataclass(frozen=True)
class PolicyPlan:
    name: str
    settings: PolicySettings
    agents: tuple[str, ...]
    spaces: Spaces
    lanes: int  # in one group of environments
    weights: Fields
    outputs: Fields
    table: TableSpec
    fragment_rows: int
    training: Backend
    serving: Backend  # inference in the learner
    acting: Backend  # in a collector or the evaluator
    why_torch: str | None

    def algorithm(self) -> Algorithm:
        return algorithms.find(self.settings.algorithm)(self.settings, self.spaces)

    @property
    def fragment(self) -> Fields:
        return fragments.fragment_fields(self.table.step)

    @property
    def batch(self) -> Fields:
        return self.table.wants.fields(self.table.step)

    @property
    def batch_rows(self) -> int:
        return self.table.wants.rows(self.table.batches)


@dataclass(frozen=True)
class Plan:
    config: Config
    policies: tuple[PolicyPlan, ...]
    collectors: int
    groups: int  # in a collector
    envs: int  # in a group
    fragment: int
    inference: Literal["learner", "collector"]
    cores: int
    notes: tuple[str, ...] = ()
    # Known once the run has a directory:
    run_dir: Path = Path()
    env_steps_before: int = 0
    started: float = field(default_factory=time.monotonic)  # less the seconds that earlier launches ran
    registered: Mapping[str, bytes] = field(default_factory=dict)  # the caller's Gymnasium specs, pickled

    def seconds(self) -> float:
        return time.monotonic() - self.started

    def seat(self, collector: int, group: int) -> int:
        """Numbers the groups of all collectors, so that those which step at one time are neighbours."""
        return group * self.collectors + collector

    def metric(self, role: str, policy: PolicyPlan, name: str) -> str:
        return f"{role}/{policy.name}/{name}" if self.config.policies else f"{role}/{name}"

    @property
    def seeds(self) -> Seeds:
        return Seeds(self.config.seed)

    @property
    def agents(self) -> dict[str, tuple[str, ...]]:
        return {policy.name: policy.agents for policy in self.policies}

    @property
    def spaces(self) -> dict[str, Spaces]:
        return {policy.name: policy.spaces for policy in self.policies}

    @functools.cached_property
    def resolved(self) -> dict[str, Any]:
        return self.config.resolved()

    @property
    def units(self) -> list[Unit]:
        """The learner stops last, so that its final checkpoint has the final counts."""
        learner = ("learner", "inference") if self.inference == "learner" else ("learner",)
        return [
            Unit(learner, stage=0, stop_seconds=20),
            Unit(("replay",), stage=1, stop_seconds=300 if self.config.checkpoint.replay else 3),
            *(Unit((f"collector-{index}",), stage=2, stop_seconds=3) for index in range(self.collectors)),
            *([Unit(("evaluator",), stage=2, stop_seconds=3)] if self.config.evaluator.episodes else []),
        ]

    def prepare_process(self) -> None:
        prepare_process(self.config, self.registered)


def prepare_process(config: Config, registered: Mapping[str, bytes]) -> None:
    """Makes the user's code findable."""
    references.extend_path(config.import_paths)
    for module in config.env.imports:
        references.import_module(module, "env.imports")
    if registered:
        import gymnasium

        for name in registered.keys() - gymnasium.registry.keys():
            gymnasium.registry[name] = pickle.loads(registered[name])
