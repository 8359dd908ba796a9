"""`Run.set`, `Run.load`, `Run.call_envs` and the curriculum reach every actor, and outlast restarts and resumes."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest

import repertory
from repertory.actors.run_directory.directory import RunDirectory
from repertory.core.checkpoints import file_format
from tests.support.cases import Shared
from tests.support.launch import Command
from tests.support.levels import CONFIG, Level

DQN = {"policy": {"algorithm": "dqn", "batch_size": 8}, "replay": {"warmup": 16}}
SAC = DQN | {"env": {"id": "Pendulum-v1"}, "evaluator": {"episodes": 0}}
SAC["policy"] = {"algorithm": "sac", "batch_size": 8, "model": {"hidden": [7]}}


def weights(path):
    return file_format.read(Path(path)).policies["default"].weights


def moved(before, after):
    return {name for name in before if not np.array_equal(before[name], after[name])}


def rows(run_dir="run"):
    return [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]


def stored(run_dir):
    saved = np.load(f"{run_dir}/checkpoints/replay.npz")
    columns = {
        name: saved[f"default/columns/{n}"] for n, name in enumerate(("observation", "action", "reward"))
    }
    return columns | {"mark": saved["default/state/ring/mark"], "after": saved["default/state/ring/after"]}


def level_seen(run, env_steps=64):
    """The mean level of the episodes that end once those under way have."""
    run.train(env_steps=env_steps)
    return run.train(env_steps=env_steps)["collector/info/level"]


def kill(run, name):
    (actor,) = (each for each in RunDirectory(run.run_dir).read_status()["actors"] if each["name"] == name)
    os.kill(actor["pid"], signal.SIGKILL)


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(
    "changes", [{"policy": CONFIG["policy"] | {"epochs": 8}}, DQN, SAC], ids=["ppo", "dqn", "sac"]
)
def test_a_new_rate_holds_from_the_very_next_update(changes, native):
    with repertory.Run(CONFIG | changes, {"learner.native": native}) as run:
        run.train(updates=3)  # which is part of the way through what replay sent
        before = weights(run.save())
        run.set({"policy.lr": 0})
        assert run.train(updates=20)["schedule/lr"] == 0 and not moved(before, weights(run.save()))
        run.set({"policy.actor_lr" if changes is SAC else "policy.lr": 0.01})
        run.train(updates=1)
        names = moved(before, weights(run.save()))
    assert names and (changes is not SAC or all(name.startswith("heads.policy") for name in names))


def test_setting_before_the_first_step_is_launching_with_that_setting():
    changes = {"policy.entropy": {"start": 0.5, "end": 0}, "policy.gamma": 0.5, "policy.epochs": 3}
    changes |= {"policy.clip": 0.01, "policy.gae_lambda": 0.2, "policy.lr": "tests.support.levels:halving"}
    shared = {"stop.env_steps": 128, "policy.normalize_rewards": True}
    launched = repertory.train(CONFIG, shared | changes | {"run_dir": "launched"}, quiet=True)
    with repertory.Run(CONFIG, shared) as run:
        run.set(changes)
        run.train()
    assert not moved(weights("launched/checkpoints/latest"), weights("run/checkpoints/latest"))
    assert Path("run/config.yaml").read_text() == (launched.run_dir / "config.yaml").read_text()


def test_a_users_model_stays_native_however_often_its_settings_change(capfd):
    with repertory.Run(CONFIG, {"learner.native": True}, model=Shared) as run:
        for number in range(40):
            run.set({"policy.lr": 1e-3 + number * 1e-5, "policy.entropy": number / 100})
            run.train(updates=1)
    assert "PyTorch" not in capfd.readouterr().err + Path("run/logs/commander.log").read_text()


def test_epsilon_reaches_the_collectors():
    settings = {"run_dir": "again", "checkpoint.replay": True, "policy.lr": 0}
    with repertory.Run(CONFIG | DQN, settings) as run:
        run.set({"policy.epsilon": 0, "replay.beta": 0.9})
        metrics = run.train(env_steps=200)
    assert (metrics["schedule/epsilon"], metrics["schedule/beta"]) == (0, pytest.approx(0.9))
    columns = stored("again")
    steps = columns["mark"][:200] == repertory.native.STEP
    greedy = repertory.load_policy("again/checkpoints/latest").act_batch(columns["observation"][:200][steps])
    assert steps.sum() > 100 and (greedy == columns["action"][:200][steps]).all()


def test_a_change_that_cannot_be_made_is_refused_and_costs_nothing():
    with repertory.Run(CONFIG) as run:
        config = Path("run/config.yaml").read_text()
        for change, said in [
            (
                lambda: run.set({"policy.lr": 0, "policy.batch_size": 8}),
                "batch_size cannot be changed.*policy.lr",
            ),
            (lambda: run.set({"policy.lr": -1}), "policy.lr should be"),
            (lambda: run.set({"policy.lr": lambda count: 1}), "imported from a module"),
            (lambda: run.set({"policy.lr": "nowhere:rate"}), "no module 'nowhere'"),
            (lambda: run.call_envs("set_levl", 1), "no method set_levl; did you mean set_level"),
            (lambda: run.call_envs("set_level", object()), "only plain values"),
            (lambda: run.call_envs("set_level", np.zeros(99_999)), "at most 64 KiB"),
            (lambda: run.load("nothing"), "no file nothing"),
        ]:
            with pytest.raises(ValueError, match=said):
                change()
        with pytest.raises(TypeError, match="level"):
            run.call_envs("set_level")
        assert level_seen(run) == 0 and Path("run/config.yaml").read_text() == config
    with pytest.raises(repertory.RunError, match="has ended"):
        run.set({"policy.lr": 0})


@pytest.mark.parametrize(
    "settings",
    [{}, {"env.factory": "tests.support.levels:sync_levels"}, {"env.factory": "tests.support.levels:async_levels"}, {"collector.manager": "subprocess"}],
    ids=["single", "sync", "async", "subprocess"],
)  # fmt: skip
def test_each_call_is_made_once_on_each_training_environment(settings):
    with repertory.Run(CONFIG, settings) as run:
        run.call_envs("set_level", 2)
        assert level_seen(run) == 2
        run.call_envs("set_level", 3)
        run.call_envs("harder")
        run.call_envs("harder", by=np.int64(10))
        assert level_seen(run) == 14 and run.evaluate(2)["mean_return"] == 0
    assert len(RunDirectory("run").read_config()["env"]["calls"]) == 3


def test_a_repeated_call_is_made_again_though_it_is_recorded_once():
    class Fading(Level):
        def reset(self, **arguments):
            self.level = 0
            return super().reset(**arguments)

    with repertory.Run(CONFIG, {"collector.envs": 1, "env.kwargs.length": 16}, env=Fading) as run:
        for _ in range(2):
            run.call_envs("set_level", level=5)
            assert run.train(env_steps=16)["collector/return"] == 80
    assert len(RunDirectory("run").read_config()["env"]["calls"]) == 1


def test_ctrl_c_pauses_training_and_leaves_the_run_ready(mode):
    def interrupt(learning, caller):
        if learning.updates == 3:
            os.kill(caller, signal.SIGINT)

    hooks = [{"call": interrupt, "kwargs": {"caller": os.getpid()}}]
    with repertory.Run(CONFIG, {"cluster.mode": mode, "learner.hooks": hooks}) as run:
        with pytest.raises(KeyboardInterrupt):
            run.train()
        paused = file_format.read(run.save()).updates
        assert run.train(updates=2)["updates"] == paused + 2


def test_changes_reach_restarted_and_attached_actors_and_outlast_a_resume(closing):
    settings = {
        "cluster": {"mode": "processes", "listen": "tcp://127.0.0.1:0"},
        "supervision.max_restarts": 2,
    }
    with repertory.Run(CONFIG, settings) as run:
        run.set({"policy.lr": 0})
        run.call_envs("harder", 5)
        before = weights(run.save())
        kill(run, "collector-0")
        kill(run, "learner")
        assert level_seen(run) == 5 and not moved(before, weights(run.save()))

    with repertory.Run("run", {"collector.count": 0}, resume=True) as run:
        run.call_envs("harder")  # before the host comes
        address = RunDirectory("run").read_status()["listen"]
        closing(Command(Path.cwd(), "attach", address, "--key", "run/cluster.key", "--collectors", 1))

        def reaches(level):  # A host's metrics come once a second.
            return any(run.train(env_steps=512).get("collector/info/level") == level for _ in range(2000))

        assert reaches(6)
        run.call_envs("harder")
        assert reaches(7) and not moved(before, weights(run.save()))


@pytest.mark.parametrize("changes", [{}, DQN, {"learner": {"count": 2}, "cluster": {"mode": "processes"}}], ids=["ppo", "dqn", "replicas"])  # fmt: skip
def test_loaded_weights_are_the_ones_that_train_and_are_saved(changes):
    other = {"seed": 1, "run_dir": "other", "stop.updates": 5, "learner.count": 1, "cluster.mode": "serial"}
    repertory.train(CONFIG | changes, other, quiet=True)
    theirs = weights("other/checkpoints/latest")
    with repertory.Run(CONFIG | changes, {"policy.batch_size": 4}) as run:
        run.train(updates=2)
        run.load("other/checkpoints/latest")
        assert not moved(theirs, weights("run/checkpoints/latest"))
        run.set({"policy.lr": 0})
        metrics = run.train(updates=24)
        assert not moved(theirs, weights(run.save()))
        # Had anybody acted or trained with other weights, the ratios would not be 1.
        assert changes is DQN or metrics["learner/kl"] < 1e-9


def test_weights_that_partly_fit_are_named_and_the_rest_loaded(capsys):
    repertory.train(
        CONFIG, {"run_dir": "other", "stop.updates": 2, "policy.model.hidden": [4, 5]}, quiet=True
    )
    theirs, smaller = weights("other/checkpoints/best"), {"policy.model.hidden": [4], "policy.lr": 0}
    with pytest.raises(repertory.ConfigError, match="set learner.load_strict: false"):
        repertory.train(CONFIG, smaller | {"learner.load": "other"})
    with repertory.Run(CONFIG, smaller | {"learner.load": "other", "learner.load_strict": False}) as run:
        ours = weights(run.save())
        with pytest.raises(repertory.CheckpointError, match="does not fit"):
            run.load("other", strict=True)
    said = capsys.readouterr().err
    assert "4 of 8 weights" in said and "the model lacks heads.policy.4." in said
    assert "heads.value.2.weight ([5, 4] in the file, [1, 4] in the model)" in said
    assert set(ours) - moved(ours, theirs) >= {"heads.policy.0.weight", "heads.value.0.weight"}


STAGES = [
    {"kwargs": {"level": 9}, "until": {"mean_return": 36}},
    {"kwargs": {"level": 2}, "until": {"mean_return": 100, "env_steps": 2000}},
    {"kwargs": {"level": 1}},
]


@pytest.mark.parametrize("settings", [{}, {"collector.manager": "subprocess", "cluster.mode": "processes"}], ids=["serial", "subprocess"])  # fmt: skip
def test_a_curriculum_moves_on_by_score_and_by_steps_and_best_starts_afresh(settings):
    settings = settings | {"env.curriculum": STAGES, "stop": {"env_steps": 2400, "mean_return": 5}}
    result = repertory.train(CONFIG, settings, quiet=True)
    # The first two stages' scores pass stop.mean_return, which only the last is held to.
    assert (result.status, result.best_return) == ("finished", 4)
    scores = [(row["curriculum/stage"], row["evaluator/score"]) for row in rows() if "evaluator/score" in row]
    assert list(dict.fromkeys(scores)) == [(0, 36), (1, 8), (2, 4)]
    assert sorted(file_format.read(path).score for path in Path("run/checkpoints").glob("best*")) == [
        4,
        8,
        36,
    ]
    moves = [line for line in Path("run/logs/commander.log").read_text().splitlines() if "moves on" in line]
    assert len(moves) == 2 and 2000 <= int(moves[1].split()[3].replace(",", "")) < 2300
    assert repertory.evaluate("run", episodes=1)["mean_return"] == 4

    with repertory.Run("run", {"stop.env_steps": None}, resume=True) as run:
        assert run.train(env_steps=64)["collector/info/level"] == 1


def test_no_stored_step_spans_two_stages():
    stages = [{"kwargs": {"level": level}, "until": {"env_steps": 50 * level}} for level in (1, 2)]
    settings = {"env.curriculum": [*stages, {"kwargs": {"level": 3}}], "checkpoint.replay": True}
    settings |= {"env.kwargs.length": 7, "stop.env_steps": 200, "collector.fragment": 5}
    repertory.train(CONFIG | DQN, settings, quiet=True)
    columns = stored("run")
    steps = np.flatnonzero((columns["mark"] == repertory.native.STEP) & (columns["observation"][:, 0] > 0))
    now, then = columns["observation"][steps], columns["observation"][columns["after"][steps]]
    assert len(steps) == 200 and set(now[:, 0]) == {1, 2, 3}
    assert (then - now == [0, 1, 0]).all() and (columns["reward"][steps] == now[:, 0]).all()


@pytest.mark.parametrize(
    ("stages", "more", "said"),
    [
        ([{"kwargs": {}}, {}], {}, "an `until` in every stage but the last"),
        ([{"until": {"env_steps": 9}}] * 2 + [{}], {}, "count from the run's start"),
        ([{"until": {"env_steps": 9}}, {"kwargs": {"width": 4}}], {}, "in stage 1 of env.curriculum, the environment's observation space"),
        ([{"until": {"env_steps": 9}}, {"kwargs": {"levle": 4}}], {}, "env.curriculum has levle"),
        (STAGES, {"evaluator.episodes": 0}, "a stage waits for a score"),
        (STAGES, {"env.stage": 3}, "has no stage 3"),
    ],
)  # fmt: skip
def test_a_curriculum_that_could_not_be_followed_is_refused_at_launch(stages, more, said):
    with pytest.raises(repertory.ConfigError, match=said):
        repertory.train(CONFIG, {"env.curriculum": stages, "stop.updates": 1} | more, env=Level)


def test_a_shared_setting_reaches_the_policies_that_share_it():
    policies = {"fast": {"agents": "fast_*"}, "slow": {"agents": "slow", "lr": 0.5}}
    with repertory.Run(CONFIG, {"env.factory": "tests.support.envs:Shifts", "policies": policies}) as run:
        run.set({"policy.lr": 0.25, "policies.slow.clip": 0.5})
        metrics = run.train(env_steps=200)
    assert [metrics[f"schedule/{name}"] for name in ("fast/lr", "slow/lr", "slow/clip")] == [0.25, 0.5, 0.5]
    with repertory.Run("run", resume=True) as run:
        assert run.train(env_steps=200)["schedule/slow/clip"] == 0.5
