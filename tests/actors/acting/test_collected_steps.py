"""What reaches the learner is exactly what the environments did, in every mode."""

import numpy as np
import pytest

import repertory
from repertory.core.algorithms.dqn import DQN
from repertory.core.checkpoints import file_format
from tests.support import audit
from tests.support.envs import SPACES

SMALL = {"collector.envs": 2, "collector.fragment": 4, "policy.model.hidden": [8], "policy.batch_size": 4}
QUEUE = SMALL | {"replay.sampler": "fifo", "replay.capacity": 200}
ROUNDS = SMALL | {"policy.rollout_steps": 32, "policy.epochs": 1}


@pytest.fixture
def log(tmp_path):
    return str(tmp_path / "log")


@pytest.mark.parametrize("placement", [{"inference": "collector"}, {"inference": "learner"}, {"inference": "learner", "overlap": True}])  # fmt: skip
def test_every_step_arrives_once_with_its_exact_window(train, mode, log, placement):
    settings = QUEUE | {"policy.log": log, "collector": placement, "stop.env_steps": 2000}
    result = train("Trace", settings, audit.AuditedDQN, mode)
    rows = audit.read(log)
    audit.check(rows, n_step=3, once=True)
    assert result.env_steps == result.agent_steps == 2000
    assert len(rows) == 4 * result.updates > 2000 - 4 * 2 - 4  # less the open windows, and part of a batch


def test_windows_are_exact_in_a_ring_of_eight(train, mode, log):
    ring = {"capacity": 8, "warmup": 8, "samples_per_insert": 4}
    settings = SMALL | {"policy.log": log, "collector.count": 1, "replay": ring, "stop.env_steps": 1000}
    result = train("Trace", settings, audit.AuditedDQN, mode, lengths=[2, 5])
    audit.check(audit.read(log), n_step=3)
    assert result.updates == 1000 - 8


@pytest.mark.parametrize("autoreset", ["NextStep", "SameStep", "Disabled"])
def test_a_vector_environments_reset_step_is_neither_stored_nor_counted(mode, log, autoreset):
    config = {
        "env": {"factory": "tests.support.envs:vector_trace", "kwargs": {"mode": autoreset}},
        "policy": {"algorithm": audit.AuditedDQN, "log": log, "n_step": 1},
        "cluster": {"mode": mode},
    }
    result = repertory.train(config, QUEUE | {"policy.batch_size": 1, "stop.env_steps": 600}, quiet=True)
    rows = audit.read(log)
    audit.check(rows, once=True)
    assert len(rows) == result.env_steps == result.agent_steps in (600, 601)


@pytest.mark.parametrize("settings", [QUEUE, ROUNDS | {"policy.rollout_steps": 128}], ids=["dqn", "ppo"])
def test_a_batch_environments_steps_arrive_once_and_exact(mode, log, settings):
    """A round is more fragments than there are slots, so those are written again before it is whole."""
    algorithm = audit.AuditedDQN if settings is QUEUE else audit.AuditedPPO
    config = {
        "env": {"factory": "tests.support.batches:Traces"},
        "policy": {"algorithm": algorithm, "log": log},
    }
    repertory.train(config, settings | {"cluster.mode": mode, "stop.env_steps": 640}, quiet=True)
    rows = audit.read(log)
    audit.check(rows, 3 if settings is QUEUE else 1, once=True)
    assert len(rows) > 620 and np.abs(rows["drift"]).max() < 1e-5


@pytest.mark.parametrize("inference", ["collector", "learner"])
def test_at_lag_zero_ppos_first_ratio_is_one(train, mode, log, inference):
    settings = ROUNDS | {
        "policy.log": log,
        "collector.inference": inference,
        "stop.env_steps": 640,
        "policy.lr": 0.01,
    }
    train("Trace", settings, audit.AuditedPPO, mode)
    rows = audit.read(log)
    audit.check(rows, once=True)
    assert len(rows) == 640 and np.abs(rows["drift"]).max() < 1e-5


def test_with_a_lag_ppo_trains_on_older_steps(train, log):
    train(
        "Trace",
        ROUNDS | {"policy.log": log, "policy.lag": 1, "stop.env_steps": 640, "policy.lr": 0.01},
        audit.AuditedPPO,
    )
    rows = audit.read(log)
    audit.check(rows, once=True)
    assert len(rows) == 640 and np.abs(rows["drift"]).max() > 1e-3


@pytest.mark.parametrize("slow", ["dqn", "ppo"])
def test_two_policies_whose_lanes_fill_at_different_rates_both_move_on(train, mode, tmp_path, slow):
    rounds = {"algorithm": audit.AuditedPPO, "rollout_steps": 32, "epochs": 1}
    ratio = {"algorithm": audit.AuditedDQN, "replay": {"warmup": 20, "samples_per_insert": 4}}
    policies = {
        "fast": rounds | {"agents": ["fast_*"], "log": f"{tmp_path}/fast"},
        "slow": (ratio if slow == "dqn" else rounds) | {"agents": ["slow"], "log": f"{tmp_path}/slow"},
    }
    settings = SMALL | {"policies": policies, "collector.count": 1, "stop.env_steps": 1800}
    result = train("Shifts", settings, mode=mode)
    fast_rows, slow_rows = audit.read(tmp_path / "fast"), audit.read(tmp_path / "slow")
    audit.check(fast_rows, once=True)
    audit.check(slow_rows, 3 if slow == "dqn" else 1)
    assert result.agent_steps == 200 * (9 + 4 + 2)  # in each of 200 episodes of 9 env steps
    assert 0.9 * 200 * 13 < len(fast_rows) <= 200 * 13
    assert len(slow_rows) == (4 * (400 - 20) if slow == "dqn" else 384)
    assert repertory.load_policy(result.run_dir, name="slow").act(np.zeros(5)) in (0, 1)
    with pytest.raises(ValueError, match="has fast, slow"):
        repertory.load_policy(result.run_dir)


@pytest.mark.parametrize(("terminates", "value"), [(False, 10), (True, 5)])
def test_truncation_bootstraps_and_termination_does_not(train, mode, terminates, value):
    """Reward 1 and gamma 0.9, ended every 3 steps. A termination here sets both flags.

    Then two errors of 1 - 0.1 q balance one that Huber's loss clips to 1, at q = 5.
    """
    policy = {"gamma": 0.9, "n_step": 1, "epsilon": 1, "target_every": 25, "model": {"hidden": []}}
    policy["lr"] = {"start": 0.05, "end": 0}
    settings = {"policy": policy, "replay": {"sampler": "uniform", "warmup": 100}, "stop.env_steps": 20_000}
    result = train("Constant", settings, mode=mode, terminates=terminates)
    weights = file_format.read(result.run_dir / "checkpoints/latest").policies["default"].weights
    q = weights["heads.q.0.weight"][:, 0] + weights["heads.q.0.bias"]
    np.testing.assert_allclose(q, value, atol=0.5)


@pytest.mark.parametrize(
    ("algorithm", "observation", "action"),
    [
        ("dqn", "nested", "discrete"),
        ("dqn", "multi_discrete", "discrete"),
        ("ppo", "tuple", "bounded"),
        ("ppo", "multi_binary", "box"),
        ("ppo", "discrete", "discrete"),
        ("ppo", "image", "discrete"),
    ],
)
def test_every_action_is_in_its_space(train, mode, algorithm, observation, action):
    settings = (ROUNDS if algorithm == "ppo" else QUEUE) | {"stop.env_steps": 320, "evaluator.episodes": 1}
    settings["collector.inference"] = "learner"
    result = train("Spaced", settings, algorithm, mode, observation=observation, action=action)
    policy = repertory.load_policy(result.run_dir)
    assert result.updates and result.best_return == 4
    for deterministic in (True, False):
        assert SPACES[action].contains(policy.act(SPACES[observation].sample(), deterministic=deterministic))


def test_every_environments_seed_differs_and_follows_from_the_runs(train, tmp_path):
    def seeds(seed, mode):
        log = tmp_path / f"{seed}-{mode}"
        train("Seeded", QUEUE | {"seed": seed, "stop.env_steps": 16}, mode=mode, log=str(log))
        return set(log.read_text().split())

    first = seeds(0, "serial")
    assert len(first) == 4 and first == seeds(0, "processes") and not first & seeds(1, "processes")


@pytest.mark.parametrize(("priority", "mode"), [("nan", "processes"), ("inf", "serial"), ("-1", "serial")])
def test_a_bad_priority_is_an_error_that_names_its_source(train, mode, priority):
    class Broken(DQN):
        def loss(self, model, batch):
            results = super().loss(model, batch)
            results["priority"][0] = float(priority)
            return results

    with pytest.raises(
        repertory.RunError, match=f"(?s)learner failed.*policy default gave priorities.*{priority}"
    ):
        train("Trace", {"stop.env_steps": 5000}, Broken, mode)


def test_evaluation_gives_each_environment_a_fixed_quota(train, mode):
    result = train(
        "short_or_long", QUEUE | {"evaluator": {"episodes": 10, "envs": 2}, "stop.env_steps": 64}, mode=mode
    )
    assert result.best_return == 50.5


@pytest.mark.parametrize("ratio", [0.5, 16])
@pytest.mark.parametrize("collectors", [1, 3])
def test_more_collectors_do_not_change_the_updates_per_step(train, mode, ratio, collectors):
    settings = {"collector.count": collectors, "replay.samples_per_insert": ratio, "stop.env_steps": 8000}
    assert train("Trace", settings, mode=mode).updates == (8000 - 1000) * ratio // 64
