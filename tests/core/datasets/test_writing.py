"""`repertory record`, read back with Minari's own library."""

import sys
from pathlib import Path

import minari
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate

import repertory
from repertory.actors.commands.record import main
from tests.support.envs import Doors, Spaced


def record(*arguments):
    assert main([*map(str, arguments), "--out", "sets/mine-v3"]) == 0
    return minari.MinariDataset("sets/mine-v3/data")


def lean(observation):
    return int(observation[2] > 0)


def test_minari_opens_a_record_by_its_id_and_its_environment_plays_it_again(monkeypatch, capsys):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("sets").absolute()))
    monkeypatch.setitem(sys.modules, "rules", sys.modules[__name__])
    record("rules:lean", "env.id=CartPole-v1", "env.kwargs.max_episode_steps=40", "--episodes", 8)
    data = minari.load_dataset("mine-v3")
    env, endings = data.recover_environment(), set()
    for episode, metadata in zip(data, data.storage.get_episode_metadata(range(8)), strict=True):
        observations, outcomes = [env.reset(seed=metadata["seed"])[0]], []
        for action in episode.actions:
            assert action == lean(observations[-1])
            observation, reward, terminated, truncated, _ = env.step(action)
            observations.append(observation)
            outcomes.append([reward, terminated, truncated and not terminated])
        np.testing.assert_array_equal(episode.observations, observations)
        np.testing.assert_array_equal(
            np.column_stack([episode.rewards, episode.terminations, episode.truncations]), outcomes
        )
        endings.add(tuple(outcomes[-1][1:]))
    assert endings == {(True, False), (False, True)} and data.id == "mine-v3"
    assert f"wrote {data.total_steps} steps in 8 episodes" in capsys.readouterr().out


def test_a_checkpoints_actions_are_those_of_its_loaded_policy_and_a_cut_episode_is_truncated():
    settings = {"stop.env_steps": 8, "replay.warmup": 4, "evaluator.episodes": 0, "cluster.mode": "serial"}
    run_dir = repertory.train("sac.yaml", settings | {"stop.mean_return": None}, quiet=True).run_dir
    (episode,) = record(run_dir, "--episodes", 1, "evaluator.max_steps=5")
    np.testing.assert_allclose(
        episode.actions, repertory.load_policy(run_dir).act_batch(episode.observations[:-1]), atol=1e-6
    )
    assert episode.truncations.tolist() == [False] * 4 + [True] and not episode.terminations.any()


@pytest.mark.parametrize(("observation", "action"), [("image_last", "hybrid"), ("nested", "discrete")])
def test_any_spaces_are_kept_without_loss(observation, action, monkeypatch):
    env = Spaced(observation, action)
    monkeypatch.setattr("tests.support.envs.Spaced", lambda: env)
    data = record("random", "env.factory=tests.support.envs:Spaced", "--episodes", 1)
    assert (data.observation_space, data.action_space) == (env.observation_space, env.action_space)
    rows = lambda space, values, count: list(iterate(batch_space(space, count), values))  # noqa: E731
    assert all(map(env.action_space.contains, rows(env.action_space, data[0].actions, 4)))
    for seen in rows(env.observation_space, data[0].observations, 5):
        np.testing.assert_array_equal(
            *(spaces.flatten(env.observation_space, each) for each in (seen, env.seen))
        )


def test_masks_go_into_infos():
    (episode,) = record("random", "env.factory=tests.support.envs:Doors", "--episodes", 1)
    assert (
        episode.infos["action_mask"][:2].tolist() == [[1, 1, 0, 0], [0, 0, 1, 0]] and episode.actions[1] == 2
    )


def test_each_agent_has_an_episode_of_its_own():
    data = record("random", "env.factory=tests.support.games:ParallelLives", "--episodes", 1)
    found = [
        (each.observations.ravel().tolist(), each.rewards.tolist(), each.terminations.any()) for each in data
    ]
    spans = [(0, 4, True), (0, 9, False), (5, 9, False)]
    assert found == [
        ([*range(start, end + 1)], [*range(start + 1, end + 1)], dies) for start, end, dies in spans
    ]


class Breaking(Doors):
    episodes = 0

    def reset(self, **options):
        self.episodes += options.get("seed") is not None
        assert self.episodes < 4, "worn out"
        return super().reset(**options)


def test_a_failure_keeps_the_episodes_that_finished_and_nothing_is_ever_overwritten(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "rules", sys.modules[__name__])
    arguments = ["random", "env.factory=rules:Breaking", "--out", "kept"]
    assert main(arguments) == 1 and "worn out" in capsys.readouterr().err
    assert main(arguments) == 2 and "kept is not empty" in capsys.readouterr().err
    assert minari.MinariDataset("kept/data").total_episodes == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["random"], "needs an environment"),
        (["random", "env.factory=tests.support.games:Signals"], "the agents' differ"),
    ],
)
def test_what_cannot_be_recorded_leaves_nothing(arguments, message, capsys):
    assert main([*arguments, "--out", "none"]) == 2 and message in capsys.readouterr().err
    assert not Path("none").exists()
