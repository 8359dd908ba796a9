"""`learner.count`: real processes, joined by gloo."""

import signal
import time

import numpy as np
import pytest

import repertory
from repertory.core.checkpoints import file_format
from tests.support.launch import command

# One collector and no lag, or a replay that fills before it is sampled: the batches then repeat exactly.
REPEATABLE = {
    "ppo": {"policy": {"rollout_steps": 64, "batch_size": 21, "epochs": 2, "normalize_observations": True}, "stop.env_steps": 128},
    "dqn": {"policy.batch_size": 33, "replay": {"warmup": 192, "samples_per_insert": 8, "tolerance": 69}, "stop.env_steps": 256, "policy.epsilon": 1},
}  # fmt: skip


@pytest.mark.parametrize(("algorithm", "native"), [("ppo", True), ("dqn", False)])
def test_two_learners_make_the_same_updates_as_one(train, algorithm, native):
    def outcome(count):
        settings = {"collector": {"count": 1, "envs": 8, "fragment": 8}, "checkpoint.replay": True}
        settings |= {"learner": {"count": count, "native": native}} | REPEATABLE[algorithm]
        result = train("Trace", settings, algorithm, "processes")
        state = file_format.read(result.run_dir / "checkpoints/latest").policies["default"].arrays
        if algorithm == "dqn":
            state["priorities"] = np.load(result.run_dir / "checkpoints/replay.npz")[
                "default/state/priorities"
            ]
        return result.updates, {name: array for name, array in state.items() if name != "random/torch"}

    (updates, alone), (shared_updates, shared) = outcome(1), outcome(2)
    assert updates == shared_updates >= 15 and alone.keys() == shared.keys()
    for name in alone:
        np.testing.assert_allclose(shared[name], alone[name], rtol=1e-3, atol=1e-5, err_msg=name)


def test_losing_either_learner_restarts_both_and_the_run_goes_on(launch):
    run = launch({"learner.count": 2, "collector.count": 1, "checkpoint.every_updates": 20})
    run.until_more(by=50)
    assert {address.host for address in run.listening()} <= {"127.0.0.1", "::1"}
    for victim, other in (("learner-1", "learner"), ("learner", "learner-1")):
        survivor = run.actor(other)
        run.until_restarted(run.signal_actor(victim, signal.SIGKILL))
        run.until_restarted(survivor)
        run.until_more(by=50)
    assert command("stop", run.run_dir).returncode == 0
    summary = run.wait()
    assert (summary["status"], summary["restarts"]) == ("stopped", 2) and "not stop cleanly" not in run.output


def test_weights_may_be_loaded_again_while_the_learners_are_still_meeting(train):
    trained = train("Trace", {"stop.updates": 1, "replay.warmup": 10}).run_dir
    config = {
        "env": {"factory": "tests.support.envs:Trace"},
        "policy": {"algorithm": "dqn"},
        "run_dir": "run",
    }
    settings = {
        "learner.count": 2,
        "collector.count": 1,
        "evaluator.episodes": 0,
        "supervision.max_restarts": 0,
    }
    with repertory.Run(config, settings | {"supervision.idle_timeout": 10}, quiet=True) as run:
        for pause in range(60):
            run.load(trained)
            time.sleep(pause / 5000)
        assert run.train(updates=5)["updates"] == 5
