"""EnvPool itself, against Gymnasium's rules and against a pool that is stepped by hand."""

import itertools

import gymnasium
import numpy as np
import pytest

import repertory
from repertory.core.config.load import load_config
from repertory.core.envs.build import probe
from repertory.core.errors import ConfigError
from repertory.core.playing.video import frame_of
from repertory.core.seeds import Seeds
from repertory.native import TERMINATED, TRUNCATED
from tests.support.groups import group

envpool = pytest.importorskip("envpool")
pytestmark = [pytest.mark.xdist_group("envpool"), pytest.mark.filterwarnings("error:.*precision lowered")]


def pooled(name="CartPole-v1", **kwargs):
    return {"id": name, "vector": "envpool", "kwargs": kwargs}


@pytest.mark.parametrize("env", [pooled(), {"factory": "envpool:make_gymnasium", "kwargs": {"task_id": "CartPole-v1", "num_envs": 2}}])  # fmt: skip
def test_each_environment_starts_from_its_own_seed(env):
    envs, starts = group(env), []
    for seed in (1, 2, 1):
        envs.reset([seed])
        starts.append(envs.lanes["default"].observation["observation"].tolist())
    assert starts[0] == starts[2] != starts[1] and starts[0][1] == starts[1][0]


@pytest.mark.parametrize("batch_size", [5, 2])
def test_every_step_is_a_step_of_cartpole_and_resets_are_not_counted(batch_size):
    envs, rng = group(pooled(batch_size=batch_size, max_episode_steps=12), 5), np.random.default_rng(0)
    lanes, rules = envs.lanes["default"], gymnasium.make("CartPole-v1").unwrapped
    seen, taken, lengths, episodes, steps, counted = (
        lanes.observation["observation"],
        {},
        np.zeros(5, int),
        [],
        0,
        0,
    )
    envs.reset()
    for _ in range(300):
        assert lanes.acting.sum() <= batch_size
        actions = rng.integers(2, size=5)
        taken |= {lane: (seen[lane].copy(), actions[lane]) for lane in np.flatnonzero(lanes.acting)}
        counted += envs.step({"default": actions})
        for lane in np.flatnonzero(lanes.acting | (lanes.end != 0)):
            if lane not in taken:
                assert np.abs(seen[lane]).max() <= 0.05 and not lanes.end[lane]
                continue
            (rules.state, action), rules.steps_beyond_terminated = taken.pop(lane), None
            expected, _, fallen, _, _ = rules.step(action)
            lengths[lane], steps = lengths[lane] + 1, steps + 1
            np.testing.assert_allclose((lanes.final["observation"] if lanes.end[lane] else seen)[lane], expected, atol=1e-6)  # fmt: skip
            assert lanes.end[lane] == (TRUNCATED if lengths[lane] == 12 else TERMINATED * fallen)
            if lanes.end[lane]:
                episodes.append(
                    (
                        lane,
                        lengths[lane],
                        lengths[lane],
                        {"info/env_id": lane, "info/elapsed_step": lengths[lane]},
                    )
                )
                lengths[lane] = 0
    assert counted == steps > 500 and list(envs.finished) == episodes


def test_atari_is_scored_by_its_raw_rewards_over_whole_games():
    kwargs = {"max_episode_steps": 250}
    envs = group(pooled("ALE/MsPacman-v5", reward_clip=True, episodic_life=True, **kwargs), 1)
    by_hand = envpool.make_gymnasium("MsPacman-v5", seed=3, repeat_action_probability=0.25, **kwargs)
    envs.reset([3])
    lanes, score, ends, lives = envs.lanes["default"], 0, [], {by_hand.reset()[1]["lives"][0]}
    for _, action in zip(range(250), itertools.cycle([2] * 9 + [3] * 14)):
        envs.step({"default": np.array([action])})
        _, reward, _, _, info = by_hand.step(np.array([action]))
        score, ends, lives = score + reward[0], [*ends, lanes.end[0]], lives | {info["lives"][0]}
        assert lanes.reward[0] == np.sign(reward[0])
    ((_, total, length, _),) = envs.finished
    assert (total, length) == (score, 250) and score >= 20 and ends.count(TERMINATED) == len(lives) - 1 > 0
    info = probe(load_config({"env": pooled("Pong-v5"), "policy": {"algorithm": "ppo"}}).config.env, Seeds(0))
    assert (info.atari, info.depth) == (True, 4)


def test_null_gives_a_setting_its_default():
    envs = group(pooled(batch_size=None, max_episode_steps=None), 4)
    envs.reset()
    assert next(iter(envs.lanes.values())).acting.all()


def test_a_pool_draws_the_frames_of_a_video():
    envs = group(pooled(render_mode="rgb_array"), role="evaluator")
    envs.reset()
    assert frame_of(envs).shape == (400, 600, 3) and frame_of(envs).std() > 0


def test_an_asynchronous_pool_trains_and_is_scored_in_step():
    config = {"env": pooled(batch_size=8), "policy": {"algorithm": "ppo", "rollout_steps": 512, "epochs": 4, "batch_size": 64}}  # fmt: skip
    settings = {"collector": {"count": 1, "envs": 16}, "evaluator.every_steps": 2048, "stop": {"mean_return": 100, "env_steps": 100_000}}  # fmt: skip
    result = repertory.train(config, settings | {"cluster.mode": "serial"}, quiet=True)
    first, again, other = (
        repertory.evaluate(result.run_dir, episodes=3, seed=seed)["returns"] for seed in (1, 1, 2)
    )
    assert result.status == "solved" and first == again != other


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (pooled("CartPool-v1"), "did you mean CartPole-v1"),
        (pooled(num_envs=3), "set collector.envs instead"),
        (pooled(seed=3), "set seed instead"),
        (pooled(hwo=3), "env.kwargs has hwo"),
        (pooled(batch_size="half"), "must be a number"),
        (
            pooled(num_threads=1, max_episode_steps=1e3),
            "max_episode_steps must be of the same type as 500, not 1000.0",
        ),
        (pooled(batch_size=1) | {"wrappers": ["gymnasium.vector:VectorWrapper"]}, "asynchronous"),
    ],
)
def test_a_mistake_is_named(env, message):
    with pytest.raises(ConfigError, match=message):
        group(env)
