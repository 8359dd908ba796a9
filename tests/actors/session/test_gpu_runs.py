"""Whole runs whose learner trains and serves on a GPU."""

import signal

import pytest

import repertory
from tests.support.quick import DISCRETE, QUICK, until

pytestmark = pytest.mark.gpu
ON_GPU = {"learner.device": "cuda", "collector.inference": "learner", "collector.count": 2}


@pytest.mark.parametrize("algorithm", QUICK)
def test_each_algorithm_learns(train, algorithm):
    settings = QUICK[algorithm] | until(0.9) | ON_GPU
    if algorithm == "a3c":
        del settings["collector.inference"]
    assert (
        train("Cue", settings, algorithm, "processes", continuous=algorithm not in DISCRETE).status
        == "solved"
    )


@pytest.mark.parametrize(("algorithm", "cell"), [("ppo", "lstm"), ("dqn", "gru")])
def test_memory_is_learned(train, algorithm, cell):
    settings = QUICK[algorithm] | until(0.99, episodes=100) | ON_GPU | {"evaluator.envs": 100}
    settings |= {"policy.unroll_len": 4, "policy.model": {"recurrent": cell, "memory": 16}}
    assert train("Recall", settings, algorithm, "processes").status == "solved"


def test_serial_runs_in_one_process_learn_the_same(train, caplog, capfd):
    settings = (
        QUICK["ppo"]
        | ON_GPU
        | {"stop.env_steps": 2048, "policy.model.encoder": "tests.support.models:NoisyCueEncoder"}
    )
    weights = [
        repertory.load_policy(train("Cue", settings, "ppo").run_dir).module.state_dict() for _ in range(3)
    ]
    for name, first in weights[0].items():
        assert all(first.allclose(other[name], atol=1e-5) for other in weights[1:]), name
    assert (
        "could not pin" not in caplog.text
        and "without CUDA graphs" not in caplog.text + capfd.readouterr().err
    )


def test_a_killed_learner_comes_back_and_the_run_resumes_without_a_gpu(launch, monkeypatch):
    run = launch(ON_GPU | {"learner.device": "auto", "learner.native": False, "checkpoint.every_steps": 1000})
    run.until_more(by=100)
    assert "PyTorch on cuda" in run.output
    run.until_restarted(run.signal_actor("learner", signal.SIGKILL))
    run.until_more(by=100)
    run.process.terminate()
    updates = run.wait(128 + signal.SIGTERM)["updates"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    resumed = launch({"stop.updates": updates + 50}, resume=run.run_dir)
    assert resumed.wait()["updates"] == updates + 50 and "PyTorch on cpu" in resumed.output
