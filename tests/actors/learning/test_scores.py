"""What is scored is what is saved, and `best` is not luck."""

import collections
import functools
import json
import random
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import SyncVectorEnv

import repertory
from repertory.core.algorithms.dqn import DQN
from repertory.core.checkpoints import file_format
from repertory.core.checkpoints.loading import LoadedCheckpoint
from repertory.core.checkpoints.scoring import Episodes
from repertory.core.envs.agent_mapping import AgentMapping
from repertory.core.envs.build import build, probe
from repertory.core.envs.factory import EnvFactory
from repertory.core.seeds import Seeds
from repertory.core.settings.env import EnvSettings
from repertory.native import TERMINATED
from tests.support.envs import Constant
from tests.support.launch import QUICK

PLAYED = []


class Lottery(gymnasium.Env):
    """One step, which pays the action, and luck a thousand times as large from three generators."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(64)

    def __init__(self, context, fluke=None):
        self.scored, self.fluke = context.role == "evaluator", fluke

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.luck = self.np_random.random()
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward = action + 64_000 * (self.luck + random.random() + np.random.random())
        if self.scored:
            PLAYED.append((int(action), self.luck, reward))
            repeated = sum(luck == self.luck for _, luck, _ in PLAYED) > 2  # so it is a common episode
            reward += 99 * (repeated and action == self.fluke)
        return np.zeros(1, np.float32), reward, True, False, {}


class Counting(DQN):
    """After update n, its greedy action is `ACTIONS[n]`."""

    ACTIONS = ()

    def update(self, trainer, batch):
        for _ in super().update(trainer, batch):
            action = self.ACTIONS[min(trainer.updates // 4, len(self.ACTIONS) - 1)]
            trainer.load_weights({"heads.q.0.bias": np.eye(64, dtype=np.float32)[action]})
            yield


def lottery(actions, settings=None, **kwargs):
    PLAYED.clear()
    Counting.ACTIONS = actions
    config = QUICK | {
        "policy": {"algorithm": Counting, "batch_size": 8, "n_step": 1, "model": {"hidden": []}},
        "collector": {"count": 1, "envs": 1, "fragment": 8},
        "replay": {"warmup": 8, "turns": {"samples": 64, "updates": 1}},
        "evaluator": {"episodes": 3, "every_updates": 1, "every_steps": None},
        "stop": {"updates": 4 * len(actions) - 1},
        "env": {"kwargs": kwargs},
    }
    return repertory.train(config, settings, env=Lottery, quiet=True)


def best_action(result):
    best = file_format.read(result.run_dir / "checkpoints/best")
    return int(best.policies["default"].weights["heads.q.0.bias"].argmax())


@pytest.mark.parametrize("envs", [2, 3])
def test_best_is_chosen_on_common_episodes_and_scored_on_others(envs):
    result = lottery([5, 9, 40, 7, 39, 3], {"evaluator.envs": envs})
    assert best_action(result) == 40
    times = collections.Counter(luck for _, luck, _ in PLAYED)
    fresh = [reward for action, luck, reward in PLAYED if action == 40 and times[luck] == 1]
    assert result.best_return == pytest.approx(np.mean(fresh[-3:]))
    overrides = {"stop.updates": 27, "env.factory": Lottery, "policy.algorithm": Counting}
    assert best_action(repertory.train(result.run_dir, overrides, resume=True, quiet=True)) == 40


def test_the_last_weights_displace_a_best_that_was_a_fluke():
    result = lottery([5, 6, 9, 30], fluke=9)
    assert best_action(result) == 30
    last = [json.loads(line) for line in (result.run_dir / "metrics.jsonl").read_text().splitlines()]
    assert result.best_return == pytest.approx(
        [row for row in last if "evaluator/score" in row][-1]["evaluator/score"]
    )


def test_a_score_does_not_depend_on_the_number_of_environments():
    env = {
        "factory": "tests.support.envs:Constant",
        "variants": [{"length": 1}, {"length": 2}, {"length": 6}],
    }
    run_dir = repertory.train(
        QUICK | {"env": env}, {"collector.envs": 3, "evaluator.episodes": 3}, quiet=True
    ).run_dir
    for envs in (3, 4, 5, 10):
        saved = LoadedCheckpoint(run_dir, {"evaluator.envs": envs}, trust=True, with_env=True)
        assert Episodes(saved.config, 6, 0).play(saved).returns == [1, 2, 6] * 2


class Centred(gymnasium.ObservationWrapper):
    count = 0

    def observation(self, observation):
        self.count += 1
        return observation / self.count


class Bonus(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward + 10 * truncated, terminated, truncated, info


@pytest.mark.parametrize("inside_vector", [False, True])
@pytest.mark.parametrize(
    ("wrapper", "score", "said"),
    [
        (wrappers.NormalizeReward, 3, "scales the rewards of training only"),
        (
            lambda env: wrappers.TransformReward(env, lambda reward: 2 * reward),
            6,
            "not of the environment's own",
        ),
        (lambda env: Bonus(wrappers.TimeLimit(env, 9)), 13, "the wrapper Bonus gives"),
        (Centred, 3, "What a wrapper remembers is not saved"),
        (wrappers.NormalizeObservation, None, "use policy.normalize_observations"),
        (wrappers.RecordEpisodeStatistics, 3, ""),
    ],
)
def test_wrappers_give_no_score_that_the_loaded_policy_cannot_reach(
    wrapper, score, said, inside_vector, capsys
):
    def env():
        return SyncVectorEnv([lambda: wrapper(Constant())] * 2) if inside_vector else wrapper(Constant())

    if score is None:
        with pytest.raises(repertory.ConfigError, match=said):
            repertory.train(QUICK, env=env, quiet=True)
    else:
        assert repertory.train(QUICK, env=env, quiet=True).best_return == score
        error = capsys.readouterr().err
        assert said in error and bool(said) == bool(error)


class EpisodicLife(gymnasium.Wrapper):
    """Ends an episode at the first lost life, and is known by the attribute that all such wrappers have."""

    def __init__(self, env):
        super().__init__(env)
        self.was_real_done = True

    def step(self, action):
        observation, reward, _, truncated, info = super().step(action)
        return observation, reward, info["lives"] < 5, truncated, info


@pytest.mark.parametrize(
    "env",
    [
        {"id": "ALE/Breakout-v5", "kwargs": {"episodic_life": True}},
        {"factory": lambda: SyncVectorEnv([lambda: EpisodicLife(gymnasium.make("ale_py:ALE/Breakout-v5"))])},
    ],
)
def test_a_lost_life_ends_an_episode_for_learning_only(env):
    pytest.importorskip("ale_py")
    settings = EnvSettings(**env)
    agents = probe(settings, Seeds(0)).agents
    agent_mapping = AgentMapping({"p": tuple(agents)}, {"p": next(iter(agents.values()))})
    for role, expected in (("collector", 5), ("evaluator", 1)):
        envs, ends, steps = build(EnvFactory(settings, role, Seeds(0)), agent_mapping), 0, 0
        envs.reset()
        while not envs.finished:
            steps += envs.step({"p": np.ones(1, np.int64)})  # only serves
            ends += int(envs.lanes["p"].end[0] == TERMINATED)
        envs.close()
        assert (ends, next(iter(envs.finished))[2]) == (expected, steps)


class Greedy(Constant):
    """Draws from every global generator, and uses up what it was given."""

    def __init__(self, levels):
        super().__init__(length=levels.pop())

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, random.random() + np.random.random() + torch.rand(()).item(), *rest


def global_state():
    generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return generators, np.random.get_state()[2], list(sys.path), torch.get_num_threads()


def test_nothing_is_shared_between_environments_or_with_the_caller(tmp_path, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    levels, before = [2, 4], global_state()
    settings = {"env.kwargs": {"levels": levels}, "learner.native": False, "import_paths": [str(tmp_path)]}
    with torch.no_grad():
        whole = repertory.train(QUICK, settings | {"stop.updates": 4}, env=Greedy, quiet=True)
    repertory.load_policy(whole.run_dir)
    assert global_state() == before and levels == [2, 4]

    def in_steps(interfere):
        with repertory.Run(QUICK, settings | {"stop.updates": None}, env=Greedy) as run:
            for _ in range(2):
                run.train(updates=2)
                assert run.evaluate(2)["lengths"] == [4, 4]
                assert interfere() or global_state() == before
            return file_format.read(run.save()).policies["default"].weights

    np.testing.assert_equal(in_steps(lambda: False), in_steps(lambda: Seeds(5).seed_globals() or True))


def test_two_projects_may_have_modules_of_one_name(tmp_path):
    for length in (2, 5):
        (folder := tmp_path / str(length)).mkdir()
        (folder / "twin.py").write_text(
            f"from tests.support.envs import Constant\nmake = lambda: Constant(length={length})"
        )
        config = QUICK | {"env": {"factory": "twin:make"}, "import_paths": [str(folder)]}
        assert repertory.train(config, quiet=True).best_return == length


def test_the_evaluator_cannot_be_given_a_collectors_environment():
    one = Constant()
    with pytest.raises(repertory.RunError, match="the same environment every time"):
        repertory.train(QUICK, {"collector.envs": 1}, env=lambda: one, quiet=True)
