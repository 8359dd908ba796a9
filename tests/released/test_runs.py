"""Runs that a release wrote load, act as they did, resume and are read by the commands, without a warning.

tests/data/README.md says how the runs and their expected.json were made.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pettingzoo
import pytest

import repertory
from repertory.actors.run_directory.directory import RunDirectory
from repertory.core.checkpoints.file_format import FORMAT
from tests.data import write_runs
from tests.support.launch import ROOT

STORED = ROOT / "tests/data"
VERSIONS = range(1, FORMAT + 1)
RUNS = [f"format-{version}/{name}" for version in VERSIONS for name in write_runs.RUNS]

pytestmark = pytest.mark.filterwarnings("error")
each_run = pytest.mark.parametrize("run", RUNS)


@pytest.fixture(autouse=True)
def _no_warning(capfd, caplog):
    yield
    assert not capfd.readouterr().err
    assert not [record for record in caplog.get_records("call") if record.levelname != "INFO"]


def copy_of(run):
    """Returns a copy of the stored run, in the working directory, and its expected.json."""
    run_dir = shutil.copytree(STORED / run, Path(run))
    return run_dir, json.loads((run_dir / "expected.json").read_text())


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_a_run_of_each_released_format_still_loads_and_resumes(version, algorithm):
    run_dir, expected = copy_of(f"format-{version}/{algorithm}")
    policy = repertory.load_policy(run_dir)
    np.testing.assert_allclose(
        [policy.act(seen) for seen in expected["observations"]], expected["actions"], atol=1e-5
    )
    result = repertory.train(run_dir, {"stop.env_steps": 1024}, resume=True, quiet=True)
    assert (result.env_steps, result.updates) == (1024, expected["updates_at_1024"])
    policy = RunDirectory(run_dir).read_config()["policy"]
    assert algorithm == "dqn" or (policy["log_std"], policy["normalize_rewards"]) == (0, False)


@each_run
def test_every_policy_acts_as_it_did(run):
    run_dir, expected = copy_of(run)
    for case in expected["policies"]:
        taken = write_runs.actions(
            run_dir / case["path"], case["name"], case["observations"], case["episodes"]
        )
        assert len(taken) == len(case["actions"])
        np.testing.assert_allclose(taken, case["actions"], atol=1e-5)


@each_run
def test_a_resume_restores_all_that_was_saved(run):
    """The run is at its stop rule, so it takes no step and saves what it restored."""
    run_dir, expected = copy_of(run)
    manifest, tensors = write_runs.read_checkpoint(run_dir / "checkpoints/latest")
    assert write_runs.resume(run_dir, {}) == expected["restored"]
    (written,) = run_dir.glob("checkpoints/*-step-*")
    new_manifest, new_tensors = write_runs.read_checkpoint(written)
    for member in manifest.get("league", {}).get("members", []):
        # A resume solves for the shares again, and their last bits depend on the processor.
        member["share"] = pytest.approx(member["share"], abs=1e-9)
    assert new_manifest.get("league") == manifest.get("league")
    for name, tensor in tensors.items():
        if not name.endswith("/random/torch"):  # building the network draws from it
            np.testing.assert_array_equal(new_tensors[name], tensor, err_msg=name)


@each_run
def test_a_resume_trains_on_as_it_did(run):
    run_dir, expected = copy_of(run)
    further = expected["trained_further"]
    reached = write_runs.resume(run_dir, {"stop.env_steps": further["env_steps"]})
    assert (reached["env_steps"], reached["league"]) == (further["env_steps"], further["league"])
    # A normaliser counts each new step. The first release also counted the rows that close segments.
    new_steps = further["env_steps"] - expected["restored"]["env_steps"]
    for name, count in expected["restored"]["normaliser_counts"].items():
        assert count + new_steps <= reached["normaliser_counts"][name] <= further["normaliser_counts"][name]
    # With several agents, the counts depend on how the episodes go, and so on the processor's rounding.
    tolerance = 0.15 if further["agent_steps"] != further["env_steps"] else 0
    for key in ("agent_steps", "updates"):
        assert reached[key] == pytest.approx(further[key], rel=tolerance)
    assert not list(run_dir.glob("checkpoints/*-until-*")), "its scores or its league started afresh"


@each_run
def test_the_commands_read_it(run):
    run_dir, expected = copy_of(run)
    assert write_runs.evaluation(run_dir) == pytest.approx(expected["evaluation"], rel=1e-4)
    write_runs.command("report", run_dir, "--out", "report.html")
    assert "evaluator/score" in Path("report.html").read_text()
    # A stored run has no status.json, which names its machine. A resume writes one.
    assert json.loads(write_runs.command("status", run_dir, "--json"))["actors"] == []
    write_runs.resume(run_dir, {})
    env_steps = expected["restored"]["env_steps"]
    assert f"finished: {env_steps:,} env steps" in write_runs.command("status", run_dir)


class CartPoles(pettingzoo.ParallelEnv):
    """Two agents with CartPole's spaces, in episodes of one step."""

    possible_agents = agents = ("old", "new")

    def observation_space(self, agent):
        return gymnasium.make("CartPole-v1").observation_space

    def action_space(self, agent):
        return gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return dict.fromkeys(self.agents, np.zeros(4, np.float32)), {}

    def step(self, actions):
        return self.reset()[0], *(dict.fromkeys(self.agents, value) for value in (0.0, True, False, {}))


def test_a_released_policy_of_a_class_is_frozen_under_that_class():
    """The release saved the class's name without `repertory.` in front."""
    run_dir, _ = copy_of("format-1/dqn-by-class")
    config = {
        "env": {"factory": CartPoles},
        "policy": {"algorithm": repertory.parts.DQN, "model": write_runs.TINY},
        "policies": {"old": {"agents": "old", "frozen": True, "load": run_dir}, "new": {"agents": "new"}},
        "evaluator": {"episodes": 0},
        "replay": {"warmup": 16},
        "stop": {"env_steps": 64},
    }
    assert repertory.train(config, {"cluster.mode": "serial"}, quiet=True).status == "finished"


EVERY_CHECK = """
import contextlib
import tempfile

from tests.released import test_runs as checks

for check in (
    checks.test_every_policy_acts_as_it_did,
    checks.test_a_resume_restores_all_that_was_saved,
    checks.test_a_resume_trains_on_as_it_did,
    checks.test_the_commands_read_it,
):
    for run in checks.RUNS:
        with contextlib.chdir(tempfile.mkdtemp(dir=".")):
            check(run)
"""


def beside_own_modules(*arguments):
    """Runs Python in a folder with the user's own `core.py` and `native.py`, and returns what it printed."""
    for name in ("core", "native"):
        Path(f"{name}.py").write_text(f"raise SystemExit('{name}.py was imported')\n")
    done = subprocess.run(
        [sys.executable, "-W", "error", *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": f"{Path.cwd()}{os.pathsep}{ROOT}"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0 and not done.stderr, done.stderr
    return done.stdout


def test_all_of_that_holds_beside_a_users_own_core_and_native():
    beside_own_modules("-c", EVERY_CHECK)


@pytest.mark.parametrize("run", ["format-1/dqn-by-class", "format-1/hierarchy"])
def test_every_process_finds_the_released_name_of_a_class_beside_a_users_own_core(run):
    run_dir, _ = copy_of(run)
    assert " core." in (run_dir / "config.yaml").read_text()
    printed = beside_own_modules(
        "-m", "actors.launch", "--resume", run_dir, "cluster.mode=processes", "stop.env_steps=1024"
    )
    assert "finished: 1,024 env steps" in printed
    assert json.loads((run_dir / "summary.json").read_text())["restarts"] == 0
