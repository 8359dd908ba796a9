"""Stable-Baselines3's saved policies and its `VecEnv`, from the real package."""

import json
import zipfile

import gymnasium
import numpy as np
import pytest
import torch

import repertory
from repertory.core.envs.sb3_vector import SB3VectorEnv
from tests.support import envs
from tests.support.levels import CONFIG, Level

sb3 = pytest.importorskip("stable_baselines3")
vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
pytestmark = pytest.mark.usefixtures("one_thread")
SMALL = {"net_arch": [9, 7], "activation_fn": torch.nn.ELU}
OURS = {"policy.model": {"hidden": [9, 7], "activation": "elu"}}


class Mixed(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict(
        place=gymnasium.spaces.Discrete(4), bytes=gymnasium.spaces.Box(0, 255, (3,), np.uint8)
    )
    action_space = gymnasium.spaces.MultiDiscrete([3, 2])

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0, True, False, {}


def saved(algorithm, env, **arguments):
    """One with weights so far from their start that every layer matters."""
    model = getattr(sb3, algorithm.upper())("MultiInputPolicy" if env is Mixed else "MlpPolicy", env() if env is Mixed else env, seed=0, device="cpu", **arguments)  # fmt: skip
    with torch.no_grad():
        for parameter in model.policy.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    model.save("theirs.zip")
    return model


def start(algorithm, env, settings):
    config = {
        "policy": {"algorithm": algorithm},
        "cluster": {"mode": "serial"},
        "learner": {"load": "theirs.zip"},
    }
    return repertory.Run(config, settings | {"evaluator.episodes": 0, "learner.native": False}, env=env)


@pytest.mark.parametrize(
    ("algorithm", "env", "theirs", "ours"),
    [
        ("ppo", "Acrobot-v1", {}, {}),
        ("ppo", "Pendulum-v1", SMALL, OURS),
        ("ppo", Mixed, SMALL, OURS),
        ("dqn", "FrozenLake-v1", {}, {}),
        ("sac", "Pendulum-v1", SMALL, OURS),
    ],
)
def test_a_saved_policy_acts_the_same_here(algorithm, env, theirs, ours):
    model = saved(algorithm, env, policy_kwargs=dict(theirs))
    with start(algorithm, env, ours) as run:
        policy = repertory.load_policy(run.save())
    model.observation_space.seed(0)
    for observation in (model.observation_space.sample() for _ in range(40)):
        assert policy.act(observation) == pytest.approx(
            model.predict(observation, deterministic=True)[0], abs=1e-4
        )
    tensor = model.policy.obs_to_tensor(observation)[0]
    values = {
        "ppo": lambda: model.policy.predict_values(tensor),
        "dqn": lambda: model.q_net(tensor).max(),
        "sac": lambda: min(model.critic(tensor, model.actor(tensor, deterministic=True))),
    }
    assert policy.value(observation) == pytest.approx(values[algorithm]().item(), rel=1e-3)
    if "log_std" in dict(model.policy.named_parameters()):
        assert policy.module["log_std"].tolist() == model.policy.log_std.tolist()


def test_settings_that_would_act_otherwise_are_named_and_no_pickle_is_read():
    saved("ppo", "CartPole-v1", policy_kwargs=dict(SMALL))
    with zipfile.ZipFile("theirs.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    data = json.loads(members["data"])
    for value in data.values():
        if isinstance(value, dict) and ":serialized:" in value:
            value[":serialized:"] = "not a pickle"
    with zipfile.ZipFile("theirs.zip", "w") as archive:
        for name, content in (members | {"data": json.dumps(data)}).items():
            archive.writestr(name, content)

    start("ppo", "CartPole-v1", OURS).stop()
    for algorithm, env, settings, said in [
        ("ppo", "CartPole-v1", {}, r"needs policy.model.hidden: \[9, 7\] and policy.model.activation: elu"),
        (
            "ppo",
            "CartPole-v1",
            OURS | {"policy.normalize_observations": True},
            "normalize_observations: false",
        ),
        ("dqn", "CartPole-v1", OURS, "needs policy.algorithm: ppo"),
        ("ppo", "Acrobot-v1", OURS, "does not fit the model"),
    ]:
        with pytest.raises(repertory.ConfigError, match=said):
            start(algorithm, env, settings)
    saved("ppo", "CartPole-v1", policy_kwargs={"activation_fn": lambda: torch.nn.ReLU()})
    with pytest.raises(repertory.ConfigError, match="an activation that the default model lacks"):
        start("ppo", "CartPole-v1", {})
    saved("td3", "Pendulum-v1", policy_kwargs={"net_arch": [4]}, buffer_size=9)
    with pytest.raises(repertory.ConfigError, match="is of another algorithm"):
        start("sac", "Pendulum-v1", {})


def traces():
    def make():  # Its own wrappers keep the last observation by reference.
        return gymnasium.wrappers.TransformObservation(envs.Trace((2, 3)), np.copy, None)

    return vec_env.DummyVecEnv([make] * 3)


def test_a_vec_envs_endings_keep_their_kind_and_their_last_observation():
    env = SB3VectorEnv(traces(), scoring=False)
    before, _ = env.reset(seed=0)
    kinds = set()
    for _ in range(30):
        after, _, terminated, truncated, info = env.step(np.zeros(3, int))
        for row in np.flatnonzero(terminated | truncated):
            assert (
                info["final_obs"][row][envs.TIME] == before[row][envs.TIME] + 1 and after[row][envs.TIME] == 0
            )
            assert terminated[row] == before[row][envs.TERMINATES] != truncated[row]
            kinds.add(bool(terminated[row]))
        before = after
    assert kinds == {True, False}


def normalized(norm_obs):
    return vec_env.VecNormalize(vec_env.DummyVecEnv([lambda: Level(2)] * 2), norm_obs=norm_obs)


def test_a_vec_env_is_trained_on_called_and_scored_in_its_own_rewards():
    with repertory.Run(CONFIG, {"env.kwargs.norm_obs": False}, env=normalized) as run:
        run.call_envs("set_level", 5)
        metrics = run.train(env_steps=128)
        assert (metrics["collector/info/level"], run.evaluate(3)["returns"]) == (5, [8, 8, 8])
    with pytest.raises(repertory.ConfigError, match="use policy.normalize_observations"):
        repertory.train(CONFIG, {"env.kwargs.norm_obs": True, "run_dir": "other"}, env=normalized)


@pytest.mark.parametrize("kind", ["info", "method"])
def test_a_vec_envs_masks_are_those_of_the_observation_that_it_shows(kind):
    class OneDoor(Level):
        def action_masks(self):
            return np.arange(2) == (self.draw + self.time) % 2

        def reset(self, **arguments):
            return super().reset(**arguments)[0], self.info()

        def step(self, action):
            assert OneDoor.action_masks(self)[action]
            return *super().step(action)[:4], self.info()

        def info(self):
            return {"action_mask": OneDoor.action_masks(self)} if kind == "info" else {}

    class InInfo(OneDoor):
        def __getattribute__(self, name):
            if name == "action_masks":
                raise AttributeError(name)
            return super().__getattribute__(name)

    env = vec_env.DummyVecEnv([InInfo if kind == "info" else OneDoor] * 2)
    assert repertory.train(CONFIG, {"stop.env_steps": 128}, env=env, quiet=True).env_steps == 128
