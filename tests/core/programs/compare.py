"""Holds a function of tensors, as a program, to the same function in eager PyTorch."""

import numpy as np
import torch

from repertory.core.programs.lowering import lower
from repertory.core.programs.schedule import Schedule
from repertory.core.tracing.function import Runtime, TracedFunction
from repertory.core.tracing.watcher import unwatched
from repertory.native.machine.runner import Crew

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 1e-40, 1e30, -1e30, 100.0, -100.0]


class NoSlots:
    def __init__(self, *roots):
        self.arrays, self._roots = {}, roots

    def tensors(self):
        return ()

    def roots(self):
        return self._roots


def normal(*shape, dtype=np.float32):
    return lambda rng: rng.standard_normal(shape).astype(dtype)


def positive(*shape):
    return lambda rng: rng.uniform(0.1, 3, shape).astype(np.float32)


def integers(low, high, *shape, dtype=np.int64):
    return lambda rng: rng.integers(low, high, shape).astype(dtype)


def flags(*shape):
    return lambda rng: rng.random(shape) < 0.5


def special(*shape, share=0.3):
    """Normal numbers, among which are NaN, infinities, zeros and extremes."""
    return lambda rng: np.where(
        rng.random(shape) < share, rng.choice(SPECIAL, shape), 3 * rng.standard_normal(shape)
    ).astype(np.float32)


def results_and_gradients(function, inputs, gradients):
    """The function's results, and then the gradients of a fixed mixture of them at its inputs and parameters."""
    inputs = [x.clone().requires_grad_(gradients and x.is_floating_point()) for x in inputs]
    results = function(*inputs)
    results = list(results) if isinstance(results, tuple | list) else [results]
    trained = [y for y in results if y.requires_grad]
    if gradients and trained:
        parameters = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
        loss = sum((y * (torch.arange(y.numel()) % 7 - 2.5).reshape(y.shape)).sum() for y in trained)
        found = torch.autograd.grad(
            loss, [x for x in inputs + parameters if x.requires_grad], allow_unused=True
        )
        results += [gradient for gradient in found if gradient is not None]
    return [y.detach() for y in results]


def assert_native_equals_eager(
    function, *makers, gradients=True, seed=0, threads=1, tolerance=2e-5, nudged=False
):
    """Traces on one set of inputs, and compares on others, so that a frozen value would show.

    With `nudged`, a result may also be off by a few times what rounding the inputs does to PyTorch's own.
    """
    rng = np.random.default_rng(seed)
    draw = lambda: [np.array(make(rng)) for make in makers]  # noqa: E731

    def eager(arrays):
        return [
            y.numpy() for y in results_and_gradients(function, list(map(torch.from_numpy, arrays)), gradients)
        ]

    def write(_, tensors):
        inputs = [tensors[f"in{i}"][0] for i in range(len(makers))]
        with unwatched():  # A case may choose its operations by a seeded generator.
            for i, result in enumerate(results_and_gradients(function, inputs, gradients)):
                tensors[f"out{i}"][0] = result

    def columns_for(arrays):
        outputs = {f"out{i}": np.zeros((1, *y.shape), y.dtype) for i, y in enumerate(examples)}
        return {f"in{i}": x[None].copy() for i, x in enumerate(arrays)} | outputs

    examples = eager(draw())
    traced = TracedFunction("case", write, NoSlots(), Runtime(Crew(threads) if threads > 1 else None))
    columns = columns_for(draw())
    trace = traced.trace(None, columns)
    assert trace.watcher.problem is None, trace.watcher.problem
    version = traced._version(Schedule(lower(trace.program)), None, columns)
    version.trace = trace
    state = function.state_dict() if isinstance(function, torch.nn.Module) else {}
    for attempt in range(2):
        arrays, before = draw(), {name: tensor.clone() for name, tensor in state.items()}
        torch.manual_seed(attempt)
        expected = eager(arrays) + [tensor.numpy().copy() for tensor in state.values()]
        near = expected
        if nudged:
            torch.manual_seed(attempt)
            near = eager(
                [np.nextafter(x, rng.choice(np.float32([-np.inf, np.inf]), x.shape)) for x in arrays]
            )
        for name, tensor in state.items():
            tensor.copy_(before[name])
        torch.manual_seed(attempt)
        columns = columns_for(arrays)
        assert traced._run(version, columns, 0, 1, 1, ()) == 1
        actual = [columns[f"out{i}"][0] for i in range(len(examples))] + [
            tensor.numpy() for tensor in state.values()
        ]
        for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            if theirs.dtype.kind != "f":
                np.testing.assert_array_equal(ours, theirs, err_msg=f"result {number}")
                continue
            usual = np.abs(theirs[np.abs(theirs) < 1e4])
            floor = tolerance * max(usual.max(initial=0), 1)
            if nudged:
                floor += 4 * np.abs(near[number] - theirs).max()
            np.testing.assert_allclose(
                ours, theirs, rtol=10 * tolerance, atol=floor, err_msg=f"result {number}"
            )
    return version.executable.schedule
