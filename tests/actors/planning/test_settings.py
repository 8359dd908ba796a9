"""A setting takes effect, means the same for any number of environments, or is refused."""

import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import repertory
from repertory.actors.commands.launch import main as launch
from repertory.core.checkpoints import file_format
from tests.support.envs import Constant


def weights_of(result):
    return file_format.read(result.run_dir / "checkpoints/latest").policies["default"].weights


@pytest.mark.parametrize(("envs", "fragment"), [(1, 20), (4, 3), (16, 1)])
def test_rewards_are_scaled_alike_however_they_are_collected(train, envs, fragment):
    policy = {"rollout_steps": 80, "batch_size": 80, "epochs": 1, "gamma": 0.9, "normalize_rewards": True}
    collector = {"count": 1, "envs": envs, "fragment": fragment}
    settings = {"policy": policy | {"normalize_observations": True}, "collector": collector}
    weights = weights_of(train("Constant", settings | {"stop.env_steps": 160}, "ppo", length=10))
    so_far = np.cumsum(0.9 ** np.arange(10))
    assert weights["moments.returns"][:, 0] == pytest.approx([160, so_far.mean(), so_far.var()], rel=1e-5)
    assert weights["moments.observation"][0, 0] == 160  # and no closing row


def check(capsys, *settings, env="CartPole-v1", algorithm="ppo"):
    Path("run.yaml").write_text(
        f"env: {{id: {env}}}\npolicy: {{algorithm: {algorithm}}}\ncluster: {{mode: serial}}"
    )
    status = launch(["run.yaml", "--check", *settings])
    return status, "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("algorithm", "settings", "key"),
    [
        ("ppo", "policy.log_std=-2", "policy.log_std"),
        ("ppo", "policy.log_std=0 preset=speed", None),  # as in a run that the first release saved
        ("ppo", "preset=speed policy.epochs=9 collector.envs=3", "preset"),
        ("ppo", "policy.unroll_len=8", "policy.unroll_len"),
        ("ppo", "policy.model.memory=8", "policy.model.memory"),
        ("ppo", "policy.model.conv_features=8", "policy.model.conv_features"),
        ("ppo", "policy.model.hidden=[] policy.model.activation=relu", "policy.model.activation"),
        ("ppo", "replay.capacity=5000", "replay"),
        ("ppo", "collector.wait_num=2", "collector.wait_num"),
        ("ppo", "collector.longest_episode=9", "collector.longest_episode"),
        ("ppo", "league.games=3", "league"),
        ("ppo", "cluster.ray.groups=3", "cluster.ray"),
        ("ppo", "env.step_timeout=3", "env.step_timeout"),
        ("ppo", "env.variants=[{},{},{}] collector.count=1 collector.envs=2", "env.variants"),
        ("a3c", "policy.batch_size=8", "policy.batch_size"),
        ("dqn", "policy.epsilon.base=0.3", "policy.epsilon.base"),
        ("dqn", "policy.epsilon.schedule=per_collector policy.epsilon.end=0.3", "policy.epsilon.end"),
        ("dqn", "replay.sampler=uniform replay.beta=1", "replay.beta"),
        ("dqn", "replay.turns.samples=64 replay.turns.updates=1 replay.samples_per_insert=4", "replay.samples_per_insert"),
        ("dqn", "policy.lr=0.1 policy.epsilon=0.1 replay.beta=1 policy.model.hidden=[8]", None),
    ],
)  # fmt: skip
def test_a_setting_that_others_leave_unused_is_named(capsys, algorithm, settings, key):
    status, said = check(capsys, *settings.split(), algorithm=algorithm)
    assert (status, re.findall(r"^warning +(\S+) is unused", said, re.MULTILINE)) == (0, [key] * bool(key))


class Broken(Constant):
    def step(self, action):
        return np.ones(2), 0, False, False, {}


@pytest.mark.parametrize(
    ("settings", "status", "said"),
    [
        ("policy.scale_actions=true", 2, "no continuous action has finite bounds"),
        ("env.id=FrozenLake-v1 policy.normalize_observations=true", 2, "the observation has none"),
        ("policy.model.conv=[[8,3,1]]", 2, "the observation has no image"),
        ("env.factory=tests.support.envs:Constant env.vector=true", 2, "only a Gymnasium id"),
        ("evaluator.every_steps=null stop.mean_return=9", 2, "no score is due"),
        ("evaluator.metric=retrun", 2, "retrun, but the measures are return, length"),
        ("evaluator.metric=win_rate", 2, "set evaluator.opponents"),
        ("env.id=FrozenLake-v1 evaluator.metric=info/porb", 2, "return, length, info/prob"),
        ("env.id=FrozenLake-v1 evaluator.metric=-info/prob", 0, "by -info/prob"),
        ("env.kwargs.hwo=1", 2, "env.kwargs has hwo, which CartPole-v1 does not take"),
        ("env.evaluation_kwargs.hwo=1", 2, "env.evaluation_kwargs has hwo"),
        ("env.variants=[{},{hwo:\t1}]", 2, "env.variants has hwo"),
        ("learner.hooks=[{call:\t'os:getpid'}]", 2, "too many positional arguments"),
        (
            "env.vector=true env.wrappers=[gymnasium.wrappers:TimeAwareObservation]",
            2,
            "set env.vector: false",
        ),
        ("env.vector=true env.kwargs.num_envs=2", 2, "set collector.envs instead"),
        ("env.id=CartPool-v1", 2, "module:id, or env.imports"),
        ("env.factory=tests.actors.planning.test_settings:Broken", 1, "observation has shape (2,)"),
        ("stop.env_steps=2000", 0, "before the first update, which needs 2,048 agent steps"),
    ],
)
def test_what_a_launch_could_not_honour_is_found_by_check(capsys, settings, status, said):
    found = check(capsys, *(setting.replace("\t", " ") for setting in settings.split(" ")))
    assert found[0] == status and said in found[1] and "/core/" not in found[1], found[1]


def test_a_missing_package_of_an_environment_is_named(capsys):
    Path("boxes.py").write_text("import pybullet_of_nobody\n")
    status, said = check(capsys, env="'boxes:Box-v0'")
    assert status == 2 and "boxes imports pybullet_of_nobody, which is not installed" in said


def test_a_run_that_made_no_update_says_so(train, capsys):
    train("Constant", {"stop.env_steps": 31, "replay.warmup": 30})
    assert "made no update, so nothing was learned" in capsys.readouterr().err


def test_where_weights_start_from_a_setting_it_holds_or_is_refused(train):
    def log_std(settings):
        small = {"policy.rollout_steps": 16, "policy.batch_size": 16, "policy.lr": 0, "stop.updates": 1}
        result = train("Cue", small | settings, "ppo", continuous=True)
        return result, weights_of(result)["constants.log_std"].item()

    first, _ = log_std({"policy.log_std": -1})
    save_file({name: array for name, array in weights_of(first).items() if "log_std" not in name}, "plain")
    assert log_std({"learner.load": first.run_dir})[1] == -1
    assert log_std({"learner.load": first.run_dir, "policy.log_std": -2})[1] == -2
    assert log_std({"learner.load": "plain", "policy.log_std": -3})[1] == -3
    for change, said in (
        ({"policy.log_std": -2}, "another policy.log_std, which only starts a run"),
        ({"learner.load": "plain"}, "another learner.load"),
        ({"policy.algorithm": "sac"}, "with policy.algorithm sac: the run is of ppo; start a new run"),
    ):
        with pytest.raises(repertory.ConfigError, match=said):
            repertory.train(first.run_dir, change, resume=True, quiet=True)


@pytest.mark.parametrize(
    ("algorithm", "column"), [("dqn", "discount"), ("ppo", "restart"), ("ppo", "log_prob")]
)
def test_a_column_cannot_take_the_name_of_another(train, algorithm, column):
    def add(steps):
        return {column: steps["reward"]}

    with pytest.raises(repertory.ConfigError, match=column):
        train("Constant", {"policy.on_episode": add}, algorithm)
