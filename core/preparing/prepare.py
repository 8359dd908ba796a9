"""Gives an algorithm its programs, from the cache or by tracing it. Only tracing imports PyTorch."""

import dataclasses

from repertory.core.algorithms.base import Algorithm
from repertory.core.backends.interface import Backend, Programs
from repertory.core.backends.select import default_torch_state
from repertory.core.data.columns import Fields
from repertory.core.preparing.cache import cached


def for_acting(algorithm: Algorithm) -> Programs:
    """Returns the programs that acting needs, or what keeps it off the native kernels."""

    def trace() -> Programs:
        from repertory.core.backends.device import set_threads
        from repertory.core.preparing.acting import trace_acting

        with default_torch_state():
            set_threads(1)
            return trace_acting(algorithm)

    return cached(algorithm, "acting", trace)


def for_training(algorithm: Algorithm, step: Fields) -> Programs:
    """Returns those programs, with what a rehearsal of the update finds. `step` has a stored step's fields."""

    def trace() -> Programs:
        from repertory.core.backends.device import set_threads
        from repertory.core.preparing.training import trace_training

        programs = for_acting(algorithm)
        if programs.acting_obstacle and not algorithm.overrides(
            "act"
        ):  # An update runs the model as acting does.
            return dataclasses.replace(programs, training_obstacle=programs.acting_obstacle)
        with default_torch_state():
            set_threads(1)
            return trace_training(algorithm, step, programs)

    return cached(algorithm, step, trace)


def acting_backend(algorithm: Algorithm, native: bool | str) -> Backend:
    """Readies an algorithm to act in this process, and returns its backend. `native` is `learner.native`."""
    if native is not False and algorithm.programs.weights is None:
        algorithm.adopt(for_acting(algorithm))
    return Backend(algorithm.programs.acts_natively(native), threads=None)
