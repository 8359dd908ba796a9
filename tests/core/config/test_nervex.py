"""nerveX's configs, and environments in its style and in old Gym's."""

import collections
import json
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import repertory
from repertory.core.config.load import load_config
from tests.support.launch import command

LOG = {
    "name": "log_show",
    "type": "log_show",
    "priority": 20,
    "position": "after_iter",
    "ext_args": {"freq": 100},
}
EPS = {"type": "exp", "start": 1.0, "end": 0.05, "decay": 200000}
PONG = {
    "env": {"env_manager_type": "subprocess", "import_names": ["app_zoo.atari.envs.atari_env"], "env_type": "atari", "env_id": "PongNoFrameskip-v4", "actor_env_num": 16, "evaluator_env_num": 8, "frame_stack": 4},
    "policy": {
        "use_cuda": True, "policy_type": "dqn", "on_policy": False, "use_priority": True,
        "model": {"obs_dim": [4, 84, 84], "action_dim": 6, "encoder_kwargs": {"encoder_type": "conv2d"}, "embedding_dim": 512, "head_kwargs": {"dueling": False}},
        "learn": {"train_iteration": 20, "batch_size": 32, "learning_rate": 0.0001, "weight_decay": 0.0, "algo": {"target_update_freq": 500, "discount_factor": 0.99, "nstep": 3}},
        "collect": {"unroll_len": 1, "algo": {"nstep": 3}},
        "command": {"eps": EPS},
    },
    "replay_buffer": {"buffer_name": ["agent"], "agent": {"meta_maxlen": 10000, "max_reuse": 100, "min_sample_ratio": 1}},
    "actor": {"n_sample": 100, "traj_len": 6, "traj_print_freq": 100, "collect_print_freq": 100},
    "evaluator": {"n_episode": 4, "eval_freq": 5000, "stop_val": 20},
    "learner": {"load_path": "", "hook": {"log_show": LOG}},
    "commander": {},
}  # fmt: skip


def test_the_pong_example_launches_and_accounts_for_every_key():
    pytest.importorskip("ale_py")
    Path("pong.yaml").write_text(json.dumps(PONG))
    done = command("launch", "pong.yaml", "stop.updates=20", "evaluator.max_steps=5", "run_dir=run")
    assert done.returncode == 0 and "finished" in done.stdout, done.stderr
    unused = {line.split()[0].rpartition(".")[2] for line in done.stdout.splitlines() if "not used:" in line}
    assert unused == {"on_policy", "obs_dim", "action_dim", "encoder_type", "unroll_len", "traj_print_freq", "collect_print_freq"}  # fmt: skip
    config = load_config("run/config.yaml").config
    assert (config.env.id, config.collector.count * config.collector.envs, config.policy.n_step) == (
        "ALE/Pong-v5",
        16,
        3,
    )
    assert config.replay.turns.model_dump() == {"samples": 100, "episodes": None, "updates": 20}
    assert (config.evaluator.every_updates, config.stop.mean_return, config.replay.max_reuse) == (
        5000,
        20,
        100,
    )
    assert config.policy.epsilon.at(10**9, 200_000) == pytest.approx(0.05 + 0.95 / math.e)


def test_the_flat_spelling_reads_alike_and_errors_point_at_their_own_lines():
    Path("flat.yaml").write_text(
        "env: {env_type: mujoco, env_id: Hopper-v3, collector_env_num: 2, env_manager_type: subprocess, norm_obs: {use_norm: true},"
        " manager: {context: fork, wait_num: 1, timeout: 0.1}}\n"
        "policy: {policy_type: sac, use_priority: true, learn: {train_iteration: 4, algo: {target_theta: 0.01}}}\n"
        "replay_buffer: {replay_buffer_size: 1e5, replay_start_size: 9, max_staleness: .inf, beta: 0.5, anneal_step: 70, deepcopy: true}\n"
        "collector: {n_episode: 2, traj_len: inf}\n"
        "evaluator: {stop_value: 3}\n"
        "learner: {hook: {save: {type: save_ckpt, position: after_iter, ext_args: {freq: 50}}}}\n"
    )
    loaded = load_config("flat.yaml")
    config, replay = loaded.config, loaded.config.replay
    assert (config.env.id, config.policy.tau, config.policy.normalize_observations) == (
        "Hopper-v5",
        0.01,
        True,
    )
    assert (replay.capacity, replay.warmup, replay.max_staleness, replay.beta.at(0, 35)) == (
        100_000,
        9,
        None,
        0.75,
    )
    assert (config.collector.fragment, config.collector.timeout, replay.turns.episodes) == ("episode", 0.1, 2)
    assert (config.checkpoint.every_updates, config.stop.mean_return) == (50, 3)
    assert [line.split()[0] for line in loaded.translation if "not used" in line] == ["env.manager.context", "replay_buffer.deepcopy"]  # fmt: skip
    Path("flat.yaml").write_text(Path("flat.yaml").read_text().replace("size: 9", "size: -9"))
    with pytest.raises(repertory.ConfigError, match="flat.yaml:3: replay.warmup"):
        load_config("flat.yaml")


@pytest.mark.parametrize("count", [0, 0.5, math.nan, math.inf, "many"])
@pytest.mark.parametrize("key", ["n_sample", "batch_size", "actor_env_num"])
def test_a_count_that_makes_no_sense_is_a_config_error(key, count):
    counts = {"n_sample": 64, "batch_size": 32, "actor_env_num": 2} | {key: count}
    config = {
        "env": {"env_type": "cartpole", "actor_env_num": counts["actor_env_num"]},
        "policy": {"policy_type": "ppo", "learn": {"train_iteration": 4, "batch_size": counts["batch_size"]}},
        "actor": {"n_sample": counts["n_sample"]},
    }
    with pytest.raises(repertory.ConfigError):
        load_config(config)


def test_an_algorithm_whose_keys_are_not_translated_is_refused():
    with pytest.raises(repertory.ConfigError, match="config of td3 is not translated"):
        load_config({"env": {"env_type": "pendulum"}, "policy": {"policy_type": "td3"}})


Timestep = collections.namedtuple("Timestep", "obs reward done info")


class Theirs:
    """Two steps, in nerveX's style. It pays the action, and scores itself a hundred times that."""

    def __init__(self, cfg):
        self.scale = cfg["scale"]

    def info(self):
        observation = SimpleNamespace(shape=(1,), value={"min": 0, "max": 2, "dtype": np.float32})
        return SimpleNamespace(
            obs_space=observation, act_space=SimpleNamespace(shape=(1,), value={"min": 0, "max": 2})
        )

    def seed(self, seed):
        assert isinstance(seed, int)

    def reset(self):
        self.time = self.total = 0
        return np.zeros(1)

    def step(self, action):
        self.time, self.total = self.time + 1, self.total + int(action[0])
        info = {"final_eval_reward": self.scale * self.total} if self.time == 2 else {}
        return Timestep(np.array([self.time]), np.float32(action), self.time == 2, info)


def test_its_environments_train_and_epsilon_falls_by_updates(monkeypatch):
    from repertory.core import registry

    monkeypatch.setitem(registry.NAMES, "env", {})
    repertory.register("env", "theirs", Theirs)
    config = {
        "env": {"env_type": "theirs", "scale": 100, "actor_env_num": 4},
        "policy": {"policy_type": "dqn", "learn": {"train_iteration": 5}, "command": {"eps": {"type": "linear", "start": 1, "end": 0, "decay": 200}}},
        "actor": {"n_sample": 16},
        "evaluator": {"n_episode": 2, "eval_freq": 100},
    }  # fmt: skip
    with repertory.Run(config, {"cluster.mode": "serial"}) as run:
        assert run.train(updates=20)["collector/return"] < 1.5
        run.train(updates=200)
        metrics = run.train(updates=50)
    assert (metrics["collector/return"], metrics["evaluator/return"]) == (2, 200)


def test_old_gyms_time_limit_is_a_truncation(train):
    from repertory.core.algorithms.dqn import DQN

    Box, Discrete = (type(name, (SimpleNamespace,), {}) for name in ("Box", "Discrete"))
    discounts = set()

    class Old:
        observation_space, action_space = Box(low=0, high=1, shape=(1,), dtype=np.float32), Discrete(n=2)

        def reset(self):
            return np.zeros(1)

        def step(self, action):
            return np.ones(1), 0, True, {"TimeLimit.truncated": action == 1}

    class Watching(DQN):
        def update(self, trainer, batch):
            discounts.update(zip(batch.host["action"].tolist(), batch.host["discount"].tolist(), strict=True))
            yield from super().update(trainer, batch)

    train("Trace", {"env.factory": Old, "policy.gamma": 0.5, "stop.updates": 5}, Watching)
    assert discounts == {(0, 0), (1, 0.5)}
