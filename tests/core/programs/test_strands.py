"""Independent parts of a program, which two threads run at once."""

import numpy as np
import pytest
import torch

from repertory.core.backends.interface import Backend
from repertory.core.programs import strands
from repertory.core.programs.lowering import lower
from repertory.core.programs.program import ITEMSIZES
from repertory.core.programs.schedule import Schedule
from repertory.core.seeds import Seeds
from repertory.core.tracing.function import Runtime, TracedFunction
from repertory.native.machine.runner import Crew
from tests.core.programs.compare import NoSlots, assert_native_equals_eager, normal
from tests.core.programs.test_random_graphs import random_graph
from tests.support import training

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture
def always(monkeypatch):
    """Any two strands are worth a fork, however short."""
    monkeypatch.setattr(strands, "_LEAST_NANOSECONDS", 0)


def assert_apart(schedule):
    """No byte that one strand writes is touched by the other."""

    def spans(instructions, *, written):
        for _, _, shape, operands, *_ in instructions:
            for slot, dtype, offset, strides, reach, writes in operands:
                if writes or not written:
                    last = reach + sum(
                        stride * (size - 1) for stride, size in zip(strides, shape, strict=True)
                    )
                    yield slot, offset, offset + (last + 1) * ITEMSIZES[dtype]

    for start, middle, end, _ in schedule.forks:
        both = schedule.main[start:middle], schedule.main[middle:end]
        for ours, theirs in (both, both[::-1]):
            touched = set(spans(theirs, written=False))
            for slot, first, stop in spans(ours, written=True):
                assert not any(slot == other and first < high and low < stop for other, low, high in touched)


def two_towers(x, a, b):
    x = x.tanh()
    return ((x @ a).tanh() @ a).square().mean() + ((x @ b).relu() @ b).sum(1).mean()


def test_a_policy_and_its_critic_are_one_fork_from_their_inputs_to_their_gradients():
    schedule = assert_native_equals_eager(
        two_towers, normal(256, 64), normal(64, 64), normal(64, 64), threads=2
    )
    (fork,) = schedule.forks
    products = [position for position, (each, _) in enumerate(schedule.loops) if each.kernel == "matmul"]
    # Only the product that adds up the gradient of their shared input must follow both.
    assert np.histogram(products, [0, *fork[:3], 999])[0].tolist() in ([0, 5, 6, 1], [0, 6, 5, 1])
    assert_apart(schedule)


@pytest.mark.parametrize("seed", range(12))
def test_the_strands_of_random_graphs_share_no_memory(seed, always):
    (first, makers), (second, more) = random_graph(seed), random_graph(100 + seed)

    def both(*inputs):
        inputs = [x @ torch.eye(x.shape[1]) for x in inputs]
        return *first(*inputs[: len(makers)]), *second(*inputs[len(makers) :])

    schedule = assert_native_equals_eager(
        both, *makers, *more, seed=seed, threads=2, tolerance=1e-4, nudged=True
    )
    assert schedule.forks
    assert_apart(schedule)


def test_training_gives_the_same_bits_on_any_number_of_threads(always):
    algorithm = training.make({"algorithm": "ppo", "batch_size": 13, "rollout_steps": 39}, action="box")
    trainers = [algorithm.trainer(Backend(native=True, threads=n, timed=True), Seeds(0)) for n in (1, 2)]
    for trainer in trainers:
        for seed in range(3):
            training.update(algorithm, trainer, seed)
    assert any(each.schedule.forks for each in trainers[1].runtime.executables)
    np.testing.assert_equal(*(trainer.weights().arrays for trainer in trainers))


def test_a_failed_check_in_one_strand_leaves_nothing_of_the_other(always):
    def function(_, tensors):
        x = tensors["x"][0]
        tensors["total"].add_((x.t() @ x).sum())
        product = (x @ x) @ x
        if (x @ x.t() - x).sum() < 0:
            tensors["seen"].copy_(product.sum())

    def columns(sign):
        return {"x": np.full((1, 4, 4), sign / 8, np.float32), "total": np.ones(1, np.float32), "seen": np.ones(1, np.float32)}  # fmt: skip

    traced = TracedFunction("case", function, NoSlots(), Runtime(Crew(2)))
    version = traced._version(Schedule(lower(traced.trace(None, columns(1)).program)), None, columns(1))
    other = columns(-1)
    assert version.executable.schedule.forks and traced._run(version, other, 0, 1, 1, ()) == 0
    assert (other["total"], other["seen"]) == (1, 1)
