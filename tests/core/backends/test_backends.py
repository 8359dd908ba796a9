"""What the backends must agree on beyond `test_textbook.py`: metrics, encodings, and saved state."""

import numpy as np
import pytest
import torch

from repertory.core.algorithms.acting import Way
from repertory.core.algorithms.context import Batch
from repertory.core.backends.interface import Backend
from repertory.core.backends.native.flat_model import weight_fields
from repertory.core.backends.select import make_network
from repertory.core.data import columns, fragments
from repertory.core.data.columns import unprefixed
from repertory.core.errors import ConfigError
from repertory.core.models import running_moments
from repertory.core.models.modules import Model
from repertory.core.seeds import Seeds
from tests.support.backend_cases import CASES, DQN_, PPO_
from tests.support.envs import SPACES, Cue
from tests.support.training import assert_same_state, assert_same_training, make, observations, update

NATIVE, TORCH = Backend(native=True), Backend(native=False)
gpu = pytest.mark.gpu


@pytest.mark.parametrize("case", CASES)
def test_losses_gradients_and_updates_in_a_row_match_pytorch(case):
    assert_same_training(make(*CASES[case]), NATIVE, TORCH)


@pytest.mark.parametrize("case", ["dqn", "ppo", "sac"])
@pytest.mark.parametrize("threads", [2, 9])
def test_threads_share_a_batch_without_changing_the_update(case, threads):
    assert_same_training(make(*CASES[case]), Backend(True, threads=threads), NATIVE)


@pytest.mark.parametrize("backend", [NATIVE, TORCH])
def test_an_illegal_next_action_is_left_out_of_the_target(backend):
    algorithm = make({"algorithm": "dqn", "model": {"hidden": []}, "batch_size": 3, "lr": 0}, "masked")
    trainer = algorithm.trainer(backend, Seeds(0))
    trainer.load_weights({"heads.q.0.weight": np.zeros((3, 3)), "heads.q.0.bias": np.array([1, 1000, 5])})
    step = fragments.step_fields(algorithm.spaces.seen, algorithm.choice)
    host = columns.allocate(algorithm.wants.fields(step), 3)
    host["next_observation['action_mask']"][:] = [[1, 0, 1], [1, 0, 0], [0, 0, 0]]
    host["discount"][:], host["weight"][:] = (1, 1, 0), 1
    list(algorithm.update(trainer, batch := Batch(host, trainer.put(host), 0)))
    assert trainer.fetch(batch.data["priority"]).tolist() == [4, 0, 1]
    assert all(np.isfinite(array).all() for array in trainer.state().values())


def test_moments_are_those_of_everything_counted():
    values, kept = np.random.default_rng(0).normal(100, 3, (1000, 2)), np.zeros((3, 2), np.float32)
    for part in np.split(values, [1, 10, 400]):
        kept = running_moments.merged(kept, running_moments.of(part))
    np.testing.assert_allclose(kept, [[1000, 1000], values.mean(0), values.var(0)], 1e-4)


@pytest.mark.parametrize(
    "observation", ["box", "bytes", "discrete", "multi_discrete", "multi_binary", "nested"]
)
def test_acting_matches_pytorch(observation):
    algorithm = make(PPO_, observation, "bounded")
    weights = algorithm.trainer(NATIVE, Seeds(0)).weights().copy()
    weights["constants.log_std"][:] = -1, 2
    outputs = []
    for backend in (NATIVE, TORCH):
        network = make_network(algorithm.wiring.acting(), backend)
        network.weights.assign(weights)
        network.refresh()
        outputs.append(network(Way("outputs"), observations(algorithm.spaces.observation, 5, 0)))
        assert list(network.weights.arrays) == list(weight_fields(algorithm.model))
    for name in ("policy", "log_std"):
        np.testing.assert_allclose(outputs[0][name], outputs[1][name], atol=1e-6)


def continue_from(trainer, algorithm, backend):
    again = algorithm.trainer(backend, Seeds(1))
    again.load_state(trainer.state(), trainer.updates)
    again.rng.bit_generator.state = trainer.rng.bit_generator.state
    return again


@pytest.mark.parametrize("case", ["dqn dueling", "ppo continuous", "ppo masked", "sac"])
@pytest.mark.parametrize(
    "before", [NATIVE, TORCH, pytest.param(Backend(False, "cuda", graphs=True), marks=gpu)]
)
@pytest.mark.parametrize("after", [NATIVE, TORCH])
def test_saved_state_gives_the_same_next_update_on_either_backend(case, before, after):
    algorithm = make(*CASES[case])
    trainer = algorithm.trainer(before, Seeds(0))
    for seed in range(2):
        update(algorithm, trainer, seed)
    again = continue_from(trainer, algorithm, after)
    for each in (trainer, again):
        update(algorithm, each, 2)
    assert_same_state(again, trainer)
    if before == after:
        np.testing.assert_equal(again.state(), trainer.state())


@pytest.mark.parametrize(
    ("observation", "model"),
    [
        ("image", {}),
        ("board", {}),
        ("mixed", {}),
        ("image_last", {"conv": [[4, 3, 2]], "hidden": [8], "activation": "elu"}),
        (Cue.observation_space, {"factory": "tests.support.models:Whole"}),
        (Cue.observation_space, {"encoder": "tests.support.models:CueEncoder"}),
    ],
)
def test_other_models_train_and_resume_exactly_in_pytorch(observation, model):
    algorithm = make(DQN_ | {"model": model}, observation)
    trainer = algorithm.trainer(TORCH, Seeds(0))
    start = trainer.weights().copy()
    update(algorithm, trainer, 0)
    again = continue_from(trainer, algorithm, TORCH)
    np.testing.assert_equal(update(algorithm, again, 1), update(algorithm, trainer, 1))
    np.testing.assert_equal(again.state(), trainer.state())
    assert all(
        (start[name] != array).any() for name, array in unprefixed("weights/", trainer.state()).items()
    )


def test_pixels_stay_bytes_until_the_device_and_are_convolved_channels_last():
    algorithm, seen = make(DQN_ | {"model": {}}, "image_last"), []
    trainer = algorithm.trainer(TORCH, Seeds(0))
    image = trainer._model.encoder[0]
    image.register_forward_pre_hook(lambda _, x: seen.append(x[0].dtype == torch.uint8))
    image.layers.register_forward_pre_hook(
        lambda _, x: seen.append(x[0].is_contiguous(memory_format=torch.channels_last))
    )
    update(algorithm, trainer, 0)
    assert seen and all(seen)


class Knobbed(torch.nn.Module):
    """Its outputs depend on an attribute, and on a branch that the observations decide."""

    gain = 1

    def __init__(self, space):
        super().__init__()

    def forward(self, x):
        x = x.flatten(1).float()
        return self.gain * (x if x.max() < 100 else -x)


def test_repeated_acting_gives_new_arrays_and_follows_rows_attributes_and_branches(monkeypatch):
    algorithm = make({"algorithm": "dqn", "model": {"encoder": Knobbed}})
    networks = [make_network(algorithm.wiring.acting(), Backend(native)) for native in (True, False)]
    for network in networks:
        network.weights.assign(algorithm.trainer(Backend(False), Seeds(0)).weights().arrays)
        network.refresh()
    results = []
    for seed, (rows, gain, shift) in enumerate(
        [*[(5, 1, 0)] * 4, (6, 1, 0), (5, 1, 0), (5, 1, 200), (5, 1, 0), (5, 2, 0), (5, 1, 0)]
    ):
        monkeypatch.setattr(Knobbed, "gain", gain)
        inputs = observations(algorithm.spaces.observation, rows, seed)
        inputs["observation"] += shift
        results.append([network(Way("outputs"), inputs)["q"] for network in networks])
    for native, eager in results:
        np.testing.assert_allclose(native, eager, rtol=1e-4, atol=1e-5)
    assert networks[0].runner.traced.shortcut(Way("outputs"), 5)


def test_convolving_in_tiles_changes_nothing():
    image, pixels = Model(make(DQN_ | {"model": {}}, "image").model, Seeds(0)).encoder[0], torch.randint(256, (3, 2, 36, 40))  # fmt: skip
    assert image.in_tiles
    torch.testing.assert_close(image(pixels.byte()), image.layers(pixels / 255))


def test_a_model_of_the_wrong_width_is_refused():
    algorithm = make(DQN_ | {"model": {"factory": "tests.support.models:wrong_width"}}, SPACES["tuple"][1])
    with pytest.raises(ConfigError, match=r"'q' is a tensor \[rows, 3\]"):
        weight_fields(algorithm.model)


@pytest.mark.parametrize("backend", [NATIVE, TORCH])
def test_nan_weights_can_be_neither_published_nor_saved(backend):
    trainer = make(DQN_).trainer(backend, Seeds(0))
    trainer.load_weights({name: array * np.nan for name, array in trainer.weights().copy().items()})
    for read in (trainer.weights, trainer.state):
        with pytest.raises(FloatingPointError, match="NaN"):
            read()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_bf16_stays_near_float32(device):
    algorithm, priorities = make(DQN_ | {"lr": 0}), []
    for bf16 in (False, True):
        priorities.append(
            update(algorithm, algorithm.trainer(Backend(False, device, bf16=bf16), Seeds(0)), 0)
        )
    assert 0 < np.abs(priorities[0] - priorities[1]).max() < 0.02
