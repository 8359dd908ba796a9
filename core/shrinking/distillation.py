"""Trains a narrower network to act as a policy does, by DAgger (Ross, Gordon and Bagnell, 2011).

The student is a behaviour clone. It soon plays the episodes itself, and the teacher says what it should have
done. A clone of only the teacher's own episodes would never learn to recover from its mistakes.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from repertory.core.algorithms.bc import BC
from repertory.core.algorithms.context import Batch, Explorer
from repertory.core.backends.interface import Backend
from repertory.core.backends.select import make_network
from repertory.core.checkpoints.file_format import PolicyState
from repertory.core.checkpoints.loading import LoadedCheckpoint
from repertory.core.data import columns, fragments
from repertory.core.data.action_layout import ActionLayout
from repertory.core.data.columns import Array
from repertory.core.envs.interface import Lanes
from repertory.core.playing.policy import BatchPolicy, NetworkPolicy
from repertory.core.preparing import prepare
from repertory.core.replay.spec import table_spec
from repertory.core.replay.store import no_tails
from repertory.core.replay.table import Table
from repertory.core.seeds import Seeds
from repertory.core.settings.config import PolicyEntry
from repertory.core.settings.replay import ReplaySettings
from repertory.native.steps.recorder import Recorder

ROUNDS = 20  # each of which plays some steps, and then trains on all the steps so far

_FRAGMENT_TICKS = 64
_TABLE_BYTES = 2 << 30
_KEPT_SECTIONS = ("seed", "import_paths", "env", "policy_map")
_KEPT_MODEL_KEYS = ("conv", "conv_features", "recurrent", "memory", "encoder", "revision")


def student_config(teacher: LoadedCheckpoint, hidden: list[int], updates: int) -> dict[str, Any]:
    """Returns the plain values of a config in which a clone with these layers plays for each network."""
    config, saved = teacher.config, teacher.config.resolved()
    spaces = {name.partition(".")[0]: state.spaces for name, state in teacher.checkpoint.policies.items()}

    def section(name: str, entry: PolicyEntry) -> dict[str, Any]:
        model = entry.settings.model
        kept = {
            key: getattr(model, key) for key in (*_KEPT_MODEL_KEYS, *(["kwargs"] if model.encoder else []))
        }
        return {
            "algorithm": "bc",
            "like": "sac" if ActionLayout(spaces[name].action).bounded else "ppo",
            "model": kept | {"hidden": hidden},
            "normalize_observations": entry.settings.normalize_observations or _has_wide_floats(spaces[name]),
            "lr": {"start": 5e-3, "end": 1e-5, "steps": updates, "unit": "updates"},
        }

    data = {key: saved[key] for key in _KEPT_SECTIONS}
    data["evaluator"] = saved["evaluator"] | {"opponents": config.evaluation_opponents}
    data["learner"] = {"native": config.learner.native is not False and "auto"}
    sections = {name: section(name, entry) for name, entry in config.all_policies.items() if name in spaces}
    data["policy"] = {"algorithm": "bc"} if config.policies else next(iter(sections.values()))
    for name, entry in config.policies.items():
        role = {"agents": entry.agents, "independent": entry.independent, "script": entry.script}
        data.setdefault("policies", {})[name] = role | sections.get(name, {})
    return data


def _has_wide_floats(spaces: Any) -> bool:
    """Says whether the observation has a vector of floats, which a small network needs standardised."""
    return any(
        leaf.space.dtype.startswith("float") and len(leaf.space.shape) < 2
        for leaf in spaces.observation.leaves()
    )


class Student:
    """A clone in training, which plays lanes and learns from what its teacher would do in them.

    Args:
        settings: The clone's `policy` section.
        native: The setting `learner.native`.
        steps: How many steps it will be shown in all.

    Attributes:
        teachers_share: The share of the actions that the teacher takes, in place of the student.
    """

    def __init__(
        self, teacher: NetworkPolicy, settings: Any, native: bool | str, steps: int, seeds: Seeds
    ) -> None:
        self.teacher = teacher
        self.teachers_share = 1.0
        self.rng = seeds.generator()
        algorithm = self.algorithm = BC(settings, teacher.algorithm.spaces.for_acting())
        self.step_fields = fragments.step_fields(algorithm.spaces.seen, algorithm.recorded)
        if native is not False:
            algorithm.wiring.adopt(prepare.for_training(algorithm, self.step_fields))
        programs = algorithm.wiring.programs
        trains_natively = native is not False and not programs.training_obstacle and programs.training_faster
        self._trainer = algorithm.trainer(Backend(trains_natively), seeds.child("trainer"))
        self.network = make_network(algorithm.wiring.acting(), Backend(programs.acts_natively(native)))
        self._start_from_teacher()

        capacity = min(2 * steps + 100_000, _TABLE_BYTES // columns.nbytes(self.step_fields, 1))
        replay = ReplaySettings(sampler="uniform", capacity=capacity, warmup=1, samples_per_insert=None)
        spec = table_spec(self.step_fields, algorithm.wants, replay, lanes=1, fragment=1, senders=1)
        self.table = Table(spec, self.rng)
        self._batches = columns.allocate(
            algorithm.wants.fields(self.step_fields), algorithm.wants.rows(spec.batches)
        )
        self._lanes: list[_LabelledLanes] = []
        self._publish()

    def _start_from_teacher(self) -> None:
        """Copies whatever the two networks share before their heads, such as a user's encoder."""
        theirs, ours = self.teacher.network.weights.arrays, dict(self._trainer.weights().arrays)
        shared = {
            name: array
            for name, array in theirs.items()
            if name in ours and not name.startswith("heads.") and array.shape == ours[name].shape
        }
        self._trainer.load_weights(ours | shared)

    def _publish(self) -> None:
        self.network.weights.assign(self._trainer.weights().arrays)
        self.network.refresh()

    def bind(self, lanes: Lanes) -> "_LabelledLanes":
        self._lanes.append(_LabelledLanes(self, lanes))
        return self._lanes[-1]

    def train(self, updates: int) -> None:
        """Makes about so many updates, on all the steps that it has been shown."""
        for lanes in self._lanes:
            lanes.flush()
        trainer, table = self._trainer, self.table
        batches = min(table.spec.batches, updates)
        with trainer.computing():
            for _ in range(math.ceil(updates / batches) if table.size else 0):
                draw = table.sample(batches, 0, self._batches)
                host = columns.first(self._batches, draw.rows)
                for _ in self.algorithm.learn(trainer, Batch(host, trainer.put(host), 0, trainer.updates)):
                    pass
                table.trained(draw, None)
        self._publish()

    def state(self, agents: tuple[str, ...]) -> PolicyState:
        """Returns what a checkpoint keeps of it."""
        trainer = self._trainer
        random = dict(trainer.rng.bit_generator.state)
        return PolicyState(
            self.algorithm.spaces, agents, trainer.updates, trainer.updates, random, trainer.state()
        )


class _LabelledLanes:
    """Logs a student's steps, with its own recurrent state and the teacher's action."""

    def __init__(self, student: Student, lanes: Lanes) -> None:
        self._student, self._lanes = student, lanes
        teacher = student.teacher
        self._theirs = BatchPolicy(teacher.algorithm, lanes, whole=teacher.network.native)
        self._ours = BatchPolicy(student.algorithm, lanes, whole=student.network.native)
        self._explorer = Explorer(student.rng)  # A clone draws nothing, but records only when it explores.
        rows = fragments.fragment_rows(lanes.count, _FRAGMENT_TICKS)
        self._fragment = columns.allocate(fragments.fragment_fields(student.step_fields), rows)
        self._tails = no_tails(lanes.count)
        seen = student.algorithm.spaces.seen

        def shown(all_columns: Mapping[str, Array]) -> dict[str, Array]:
            return {name: all_columns[name] for name in seen}

        outcome = lanes.reward, lanes.end, lanes.acting
        self._recorder = Recorder(
            shown(lanes.observation), shown(lanes.final), self._ours.choice, *outcome, rows
        )
        self._recorder.record(0)

    def act(self, rows: Array) -> Array:
        student, layout = self._student, self._lanes.actions
        labels = self._theirs.act_in(rows, student.teacher.network, *self._theirs.prepare(None))[rows]
        own = self._ours.act_in(rows, student.network, *self._ours.prepare(self._explorer))[rows]
        labels = layout.clipped(labels)
        self._ours.replace_action(rows, labels)
        taught = student.rng.random(len(rows)) < student.teachers_share
        return np.where(taught.reshape(-1, *[1] * (labels.ndim - 1)), labels, own)

    def stepped(self) -> None:
        self._theirs.stepped()
        self._ours.stepped()
        if self._recorder.record(0):
            self.flush()

    def flush(self) -> None:
        if rows := self._recorder.flush(self._fragment):
            self._student.table.insert(columns.first(self._fragment, rows), self._tails)
