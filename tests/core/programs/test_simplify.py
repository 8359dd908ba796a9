"""What simplifying and planning memory save. The other tests here show that they change no result."""

import collections

import numpy as np
import pytest
import torch
from torch import nn

from repertory.core.programs.program import UntraceableError
from repertory.core.programs.scaling import TRACED_ROWS, ScalableProgram
from repertory.core.tracing.function import Runtime, TracedFunction
from tests.core.programs.compare import NoSlots, assert_native_equals_eager, normal

pytestmark = pytest.mark.usefixtures("one_thread")


def kernels(function, *inputs, **options):
    schedule = assert_native_equals_eager(function, *inputs, **options)
    return collections.Counter(instruction.kernel for instruction, _ in schedule.loops)


def test_an_mlp_is_only_its_products_and_the_sums_for_its_biases():
    layers = nn.Sequential(
        nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(inplace=True), nn.Linear(16, 3)
    )
    assert kernels(layers, normal(9, 5), gradients=False) == {"matmul": 3}
    assert kernels(layers, normal(9, 5)).keys() == {"matmul", "sum"}


def test_repeated_unused_and_constant_work_is_not_done():
    def function(x):
        x.sin()
        return x.clone().exp() + x.exp() * torch.arange(4).cos()

    assert kernels(function, normal(4), gradients=False) == {"exp": 1, "mul": 1, "add": 1}


def test_a_long_chain_needs_no_more_memory_than_a_short_one():
    def arena(length):
        def chain(x):
            for _ in range(length):
                x = (x * 2).tanh() + x.mean()
            return x

        return assert_native_equals_eager(chain, normal(1000), gradients=False).arena_size

    assert arena(20) == arena(3) < 4 * 4000


def traces(function):
    traced = TracedFunction(
        "case", lambda _, tensors: tensors["y"].copy_(function(tensors["x"])).ndim, NoSlots(), Runtime()
    )
    return lambda rows: traced.trace(None, {name: np.ones((rows, 2), np.float32) for name in "xy"}).program


def test_a_program_for_any_rows_is_the_one_that_a_trace_would_give():
    trace = traces(
        lambda x: torch.cat([x, x])[1 : len(x) + 1] / (len(x) + 0.5) + torch.arange(len(x))[:, None]
    )
    assert ScalableProgram(TRACED_ROWS, list(map(trace, TRACED_ROWS))).at(40).calls == trace(40).calls


@pytest.mark.parametrize(
    "function",
    [lambda x: x * (1 / len(x)), lambda x: torch.stack([2 * row for row in x]), lambda x: x @ x.t() @ x],
)
def test_work_that_is_not_linear_in_the_rows_has_no_such_program(function):
    with pytest.raises(UntraceableError, match="changes with the number of rows"):
        ScalableProgram(TRACED_ROWS, list(map(traces(function), TRACED_ROWS)))
