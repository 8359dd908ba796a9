"""An exported policy acts as `load_policy` does, in a process that never imports Repertory."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import repertory
from repertory.actors.commands.export import main as export
from tests.support.envs import SPACES
from tests.support.launch import ROOT

ROUNDS = {"rollout_steps": 64, "batch_size": 32, "lr": 0.02, "normalize_observations": True}
CASES = {
    "hybrid": ("ppo", "Spaced", {"observation": "nested", "action": "hybrid"}, ROUNDS | {"scale_actions": True}),
    "recurrent": ("ppo", "Spaced", {"observation": "masked", "action": "discrete"}, ROUNDS | {"model": {"recurrent": "lstm", "memory": 4}, "unroll_len": 4}),
    "sac": ("sac", "Spaced", {"observation": "box", "action": "hybrid"}, {"model": {"hidden": [8]}, "batch_size": 8}),
    "td3": ("td3", "Spaced", {"observation": "box", "action": "bounded"}, {"model": {"hidden": [8], "recurrent": "gru", "memory": 4}, "batch_size": 16}),
    "image": ("dqn", "Spaced", {"observation": "image", "action": "multi_discrete"}, {"batch_size": 2}),
    "info": ("dqn", "Doors", {}, {"quantiles": 3}),
    "parts": ("dqn", "Spaced", {"observation": "alike", "action": "pair"}, {}),
}  # fmt: skip
ELSEWHERE = """
import json, pickle, sys
import numpy as np, onnxruntime, torch

results = {}
for path, steps in pickle.load(open("inputs", "rb")).items():
    described = json.load(open(path + ".json"))
    names = [entry["name"] for entry in described["inputs"]]
    if path.endswith(".onnx"):
        session = onnxruntime.InferenceSession(path)
        run = lambda inputs: session.run(None, dict(zip(names, inputs)))
    else:
        module = torch.export.load(path).module()
        run = lambda inputs: [each.numpy() for each in module(*map(torch.from_numpy, inputs))]
    state = [np.zeros((1, *described["inputs"][-1]["shape"][1:]), "float32")] if names[-1] == "state" else []
    results[path] = []
    for leaves in steps:
        outputs = run([np.array([leaf], entry["dtype"]) for leaf, entry in zip(leaves, described["inputs"])] + state)
        state = [outputs.pop()] if state else []
        results[path].append([output[0] for output in outputs])
assert not {"actors", "core", "native"} & sys.modules.keys()
pickle.dump(results, open("outputs", "wb"))
"""


def leaves(value):
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else None
    return [value] if parts is None else [leaf for part in parts for leaf in leaves(part)]


def test_both_forms_act_as_the_loaded_policy_does(train):
    pytest.importorskip("onnxruntime")
    inputs, expected, rng = {}, {}, np.random.default_rng(0)
    for name, (algorithm, env, kwargs, policy) in CASES.items():
        run = train(
            env, {"policy": policy, "replay.warmup": 50, "stop.updates": 25}, algorithm, **kwargs
        ).run_dir
        loaded, steps, actions = repertory.load_policy(run), [], []
        (space := SPACES.get(kwargs.get("observation"), SPACES["tuple"][1])).seed(0)
        for _ in range(20):
            seen = rng.random(1, np.float32) if name == "info" else space.sample()
            mask = rng.permutation([1, 1, 0, 0]) if name == "info" else None
            steps.append(leaves(seen) + ([] if mask is None else [mask]))
            actions.append(leaves(loaded.act(seen, mask=mask)))
        # An ONNX file is made from the traced program, so only a few programs are saved by themselves too.
        for suffix in (".onnx", ".pt2") if name in ("hybrid", "recurrent") else (".onnx",):
            path = name + suffix
            assert export([str(run), "--out", path]) == 0
            assert str(ROOT).encode() not in Path(path).read_bytes()
            inputs[path], expected[path] = steps, actions
    Path("inputs").write_bytes(pickle.dumps(inputs))
    subprocess.run([sys.executable, "-I", "-c", ELSEWHERE], check=True)
    for path, results in pickle.loads(Path("outputs").read_bytes()).items():
        for actual, wanted in zip(results, expected[path], strict=True):
            for found, own in zip(actual, wanted, strict=True):
                np.testing.assert_allclose(found, own, atol=1e-4, err_msg=path)
    described = json.loads(Path("recurrent.onnx.json").read_text())
    assert [entry["name"] for entry in described["inputs"]] == [
        "observation_action_mask",
        "observation_x",
        "state",
    ]


@pytest.mark.parametrize("out", ["policy.txt", "nowhere/policy.onnx"])
def test_a_file_that_cannot_be_written_is_refused(out, capsys):
    assert export(["unused", "--out", out]) == 2 and ".onnx or .pt2" in capsys.readouterr().err
