"""Rehearses an algorithm's update on made-up batches, and traces each loss and prediction in it."""

import dataclasses
import itertools
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from repertory.core.algorithms import objectives
from repertory.core.algorithms.base import Algorithm
from repertory.core.algorithms.context import Batch
from repertory.core.backends.interface import Backend, Programs, Training
from repertory.core.backends.native.network import with_results
from repertory.core.backends.native.trainer import Gradient, NativeTrainer, Outcome, Prediction
from repertory.core.data import columns as column_sizes
from repertory.core.data.columns import Columns, Data, Fields
from repertory.core.errors import UsageError
from repertory.core.preparing import samples
from repertory.core.preparing.rehearsal import Rehearsal
from repertory.core.programs.estimate import Estimate, estimate
from repertory.core.programs.lowering import lower
from repertory.core.programs.program import Program, UntraceableError
from repertory.core.programs.scaling import ScalableProgram
from repertory.core.programs.schedule import Schedule
from repertory.core.seeds import Seeds
from repertory.core.tracing.function import difference
from repertory.core.tracing.watcher import Stopped, unwatched

_BATCHES = 4  # that replay sends at a time
_MOST_STEPS = 16  # of one update that are rehearsed
_SHORT_BATCH = 8  # steps, which are enough for a program that fits any number of rows
# A user's loss is traced at its real size. If that is larger than this, it is left to the learner.
_MOST_ROWS = 1 << 15
_MOST_BYTES = 1 << 26


def trace_training(algorithm: Algorithm, step: Fields, programs: Programs, *, built_in: bool) -> Programs:
    """Adds to the programs of acting what rehearsing the update finds.

    `step` has the fields of a stored step.
    """
    wants = algorithm.wants
    rows = wants.rows(_BATCHES if wants.replayed else 1)
    if not built_in and (rows > _MOST_ROWS or column_sizes.nbytes(wants.fields(step), rows) > _MOST_BYTES):
        return dataclasses.replace(programs, training_obstacle=programs.acting_obstacle)
    with Rehearsal(built_in=built_in) as rehearsal:
        try:
            trainer = _RehearsingTrainer(algorithm.wiring.training()._replace(programs=Programs()), rehearsal)
            _rehearse(algorithm, trainer, step, rehearsal)
            times = trainer.slowest(algorithm.wiring.update_rows)
        except UntraceableError as error:
            return dataclasses.replace(programs, training_obstacle=str(error))
    return dataclasses.replace(
        programs,
        ready_made={**programs.ready_made, **trainer.ready_made},
        ready_to_train=built_in,
        optimizer_obstacle=trainer.optimizer_obstacle,
        training_faster=times is None or times.native_wins,
        step_seconds=times.native if times else 0,
    )


def _rehearse(
    algorithm: Algorithm, trainer: "_RehearsingTrainer", step: Fields, rehearsal: Rehearsal
) -> None:
    """Runs the algorithm's update twice. If a user's own cannot be rehearsed, the one that it overrides is.

    Made-up data may be wrong for a user's code. If nothing can be rehearsed, the learner decides by itself.
    """
    if trainer.scalable:
        _update(type(algorithm), algorithm, trainer, step, seed=0)
        return
    method = "digest" if algorithm.wants.writer else "update"
    for owner in (each for each in type(algorithm).__mro__ if method in vars(each)):
        try:
            with rehearsal.undoable(algorithm):
                for seed in range(2):
                    _update(owner, algorithm, trainer, step, seed)
        except (UntraceableError, UsageError):
            raise
        except (Exception, Stopped):
            continue
        return


def _update(owner: Any, algorithm: Algorithm, trainer: "_RehearsingTrainer", step: Fields, seed: int) -> None:
    wants = algorithm.wants
    with unwatched():
        rng = np.random.default_rng(seed)
        if wants.writer:
            host = samples.fragment(algorithm, step, _SHORT_BATCH, rng)
        elif trainer.scalable:
            steps = _SHORT_BATCH * (1 if wants.replayed else algorithm.model.unroll)
            host = samples.batch(algorithm, step, dataclasses.replace(wants, steps=steps), 1, rng)  # type: ignore[type-var]
        else:
            host = samples.batch(algorithm, step, wants, _BATCHES if wants.replayed else 1, rng)
        batch = Batch(host, trainer.put(host), env_steps=0)
    if wants.writer:
        owner.digest(algorithm, trainer, batch, np.zeros(trainer.weights().bytes.size, np.float32))
        return
    # Each objective is due in the first update, and each is due alone, if it ever is, at its own `every`.
    periods = {objective.every or 0 for objective in objectives.declared(algorithm).values()}
    for trainer.updates in sorted({0, 1, *periods}):
        for _ in itertools.islice(owner.update(algorithm, trainer, batch), _MOST_STEPS):
            pass


class _RehearsingTrainer(NativeTrainer):
    """Traces each function that it is asked for, and trains nothing.

    Attributes:
        scalable: Whether it makes programs for any number of rows, to be used elsewhere, as it does for
            built-in code. Otherwise it only finds out whether there can be programs.
    """

    def __init__(self, training: Training, rehearsal: Rehearsal) -> None:
        super().__init__(training, Seeds(0), Backend(native=True, threads=None))
        self.ready_made: dict[Hashable, ScalableProgram] = {}
        self.optimizer_obstacle: str | None = None
        self._rehearsal = rehearsal
        self.scalable = rehearsal.built_in
        self._traced: dict[Gradient, list[tuple[int, Program]]] = {}  # with the number of rows in each

    def slowest(self, rows: int) -> Estimate | None:
        """Estimates the times of the longest step that was traced. A scalable program gets so many rows."""
        programs = [
            program.at(rows)
            for signature, program in self.ready_made.items()
            if isinstance(signature, Gradient)
        ]
        programs += [traces[0][1] for traces in self._traced.values() if traces]
        longest = max(programs, key=lambda program: len(program.calls), default=None)
        return estimate(longest, Schedule(lower(longest))) if longest else None

    def _predict(self, signature: Prediction, columns: Columns) -> Columns:
        outputs = self._predictions[signature].outputs
        if self.scalable and signature not in self.ready_made:
            self.ready_made[signature] = self._rehearsal.scalable(
                self._predictor.traced,
                signature,
                lambda rows: with_results(_repeated(columns, rows), outputs, rows)[0],
            )
        return column_sizes.allocate(outputs, len(next(iter(columns.values()))))

    def _differentiate(
        self,
        data: Data,
        start: int,
        rows: int,
        runs: int,
        groups: tuple[str, ...],
        scalars: Mapping[str, float],
        then: Any,
    ) -> tuple[int, Outcome]:
        signature = self._signature(data, groups, scalars)
        columns = {name: column[start : start + rows].copy() for name, column in self._arrays(data).items()}
        if self.scalable:
            if signature not in self.ready_made:
                unit = self._training.spec.unroll
                self.ready_made[signature] = self._rehearsal.scalable(
                    self._gradient, signature, lambda rows: _repeated(columns, rows), unit
                )
            return 1, self.ready_made[signature].returned
        traces = self._traced.setdefault(signature, [])
        if len(traces) < 2 and (not traces or traces[0][0] == rows):
            traces.append(
                (rows, self._rehearsal.trace(self._gradient, signature, columns, check=not traces).program)
            )
            problem = difference(traces[0][1], traces[-1][1])
            if problem and not problem.startswith("a branch"):
                raise UntraceableError(problem)
        return 1, traces[0][1].returned

    def _finish_step(self, groups: tuple[str, ...], outcome: Outcome) -> None:
        self._count(groups, 1)
        if self.updates > 2 or self.optimizer_obstacle:
            return
        for group in filter(self._descent.in_pytorch.__contains__, groups):
            try:
                self._rehearsal.trace(self._descent.traced, (group, outcome.having), {})
            except UntraceableError as error:
                self.optimizer_obstacle = str(error)


def _repeated(columns: Columns, rows: int) -> Columns:
    """Returns so many rows of the columns, which start again when they run out."""
    return {name: column[np.arange(rows) % len(column)] for name, column in columns.items()}
