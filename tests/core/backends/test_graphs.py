"""CUDA graphs do what eager code does. On a CPU a stand-in captures, which shows only what is captured when."""

import gc
import random

import numpy as np
import pytest
import torch
from torch import nn

from repertory.core.algorithms.acting import Way
from repertory.core.backends.device import Device
from repertory.core.backends.graphs import Graphed
from repertory.core.backends.interface import Backend
from repertory.core.backends.select import make_network
from repertory.core.seeds import Seeds
from tests.support.backend_cases import CASES, DQN_
from tests.support.training import assert_same_state, assert_same_training, make, observations, update

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def captures(monkeypatch):
    made, real = [], Device.capture

    def capture(device, call):
        replay = real(device, call) if device.cuda else call
        made.append(True)
        return replay

    monkeypatch.setattr(Device, "capture", capture)
    return made


@pytest.mark.parametrize(("case", "graphs"), [("dqn", 1), ("ppo", 2), ("sac", 2)])
def test_updates_through_graphs_equal_eager_ones(device, captures, case, graphs):
    graphed, eager = Backend(False, device, graphs=True), Backend(False, device)
    assert_same_training(make(*CASES[case]), graphed, eager, atol=1e-7)
    assert len(captures) == graphs


def test_inference_pads_to_few_graphs_and_follows_new_weights(device, captures):
    algorithm = make(DQN_)
    backends = Backend(False, device, graphs=True), Backend(False)
    networks = [make_network(algorithm.wiring.acting(), backend) for backend in backends]
    for seed, rows in enumerate([1, 3, 4, 5, 8, 7] * 5):
        weights = algorithm.trainer(Backend(False), Seeds(seed)).weights().arrays
        for network in networks:
            network.weights.assign(weights)
            network.refresh()
        batch = observations(algorithm.spaces.observation, rows, seed)
        np.testing.assert_allclose(*(network(Way("outputs"), batch)["q"] for network in networks), atol=1e-5)
    assert len(captures) == 3


class Plain(nn.Module):
    gain = 1

    def __init__(self, space):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(int(np.prod(space.shape)), 8), nn.BatchNorm1d(8), nn.Dropout(0.3)
        )

    def forward(self, x):
        return self.scaled(self.layers(x.flatten(1).float())) * self.gain

    def scaled(self, x):
        x = x.clone()
        x[:, 0] = 0.5
        return x


class Attending(Plain):
    def __init__(self, space):
        super().__init__(space)
        self.attention = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)

    def scaled(self, x):
        return self.attention(torch.stack([x, x.square()], 1)).mean(1)


class Counting(Plain):
    calls = 0

    def scaled(self, x):
        self.calls += 1
        self.last = x
        return x / self.calls


class Drawing(Plain):
    def scaled(self, x):
        return x * random.random()


class Branching(Plain):
    def scaled(self, x):
        return x if x[0, 0] > 0 else -x


class DrawingOnTheCpu(Plain):
    def scaled(self, x):
        return x * torch.rand(())


class Selecting(Plain):
    def scaled(self, x):
        return x * x.detach()[x > 0].mean()


def trained(encoder, backend, between=lambda seed: None):
    algorithm, told = make(DQN_ | {"model": {"encoder": encoder, "hidden": [8]}}), []
    trainer = algorithm.trainer(backend, Seeds(0))
    trainer.notify = told.append
    Seeds(0).seed_globals()
    for seed in range(6):  # Each has three steps.
        between(seed)
        update(algorithm, trainer, seed)
    return trainer, told


@pytest.mark.parametrize("encoder", [Plain, Attending])
def test_a_users_model_is_captured_and_again_when_an_attribute_changes(
    device, captures, monkeypatch, encoder
):
    def turn_the_knob(seed):
        monkeypatch.setattr(Plain, "gain", 1 if seed < 3 else 5)

    (graphed, told), (eager, _) = (
        trained(encoder, Backend(False, device, graphs=graphs), turn_the_knob) for graphs in (True, False)
    )
    assert len(captures) == 2 and not told
    assert_same_state(graphed, eager, atol=1e-6)


@pytest.mark.parametrize(
    ("encoder", "device", "reason"),
    [
        pytest.param(encoder, device, reason, marks=[pytest.mark.gpu] * (device == "cuda"))
        for encoder, devices, reason in [
            (Counting, "cpu cuda", "a change to"),
            (Drawing, "cpu cuda", "random"),
            (Branching, "cpu cuda", "reading a tensor's value, at test_graphs.py"),
            (DrawingOnTheCpu, "cuda", "a tensor on the CPU, at test_graphs.py"),
            (Selecting, "cuda", "a failed capture"),
        ]
        for device in devices.split()
    ],
)
def test_what_a_graph_would_get_wrong_runs_eagerly_and_says_why(captures, encoder, device, reason):
    (graphed, told), (eager, _) = (
        trained(encoder, Backend(False, device, graphs=each)) for each in (True, False)
    )
    assert not captures and len(told) == 1 and reason in told[0]
    assert_same_state(graphed, eager, atol=1e-6)


def test_it_can_be_captured_all_the_same(device, captures):
    trained(Counting, Backend(False, device, graphs=True, graphs_forced=True))
    assert len(captures) == 1


def test_a_loaded_state_replaces_what_the_graphs_held(device):
    algorithm = make(DQN_)
    trainers = [
        algorithm.trainer(Backend(False, device, graphs=graphs), Seeds(0)) for graphs in (True, False)
    ]
    for trainer in trainers:
        update(algorithm, trainer, 0)
        saved = trainer.state(), trainer.updates
        update(algorithm, trainer, 1)
        trainer.load_state(*saved)
        update(algorithm, trainer, 2)
    assert_same_state(*trainers, atol=1e-7)


def test_shapes_without_end_do_not_make_graphs_without_end(device, captures, monkeypatch):
    monkeypatch.setattr("repertory.core.backends.graphs._MOST_SHAPES", 2)
    where = Device(Backend(False, device))
    doubled = Graphed("it", lambda inputs: 2 * inputs["x"], where, roots=[], forced=False, notify=pytest.fail)
    for rows in [1, 2, 3] * 5:
        x = torch.rand(rows, 2)
        with where.computing():
            assert torch.equal(doubled({"x": x}).cpu(), 2 * x)
    assert len(captures) == 2


@pytest.mark.gpu
def test_no_garbage_is_collected_during_a_capture():
    where = Device(Backend(False, "cuda"))
    with where.computing():
        assert where.capture(lambda: (torch.ones(1, device="cuda"), gc.isenabled()))()[1] is False
    assert gc.isenabled()
