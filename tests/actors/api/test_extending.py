"""`repertory.Run`, turns, hooks, sweeps, reports and videos."""

import html.parser
import itertools
import json
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import repertory
from repertory.actors.reporting.runs import group_curve
from repertory.actors.run_directory.directory import RunDirectory
from repertory.core.checkpoints import file_format
from repertory.core.playing.confidence import half_interval
from repertory.parts import DQN, PPO
from tests.support.envs import Trace
from tests.support.launch import Command, command

TRACE = {
    "env": {"factory": "tests.support.envs:Trace"},
    "policy": {"algorithm": "dqn"},
    "evaluator": {"episodes": 0},
}


def test_a_run_goes_exactly_as_far_as_it_is_asked(mode):
    with repertory.Run(TRACE, {"cluster.mode": mode, "stop.env_steps": 8000}, env=lambda: Trace()) as run:
        assert file_format.read(run.save("start")).updates == 0
        first = run.train(env_steps=2000)
        assert (first["env_steps"], first["updates"], first["status"]) == (2000, 250, "running")
        assert first["learner/loss"] > 0 and 0 < first["replay/size"] <= 2000
        assert run.train(updates=7)["updates"] == 257 == file_format.read(run.save()).updates
        assert run.evaluate(3, seed=1) == run.evaluate(3, seed=1) != run.evaluate(3, seed=2)
        assert run.train()["status"] == run.train(env_steps=5)["status"] == "finished"
    assert run.stop().env_steps == 8000 and file_format.read(Path("start")).env_steps == 0


def test_a_run_survives_a_death_between_calls_and_raises_what_ends_it():
    with repertory.Run(TRACE) as run:
        status = RunDirectory(run.run_dir).read_status
        assert all(actor["pid"] and actor["state"] != "starting" for actor in status()["actors"])
        assert run.train(env_steps=1200)["env_steps"] == status()["env_steps"] == 1200
        for actor in status()["actors"][:2]:
            os.kill(actor["pid"], signal.SIGKILL)
        assert run.train(env_steps=1200)["env_steps"] >= 2400
    assert run.stop().status == "stopped"
    with pytest.raises(repertory.ConfigError, match="td3 cannot serve"):
        repertory.Run(TRACE, {"policy.algorithm": "td3"})
    broken = repertory.Run(
        TRACE, {"env": {"factory": "tests.support.envs:Faulty", "kwargs": {"how": "raise", "at": 1}}}
    )
    with pytest.raises(repertory.RunError, match="fell over"):
        broken.train(env_steps=100)


@pytest.mark.parametrize(("turn", "steps"), [({"samples": 48}, 48), ({"episodes": 8}, 40)])
def test_collecting_and_training_take_strict_turns(train, mode, tmp_path, turn, steps):
    def note(learning):
        with (tmp_path / "turns").open("a") as file:
            print(learning.env_steps, file=file)

    settings = {"replay": {"warmup": 0, "turns": turn | {"updates": 3}}, "learner.hooks": [{"call": note}]}
    settings |= {
        "collector": {"count": 2 if "samples" in turn else 1, "envs": 4, "fragment": 5},
        "stop.env_steps": 480,
    }
    train("Trace", settings, mode=mode, lengths=[5])
    late = np.loadtxt(tmp_path / "turns", int).reshape(-1, 3) - np.arange(steps, 481, steps)[:, None]
    assert (late == late[:, :1]).all(), "nothing is collected between the updates of a turn"
    assert set(late.flat) <= ({0} if "samples" in turn else {0, 20}), (
        "only a fragment under way adds episodes"
    )


def test_hooks_run_in_order_of_priority_at_their_frequency(train):
    calls = []

    def note(learning, name):
        calls.append((name, learning.updates))
        if name == "last":
            calls.append(file_format.read(learning.run_dir / "checkpoints/latest").updates)

    def hook(name, when, **rest):
        return {"call": note, "when": when, "kwargs": {"name": name}, **rest}

    hooks = [hook("last", "after_run"), hook("late", "after_update", every=2), hook("early", "after_update", every=4, priority=1), hook("before", "before_update", every=3), hook("first", "before_run")]  # fmt: skip
    result = train("Trace", {"learner.hooks": hooks, "stop.updates": 4})
    assert calls == [("first", 0), ("late", 2), ("before", 2), ("early", 4), ("late", 4), ("last", 4), 4]
    assert repertory.load_policy(result.run_dir).act(np.zeros(5)) in (0, 1)  # without the hooks
    assert (
        train("Trace", {"learner.hooks": [{"call": lambda learning: learning.stop()}]}).status == "finished"
    )


@pytest.mark.parametrize("base", [DQN, PPO])
def test_an_episode_function_sees_what_was_kept_and_its_columns_reach_the_update(train, base):
    class Telling(Trace):
        def step(self, action):
            *rest, _ = super().step(action)
            repertory.log_scalar("steps", 3)
            return *rest, {"time": self.state[1]}

    def to_go(episode, terminated):
        assert episode["info['time']"].tolist() == list(range(len(episode["reward"])))
        assert terminated == episode["observation"][0, 3]
        return {
            "left": np.arange(len(episode["reward"]), 0, -1),
            "reward": np.full(len(episode["reward"]), 7),
        }

    checked = []

    class Checking(base):
        def update(self, trainer, batch):
            steps = {
                k: v[batch.host.get("mark", 0 * batch.host["action"]) == 0] for k, v in batch.host.items()
            }
            assert (steps["left"] == steps["observation"][:, 2] - steps["observation"][:, 1]).all()
            checked.extend(steps["reward"].tolist())
            yield from super().update(trainer, batch)

    def checked_to_go(episode, terminated):
        return to_go(episode, terminated) if episode["observation"].any() else {"left": np.zeros(3)}

    policy = {"on_episode": checked_to_go, "keep_info": {"time": []}} | (
        {"n_step": 1} if base is DQN else {"rollout_steps": 512}
    )
    result = train("Trace", {"env.factory": Telling, "policy": policy, "stop.env_steps": 2000}, Checking)
    assert set(checked) == {7} and len(checked) > 1000
    metrics = (result.run_dir / "metrics.jsonl").read_text()
    assert '"user/steps": 3.0' in metrics and "collector/info/time" in metrics


def test_added_modules_are_trained_and_resumed(train):
    import torch

    class Added(DQN):
        def __init__(self, settings, spaces):
            super().__init__(settings, spaces)
            self.model = self.model.plus(
                constants={"level": [5]}, modules=lambda: {"probe": torch.nn.Linear(1, 1)}
            )

        def loss(self, model, batch):
            own = model.constants["level"].square().sum() + (model.added["probe"].bias - 3).square().sum()
            return {"loss": super().loss(model, batch)["loss"] + own}

    run = train(
        "Trace",
        {"policy": {"lr": 0.1, "max_grad_norm": None}, "replay.sampler": "uniform", "stop.updates": 100},
        Added,
    ).run_dir
    repertory.train(run, {"stop.updates": 200}, algorithm=Added, resume=True, quiet=True)
    weights = file_format.read(run / "checkpoints/latest").policies["default"].weights
    assert [weights["constants.level"][0], weights["added.probe.bias"][0]] == pytest.approx([0, 3], abs=0.01)


def test_registered_names_work_from_a_config_and_are_listed():
    Path("mine.py").write_text(
        "import repertory\nfrom repertory.parts import DQN\nfrom tests.support.envs import Trace\n"
        "repertory.register('env', 'trace', Trace)\n"
        "@repertory.register('algorithm', 'mine')\nclass Mine(DQN):\n    'Nothing new.'\n"
    )
    Path("run.yaml").write_text(
        "env: {id: trace, imports: mine}\npolicy: {algorithm: mine}\nstop: {updates: 5}"
    )
    assert (
        command("launch", "run.yaml", "run_dir=run").returncode == command("evaluate", "run").returncode == 0
    )
    listed = command("catalog", "--import", "mine").stdout
    assert all(
        name in listed
        for name in ("Nothing new.", "trace", "impala", "repertory/Kuhn-v0", "cluster.yaml", "lstm")
    )


def test_a_sweep_is_checked_first_records_its_origin_and_makes_a_report_of_text():
    nasty = "<script>alert(1)</script>\x1b[31m"
    Path("run.yaml").write_text(
        json.dumps(TRACE | {"evaluator": {"episodes": 2}, "stop": {"env_steps": 1200}})
    )
    for words in (
        ["init", "-q"],
        ["add", "."],
        ["-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-qm", "a"],
    ):
        subprocess.run(["git", *words], check=True)
    refused = command("launch", "run.yaml", "--sweep", "policy.gamma=0.9,2")
    assert refused.returncode == 2 and "policy.gamma" in refused.stderr and not Path("runs").exists()
    sweeps = "--sweep", "seed=0,1", "--sweep", "policy.model.hidden=[4],[8, 8]"
    assert command("launch", "run.yaml", "run_dir=all", "cluster.mode=serial", *sweeps).returncode == 0
    runs = sorted(Path("all").iterdir())
    origin = json.loads((runs[0] / "provenance.jsonl").read_text())
    head = subprocess.run(
        ["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=True
    ).stdout.strip()
    assert (
        len(runs) == 4 and origin["git"]["commit"] == head and origin["packages"]["numpy"] == np.__version__
    )
    with (runs[0] / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"env_steps": 1, nasty: 1}) + '\n{"cut')
    (runs[0] / "logs/commander.log").write_text(nasty)
    runs[1].rename("all/<b>")
    assert command("report", "all", "--out", "page.html").returncode == 0

    class Reader(html.parser.HTMLParser):
        tags, text = set(), ""

        def handle_starttag(self, tag, attributes):
            assert not {"src", "href"} & dict(attributes).keys()
            self.tags.add(tag)

        def handle_data(self, data):
            self.text += data + "|"

    (page := Reader()).feed(Path("page.html").read_text())
    assert (
        not page.tags & {"script", "b", "link", "img"}
        and page.text.count("<script>alert(1)</script>\\x1b") == 2
    )
    assert "policy.model.hidden=[8, 8]|2|" in page.text and "Time per stage" in page.text


def test_intervals_are_students_and_a_curves_band_is_a_bootstraps():
    assert half_interval([1, 3]) == pytest.approx(12.706) and half_interval([1]) is None
    assert half_interval([0, 2] * 5) == pytest.approx(2.2622 / 3, 1e-3)
    early, late = np.array([[0, 0], [1, 2.0]]), np.array([[0, 0], [2, 8.0]])
    np.testing.assert_allclose(group_curve([early, late]), [[0, 0, 0, 0], [1, 3, 2, 4], [2, 5, 2, 8]])


def test_evaluate_gives_an_interval_and_videos():
    import imageio_ffmpeg

    run = repertory.train("ppo.yaml", {"stop.updates": 1, "cluster.mode": "serial"}, quiet=True).run_dir
    done = command("evaluate", run, "env.kwargs.max_episode_steps=6", "--episodes", 2, "--video", "./-a b", "--json", SDL_VIDEODRIVER="dummy")  # fmt: skip
    assert json.loads(done.stdout)["interval"] == [6, 6]
    assert [
        imageio_ffmpeg.count_frames_and_secs(path)[0] for path in sorted(Path("-a b").absolute().iterdir())
    ] == [6, 6]


def test_status_can_follow_a_run_to_its_end(launch, closing, tmp_path):
    run = launch({"metrics.log_level": "error"})
    run.until_more()
    watcher = closing(Command(tmp_path, "status", run.run_dir, "--watch", "--json"))
    watcher.until_said("running", 12)
    command("stop", run.run_dir)
    watcher.wait()
    rows = [json.loads(line) for line in watcher.output.splitlines()]
    assert rows[-1]["status"] == "stopped" and all(
        a["env_steps"] <= b["env_steps"] for a, b in itertools.pairwise(rows)
    )
    assert "is ready" not in (run.run_dir / "logs/replay.log").read_text()
