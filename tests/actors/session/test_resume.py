import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import repertory
from repertory.actors.run_directory.directory import RunDirectory
from repertory.core.checkpoints import file_format
from tests.support import audit
from tests.support.launch import ROOT, command, overrides


def latest(run_dir):
    return file_format.read(run_dir / "checkpoints/latest")


def test_a_killed_run_resumes_with_unbroken_curves_on_other_collectors(launch):
    run = launch({"checkpoint.every_steps": 2000, "metrics.every_seconds": 0.1})
    run.until_more("env_steps", 3000)
    run.until(lambda: (run.run_dir / "checkpoints/latest").exists() and latest(run.run_dir).updates)
    run.process.kill()
    run.until(lambda: not run.processes(), alive=False)
    saved = latest(run.run_dir)
    goal = {"stop.env_steps": saved.env_steps + 3000}
    again = launch(goal | {"collector": {"count": 3, "inference": "collector"}}, resume=run.run_dir)
    summary = again.wait()
    assert f"resuming at {saved.env_steps:,} env steps" in again.output
    assert summary["updates"] == saved.updates + (summary["env_steps"] - saved.env_steps - 100) // 4
    for counter in ("env_steps", "updates", "seconds"):
        values = [row[counter] for row in again.metrics() if row["env_steps"] != saved.env_steps]
        assert values == sorted(values), counter
    events = EventAccumulator(str(run.run_dir / "tensorboard")).Reload().Scalars("env_steps_per_second")
    steps = [event.step for event in events]
    assert steps == sorted(steps) and steps[-1] == summary["env_steps"]


def test_a_resume_that_is_starting_shows_nothing_of_the_earlier_launch_but_its_counters(train):
    directory = RunDirectory(train("Trace", {"stop.env_steps": 64}).run_dir)
    os.utime(directory.status, (0, time.time() - 1))  # a launch takes longer than the clock of files ticks
    with directory.locked():
        status = directory.read_status()
    assert (status["status"], status["env_steps"], status["actors"]) == ("running", 64, [])
    assert directory.read_status()["status"] == "finished"


def test_a_run_killed_while_saving_resumes(launch):
    run = launch({"checkpoint.every_updates": 1, "policy.model.hidden": [700, 700], "evaluator.episodes": 0})
    run.until(((folder := run.run_dir / "checkpoints") / "latest").exists)

    def caught_saving():
        run.signal_actor("learner", signal.SIGSTOP)
        if not (saving := list(folder.glob(".*-step-*.partial"))):
            run.signal_actor("learner", signal.SIGCONT)
        return saving

    run.until(caught_saving)
    run.process.kill()
    run.until(lambda: not run.processes(), alive=False)
    assert (
        launch({"stop.updates": latest(run.run_dir).updates + 2}, resume=run.run_dir).wait()["status"]
        == "finished"
    )
    assert not list(folder.glob(".*"))


def test_a_resume_restores_everything_and_replay_too_if_asked(train, tmp_path):
    settings = {"policy.log": f"{tmp_path}/log", "checkpoint.replay": True, "stop.env_steps": 2048}
    first = train("Trace", settings, audit.AuditedDQN)
    before = latest(first.run_dir).policies["default"]
    repertory.train(first.run_dir, resume=True, quiet=True)
    after = latest(first.run_dir).policies["default"]
    for state in (before, after):  # In serial mode, every actor shares PyTorch's generator.
        state.arrays.pop("random/torch", None)
    np.testing.assert_equal(vars(after), vars(before))
    more = repertory.train(
        first.run_dir, {"stop.env_steps": 2560, "learner.native": False}, resume=True, quiet=True
    )
    assert more.updates == (2560 - 1000) // 4, "there was a second warm-up"
    audit.check(audit.read(tmp_path / "log"), 3, faults=True)


def test_a_resumed_run_does_not_replay_the_same_episodes(train, tmp_path):
    settings = {"policy.log": f"{tmp_path}/log", "replay.sampler": "fifo", "stop.env_steps": 512}
    result = train("Trace", settings, audit.AuditedDQN)
    repertory.train(result.run_dir, {"stop.env_steps": 1024}, resume=True, quiet=True)
    rows = audit.read(tmp_path / "log")
    audit.check(rows, 3, once=True)
    assert len(rows) > 800


@pytest.mark.parametrize(("key", "every"), [("every_steps", 2048), ("every_updates", 80)])
def test_checkpoints_are_periodic_and_pruned(train, key, every):
    result = train("Trace", {"checkpoint": {key: every, "keep": 4}, "stop.env_steps": 9000}, "ppo")
    names = sorted(path.name for path in (result.run_dir / "checkpoints").iterdir())
    assert names == ["000002-step-4096", "000003-step-6144", "000004-step-8192", "000005-step-9000", "latest"]


def test_a_damaged_checkpoint_is_named_and_the_one_before_it_is_used(train):
    result = train("Trace", {"checkpoint.every_steps": 2048, "stop.env_steps": 3000}, "ppo")
    path = result.run_dir / "checkpoints/latest"
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    resumed = command("launch", "--resume", result.run_dir)
    assert resumed.returncode == 0 and "resuming at 2,048 env steps" in resumed.stdout
    assert resumed.stderr.count("latest is damaged") == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"policy.model.hidden": [8]}, "heads.q.0.weight is \\(64, 5\\), not \\(8, 5\\)"),
        ({"policy.model.activation": "tanh"}, "trained with relu"),
        ({"env.id": "CartPole-v1"}, "observation space is Box\\(4 float32\\), not Box\\(5"),
    ],
)
def test_a_resume_that_cannot_work_is_refused_and_changes_nothing(train, change, message):
    result = train("Trace", {"stop.env_steps": 64})
    files = {path: path.read_bytes() for path in result.run_dir.rglob("*") if path.is_file()}
    with pytest.raises(repertory.ConfigError, match=message):
        repertory.train(result.run_dir, change, resume=True)
    assert {path: path.read_bytes() for path in result.run_dir.rglob("*") if path.is_file()} == files


@pytest.mark.parametrize("change", [{"policy.scale_actions": False}, {"policy.model.activation": "relu"}])
def test_weights_are_not_given_another_meaning(train, change):
    run_dir = train(
        "Cue", {"policy.scale_actions": True, "stop.env_steps": 64}, "ppo", continuous=True
    ).run_dir
    with pytest.raises(repertory.ConfigError, match="the weights were trained with"):
        repertory.train(run_dir, change, resume=True)
    done = command("evaluate", run_dir, *overrides(change))
    assert done.returncode == 2 and "the weights were trained with" in done.stderr


def test_a_slow_look_at_the_status_does_not_keep_a_launch_out(tmp_path):
    directory = RunDirectory(tmp_path)
    with directory.locked():
        (lock,) = tmp_path.iterdir()
    with lock.open() as looking:
        fcntl.flock(looking, fcntl.LOCK_SH)
        threading.Timer(0.5, looking.close).start()
        with directory.locked():
            assert looking.closed


def test_two_launches_cannot_share_a_run_directory(launch):
    run = launch()
    run.until_more()
    for second in (launch(), launch(resume=run.run_dir)):
        assert second.process.wait(60) == 2 and "in use by a run that is still going" in second.output
    run.until_more()
    assert command("stop", run.run_dir).stdout.startswith("stopped") and run.wait()
    third = launch()
    assert third.process.wait(60) == 2 and "--resume that run" in third.output


def test_a_new_run_starts_from_our_weights_or_a_plain_state_dict(train, tmp_path):
    plain = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.ReLU(), torch.nn.Linear(7, 2))
    torch.save(plain.state_dict(), tmp_path / "plain.pt")
    source, settings = tmp_path / "plain.pt", {"policy.model.hidden": [7], "stop.env_steps": 64}
    for _ in range(2):
        source = train("Trace", settings | {"learner.load": source}).run_dir
        for part in ("weights", "target"):
            loaded = latest(source).policies["default"].arrays[f"{part}/heads.q.2.weight"]
            np.testing.assert_array_equal(loaded, plain[2].weight.detach())
    with pytest.raises(repertory.ConfigError, match="does not fit the model"):
        train("Trace", {"learner.load": tmp_path / "plain.pt"})
    torch.save(plain, tmp_path / "pickled.pt")
    with pytest.raises(repertory.ConfigError, match="nor a state dict"):
        train("Trace", {"learner.load": tmp_path / "pickled.pt"})


@pytest.mark.parametrize("saved", [False, True])
def test_a_replay_that_would_be_costly_to_lose_is_warned_of_once(train, monkeypatch, capsys, saved):
    monkeypatch.setattr("repertory.actors.learning.replay._COSTLY_SECONDS", 0)
    train("Trace", {"checkpoint.replay": saved, "stop.seconds": 1})
    assert capsys.readouterr().err.count("checkpoint.replay=true saves it") == (not saved)


@pytest.mark.parametrize("ratio", [4, 64])
def test_a_new_ratio_applies_only_to_new_steps(train, ratio):
    first = train("Trace", {"checkpoint.replay": True, "stop.env_steps": 3000})
    change = {"stop.env_steps": 3800, "replay": {"samples_per_insert": ratio, "warmup": 500}}
    assert (
        repertory.train(first.run_dir, change, resume=True, quiet=True).updates
        == first.updates + 800 * ratio // 64
    )


def test_scores_start_afresh_when_a_resume_changes_the_task(train):
    first = train("Constant", {"evaluator.episodes": 1, "stop.env_steps": 1280}, length=9)
    again = repertory.train(
        first.run_dir, {"env.kwargs.length": 2, "stop.env_steps": 1536}, resume=True, quiet=True
    )
    assert (first.best_return, again.best_return) == (9, 2)
    assert file_format.read(first.run_dir / "checkpoints/best-until-1536").score == 9


def test_overrides_that_fail_at_once_are_not_kept(train):
    run_dir = train("Faulty", {"stop.env_steps": 64}, how="raise", at=0).run_dir
    with pytest.raises(repertory.RunError, match="failed at its start"):
        repertory.train(run_dir, {"env.kwargs.at": 1, "stop.env_steps": 128}, resume=True, quiet=True)
    assert repertory.train(run_dir, {"stop.env_steps": 128}, resume=True, quiet=True).status == "finished"


def test_a_script_resumes_what_it_defined(monkeypatch):
    Path("script.py").write_text(
        "import repertory, gymnasium, numpy, pathlib\n"
        "gymnasium.register('Mine-v0', 'tests.support.envs:Constant')\n"
        "def make(goal, table, where, other):\n"
        "    assert goal == (1, [2]) and table[3].dtype == 'uint8' and where.name == 'x' and other is len\n"
        "    return gymnasium.make('Mine-v0')\n"
        "kwargs = {'goal': (1, [2]), 'table': {3: numpy.ones(2, 'uint8')}, 'where': pathlib.Path('x'), 'other': len}\n"
        "config = {'run_dir': 'run', 'env': {'kwargs': kwargs}, 'policy': {'algorithm': 'dqn'}}\n"
        "repertory.train(config, {'stop.env_steps': 64}, env=make)\n"
        "try:\n"
        "    repertory.train('run', resume=True)\n"
        "except repertory.ConfigError as error:\n"
        "    print(error)\n"
        "repertory.train('run', {'env.kwargs.other': len, 'stop.env_steps': 128}, resume=True)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, check=False)
    assert "finished: 128 env steps" in done.stdout, done.stderr
    assert "env.kwargs.other was a Python object, which is not saved; give it again" in done.stdout
    assert "env.factory was make in the script that started the run" in command("evaluate", "run").stderr
