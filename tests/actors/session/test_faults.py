"""Real processes and real signals."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import time

import psutil
import pytest

from repertory.core.checkpoints import file_format
from tests.support import audit
from tests.support.launch import command

FAULTY = {"env.factory": "tests.support.envs:Faulty", "env.step_timeout": 1, "evaluator.episodes": 0}
CAUSES = {
    "raise": ["RuntimeError: the simulator fell over \\x1b[31m[bold]", "in misbehave"],
    "exit": ["SystemExit: 3", "in misbehave"],
    "abort": ["exited with status 9", "the licence has run out"],
    "segfault": ["SIGSEGV", "in misbehave"],
    "sleep": ["TimeoutError", "in misbehave"],
    "stuck": ["hung for more than env.step_timeout (1 s)", "in misbehave"],
    "nan_reward": ["the reward is nan", "environment"],
    "nan_observation": ["observation holds NaN", "environment"],
}


def audited(tmp_path):
    return {
        "policy.algorithm": "tests.support.audit:AuditedDQN",
        "policy.log": tmp_path / "log",
        "replay.sampler": "fifo",
    }


@pytest.mark.parametrize("how", CAUSES)
def test_an_environment_that_fails_once_is_named_and_the_run_goes_on(launch, tmp_path, how):
    kwargs = {"how": how, "once": tmp_path / "once"}
    run = launch(
        FAULTY | audited(tmp_path) | {"env.kwargs": kwargs, "collector.count": 1, "stop.env_steps": 600}
    )
    summary = run.wait()
    assert (summary["status"], summary["restarts"]) == ("finished", 1)
    assert all(text in run.output for text in ["collector-0", *CAUSES[how]]) and "\x1b" not in run.output
    starts = (run.run_dir / "logs/collector-0.log").read_text().count("collector-0 starts")
    assert starts == (2 if how in ("exit", "abort", "segfault", "stuck") else 1), (
        "its neighbours were rebuilt too"
    )
    audit.check(audit.read(tmp_path / "log"), 3, faults=True, once=True)


@pytest.mark.parametrize("how", ["raise", "segfault", "sleep"])
def test_past_the_budget_the_run_ends_with_the_first_cause_and_a_usable_checkpoint(launch, how):
    run = launch(FAULTY | {"env.kwargs": {"how": how}, "supervision.max_restarts": 2, "collector.count": 1})
    summary = run.wait(1)
    assert (summary["status"], summary["restarts"]) == ("failed", 2)
    assert all(text in run.output.rpartition("collector-0 failed 3 times")[2] for text in CAUSES[how])
    mended = launch({"env.kwargs.at": 0, "stop.env_steps": 500}, resume=run.run_dir).wait()
    assert (mended["status"], mended["restarts"]) == ("finished", 2)


@pytest.mark.parametrize("mode", ["processes", "serial"])
@pytest.mark.parametrize(
    ("kwargs", "text"),
    [({"how": "raise", "at": 1}, "failed at its start"), ({"how": "unborn"}, "could not be built")],
)
def test_a_mistake_in_the_environment_fails_at_once(launch, mode, kwargs, text):
    run = launch(FAULTY | {"env.kwargs": kwargs, "cluster.mode": mode})
    run.wait(1)
    assert text in run.output and "Traceback" in run.output and "restart" not in run.output


@pytest.mark.parametrize(
    ("victim", "config"),
    [
        *itertools.product(["collector-1", "replay", "learner"], ["cluster.yaml", "ppo.yaml"]),
        ("evaluator", "ppo.yaml"),  # It does the same for every algorithm.
    ],
)
def test_the_task_is_still_solved_after_any_actor_is_killed(launch, tmp_path, config, victim):
    (gate := tmp_path / "gate").touch()
    settings = {
        "env.factory": "tests.support.envs:Gated",
        "env.kwargs.gate": gate,
        "stop.env_steps": 2_000_000,
    }
    run = launch(settings | {"checkpoint.every_steps": 2000, "stop.mean_return": 475}, config)
    run.until_more("updates")
    before = {actor["name"]: actor["pid"] for actor in run.status()["actors"]}
    run.until_restarted(run.signal_actor(victim, signal.SIGKILL))
    assert [actor["name"] for actor in run.status()["actors"] if actor["pid"] != before[actor["name"]]] == [
        victim
    ]
    gate.unlink()
    summary = run.wait()
    assert (summary["status"], summary["restarts"]) == ("solved", 1)
    assert f"{victim} failed, and is being restarted. It was killed by SIGKILL" in run.output


def test_a_restarted_collector_gets_new_seeds(launch, tmp_path):
    run = launch(
        {
            "env": {"factory": "tests.support.envs:Seeded", "kwargs": None},
            "env.kwargs.log": tmp_path / "seeds",
            "evaluator.episodes": 0,
        }
    )
    run.until_restarted(run.signal_actor("collector-0", signal.SIGKILL))
    seeds = (tmp_path / "seeds").read_text().split()
    assert len(seeds) == len(set(seeds)) == 6


def test_a_learner_returns_from_its_checkpoint_and_replay_from_saved_replay(launch):
    run = launch({"checkpoint": {"every_steps": 1000, "replay": True}, "metrics.every_seconds": 0.25})
    run.until((run.run_dir / "checkpoints/replay.npz").exists)
    run.until(
        lambda: (latest := run.run_dir / "checkpoints/latest").exists() and file_format.read(latest).updates
    )
    saved = file_format.read(run.run_dir / "checkpoints/latest")
    for name in ("collector-0", "collector-1"):
        run.signal_actor(name, signal.SIGSTOP)  # so that nothing could refill it
    for name in ("replay", "learner"):
        run.until_restarted(run.signal_actor(name, signal.SIGKILL))
    assert run.status()["updates"] >= saved.updates > 0
    rows = len(run.metrics())
    sizes = run.until(
        lambda: [row["replay/size"] for row in run.metrics()[rows + 3 :] if "replay/size" in row]
    )
    assert sizes[-1] > 900


def test_a_paused_actor_is_restarted_and_status_says_who_waits_on_whom(launch):
    run = launch({"supervision.idle_timeout": 4})
    run.until_more()
    learner = run.signal_actor("learner", signal.SIGSTOP)
    run.until(
        lambda: run.actor("collector-0")["waiting_on"] in ("learner for inference", "replay for a grant")
    )
    assert "waits on" in command("status", run.run_dir).stdout
    run.until_restarted(learner)
    run.until_more("env_steps", 500)
    assert run.status()["restarts"] == 1 and "supervision.idle_timeout (4 s)" in run.output


@pytest.mark.parametrize("asleep", [False, True])
def test_a_long_update_is_no_hang_but_a_sleeping_learner_is(launch, tmp_path, asleep):
    policy = {"algorithm": "tests.support.audit:SlowDQN", "seconds": 600 if asleep else 4, "asleep": asleep}
    limits = {"env.step_timeout": 1, "supervision.idle_timeout": 2, "stop.env_steps": 1000}
    run = launch(limits | {"policy": policy | {"once": tmp_path / "once"}})
    assert run.wait()["restarts"] == asleep
    assert ("learner failed" in run.output and "in update" in run.output) == asleep


def test_the_run_outlives_the_process_that_forks_its_actors(launch):
    run = launch()
    run.until_more()
    actors = run.status()["actors"]
    psutil.Process(actors[0]["pid"]).parent().kill()
    for actor in actors:
        run.until_restarted(actor)
    run.until_more("env_steps", 500)
    run.process.terminate()
    assert run.wait(143)["restarts"] == len(actors)


def test_nothing_outlives_a_launcher_that_is_killed(launch):
    run = launch({"env": {"factory": "tests.support.envs:Parent", "kwargs": None}})
    run.until_more()
    assert sum(process.name() == "sleep" for process in run.processes()) >= 12
    assert [oct(path.stat().st_mode & 0o777) for path in run.sockets()] == ["0o700"]
    run.signal_actor("collector-0", signal.SIGSTOP)
    for process in (psutil.Process(run.process.pid), run.named("keeper")):  # or the first wakes the second
        process.suspend()
        run.until(lambda process=process: process.status() == psutil.STATUS_STOPPED)
    run.process.kill()
    run.process.wait()
    run.until(lambda: not run.processes() and not run.sockets(), 10, alive=False)
    assert run.status()["status"] == "crashed"


@pytest.mark.parametrize(
    ("number", "target", "mode"),
    [
        (signal.SIGINT, "group", "processes"),
        (signal.SIGINT, "launcher", "serial"),
        (signal.SIGTERM, "launcher", "processes"),
        (signal.SIGTERM, "everyone", "processes"),
    ],
)
def test_a_signal_saves_and_exits(launch, number, target, mode):
    run = launch({"cluster.mode": mode})
    run.until_more()
    if target == "group":
        os.killpg(run.process.pid, number)
    for process in {"launcher": [run.process], "everyone": run.processes()}.get(target, []):
        with contextlib.suppress(psutil.NoSuchProcess):  # the launcher may have stopped it already
            process.send_signal(number)
    summary = run.wait(128 + number, 15)
    saved = file_format.read(run.run_dir / "checkpoints/latest")
    assert (summary["status"], summary["restarts"]) == ("stopped", 0) and "Traceback" not in run.output
    assert (saved.env_steps, saved.updates) == (summary["env_steps"], summary["updates"])


def test_a_peer_that_cannot_answer_does_not_hold_up_the_end(launch):
    run = launch()
    run.until_more()
    run.signal_actor("replay", signal.SIGSTOP)
    assert command("stop", run.run_dir).returncode == 0
    assert run.wait(0, 5)["status"] == "stopped" and "replay did not stop cleanly" in run.output


def test_a_second_interrupt_exits_at_once(launch):
    run = launch()
    run.until_more()
    run.signal_actor("learner", signal.SIGSTOP)  # which would be given 20 s to save
    run.process.send_signal(signal.SIGINT)
    run.until(lambda: run.actor("evaluator")["state"] == "stopped")
    run.process.send_signal(signal.SIGINT)
    assert run.wait(130, 8)["status"] == "stopped"


def test_with_huge_observations_and_a_paused_learner_collectors_wait_and_memory_is_level(launch):
    run = launch(
        {
            "env": {"factory": "tests.support.envs:Spaced", "kwargs": None},
            "env.kwargs.observation": "huge",
            "policy": {"batch_size": 2, "model": {"hidden": [], "conv": []}},
            "collector": {"inference": "collector", "envs": 1, "fragment": 4},
            "replay": {"capacity": 40, "warmup": 8, "samples_per_insert": 0.25},
            "evaluator.episodes": 0,
        }
    )
    run.until_more(by=10)
    run.signal_actor("learner", signal.SIGSTOP)

    def level():
        before = run.status()["env_steps"], sum(process.memory_info().rss for process in run.processes())
        time.sleep(1.5)
        after = run.status()["env_steps"], sum(process.memory_info().rss for process in run.processes())
        return after[0] == before[0] and after[1] < before[1] + 2**21

    run.until(level, 15)
    assert run.actor("collector-0")["waiting_on"] == "replay for a grant"


def with_small_disk(path, size):
    """A command prefix that mounts a tmpfs of that size, seen only by the command."""
    prefix = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"',
        str(path),
    ]
    if (
        not shutil.which("unshare")
        or subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode
    ):
        pytest.skip("cannot make a mount namespace")
    return prefix


def test_a_small_dev_shm_is_no_limit(launch):
    settings = {
        "env": {"factory": "tests.support.envs:Spaced", "kwargs": None},
        "env.kwargs.observation": "huge",
    }
    settings |= {
        "policy": {"batch_size": 2, "model": {"hidden": [], "conv": []}},
        "stop.env_steps": 64,
        "evaluator.episodes": 0,
    }
    run = launch(
        settings | {"replay": {"capacity": 40, "warmup": 8, "samples_per_insert": 0.25}},
        prefix=with_small_disk("/dev/shm", "64m"),
    )
    assert run.wait()["updates"] == 7


def test_on_a_full_disk_training_goes_on_and_the_previous_checkpoint_stands(launch, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    run = launch({"checkpoint.every_steps": 500}, name="disk/run", prefix=with_small_disk(disk, "2m"))
    run.run_dir = type(disk)(f"/proc/{run.process.pid}/root{run.run_dir}")  # as the launcher sees it
    run.until_more(by=200)
    with (filler := run.run_dir.parent / "filler").open("wb", buffering=0) as file:

        def refused():
            with contextlib.suppress(OSError):
                while True:
                    file.write(bytes(4096))
            return "a checkpoint could not be saved" in run.output

        run.until(refused)
    saved = file_format.read(run.run_dir / "checkpoints/latest")
    filler.unlink()
    run.until(lambda: file_format.read(run.run_dir / "checkpoints/latest").updates > saved.updates > 0)
    assert run.status()["restarts"] == 0
