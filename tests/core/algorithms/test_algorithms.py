"""Each algorithm learns tasks whose answer is known, on every kind of space, in every arrangement."""

import numpy as np
import pytest

import repertory
from repertory.core.checkpoints import file_format
from tests.support import audit
from tests.support.envs import SPACES, Doors, Recall
from tests.support.quick import DISCRETE, QUICK, until


@pytest.mark.parametrize("algorithm", ["appo", "impala", "a3c", "sac", "td3"])
@pytest.mark.parametrize("native", [True, False])
def test_each_learns_to_answer_a_cue(train, algorithm, native):
    settings = QUICK[algorithm] | until(0.9) | {"learner.native": native}
    result = train("Cue", settings, algorithm, continuous=algorithm not in DISCRETE)
    policy = repertory.load_policy(result.run_dir)
    answers = [np.ravel(policy.act({"cue": cue, "noise": np.zeros(2)}))[0] for cue in (-1, 0, 1)]
    assert result.status == "solved" and answers == pytest.approx([-1, 0, 1], abs=0.3)


@pytest.mark.parametrize(
    ("algorithm", "inference"),
    [
        ("appo", "learner"),
        ("impala", "collector"),
        ("a3c", "collector"),
        ("sac", "learner"),
        ("td3", "collector"),
    ],
)
def test_each_learns_from_an_attached_host_and_through_a_resume(
    launch, closing, tmp_path, algorithm, inference
):
    config = tmp_path / "cue.yaml"
    config.write_text(f"env: {{factory: 'tests.support.envs:Cue'}}\npolicy: {{algorithm: {algorithm}}}")
    settings = {
        "env.kwargs.continuous": algorithm not in DISCRETE,
        "cluster.listen": "127.0.0.1:0",
        "collector.count": 0,
    }
    run = launch(QUICK[algorithm] | settings | {"collector.inference": inference, "stop.updates": 5}, config)
    closing(run.attach("--collectors", 2))
    assert run.wait()["updates"] == 5
    resumed = launch(until(0.9) | {"stop.updates": None, "collector.count": 1}, resume=run.run_dir)
    assert resumed.wait()["status"] == "solved"


@pytest.mark.parametrize(
    ("algorithm", "action"),
    [
        ("dqn", "multi_discrete"),
        ("ppo", "multi_discrete"),
        ("appo", "hybrid"),
        ("impala", "multi_binary"),
        ("a3c", "tuple"),
        ("sac", "bounded"),
        ("sac", "hybrid"),
    ],
)
def test_each_finds_the_best_of_composite_actions(train, algorithm, action):
    normalized = algorithm != "a3c"
    settings = QUICK[algorithm] | until(0.8, episodes=5) | {"policy.normalize_observations": normalized}
    result = train("Dials", settings, algorithm, action=action, level=1000 * normalized)
    assert result.status == "solved"
    assert SPACES[action].contains(repertory.load_policy(result.run_dir).act(np.float32([1000])))
    if normalized:
        weights = file_format.read(result.run_dir / "checkpoints/best").policies["default"].weights
        assert weights["moments.observation"][1:, 0] == pytest.approx([1000, 1], abs=0.3)


def test_sacs_actions_are_on_one_scale_in_warm_up_and_after(tmp_path):
    from repertory.core.algorithms.sac import SAC
    from tests.support.envs import Spaced

    given, stored = [], []

    class Watched(Spaced):
        def step(self, action):
            given.append(action)
            return super().step(action)

    class Watching(SAC):
        def update(self, trainer, batch):
            stored.extend(batch.host["action"].copy())
            yield from super().update(trainer, batch)

    config = {
        "policy": {"batch_size": 4, "random_steps": 200, "model": {"hidden": [4]}},
        "replay": {"sampler": "fifo"},
    }
    settings = {"collector": {"count": 1, "envs": 1}, "stop.env_steps": 400, "cluster.mode": "serial"}
    env, settings["evaluator.episodes"] = lambda: Watched(action="bounded"), 0
    repertory.train(config, settings, env=env, algorithm=Watching, quiet=True)
    np.testing.assert_allclose(given, [2.5, 0.1] + np.array([2.5, 0.2]) * stored, atol=1e-6)
    assert np.abs(np.array(stored[:200]).std(0) - 3**-0.5).max() < 0.1


@pytest.mark.parametrize("algorithm", [*DISCRETE, "sac"])
@pytest.mark.parametrize("where", ["info", "observation"])
def test_a_mask_holds_in_exploring_training_scoring_and_acting(train, algorithm, where):
    inference = "collector" if algorithm == "a3c" or where == "info" else "learner"
    settings = QUICK[algorithm] | until(3, episodes=1) | {"collector.inference": inference}
    result = train("Doors", settings, algorithm, where=where)  # which raises at a forbidden action
    policy, env = repertory.load_policy(result.run_dir), Doors(where)
    observation, info = env.reset()
    assert result.best_return == 3 and policy.act(observation, mask=info.get("action_mask")) == 1
    assert policy.act(observation, mask=[1, 0, 0, 0], deterministic=False) == 0
    for bad in ([0, 0, 0, 0], [0, 0, -np.inf, 0], *([[0, 0, 1, 1]] if isinstance(observation, dict) else [])):
        with pytest.raises(ValueError, match="mask must"):
            policy.act(observation, mask=bad)


@pytest.mark.parametrize("autoreset", ["NextStep", "SameStep", "Disabled"])
def test_a_vector_environments_masks_hold_too(autoreset):
    env = {"factory": "tests.support.envs:vector_doors", "kwargs": {"mode": autoreset}}
    config = {"env": env, "policy": {"algorithm": "dqn"}, "cluster": {"mode": "serial"}}
    assert repertory.train(config, QUICK["dqn"] | until(3, episodes=1), quiet=True).best_return == 3


@pytest.mark.parametrize(
    ("algorithm", "cell", "inference"),
    [
        ("ppo", "lstm", "collector"),
        ("appo", "gru", "learner"),
        ("dqn", "lstm", "learner"),
        ("sac", "gru", "collector"),
    ],
)
def test_memory_solves_what_the_same_run_without_it_cannot(train, algorithm, cell, inference):
    settings = QUICK[algorithm] | until(0.99, episodes=100) | {"collector.inference": inference}
    settings |= {"policy.unroll_len": 4, "evaluator.envs": 100} | (
        {"policy.burn_in": 2} if algorithm in ("dqn", "sac") else {}
    )
    result = train("Recall", settings | {"policy.model": {"recurrent": cell, "memory": 16}}, algorithm)
    assert result.status == "solved"
    assert train("Recall", settings | {"stop.env_steps": 2 * result.env_steps}, algorithm).best_return < 0.7
    policy, env = repertory.load_policy(result.run_dir), Recall()
    for seed in range(10):
        policy.reset()
        observation, _ = env.reset(seed=seed)
        for _ in range(4):
            observation, reward, *_ = env.step(policy.act(observation))
        assert reward == 1


def test_at_lag_zero_a_recurrent_normalised_ppos_first_ratio_is_one(train):
    from repertory.core.algorithms.ppo import PPO

    firsts = []

    class Watching(PPO):
        def update(self, trainer, batch):
            for step, _ in enumerate(super().update(trainer, batch)):
                kl = trainer.metrics()["kl"]
                firsts.extend([kl] * (step == 0))
                yield

    policy = {
        "rollout_steps": 64,
        "batch_size": 32,
        "unroll_len": 8,
        "lr": 0.05,
        "normalize_observations": True,
    }
    train("Trace", {"policy": policy, "policy.model.recurrent": "lstm", "stop.env_steps": 640}, Watching)
    assert len(firsts) == 10 and max(map(abs, firsts)) < 1e-7


def test_whole_episodes_reach_replay_exactly(train, mode, tmp_path):
    settings = {
        "collector.fragment": "episode",
        "replay.sampler": "fifo",
        "policy.log": str(tmp_path / "log"),
    }
    result = train(
        "Trace", settings | {"policy.batch_size": 1, "stop.env_steps": 3000}, audit.AuditedDQN, mode
    )
    rows = audit.read(tmp_path / "log")
    audit.check(rows, 3, once=True)
    _, first, counts = np.unique(rows["observation"][:, 0], return_index=True, return_counts=True)
    assert (counts == rows["observation"][first, 2]).all() and 2700 < len(rows) == result.agent_steps < 3000


@pytest.mark.parametrize(
    ("algorithm", "action", "settings", "message"),
    [
        ("dqn", "box", {}, "dqn cannot serve the action space Box.*; ppo, appo, impala, a3c, sac, td3 can"),
        ("td3", "discrete", {}, "td3 cannot serve.*Discrete.*; dqn, ppo, appo, impala, a3c, sac can"),
        ("sac", "unbounded", {}, "needs finite bounds; ppo, appo, impala, a3c can"),
        ("ppo", "bytes", {}, "a Box must hold floats; wrap the environment"),
        ("a3c", "box", {"collector.inference": "learner"}, "collectors hold the weights"),
        (
            "ppo",
            "box",
            {"policy": {"model": {"recurrent": "gru"}, "unroll_len": 7}},
            "multiple of policy.unroll_len",
        ),
        ("ppo", "multi_binary", {"env.kwargs.observation": "masked"}, "has 3 flags, but .* has 6 choices"),
        ("ppo", "box", {"learner.count": 2}, "needs cluster.mode processes"),
    ],
)
def test_what_cannot_be_served_is_refused_with_what_can(train, algorithm, action, settings, message):
    with pytest.raises(repertory.ConfigError, match=message):
        train("Spaced", settings, algorithm, action=action)


def test_atari_is_preprocessed_learns_on_clipped_rewards_and_is_scored_on_whole_games():
    pytest.importorskip("ale_py")
    from repertory.core.algorithms.dqn import DQN

    rewards = set()

    class Watching(DQN):
        def update(self, trainer, batch):
            assert batch.host["observation"].shape[1:] == (4, 84, 84)
            rewards.update(batch.host["reward"].tolist())
            yield from super().update(trainer, batch)

    config = {
        "env": {"id": "ALE/MsPacman-v5", "kwargs": {"episodic_life": True}},
        "policy": {"algorithm": Watching, "n_step": 1, "model": {"conv": [[2, 8, 8]], "conv_features": 4}},
        "collector": {"count": 1, "envs": 2},
        "replay": {"capacity": 2000, "warmup": 400, "samples_per_insert": 4},
        "evaluator": {"episodes": 1},
    }
    result = repertory.train(config, {"stop.env_steps": 600, "cluster.mode": "serial"}, quiet=True)
    metrics = (result.run_dir / "metrics.jsonl").read_text()
    length = float(metrics.partition('"evaluator/length": ')[2].partition(",")[0])
    assert rewards == {0, 1} and result.best_return % 10 == 0 < result.best_return and length > 300
