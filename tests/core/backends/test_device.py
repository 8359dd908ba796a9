"""A GPU computes what a CPU does, whatever else the process does with it."""

import gc
import mmap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from repertory.core.algorithms.acting import Way
from repertory.core.backends.device import Device, Gate
from repertory.core.backends.interface import Backend
from repertory.core.backends.select import make_network
from repertory.core.preparing import samples
from repertory.core.seeds import Seeds
from repertory.parts import Batch
from tests.support.backend_cases import DQN_, ON_GPU, PPO_
from tests.support.training import (
    assert_same_state,
    assert_same_training,
    make,
    observations,
    step_fields,
    update,
)

gpu = pytest.mark.gpu
CPU, EAGER, GRAPHS = Backend(False), Backend(False, "cuda"), Backend(False, "cuda", graphs=True)


@pytest.fixture(autouse=True)
def _whole_float32():
    """By default, PyTorch lets a GPU convolve with fewer bits."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


def test_a_thread_is_alone_only_when_no_other_works():
    gate, working, seen = Gate(), set(), []

    def work(name):
        for turn in range(300):
            with gate.shared(), gate.shared():
                if turn % 3:
                    working.add(name)
                    threading.Event().wait(1e-5)
                    working.remove(name)
                else:
                    with gate.alone(), gate.shared():
                        working.add(name)
                        threading.Event().wait(1e-5)
                        seen.append(set(working))
                        working.remove(name)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    assert len(seen) == 300 and all(len(names) == 1 for names in seen)


@gpu
@pytest.mark.parametrize("case", ON_GPU)
@pytest.mark.parametrize("backend", [EAGER, GRAPHS], ids=["eager", "graphs"])
def test_a_gpu_trains_as_the_cpu_does(case, backend):
    assert_same_training(make(*ON_GPU[case]), backend, CPU, atol=2e-4)


@gpu
@pytest.mark.parametrize(("policy", "cell"), [(DQN_, "gru"), (PPO_ | {"rollout_steps": 40}, "lstm")])
def test_a_recurrent_model_does_too(policy, cell):
    algorithm = make(policy | {"model": {"recurrent": cell, "memory": 8}, "unroll_len": 4, "batch_size": 12})
    trainers = [algorithm.trainer(backend, Seeds(0)) for backend in (GRAPHS, CPU)]
    for trainer in trainers:
        for seed in range(6):
            host = samples.batch(
                algorithm, step_fields(algorithm), algorithm.wants, 1, np.random.default_rng(seed)
            )
            list(algorithm.learn(trainer, Batch(host, trainer.put_ahead(host)(), 0)))
    assert_same_state(*trainers, atol=2e-4)


def page_of(value):
    memory = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), np.uint8)
    memory[:] = value
    return memory


@gpu
def test_memory_is_pinned_for_as_long_as_its_device_lasts():
    device, memory = Device(EAGER), page_of(1)
    device.pin(memory)
    assert torch.from_numpy(memory).is_pinned()
    del device
    gc.collect()
    assert not torch.from_numpy(memory).is_pinned()


@gpu
def test_new_memory_at_an_old_address_is_what_gets_copied(caplog):
    for value in range(5):
        device, memory = Device(EAGER), page_of(value)
        device.pin(memory)
        assert device.put({"x": memory})["x"].unique().tolist() == [value]
        del device, memory
    assert not caplog.text


@gpu
def test_memory_that_cannot_be_pinned_costs_only_a_warning(caplog):
    device, memory = Device(EAGER), page_of(3)
    device.pin(memory)
    device.pin(memory)
    assert "could not pin" in caplog.text and (device.put({"x": memory})["x"] + 1).unique().tolist() == [4]


@gpu
def test_a_users_update_can_compute_on_its_batch_and_on_what_a_step_wrote():
    algorithm = make(DQN_ | {"model": {"hidden": [4096] * 4}, "batch_size": 4096})
    trainer = algorithm.trainer(EAGER, Seeds(0))
    for seed in range(3):
        host = samples.batch(
            algorithm, step_fields(algorithm), algorithm.wants, 1, np.random.default_rng(seed)
        )
        host["priority"][:], host["weight"][:] = -1, 1
        data = trainer.put(host)
        trainer.step(data, slice(None), 0)
        assert data["priority"].min() >= 0


@gpu
def test_inference_never_has_a_trainers_stream():
    def streams(**kwargs):
        return {Device(EAGER, **kwargs)._stream.cuda_stream for _ in range(33)}

    assert not streams(serving=True) & {*streams(), torch.cuda.current_stream().cuda_stream}


class Noisy(torch.nn.Linear):
    def __init__(self, space):
        super().__init__(int(np.prod(space.shape)), 8)

    def forward(self, x):
        return torch.dropout(super().forward(x.flatten(1).float()), 0.5, self.training)


@gpu
def test_the_gpus_generator_goes_on_from_a_saved_state():
    algorithm = make(DQN_ | {"model": {"encoder": Noisy}})
    trainer = algorithm.trainer(GRAPHS, Seeds(0))
    for seed in range(2):
        update(algorithm, trainer, seed)
    saved = trainer.state(), trainer.updates
    expected = update(algorithm, trainer, 2)
    again = algorithm.trainer(GRAPHS, Seeds(1))
    again.load_state(*saved)
    np.testing.assert_allclose(update(algorithm, again, 2), expected, atol=1e-6)


@gpu
def test_one_thread_can_capture_while_another_trains_with_random_draws():
    algorithm, served = make(DQN_ | {"model": {"encoder": Noisy}}), threading.Event()

    def train(batches):
        trainer = algorithm.trainer(GRAPHS, Seeds(0))
        torch.cuda.manual_seed(0)
        while trainer.updates < 3 * max(batches, 3) or not (batches or served.is_set()):
            update(algorithm, trainer, trainer.updates)
        return trainer

    acting = make(DQN_)
    networks = [make_network(acting.wiring.acting(), backend) for backend in (GRAPHS, CPU)]
    for network in networks:
        network.weights.assign(acting.trainer(CPU, Seeds(0)).weights().arrays)
        network.refresh()
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train, 0)
        try:
            for rows in [2**power for power in range(9) for _ in range(6)]:
                batch = observations(acting.spaces.observation, rows, rows)
                np.testing.assert_allclose(
                    *(each(Way("outputs"), batch)["q"] for each in networks), atol=1e-5
                )
        finally:
            served.set()
    disturbed = training.result()
    assert_same_state(disturbed, train(disturbed.updates // 3), atol=1e-6)
