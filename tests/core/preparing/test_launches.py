"""Whole runs with users' code: what the plan says, which processes import PyTorch, and what is cached."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

from repertory.core.backends.interface import Backend
from repertory.core.backends.select import make_network
from repertory.core.checkpoints.export import ExportedPolicy
from repertory.core.checkpoints.loading import LoadedCheckpoint
from repertory.core.data.columns import allocate
from repertory.core.preparing import cache, prepare
from repertory.core.seeds import Seeds
from repertory.native.machine import runner
from repertory.parts import DQN, PPO
from tests.support.launch import command
from tests.support.training import assert_same_state, make, step_fields, update

pytestmark = pytest.mark.usefixtures("one_thread")

ENV = """
import sys
import gymnasium
import knobs

class Watched(gymnasium.Wrapper):
    def step(self, action):
        knobs.SETTINGS["action"] = 1
        with open("steps-" + open("/proc/self/comm").read().strip(), "a") as file:
            print("torch" in sys.modules, action, file=file)
        return super().step(action)
"""
MODELS = """
import torch
from torch import nn
from knobs import SETTINGS

def normed(space, outputs):
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 2))

class Steered(nn.Linear):
    def __init__(self, space, outputs):
        super().__init__(4, 2)
        self.settings = SETTINGS

    def forward(self, x):
        return super().forward(x) + 1000 * torch.eye(2)[self.settings["action"]]

class Counting(Steered):
    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return super().forward(x)
"""


def launch_with(model, *more):
    for name, text in {"watched": ENV, "models": MODELS, "knobs": "SETTINGS = {'action': 0}"}.items():
        Path(f"{name}.py").write_text(text)
    Path("mine.yaml").write_text(
        "env: {id: CartPole-v1, wrappers: ['watched:Watched']}\n"
        f"policy: {{algorithm: dqn, epsilon: 0, model: {{factory: 'models:{model}'}}}}\n"
        "collector: {count: 1, envs: 1}\nreplay: {warmup: 64}\nevaluator: {episodes: 1}\nstop: {env_steps: 256}\n"
    )
    done = command("launch", "mine.yaml", "run_dir=run", *more)
    Path("steps-probe").unlink(missing_ok=True)
    processes = [[line.split() for line in path.read_text().splitlines()] for path in Path().glob("steps-*")]
    return done, processes


def test_a_users_model_runs_natively_and_only_the_learner_imports_pytorch():
    done, processes = launch_with("normed", "--profile")
    assert "updates      native kernels" in done.stdout, done.stderr
    assert len(processes) == 2 and {imported for steps in processes for imported, _ in steps} == {"False"}
    assert re.search(r"% .* native_layer_norm \(layer_norm\)", Path("run/profile/breakdown.txt").read_text())


def test_a_model_follows_state_that_it_shares_with_its_collectors_environment():
    done, processes = launch_with("Steered")
    assert "updates      native kernels" in done.stdout, done.stderr
    for steps in processes:
        assert [action for _, action in steps] == ["0"] + ["1"] * (len(steps) - 1)


def test_the_plan_names_the_line_that_needs_pytorch_and_native_true_refuses_it():
    done, _ = launch_with("Counting", "--check")
    assert re.search(r"updates +PyTorch on cpu.*\(a change to calls, at models.py:19\)", done.stdout)
    done, _ = launch_with("Counting", "--check", "learner.native=true")
    assert done.returncode == 2 and "a change to calls, at models.py:19, needs PyTorch" in done.stderr


def final_weights(result):
    return (
        LoadedCheckpoint(
            result.run_dir / "checkpoints/latest", {"policy.algorithm": "dqn"}, trust=True, with_env=False
        )
        .checkpoint.policies["default"]
        .weights
    )


def test_a_rehearsal_leaves_nothing_behind_and_a_late_change_is_followed(train, tmp_path):
    seen = []

    class Noting(DQN):
        weight = 0

        def update(self, trainer, batch):
            seen.append(trainer.updates)
            with (tmp_path / "log").open("a") as file:
                print(trainer.updates, file=file)
            for _ in super().update(trainer, batch):
                Noting.weight = int(trainer.updates >= 60)
                yield

        def loss(self, model, batch):
            results = super().loss(model, batch)
            return results | {
                "loss": results["loss"] + self.weight * model["q"](batch.observation).square().mean()
            }

    outcomes = []
    for native in (True, False):
        seen.clear(), (tmp_path / "log").write_text("")
        Noting.weight = 0
        settings = {
            "learner.native": native,
            "stop.updates": 90,
            "policy.epsilon": 1,
            "replay.sampler": "uniform",
            "collector": {"count": 1, "inference": "collector"},
        }
        weights = final_weights(train("Cue", settings, Noting))
        outcomes.append((list(seen), (tmp_path / "log").read_text(), weights))
    assert outcomes[0][:2] == outcomes[1][:2]
    for name, array in outcomes[0][2].items():
        np.testing.assert_allclose(array, outcomes[1][2][name], atol=1e-4)


class Noisy(nn.Linear):
    def __init__(self, space):
        super().__init__(6, 4)

    def forward(self, x):
        return super().forward(x.flatten(1).float() + torch.randn(6))


class Mixing(Noisy):
    def forward(self, x):
        return nn.Linear.forward(self, (x - x.mean(0)).flatten(1).float())


class Accumulating(Noisy):
    def forward(self, x):
        self.bias.add_(1)
        return nn.Linear.forward(self, x.flatten(1).float())


@pytest.mark.parametrize(
    ("encoder", "reason"),
    [
        (Noisy, "a random draw, at test_launches.py"),
        (Mixing, "depends on the other rows"),
        (Accumulating, "a change to a tensor"),
    ],
)
def test_acting_that_cannot_be_cut_into_other_batches_stays_in_pytorch(encoder, reason):
    assert (
        reason
        in prepare.for_acting(make({"algorithm": "dqn", "model": {"encoder": encoder}})).acting_obstacle
    )


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize(("space", "faster"), [("box", True), (Box(0, 255, (84, 84, 4), np.uint8), False)])
def test_auto_leaves_large_convolutions_to_pytorch(space, faster):
    algorithm = make({"algorithm": "ppo"}, space)
    assert prepare.for_training(algorithm, step_fields(algorithm)).training_faster == faster


class TestTheCache:
    POLICY = {"algorithm": "ppo", "rollout_steps": 39, "batch_size": 16, "epochs": 2}  # noqa: RUF012

    @pytest.fixture(autouse=True)
    def _empty(self, tmp_path, monkeypatch):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def programs(self, **policy):
        algorithm = make(self.POLICY | policy)
        algorithm.wiring.adopt(prepare.for_training(algorithm, step_fields(algorithm)))
        return algorithm

    def test_its_programs_train_as_pytorch_does_without_any_tracing(self, monkeypatch):
        self.programs(lr=0.5)
        monkeypatch.setattr("repertory.core.tracing.trace.Trace", None)
        algorithm = self.programs(lr=0.003, clip=0.05)
        trainers = [algorithm.trainer(Backend(native), Seeds(0)) for native in (True, False)]
        for trainer in trainers:
            trainer.most_steps = 10
            update(algorithm, trainer, 0)
        assert_same_state(*trainers)

    def test_a_setting_of_the_loss_has_its_own_entry_and_users_code_has_none(self, monkeypatch):
        (
            self.programs(),
            self.programs(entropy=0.1),
            self.programs(value_weight=0.1),
        )  # A schedule is an input.
        files = set(cache.folder().iterdir())
        loss = PPO.loss
        monkeypatch.setattr(PPO, "loss", lambda *arguments: loss(*arguments), raising=False)
        assert not self.programs(entropy=0.2).wiring.programs.ready_to_train
        assert len(files) == 3 and set(cache.folder().iterdir()) == files

    def test_machines_that_share_it_keep_their_own_estimates(self):
        seconds = set()
        for name in runner.instruction_sets():  # The last is the one that was in use.
            runner.use_instruction_set(name)
            seconds.add(self.programs().wiring.programs.step_seconds)
        assert len(seconds) == len(runner.instruction_sets())

    @pytest.mark.parametrize("name", ["dqn", "ppo", "appo", "impala", "a3c", "sac"])
    def test_no_built_in_act_reads_a_setting_so_none_need_be_in_its_key(self, name):
        algorithm = make({"algorithm": name}, action=Box(-1, 1, (2,)) if name == "sac" else "discrete")
        acting = algorithm.wiring.acting()
        ways = [algorithm.wiring.way(exploring=exploring) for exploring in (True, False)]
        inputs = [allocate(acting.functions[way].inputs, 2) for way in ways]
        algorithm.settings = None
        network = make_network(acting, Backend(False))
        assert all(len(network(*call)["action"]) == 2 for call in zip(ways, inputs, strict=True))

    def test_a_damaged_file_or_a_folder_that_cannot_be_written_costs_only_time(self, monkeypatch):
        self.programs()
        for path in cache.folder().iterdir():
            path.write_bytes(path.read_bytes()[:100])
        assert self.programs().wiring.programs.ready_to_train
        monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
        assert self.programs().wiring.programs.ready_to_train


class Padded(nn.Module):
    """It needs at least one token in a row, as its space promises, and its outputs see the padded ones."""

    def __init__(self, space, outputs):
        super().__init__()
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True), 1)

    def forward(self, observation):
        padding = torch.arange(3) >= observation["count"]
        logits = self.layers(observation["tokens"], src_key_padding_mask=padding)[..., 0]
        return torch.distributions.Categorical(logits=logits).probs


def test_a_padded_transformer_is_native_acts_as_it_trains_and_exports(tmp_path):
    space = Dict({"count": Box(1, 3, (1,), np.int64), "tokens": Box(-1, 1, (3, 4))})
    algorithm = make({"algorithm": "dqn", "batch_size": 13, "model": {"factory": Padded}}, space, Discrete(3))
    assert algorithm.spaces.observation.blank(1)["observation['count']"] == 1
    assert prepare.for_training(algorithm, step_fields(algorithm)).training_obstacle is None
    policy = ExportedPolicy(algorithm, algorithm.trainer(Backend(True), Seeds(0)).weights().arrays)
    observation = {"count": torch.tensor([[1], [2]]), "tokens": torch.rand(2, 3, 4)}
    with torch.no_grad():
        acting = policy.model(observation)["q"]
    (tmp_path / "policy.pt2").write_bytes(policy.as_program())
    (actions,) = torch.export.load(tmp_path / "policy.pt2").module()(*observation.values())
    assert actions.tolist() == acting.argmax(1).tolist()
    torch.testing.assert_close(policy.model.train()(observation)["q"], acting)
