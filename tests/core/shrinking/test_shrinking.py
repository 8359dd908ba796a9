"""Smaller policies still act well, and the figures that are printed for them are true."""

import json
from pathlib import Path

import numpy as np
import pytest

import repertory
from repertory.actors.commands.distill import main as distill
from repertory.actors.commands.export import main as export
from repertory.actors.run_directory.directory import RunDirectory
from tests.support.envs import Recall
from tests.support.quick import QUICK, until

pytestmark = pytest.mark.xdist_group("shrinking")


def solved(folder, env, policy, settings, goal=1, **kwargs):
    config = {
        "run_dir": folder,
        "env": {"factory": f"tests.support.{env}", "kwargs": kwargs},
        "policy": policy,
        "cluster": {"mode": "serial"},
    }
    result = repertory.train(config, settings | until(goal), quiet=True)
    assert result.status == "solved"
    return result.run_dir


@pytest.fixture(scope="module")
def remembering(tmp_path_factory):
    policy = {
        "algorithm": "ppo",
        "model": {"hidden": [128, 128], "recurrent": "gru", "memory": 8},
        "unroll_len": 4,
    }
    rounds = {"policy": {"rollout_steps": 256, "batch_size": 64, "epochs": 4, "lr": 0.003}}
    return solved(tmp_path_factory.mktemp("teacher"), "envs:Recall", policy, rounds)


def recorded(episodes=60):
    """Writes the observations of `Recall`, with its episodes interleaved as several clients would."""
    lines = [
        json.dumps(
            {
                "episode": f"e{number}",
                "sequence": time + 1,
                "observation": [(2 * (number % 2) - 1) * (time == 0), time == 3],
            }
        )
        for time in range(4)
        for number in range(episodes)
    ]
    Path("seen.jsonl").write_bytes(("\ufeff" + "\r\n".join(lines) + "\r\n\r\n").encode())
    return "seen.jsonl"


def test_an_int8_file_is_smaller_and_scores_as_is_printed(remembering):
    onnxruntime = pytest.importorskip("onnxruntime")
    comparison = repertory.export(remembering, "small.onnx", int8=True)["comparison"]
    before, after = comparison["bytes"]
    assert after == Path("small.onnx").stat().st_size < before / 2.5 and min(comparison["seconds"]) > 0
    assert (comparison["score"], comparison["warning"]) == ([1, 1], None)

    session, env = onnxruntime.InferenceSession("small.onnx"), Recall()
    for seed in range(8):
        (observation, _), state, over = env.reset(seed=seed), np.zeros((1, 8), np.float32), False
        while not over:
            action, state = session.run(None, {"observation": observation[None], "state": state})
            observation, reward, over, _, _ = env.step(action[0])
        assert reward == 1


@pytest.mark.parametrize("source", ["environment", "file"])
def test_a_distilled_policy_keeps_its_memory(remembering, source):
    observations = recorded() if source == "file" else None
    result = repertory.distill(
        remembering, "small", [4], steps=1000, observations=observations, overrides={"policy.batch_size": 32}
    )
    # The cell has 3 x (2 + 8 + 2) x 8 weights, and the heads see its 8 outputs beside the 2 inputs.
    heads = [11 * 128 + 129 * 128 + 129 * 2, 11 * 4 + 5 * 2 + 3 * 2]  # The student has moments of its inputs.
    assert result["bytes"] == [4 * (288 + each) for each in heads] and result["warning"] is None
    assert result["agreement"] == 1 if observations else result["score"] == [1, 1]
    assert repertory.evaluate("small", episodes=20)["mean_return"] == 1
    assert RunDirectory("small").read_status()["status"] == "finished"


def test_a_fall_of_the_score_is_warned_of(remembering, capsys):
    forgetful = ["policy.model.recurrent=null", "--steps", "200", "--episodes", "40"]
    assert distill([str(remembering), "--hidden", "4", "--out", "small", *forgetful]) == 0
    printed = capsys.readouterr()
    score = repertory.evaluate("small", episodes=40)["mean_return"]
    assert f"warning: the score fell from 1 to {score:.4g}\n" in printed.err
    assert [line.split()[0] for line in printed.out.splitlines()] == [
        "wrote",
        "before",
        "size",
        "latency",
        "score",
    ]


def test_every_policy_of_a_run_is_distilled_and_scripts_stay():
    policies = {
        "red": {"agents": "red_0", "algorithm": "ppo"},
        "script": {"agents": "red_1", "script": "tests.support.games:echo"},
        "blue": {"agents": "blue", "algorithm": "ppo", "scale_actions": True},
    }
    run = solved(
        "run",
        "games:Signals",
        {"algorithm": "ppo"},
        QUICK["ppo"] | {"policies": policies},
        0.95,
        continuous=True,
    )
    before, after = repertory.distill(run, "small", [8], steps=2000, overrides={"policy.batch_size": 32})[
        "score"
    ]
    assert after == repertory.evaluate("small", episodes=20)["mean_return"] == pytest.approx(before, abs=0.02)


def test_what_cannot_be_made_smaller_is_refused(remembering, capsys):
    Path("few.jsonl").write_text('{"observation": [0, 1]}\n')
    Path("wrong.jsonl").write_text('{"observation": [0, 1]}\n{"observation": [0]}\n')
    external = (
        "env.external={observation_space: {type: Box, shape: [2]}, action_space: {type: Discrete, n: 2}}"
    )
    small = ["--hidden", "4", "--out", "small"]
    for command, arguments, message in [
        (export, ["--int8", "--out", "small.pt2"], "should end in .onnx"),
        (export, ["--out", "small.onnx", "--observations", "few.jsonl"], "only for an int8 export"),
        (distill, [*small, "--observations", "few.jsonl"], "has 1 observations"),
        (
            distill,
            [*small, "--observations", "wrong.jsonl"],
            "wrong.jsonl:2: observation: it has the wrong shape",
        ),
        (distill, [*small, external], "Give a file of real observations"),
        (distill, [*small, "policy.lr=fast"], "policy.lr"),
        (distill, ["--hidden", "4", "--out", str(remembering)], "already holds"),
    ]:
        assert command([str(remembering), *arguments]) == 2 and message in capsys.readouterr().err
    assert not list(Path().glob("small*"))
