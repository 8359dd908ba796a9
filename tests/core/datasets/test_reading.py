"""Data sets on their way to the loss: alone, streamed, and as a share of each batch."""

import collections
import json
import signal
import warnings

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import spaces

import repertory
from repertory.parts import DQN, SAC
from tests.support import datasets
from tests.support.envs import SPACES, Cue, Doors, Recall, Spaced
from tests.support.launch import command, overrides

SERIAL = {"cluster": {"mode": "serial"}, "supervision": {"max_restarts": 0}}
PLACE, CHOICE = spaces.Box(-1, 999, (2,)), spaces.Discrete(3, start=-1)


def counting(number, steps, **more):
    """An episode whose observations are its number and the time, and whose rewards are the time."""
    observations = np.float32([[number, time] for time in range(steps + 1)])
    return {
        "observations": observations,
        "actions": np.arange(steps) % 3 - 1,
        "rewards": np.arange(steps) + 1.0,
    } | more


class Mine(gymnasium.Env):
    observation_space, action_space = PLACE, CHOICE

    def reset(self, *, seed=None, options=None):
        return np.float32([-1, 0]), {}

    def step(self, action):
        return np.float32([-1, 0]), 0.0, False, False, {}


def batches_of(source, settings, base=DQN, env=None, priority=None):
    """The columns of every batch, end to end, and the result."""
    seen = collections.defaultdict(list)

    class Watching(base):
        def update(self, trainer, batch):
            for name, column in batch.host.items():
                seen[name].append(column.copy())
            batch.host["priority"][:] = priority(batch.host) if priority else 1
            yield

    config = SERIAL | {
        "data": {"source": source, "share": 1},
        "learner": {"native": False},
        "evaluator": {"episodes": 0},
    }
    result = repertory.train(config, settings, env=env, algorithm=Watching, quiet=True)
    return {name: np.concatenate(columns) for name, columns in seen.items()}, result


def test_every_return_is_exact_at_terminations_truncations_and_flags_inside_an_episode():
    yes, no = True, False
    episodes = [
        counting(0, 2, terminations=[no, yes], truncations=[no, no]),
        counting(1, 2, terminations=[no, no], truncations=[no, yes]),
        counting(2, 1, terminations=[yes], truncations=[yes]),
        counting(3, 3, terminations=[no, no, no], truncations=[no, no, no]),
        counting(4, 4, terminations=[yes, no, no, no], truncations=[no, no, yes, no]),
    ]
    settings = {"policy": {"n_step": 2, "gamma": 0.5, "reward_clip": 3}, "stop.env_steps": 640}
    rows, result = batches_of(datasets.write("data", PLACE, CHOICE, episodes), settings)
    found = np.column_stack(
        [rows["observation"], rows["action"], rows["reward"], rows["discount"], rows["next_observation"]]
    )
    assert np.unique(found, axis=0).tolist() == [
        [0, 0, 0, 2, 0, 0, 2], [0, 1, 1, 2, 0, 0, 2],
        [1, 0, 0, 2, 0.25, 1, 2], [1, 1, 1, 2, 0.5, 1, 2],
        [2, 0, 0, 1, 0, 2, 1],
        [3, 0, 0, 2, 0.25, 3, 2], [3, 1, 1, 3.5, 0.25, 3, 3], [3, 2, 2, 3, 0.5, 3, 3],
        [4, 0, 0, 1, 0, 4, 1], [4, 1, 1, 3.5, 0.25, 4, 3], [4, 2, 2, 3, 0.5, 4, 3], [4, 3, 0, 3, 0.5, 4, 4],
    ]  # fmt: skip
    assert len(found) == result.env_steps == 640 and result.status == "finished"


def test_an_offline_runs_env_steps_are_those_that_it_has_trained_on():
    source = datasets.write("data", PLACE, CHOICE, [counting(0, 5)])
    config = SERIAL | {
        "data": {"source": source},
        "policy": {"algorithm": "bc", "batch_size": 32, "model": {"hidden": []}},
    }
    with repertory.Run(config) as run:
        run.train(env_steps=100)
        run.train(updates=3)
        run_dir = run.run_dir
    result = repertory.train(run_dir, {"stop.env_steps": 320}, resume=True, quiet=True)
    assert (result.env_steps, result.updates) == (320, 10)


def test_a_data_set_larger_than_its_table_is_streamed_whole_exactly_and_at_its_reuse():
    lengths = [150, *np.random.default_rng(0).integers(1, 12, 40).tolist()]  # One is longer than the table.
    source = datasets.write("data", PLACE, CHOICE, [counting(*each) for each in enumerate(lengths)])
    settings = {
        "policy": {"n_step": 3, "gamma": 1, "batch_size": 8},
        "data": {"capacity": 60, "reuse": 32},
        "stop.env_steps": 64_000,
    }
    rows, _ = batches_of(source, settings)
    number, time = rows["observation"].astype(int).T
    reached = np.minimum(time + 3, np.array(lengths)[number])
    np.testing.assert_array_equal(rows["next_observation"], np.column_stack([number, reached]))
    np.testing.assert_array_equal(rows["reward"], (reached * (reached + 1) - time * (time + 1)) / 2)
    assert set(zip(number, time, strict=True)) == {
        (n, t) for n, steps in enumerate(lengths) for t in range(steps)
    }
    assert len(np.unique(rows["observation"][:512], axis=0)) <= 60
    assert np.mean(number == 0) == pytest.approx(150 / sum(lengths), abs=0.08)


@pytest.mark.parametrize("memory", [None, "gru"])
def test_demonstrations_take_their_share_of_each_batch_and_have_priorities_of_their_own(memory):
    source = datasets.write("data", PLACE, CHOICE, [counting(number, 1) for number in range(10)])
    settings = {
        "data.share": 0.25,
        "policy.batch_size": 16,
        "replay": {"warmup": 64, "alpha": 1},
        "stop.env_steps": 4000,
    }
    settings |= {"policy.model.recurrent": memory, "policy.unroll_len": 2} if memory else {}
    rows, _ = batches_of(
        source, settings, env=Mine, priority=lambda host: np.where(host["observation"][:, 0] == 7, 9, 1)
    )
    draws = 8 if memory else 16
    number = rows["observation"][:, 0].reshape(-1, draws, 13 if memory else 1)[:, :, 0]
    assert (number[:, : draws * 3 // 4] == -1).all() and (number[:, draws * 3 // 4 :] >= 0).all()
    assert len(number) == (4000 - 64) * 16 // 16  # The pace is what it would be without them.
    assert np.mean(number[-2000:, draws * 3 // 4 :] == 7) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(
    ("observation", "action"),
    [("nested", "hybrid"), ("multi_discrete", "bounded"), ("tuple", "multi_binary")],
)
def test_any_spaces_arrive_as_a_collector_would_have_stored_them(observation, action):
    env = Spaced(observation, action)
    taken = SPACES[action].sample()
    policy = {
        "keep_info": {},
        "on_episode": lambda episode: {"length": 0 * episode["reward"] + len(episode["reward"])},
    }
    rows, result = batches_of(
        datasets.record("data", env, lambda *_: taken, 1), {"policy": policy, "stop.env_steps": 1}, SAC
    )
    flat = lambda value: spaces.flatten(env.observation_space, value)  # noqa: E731
    loaded = repertory.load_policy(result.run_dir, algorithm=SAC)
    assert SPACES[action].contains(loaded.act(env.seen)) and set(rows["length"]) == {4}
    (algorithm,) = (member.algorithm for ((_, member),) in loaded._members.values())
    np.testing.assert_array_equal(
        flat(algorithm.spaces.observation.tree(lambda name: rows[name][0])), flat(env.seen)
    )
    again = algorithm.actions.each(algorithm.actions.scaled(rows["action"]).astype(np.float64))[0]
    np.testing.assert_allclose(*(spaces.flatten(SPACES[action], each) for each in (again, taken)), atol=1e-6)


@pytest.mark.parametrize(("where", "env"), [("info", None), ("info", Doors), ("observation", None)])
def test_masks_come_with_the_data(where, env):
    choose = lambda observation, info: int(np.argmax((info or observation)["action_mask"]))  # noqa: E731
    source = datasets.record("data", Doors(where), choose, 2)
    rows, _ = batches_of(source, {"policy.n_step": 1, "stop.env_steps": 1}, env=env)
    masks = np.hstack([rows[f"{prefix}{where}['action_mask']"] for prefix in ("", "next_")])
    assert np.unique(masks, axis=0).tolist() == [[0, 0, 1, 0, 0, 0, 0, 0], [1, 1, 0, 0, 0, 0, 1, 0]]


def changed(field, row, value):
    episode = counting(1, 3, terminations=np.zeros(3))
    episode[field] = episode[field].astype(np.float64)
    episode[field][row] = value
    return episode


@pytest.mark.parametrize(
    ("episode", "message"),
    [
        (changed("observations", 3, np.nan), "observations at step 3 holds NaN"),
        (changed("observations", 1, 1e300), "observations at step 1 holds NaN or infinity"),
        (changed("rewards", 2, np.inf), "rewards at step 2 holds NaN or infinity"),
        (changed("actions", 1, 2), r"actions at step 1 is not in Discrete\(3, start=-1\)"),
        (changed("actions", 0, 0.5), "actions at step 0 is not in Discrete"),
        (changed("terminations", 1, np.nan), "terminations at step 1 is neither true nor false"),
        (counting(1, 3, observations=np.zeros((3, 2))), r"observations has the shape \[3, 2\], not \[4, 2\]"),
        (counting(1, 3, actions=["a", "b", "c"]), "actions does not hold numbers"),
        (counting(1, 3, infos={"action_mask": np.int8([[1, 0, 1]] * 4)}), "actions at step 1 is one that its mask forbids"),
        (counting(1, 3, infos={}), r"infos\['action_mask'\] is missing"),
    ],
)  # fmt: skip
def test_data_that_does_not_fit_is_refused_by_its_episode_and_field(episode, message, tmp_path):
    good = counting(0, 3, infos={"action_mask": np.ones((4, 3))} if "infos" in episode else None)
    source = datasets.write("data", PLACE, CHOICE, [good, episode])
    with pytest.raises(repertory.ConfigError, match=f"data.source: in episode 1 of .*data, {message}"):
        repertory.train(SERIAL | {"data": {"source": source}, "policy": {"algorithm": "bc"}})
    assert not (tmp_path / "runs").exists()


def test_an_episode_beyond_what_a_launch_checks_is_refused_when_it_is_read(monkeypatch):
    monkeypatch.setattr("repertory.actors.planning.replay_checks._CHECKED_EPISODES", 1)
    source = datasets.write("data", PLACE, CHOICE, [counting(0, 3), changed("rewards", 2, np.nan)])
    with pytest.raises(repertory.RunError, match="in episode 1 .* rewards at step 2 holds NaN"):
        repertory.train(SERIAL | {"data": {"source": source}, "policy": {"algorithm": "bc"}}, quiet=True)


def without_spaces(folder):
    metadata = json.loads((folder / "data/metadata.json").read_text())
    (folder / "data/metadata.json").write_text(
        json.dumps({key: value for key, value in metadata.items() if "space" not in key})
    )


@pytest.mark.parametrize(
    ("settings", "damage", "message"),
    [
        ({"data.source": "elsewhere"}, None, "elsewhere does not exist"),
        ({"data.source": "."}, None, "is not a Minari data set"),
        ({"data.source": "D4RL/door/human-v2"}, None, "run: minari download D4RL/door/human-v2"),
        ({}, lambda folder: (folder / "data/main_data.hdf5").write_text("cut"), "cannot read episode 0"),
        ({}, lambda folder: (folder / "data/metadata.json").write_text("{"), "cannot read its metadata"),
        ({}, without_spaces, "does not state its spaces"),
        ({"env.id": "Pendulum-v1"}, None, r"episode 0 .* observations has the shape \[4, 2\], not \[4, 3\]"),
        ({"env.id": "MountainCarContinuous-v0"}, None, r"actions at step 2 lies outside Box\(-1.0, 1.0"),
        ({"env.id": "MountainCar-v0", "data.source": None}, None, "bc learns from recorded episodes, so it needs data.source"),
        ({"env.id": "MountainCar-v0", "policy.algorithm": "ppo"}, None, "ppo trains only on fresh steps.*train bc"),
        ({"data.share": 0.5}, None, "env is required, since data.share is below 1"),
        ({"evaluator": False}, None, "evaluator should be"),
        ({"evaluator.episodes": 3}, None, "evaluator.episodes needs an environment"),
        ({"env.kwargs.size": 3}, None, "env is unused: there is no env.id"),
        ({"policy.keep_outputs": "policy"}, None, "bc stores policy, which a data set does not have"),
        ({"cluster.listen": "127.0.0.1:0", "cluster.mode": "processes"}, None, "no use for the collectors that would attach"),
    ],
)  # fmt: skip
def test_a_source_that_cannot_serve_is_refused(settings, damage, message, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    source = datasets.write("data", PLACE, spaces.Discrete(3), [counting(0, 3, actions=np.arange(3))])
    if damage:
        damage(source)
    with pytest.raises(repertory.ConfigError, match=message):
        repertory.train(
            SERIAL | {"data": {"source": source}, "policy": {"algorithm": "bc"}}, settings, quiet=True
        )


def test_what_minaris_own_collector_wrote_trains_by_its_id_through_a_kill_and_a_resume(
    launch, tmp_path, monkeypatch
):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    env = minari.DataCollector(gymnasium.make("CartPole-v1", max_episode_steps=200))
    for seed in range(10):
        (observation, _), flags = env.reset(seed=seed), ()
        while not any(flags):
            observation, _, *flags, _ = env.step(int(observation[2] + 0.5 * observation[3] > 0))
    with warnings.catch_warnings(action="ignore"):
        env.create_dataset("cartpole/rule-v0")
    config = tmp_path / "clone.yaml"
    config.write_text(
        "data: {source: cartpole/rule-v0}\npolicy: {algorithm: bc, model: {hidden: [32]}, lr: 0.01}"
    )
    run = launch({"checkpoint.every_updates": 500}, config)
    run.until_more(by=500)
    run.until_restarted(run.signal_actor("replay", signal.SIGKILL))
    run.until_more(by=500)
    run.process.terminate()
    updates = run.wait(128 + signal.SIGTERM)["updates"] + 100
    assert "2,000 steps in 10 episodes, offline" in run.output and "warning" not in run.output
    scored = {"stop.updates": updates, "env.id": "CartPole-v1", "evaluator.episodes": 3}
    summary = launch(scored, resume=run.run_dir).wait()
    assert summary["updates"] == updates and summary["best_return"] > 150


@pytest.mark.parametrize("continuous", [False, True])
def test_iql_finds_the_best_action_in_random_data_and_bc_does_not(continuous):
    env = Cue(continuous)
    env.action_space.seed(0)
    source = datasets.record("data", env, lambda *_: env.action_space.sample(), 200)
    config = SERIAL | {"data": {"source": source}, "stop": {"updates": 1000}}
    small = {"policy.model.hidden": [32], "policy.lr": 0.01, "policy.batch_size": 64}
    bc, iql = (
        repertory.evaluate(
            repertory.train(config, small, algorithm=name, quiet=True).run_dir, lambda: Cue(continuous), 50
        )
        for name in ("bc", "iql")
    )
    assert bc["mean_return"] < 0.55 and iql["mean_return"] > bc["mean_return"] + 0.3


def test_a_clone_with_memory_recalls():
    env = Recall()
    source = datasets.record("data", env, lambda *_: int(env.cue) * (env.time == 3), 20)
    policy = {
        "algorithm": "bc",
        "model": {"recurrent": "gru", "memory": 8, "hidden": [8]},
        "lr": 0.02,
        "unroll_len": 4,
        "batch_size": 32,
    }
    result = repertory.train(
        SERIAL | {"data": {"source": source}, "policy": policy, "stop": {"updates": 200}}, quiet=True
    )
    assert repertory.evaluate(result.run_dir, Recall, 20)["mean_return"] == 1
    with pytest.raises(repertory.ConfigError, match="has no environment; give one with env.id"):
        repertory.evaluate(result.run_dir)


def test_a_host_that_collects_beside_demonstrations_needs_no_data_set(launch, closing, tmp_path):
    source = datasets.record("data", Cue(), lambda observation, _: observation["cue"], 5)
    config = tmp_path / "tune.yaml"
    config.write_text(
        "env: {factory: 'tests.support.envs:Cue'}\npolicy: {algorithm: iql, model: {hidden: [8]}}"
    )
    settings = {
        "data": {"source": source, "share": 0.5},
        "cluster.listen": "127.0.0.1:0",
        "collector.count": 0,
    }
    run = launch(settings | {"replay.warmup": 100, "stop.updates": 5, "checkpoint.replay": True}, config)
    run.until(lambda: run.actor("replay").get("state") in ("running", "waiting"))
    source.rename("moved")
    closing(run.attach("--collectors", 1))
    assert run.wait()["updates"] == 5
    assert (
        "does not exist" in command("launch", "--resume", run.run_dir, *overrides({"stop.updates": 9})).stderr
    )
