import numpy as np
import pytest

from bench import ours
from repertory.core.backends.interface import Backend
from repertory.core.preparing import samples
from repertory.core.seeds import Seeds
from repertory.native import STEP, TERMINATED, returns
from repertory.native.machine import runner
from tests.support.training import make, step_fields


@pytest.mark.parametrize("capacity", [2**16, 2**20])
def test_replay(benchmark, capacity):
    assert benchmark(ours.replay_cycle(capacity)).max() == 1


@pytest.mark.parametrize("kernel", ["gae", "td_lambda", "n_step", "vtrace", "monte_carlo"])
def test_returns(benchmark, kernel):
    mark = np.tile(np.array([STEP] * 128 + [TERMINATED], np.int8), 64)
    reward, value = np.random.default_rng(0).random((2, len(mark)), np.float32)
    arguments = {
        "n_step": (reward, value, mark, 0.99, 3),
        "vtrace": (reward, value, value, mark, 0.99),
        "monte_carlo": (reward, mark, 0.99),
    }.get(kernel, (reward, value, mark, 0.99, 0.95))
    assert np.isfinite(benchmark(getattr(returns, kernel), *arguments)).all()


@pytest.mark.parametrize("backend", [*runner.instruction_sets(), "pytorch"])
@pytest.mark.parametrize(("width", "rows"), [(64, 64), (64, 256), (256, 256), (1024, 256)])
def test_update(benchmark, backend, width, rows):
    """One step of DQN on one thread: three forward passes, the backward pass, clipping and Adam."""
    algorithm = make({"algorithm": "dqn", "batch_size": rows, "model": {"hidden": [width, width]}})
    batch = samples.batch(algorithm, step_fields(algorithm), algorithm.wants, 1, np.random.default_rng(0))
    trainer = algorithm.trainer(Backend(native=backend != "pytorch"), Seeds(0))
    data = trainer.put(batch)
    runner.use_instruction_set(runner.instruction_sets()[-1] if backend == "pytorch" else backend)
    try:
        for _ in range(2):  # These are traced.
            trainer.step(data, slice(None), 1e-6)
        benchmark(trainer.step, data, slice(None), 1e-6)
    finally:
        runner.use_instruction_set(runner.instruction_sets()[-1])
    assert trainer.metrics()["grad_norm"] > 0
