"""Traces an algorithm's acting, for any number of rows."""

import dataclasses
import textwrap
from collections.abc import Hashable, Sequence

import numpy as np

from repertory.core.algorithms.acting import Way
from repertory.core.algorithms.base import Algorithm
from repertory.core.backends.interface import Programs
from repertory.core.backends.native.flat_model import FlatModel
from repertory.core.backends.native.network import MOST_ROWS, NativeNetwork, RowRunner, with_results
from repertory.core.data.columns import Columns, nbytes
from repertory.core.errors import UsageError
from repertory.core.preparing import samples
from repertory.core.preparing.rehearsal import Rehearsal
from repertory.core.programs.estimate import estimate
from repertory.core.programs.program import WEIGHTS, UntraceableError
from repertory.core.programs.scaling import ScalableProgram
from repertory.core.seeds import Seeds
from repertory.core.tracing.function import COLUMN, Runtime
from repertory.core.tracing.watcher import sharing_modules

_MOST_BYTES = 1 << 22  # of the inputs of one trace
_USUAL_ROWS = 8  # at which the two backends' times are compared


def trace_acting(algorithm: Algorithm, ways: Sequence[Way], *, built_in: bool) -> Programs:
    """Returns the programs of these ways of acting, or what keeps the algorithm from having them."""
    programs = Programs()
    ready_made: dict[Hashable, ScalableProgram] = {}
    runners: dict[bool, RowRunner] = {}
    with Rehearsal(built_in=built_in) as rehearsal:
        for way in ways:
            choosing = way.kind == "choosing"
            if choosing not in runners:
                acting = algorithm.wiring.acting(choosing=choosing)._replace(programs=Programs())
                model = FlatModel(acting.spec, acting.owner, seeds=Seeds(0))
                runners[choosing] = NativeNetwork(acting, Runtime(), model=model).runner
                programs = programs if choosing else Programs(weights=model.parts[WEIGHTS].fields)
            try:
                ready_made[way] = _trace(rehearsal, algorithm, runners[choosing], way)
            except UntraceableError as error:
                if not choosing:
                    programs = dataclasses.replace(programs, acting_obstacle=str(error))
                    break
        # With PyTorch imported, any code of the user's may be there too.
        shared = (
            () if built_in else {"torch", *sharing_modules([trace.watcher for trace in rehearsal.traces])}
        )
    usual = ready_made.get(ways[-1])
    faster = not usual or estimate(usual.at(_USUAL_ROWS), usual.schedule(_USUAL_ROWS)).native_wins
    return dataclasses.replace(
        programs, ready_made=ready_made, shared_with=frozenset(shared), acting_faster=faster
    )


def _trace(rehearsal: Rehearsal, algorithm: Algorithm, runner: RowRunner, way: Way) -> ScalableProgram:
    """Traces one way of acting on random observations, or on blank ones if the model does not take those."""
    try:
        return _trace_on(rehearsal, algorithm, runner, way, blank=False)
    except (UntraceableError, UsageError):
        raise
    except Exception:
        if rehearsal.built_in:
            raise
    try:
        return _trace_on(rehearsal, algorithm, runner, way, blank=True)
    except (UntraceableError, UsageError):
        raise
    except Exception as error:
        text = textwrap.shorten(f"{type(error).__name__}: {error}", 120)
        raise UntraceableError(f"an error on made-up observations ({text})") from None


def _trace_on(
    rehearsal: Rehearsal, algorithm: Algorithm, runner: RowRunner, way: Way, *, blank: bool
) -> ScalableProgram:
    function = algorithm.wiring.acting().functions[way]
    rng = np.random.default_rng(0)

    def columns_of(rows: int) -> Columns:
        inputs = samples.rows_of(algorithm, function.inputs, rows, rng, blank=blank)
        return with_results(inputs, function.outputs, rows)[0]

    first = len(rehearsal.traces)
    try:
        # A user's code may take another branch for many rows.
        many = not rehearsal.built_in and nbytes(function.inputs, MOST_ROWS) <= _MOST_BYTES
        program = rehearsal.scalable(runner.traced, way, columns_of, also=(MOST_ROWS,) * many)
    finally:
        for trace in rehearsal.traces[first:]:
            if effect := trace.lasting_effect(spared=COLUMN):
                raise UntraceableError(f"{effect} while acting")
    if not rehearsal.built_in and way.kind != "choosing":
        # Actions alone may not show it, if an untrained model always takes the same one.
        ways = (
            [way, Way("outputs")]
            if algorithm.model.acting and not algorithm.wiring.overrides("act")
            else [way]
        )
        if any(_mixes_rows(algorithm, runner, each, rng, blank=blank) for each in ways):
            raise UntraceableError("an output that depends on the other rows of its batch")
    return program


def _mixes_rows(
    algorithm: Algorithm, runner: RowRunner, way: Way, rng: np.random.Generator, *, blank: bool
) -> bool:
    """Returns whether rows give other results in PyTorch by themselves than they do together."""
    function = algorithm.wiring.acting().functions[way]
    inputs = samples.rows_of(algorithm, function.inputs, _USUAL_ROWS, rng, blank=blank)

    def results_of(start: int, rows: int) -> Columns:
        columns, results = with_results(
            {name: column[start : start + rows] for name, column in inputs.items()}, function.outputs, rows
        )
        runner.traced.in_pytorch(way, columns)
        return results

    together = results_of(0, _USUAL_ROWS)
    alone = [results_of(row, 1) for row in range(_USUAL_ROWS)]
    return not all(
        np.allclose(alone[row][name], column[row], 1e-3, 1e-4, equal_nan=True)
        for name, column in together.items()
        for row in range(_USUAL_ROWS)
    )
