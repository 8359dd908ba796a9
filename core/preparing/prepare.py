"""Gives an algorithm its programs, from the cache or by tracing it. Only tracing imports PyTorch."""

import contextlib
import dataclasses
from collections.abc import Iterator

from repertory.core.algorithms.acting import Way
from repertory.core.algorithms.base import Algorithm
from repertory.core.algorithms.provenance import built_in_twin
from repertory.core.backends.interface import Backend, Programs
from repertory.core.backends.select import default_torch_state
from repertory.core.data.columns import Fields
from repertory.core.preparing.cache import cached, traced_settings


def for_acting(algorithm: Algorithm) -> Programs:
    """Returns the programs that acting needs, or what keeps it off the native kernels."""
    twin = built_in_twin(algorithm)
    return _for_ways(algorithm, twin, _ways(algorithm, built_in=bool(twin)))


def for_choosing(algorithm: Algorithm) -> Programs:
    """Returns the one program of a run in PyTorch, with which a built-in `act` chooses from outputs."""
    ways = _choosing(algorithm)
    return _for_ways(algorithm, built_in_twin(algorithm), ways) if ways else Programs()


def _for_ways(algorithm: Algorithm, twin: Algorithm | None, ways: list[Way]) -> Programs:
    def trace() -> Programs:
        from repertory.core.preparing.acting import trace_acting

        with _tracing():
            return trace_acting(twin or algorithm, ways, built_in=bool(twin))

    # A built-in `act` reads no setting, so runs that differ only in how they learn share its programs.
    return cached(twin, [ways, twin.model, twin.recorded], trace) if twin else trace()


def for_training(algorithm: Algorithm, step: Fields) -> Programs:
    """Returns those programs, with what a rehearsal of the update finds.

    `step` has a stored step's fields.
    """
    twin = built_in_twin(algorithm)
    ways = _ways(algorithm, built_in=bool(twin))

    def trace() -> Programs:
        from repertory.core.preparing.training import trace_training

        programs = _for_ways(algorithm, twin, ways)
        # An update runs the model as acting does.
        if programs.acting_obstacle and not algorithm.wiring.overrides("act"):
            return dataclasses.replace(programs, training_obstacle=programs.acting_obstacle)
        with _tracing():
            return trace_training(twin or algorithm, step, programs, built_in=bool(twin))

    return cached(twin, [ways, step, traced_settings(twin)], trace) if twin else trace()


def _ways(algorithm: Algorithm, *, built_in: bool) -> list[Way]:
    """Returns the ways in which a run may act, the exploring one last."""
    ways = [algorithm.wiring.way(exploring=False), algorithm.wiring.way(exploring=True)]
    if built_in:  # For a user's code, the learner traces what its inference needs by itself.
        ways.insert(0, Way("outputs"))
    return list(dict.fromkeys([*_choosing(algorithm), *ways]))


def _choosing(algorithm: Algorithm) -> list[Way]:
    return [Way("choosing")] if algorithm.wiring.has_act and not algorithm.wiring.overrides("act") else []


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    from repertory.core.backends.device import set_threads

    with default_torch_state():
        set_threads(1)
        yield


def acting_backend(algorithm: Algorithm, native: bool | str) -> Backend:
    """Readies an algorithm to act in this process, and returns its backend. `native` is `learner.native`."""
    if native is not False and algorithm.wiring.programs.weights is None:
        algorithm.wiring.adopt(for_acting(algorithm))
    return Backend(algorithm.wiring.programs.acts_natively(native), threads=None)
