import numpy as np
import pytest

import repertory
from repertory.core.checkpoints import file_format

CUE = {"evaluator": {"episodes": 30, "every_steps": 512}, "stop": {"mean_return": 0.9, "env_steps": 60_000}}
FAST = {
    "dqn": {"replay.warmup": 200},
    "ppo": {"policy": {"rollout_steps": 256, "batch_size": 64, "epochs": 4, "lr": 0.003}},
}


def assert_answers_cues(result, **options):
    policy = repertory.load_policy(result.run_dir, **options)
    answers = [np.ravel(policy.act({"cue": cue, "noise": np.zeros(2)}))[0] for cue in (-1, 0, 1)]
    assert result.status == "solved" and answers == pytest.approx([-1, 0, 1], abs=0.3)


@pytest.mark.parametrize(
    ("algorithm", "settings", "continuous"),
    [
        ("dqn", {"policy.dueling": True, "policy.weight_decay": 1e-5}, False),
        (
            "dqn",
            {"policy.epsilon.schedule": "per_collector", "replay": {"max_reuse": 32, "max_staleness": 500}},
            False,
        ),
        ("dqn", {"policy.quantiles": 5}, False),
        ("dqn", {"learner.native": False, "collector.inference": "collector"}, False),
        ("ppo", {"policy": {"lag": 2, "value_clip": 0.5, "entropy": 0.01}}, False),
        ("ppo", {"policy": {"lr": {"start": 0.003, "end": 0}, "clip": {"start": 0.3, "end": 0.1}}}, True),
        ("ppo", {"learner.native": False}, True),
        ("ppo", {"policy.model.encoder": "tests.support.models:CueEncoder"}, False),
    ],
)
def test_each_variant_learns_a_task_with_a_known_answer(train, algorithm, settings, continuous):
    own = {key: value for key, value in settings.items() if key != "policy"}
    own |= {f"policy.{key}": value for key, value in settings.get("policy", {}).items()}
    assert_answers_cues(train("Cue", CUE | FAST[algorithm] | own, algorithm, continuous=continuous))


def test_objects_from_python_reach_every_process(tmp_path):
    from tests.support.envs import Cue
    from tests.support.models import Whole

    class Local(Whole):  # no other process could import this
        pass

    config = {"run_dir": tmp_path / "run", "policy": {"algorithm": "dqn"}}
    result = repertory.train(config, CUE | FAST["dqn"], env=lambda: Cue(), model=Local, quiet=True)
    assert_answers_cues(result, model=Local)


@pytest.mark.parametrize("config", ["cluster.yaml", "ppo.yaml"])
def test_the_shipped_configs_solve_cartpole_in_real_processes(config):
    """Processes are not repeatable, so the budget is wide. bench.learning holds them to the real one."""
    result = repertory.train(config, {"stop.env_steps": 1_000_000}, quiet=True)
    assert result.status == "solved" and result.best_return >= 475 and result.restarts == 0


@pytest.mark.parametrize(
    ("config", "settings"),
    [("cluster.yaml", {}), ("ppo.yaml", {"policy.lag": 1}), ("ppo.yaml", {"learner.native": False})],
)
def test_serial_mode_repeats_to_the_bit(config, settings):
    def outcome(source, overrides):
        result = repertory.train(source, overrides, quiet=True)
        return result, file_format.read(result.run_dir / "checkpoints/latest").policies["default"].arrays

    settings = settings | {"cluster.mode": "serial", "stop.env_steps": 6144}
    first, arrays = outcome(config, settings)
    again, same = outcome(first.run_dir / "config.yaml", {"metrics.every_seconds": 0.1})
    np.testing.assert_equal(same, arrays)
    assert (again.updates, again.best_return) == (first.updates, first.best_return)
    other = outcome(config, settings | {"seed": 1})[1]
    assert not any(
        np.array_equal(other[name], arrays[name]) for name in arrays if name.startswith("weights/")
    )
