"""A user's module is run as written, and the default network suits the observation."""

import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import repertory
from repertory.core.algorithms import lookup
from repertory.core.checkpoints import file_format
from repertory.core.config.load import load_config
from repertory.core.data.policy_spaces import Spaces
from repertory.core.data.spaces import Space
from repertory.core.models.modules import Model
from repertory.core.seeds import Seeds
from tests.support.masked import Cellar

SMALL = {
    "ppo": {"rollout_steps": 16, "batch_size": 16, "epochs": 1},
    "appo": {"rollout_steps": 16, "batch_size": 16, "epochs": 1},
    "impala": {"batch_size": 16},
    "a3c": {},
    "dqn": {"batch_size": 16, "target_every": 5},
    "sac": {"batch_size": 16, "random_steps": 0},
}
RELEASED = Path(__file__).parents[2] / "data/format-1/first-network"


class Cliff(gymnasium.Env):
    """Shows 7 for two steps, then a terminal 0."""

    observation_space = spaces.Box(0, 9, (1,))

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([7]), {}

    def step(self, action):
        self.time += 1
        return np.float32([7 * (self.time < 2)]), 1.0, self.time == 2, False, {}


class Picky(nn.Module):
    """Raises if it is run in any way but the one that its author would expect."""

    def __init__(self, space):
        super().__init__()
        self.frozen, self.free = nn.Linear(1, 2).requires_grad_(False), nn.Linear(2, 2)
        nn.init.ones_(self.frozen.weight)
        self.kept = nn.Dropout(0.5).eval()
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("tried", torch.tensor(False))

    def train(self, mode=True):
        super().train(mode)
        self.kept.eval()
        return self

    def forward(self, x):
        assert not self.kept.training and not (self.training and torch.is_inference_mode_enabled())
        if self.training:
            self.mean.lerp_(x.mean().detach(), 0.5)
        x /= x.clone()  # in place, and NaN for a terminal observation
        return self.free(self.frozen(x))


def config(algorithm, settings=None):
    replay = {"warmup": 16, "samples_per_insert": 16} if algorithm in ("dqn", "sac") else {}
    return {
        "env": {"kwargs": {"continuous": algorithm == "sac"}},
        "policy": {"algorithm": algorithm, **SMALL[algorithm], **(settings or {})},
        "replay": replay,
        "collector": {"count": 1, "envs": 2, "fragment": 4},
        "evaluator": {"episodes": 1},
        "supervision": {"max_restarts": 0},
        "cluster": {"mode": "serial"},
        "stop": {"updates": 14},
    }


def weights_in(run_dir):
    return file_format.read(run_dir / "checkpoints/latest").policies["default"].weights


@pytest.mark.parametrize("algorithm", SMALL)
def test_modes_frozen_parts_buffers_and_terminal_observations(algorithm):
    settings = config(algorithm, {"weight_decay": 0.1, "model": {"encoder": Picky, "hidden": []}})
    weights = weights_in(repertory.train(settings, env=Cliff, quiet=True).run_dir)
    assert weights["encoder.frozen.weight"].tolist() == [[1], [1]]
    assert weights["encoder.mean"] == pytest.approx(7, abs=0.01)  # which no terminal 0 has reached


def test_a_module_that_a_factory_hands_out_again_is_copied():
    backbone, dropout, modes = nn.Linear(1, 2), nn.Dropout(0.5), []
    dropout.register_forward_hook(lambda own, *_: modes.append((own.training, torch.is_grad_enabled())))
    before = backbone.weight.clone()
    for encoder in (lambda _: nn.Sequential(backbone), lambda _: nn.Sequential(nn.Linear(1, 2), dropout)):
        repertory.train(config("dqn", {"model": {"encoder": encoder}}), env=Cliff, quiet=True)
    assert torch.equal(backbone.weight, before) and backbone.weight.requires_grad
    assert (False, True) not in modes and modes[-1] == (False, False) and (True, True) in modes


class Unregistered(nn.Linear):
    def __init__(self, space):
        super().__init__(1, 2)
        self.projection = torch.randn(2, 2)

    def forward(self, x):
        return super().forward(x + 1) @ self.projection


class Drifting(nn.Identity):
    mean = 0.0

    def forward(self, x):
        self.mean = x.mean().item() if self.training else self.mean
        return x - self.mean


class Mixing(nn.Identity):
    def forward(self, x):
        return x.cumsum(0)


class Gaussian(nn.Linear):
    def __init__(self, space, outputs):
        super().__init__(1, 2)
        self.spread = nn.Parameter(torch.tensor([-3.0]))

    def forward(self, x):
        policy, value = super().forward(x).split(1, 1)
        return {"policy": policy, "value": value, "log_std": self.spread, "about": ["no tensor"]}


def test_a_model_may_give_its_own_log_std():
    result = repertory.train(
        config("ppo"), {"env.kwargs.continuous": True}, env=Cliff, model=Gaussian, quiet=True
    )
    weights = weights_in(result.run_dir)
    assert weights["constants.log_std"] == -1 and 0 < abs(weights["module.spread"] + 3) < 0.1


def test_the_plan_says_where_a_model_breaks_an_assumption(capsys):
    noisy = {"model": {"encoder": lambda _: nn.Sequential(nn.Linear(1, 2), nn.Dropout(0.5))}}
    for algorithm, told in (("ppo", True), ("dqn", False)):
        repertory.train(config(algorithm, noisy), {"stop.updates": 1}, env=Cliff, quiet=True)
        assert ("first ratio is then not 1" in capsys.readouterr().err) == told
    with pytest.raises(repertory.ConfigError, match="encoder.projection is drawn anew.*register_buffer"):
        repertory.train(config("ppo", {"model": {"encoder": Unregistered}}), env=Cliff, quiet=True)
    with pytest.raises(repertory.ConfigError, match="encoder.mean changes in training"):
        repertory.train(config("dqn", {"model": {"encoder": Drifting}}), env=Cliff, quiet=True)
    repertory.train(config("dqn", {"model": {"encoder": Mixing}}), {"stop.updates": 1}, env=Cliff, quiet=True)
    assert "depends on the others in its batch" in capsys.readouterr().err
    with pytest.raises(repertory.ConfigError, match="every parameter of the model is frozen"):
        repertory.train(config("dqn"), env=Cliff, model=nn.Linear(1, 2).requires_grad_(False), quiet=True)


@pytest.mark.parametrize(
    ("algorithm", "method"), [("ppo", "log_prob_and_entropy"), ("dqn", "loss"), ("sac", "_value_and_entropy")]
)
def test_an_override_is_never_skipped(algorithm, method):
    base, calls = lookup.find(algorithm), []

    def counted(self, *arguments):
        calls.append(1)
        return getattr(base, method)(self, *arguments)

    own = type("Own", (base,), {method: counted})
    repertory.train(config(algorithm), {"stop.updates": 2}, env=Cliff, algorithm=own, quiet=True)
    assert len(calls) >= 2


def default_model(observation, **model):
    settings = load_config({"env": {"id": "unused"}, "policy": {"algorithm": "dqn", "model": model}}).config
    own = Spaces(Space.of(observation, ""), Space.of(spaces.Discrete(2), ""))
    return Model(lookup.find("dqn")(settings.policy, own).model, Seeds(0))


@pytest.mark.parametrize(
    ("shape", "sides"),
    [
        ((36, 40), (0, 1)),
        ((3, 36, 40), (1, 2)),
        ((36, 40, 3), (0, 1)),
        ((4, 36, 40, 3), (1, 2)),
        ((4, 3, 36, 40), (2, 3)),
        ((36, 40, 3, 4), (0, 1)),
        ((4, 36, 40, 1), (1, 2)),
    ],
)
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_every_layout_of_an_image_is_convolved_over_its_sides(shape, sides, dtype):
    model = default_model(spaces.Box(0, 255, shape, dtype))
    image = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (2, *shape)).astype(dtype))
    others = [axis for axis in range(len(shape)) if axis not in sides]
    planes = image.permute(0, *(axis + 1 for axis in (*others, *sides))).reshape(2, -1, 36, 40)
    torch.testing.assert_close(model.encoder(image), model.encoder[0].layers(planes / 255), atol=1e-5, rtol=0)


def test_entries_beside_an_image_get_hidden_layers_and_a_table_no_convolutions():
    image, table = spaces.Box(0, 255, (3, 36, 36), np.uint8), spaces.Box(-1, 1, (40, 40))
    assert len(default_model(image).heads["q"]) == 1
    assert len(default_model(spaces.Dict(image=image, speed=spaces.Box(0, 1, (2,)))).heads["q"]) == 5
    assert default_model(table).spec.plain
    assert default_model(spaces.Box(0, 1, (6, 7, 20))).encoder[0].planes == (20, 6, 7)
    assert default_model(spaces.Box(0, 4000, (64, 64), np.uint16)).encoder[0].scale == 1 / 4000
    assert (
        sum(p.numel() for p in default_model(spaces.Box(0, 255, (480, 640, 3), np.uint8)).parameters()) < 15e6
    )


def test_a_released_run_keeps_its_network(tmp_path):
    run_dir = Path(shutil.copytree(RELEASED, tmp_path / "old"))
    expected, env = json.loads((run_dir / "expected.json").read_text()), Cellar()

    def actions(path):
        policy = repertory.load_policy(path)
        return [int(policy.act(env.reset(seed=seed)[0])) for seed in range(len(expected))]

    assert actions(run_dir) == expected
    torch.save({name: torch.tensor(array) for name, array in weights_in(run_dir).items()}, "plain.pt")
    still = {"policy.lr": 0, "stop.updates": 1, "import_paths": [], "env.factory": Cellar}
    for start in (run_dir, "plain.pt"):
        result = repertory.train(run_dir / "config.yaml", still | {"learner.load": start}, quiet=True)
        assert actions(result.run_dir) == expected
    repertory.train(run_dir, still | {"stop.updates": 22}, resume=True, quiet=True)
    assert actions(run_dir / "checkpoints/latest") == expected
