"""`repertory tune`, on a task whose best setting is known."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from repertory.actors.commands.tune import main
from repertory.core.config import yaml_text
from repertory.core.config.load import load_config
from tests.support.launch import ROOT
from tests.support.levels import CONFIG

optuna = pytest.importorskip("optuna")
# A score is four times the level, so the highest level wins.
TUNE = ["task.yaml", "--space", "env.kwargs.level=int(1,50)", "--space", "policy.model.hidden=[4],[4,4]"]


@pytest.fixture(autouse=True)
def _task(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    stop = {"env_steps": 128, "mean_return": 2}
    Path("task.yaml").write_text(yaml_text.dump(CONFIG | {"run_dir": "search", "stop": stop}))


def study():
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("search/study.log"))
    return optuna.load_study(study_name=None, storage=storage)


def test_a_search_is_interrupted_resumed_confirmed_and_written_as_a_config(capsys):
    search = subprocess.Popen(
        [sys.executable, "-m", "repertory", "tune", *TUNE, "--trials", "9", "--jobs", "99"]
    )
    deadline = time.monotonic() + 100
    while not Path("search/trial-002").exists():
        assert search.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)
    children = psutil.Process(search.pid).children()
    search.send_signal(signal.SIGKILL)
    search.wait()
    assert len(children) <= len(os.sched_getaffinity(0)) and not psutil.wait_procs(children, 10)[1]

    assert main([*TUNE, "--trials", "4", "--seeds", "1"]) == 0
    finished = study().get_trials(states=[optuna.trial.TrialState.COMPLETE])
    assert len(finished) == 4 and all(each.value == 4 * each.params["env.kwargs.level"] for each in finished)
    highest = max(each.params["env.kwargs.level"] for each in finished)
    best = load_config("search/best.yaml").config
    assert (best.env.kwargs, best.stop.mean_return, best.run_dir) == ({"level": highest}, 2, None)
    assert json.loads(Path("search/best.json").read_text())["fresh_seeds"] == {"1000000": 4 * highest}
    for summary in Path("search").glob("confirm-*/summary.json"):
        assert json.loads(summary.read_text())["env_steps"] == 128, "it stopped early"

    runs = sorted(Path("search").iterdir())
    assert main([*TUNE, "--trials", "4", "--seeds", "1"]) == 0 and sorted(Path("search").iterdir()) == runs
    assert main([*TUNE, "policy.gamma=0.5"]) == 2 and "a search of another config" in capsys.readouterr().err


def test_a_poor_trial_is_pruned_and_one_that_fails_costs_only_itself(monkeypatch, capsys):
    # The sampler is told what to try, so that the order is known. A batch of 32 is refused at its launch.
    create_study = optuna.create_study

    def with_queue(**arguments):
        made = create_study(**arguments)
        for level, size, steps in [(9, 16, 512), (9, 32, 512), (1, 16, 999999999)]:
            made.enqueue_trial(
                {"env.kwargs.level": str(level), "policy.batch_size": str(size), "stop.env_steps": str(steps)}
            )
        return made

    monkeypatch.setattr(optuna, "create_study", with_queue)
    monkeypatch.setattr("repertory.actors.tuning.search._UNPRUNED_TRIALS", 1)
    spaces = ["env.kwargs.level=1,9", "policy.batch_size=16,32", "stop.env_steps=512,999999999"]
    arguments = ["task.yaml", "stop.env_steps=999999999", *(f"--space={each}" for each in spaces)]
    assert main([*arguments, "--trials", "3", "--jobs", "1", "--seeds", "0"]) == 0
    assert [each.state.name for each in study().trials] == ["COMPLETE", "FAIL", "PRUNED"]
    assert "exceeds policy.rollout_steps" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--space policy.lr=log(0,1)", "above 0 for log"),
        ("--space policy.lr=normal(0,1)", "should have the form"),
        ("--space policy.gama=0.9,0.99", "did you mean policy.gamma"),
        ("--space policy.gamma=uniform(0.5,2)", "policy.gamma should be"),
        ("--space seed=1,2", "cannot search seed"),
        ("--space policy.lr=1,2 stop.env_steps=null", "needs a budget"),
    ],
)
def test_a_search_that_could_not_work_is_refused_before_any_trial(capsys, arguments, said):
    assert main(["task.yaml", *arguments.split()]) == 2
    assert said in capsys.readouterr().err and not Path("search").exists()
