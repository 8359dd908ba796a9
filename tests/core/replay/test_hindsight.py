"""Hindsight replay, against a loop over each episode."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import repertory
from repertory.core.envs.shipped.bits import BitFlipping
from repertory.native import CUT, STEP, TRUNCATED
from repertory.native.steps.ring import Ring
from repertory.parts import DQN
from tests.support import datasets

GAMMA = 0.5


class Walk(gymnasium.Env):
    """A walk among four places, which ends at its goal, in a pit, or after 9 steps. `episodes` has each path."""

    action_space = spaces.Discrete(2)
    place = spaces.Box(0, 9999, (2,))  # and the time at which it was reached, which no reward depends on
    observation_space = spaces.Dict(episode=spaces.Box(0, 9999, ()), achieved_goal=place, desired_goal=place)

    def __init__(self, episodes):
        self.episodes = episodes

    def compute_terminated(self, achieved, desired, info):
        return achieved[..., 0] == desired[..., 0]

    def compute_reward(self, achieved, desired, info):
        return -abs(achieved[..., 0] - desired[..., 0]) - info["toll"]

    def show(self):
        return {
            "episode": np.float32(self.number),
            "achieved_goal": self.own["path"][-1],
            "desired_goal": self.own["goal"],
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number = len(self.episodes)
        self.own = {
            "path": [np.float32([0, 0])],
            "goal": np.float32([self.np_random.integers(1, 6), 99]),
            "pit": False,
        }
        self.episodes.append(self.own)
        return self.show(), {"toll": 0}

    def step(self, action):
        path = self.own["path"]
        path.append(np.float32([self.np_random.integers(4), len(path)]))
        info = {"toll": len(path) / 8}
        arrived = bool(self.compute_terminated(path[-1], self.own["goal"], info))
        self.own["pit"] = not arrived and self.np_random.random() < 0.1
        reward = self.compute_reward(path[-1], self.own["goal"], info)
        return self.show(), reward, arrived or self.own["pit"], len(path) == 10, info


class RowByRow(Walk):
    """Its functions give one answer for a whole batch, as PointMaze's `compute_terminated` does."""

    def compute_terminated(self, achieved, desired, info):
        return bool(np.all(achieved[..., 0] == desired[..., 0]))

    def compute_reward(self, achieved, desired, info):
        return -abs(float(achieved[0]) - float(desired[0])) - info["toll"]


class Doubling(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, 2 * reward, *rest


def drawn(env, her, n_step=3, episodes=None, **settings):
    """Each transition that was trained on, with its episode."""
    episodes, rows = [] if episodes is None else episodes, []

    class Watching(DQN):
        def update(self, trainer, batch):
            host = {name.replace("observation", "", 1): column.copy() for name, column in batch.host.items()}
            rows.extend(
                {name: column[row] for name, column in host.items()} for row in range(len(host["action"]))
            )
            yield

    config = {
        "policy": {"n_step": n_step, "gamma": GAMMA, "keep_info": {"toll": []}, "reward_clip": 3},
        "replay": {"her": her, "capacity": 64, "warmup": 32, "samples_per_insert": 8, "sampler": "uniform"},
        "collector": {
            "count": 1,
            "envs": 3,
            "fragment": 4,
        },  # So the ring wraps, and episodes cross fragments.
        "learner": {"native": False},
        "evaluator": {"episodes": 0},
        "cluster": {"mode": "serial"},
        "stop": {"env_steps": 400},
    }
    repertory.train(config, settings, env=lambda: env(episodes), algorithm=Watching, quiet=True)
    return [(row, episodes[int(row["['episode']"])]) for row in rows]


def assert_exact(rows, n_step=3):
    for row, episode in rows:
        path, goal, start = episode["path"], row["['desired_goal']"], int(row["['achieved_goal']"][1])
        total, discount = 0, 1
        for time in range(start + 1, min(start + n_step + 1, len(path))):
            total += discount * max(-abs(path[time][0] - goal[0]) - (time + 1) / 8, -3)
            discount *= GAMMA * (path[time][0] != goal[0]) * (not (episode["pit"] and time == len(path) - 1))
            if not discount:
                break
        assert (row["reward"], row["discount"]) == pytest.approx((total, discount))
        assert row["next_['achieved_goal']"].tolist() == path[time].tolist()
        assert row["next_['desired_goal']"].tolist() == goal.tolist()
        assert goal.tolist() in [place.tolist() for place in (episode["goal"], *path[1:])]


def offsets(rows):
    """For each relabelled step, how many steps later its goal was reached."""
    return np.array(
        [
            row["['desired_goal']"][1] - row["['achieved_goal']"][1]
            for row, _ in rows
            if row["['desired_goal']"][1] != 99
        ]
    )


@pytest.mark.parametrize(("env", "n_step"), [(Walk, 1), (Walk, 3), (RowByRow, 3)])
def test_each_relabelled_return_is_that_of_a_loop_over_its_episode(env, n_step):
    rows = drawn(env, {"goals": 3}, n_step)
    assert_exact(rows, n_step)
    assert len(offsets(rows)) / len(rows) == pytest.approx(0.75, abs=0.03)
    assert set(offsets(rows)) == set(range(1, 10))


def test_the_other_strategies_and_the_horizon():
    anywhere, near = drawn(Walk, {"strategy": "episode"}), drawn(Walk, {"horizon": 2})
    final = drawn(Walk, {"strategy": "final"}, **{"collector.fragment": "episode", "replay.capacity": 400})
    for rows in (anywhere, near, final):
        assert_exact(rows)
    # Among these are steps whose episode ended at its own goal, and which go on under the new one.
    assert any(
        row["discount"] and row["next_['achieved_goal']"][0] == each["goal"][0] for row, each in anywhere
    )
    assert offsets(anywhere).min() < -2 < 2 < offsets(anywhere).max() and set(offsets(near)) == {1, 2}
    assert all(row["['desired_goal']"][1] in (99, len(each["path"]) - 1) for row, each in final)


def test_demonstrations_are_relabelled_too():
    episodes = []
    source = datasets.record("data", Walk(episodes), lambda *_: 0, 20)
    rows = drawn(Walk, True, episodes=episodes, data={"source": source, "share": 0.5})
    assert_exact(rows)
    assert len(offsets([each for each in rows if each[0]["['episode']"] < 20])) / len(rows) == pytest.approx(
        0.4, abs=0.03
    )


def test_relabelling_follows_the_curriculum_and_calls_and_warns_of_variants(capsys):
    rewards = []

    class Priced(BitFlipping):
        def __init__(self, price):
            super().__init__(3)
            self.set_price(price)

        def set_price(self, price):
            self.price = price

        def compute_reward(self, achieved, desired, info):
            return 0.0 * achieved[..., 0] - self.price

        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, -self.price, *rest

    class Watching(DQN):
        def update(self, trainer, batch):
            rewards.append(set(batch.host["reward"].tolist()))
            yield

    config = {
        "env": {
            "curriculum": [{"kwargs": {"price": 1}, "until": {"env_steps": 100}}, {"kwargs": {"price": 2}}],
            "variants": [{}, {}],
        },
        "policy": {"n_step": 1},
        "replay": {"her": {"goals": 1e9}, "warmup": 32},
        "collector": {"count": 1, "envs": 2, "fragment": 4},
        "learner": {"native": False},
        "evaluator": {"episodes": 0},
        "cluster": {"mode": "serial"},
    }
    with repertory.Run(config, env=Priced, algorithm=Watching) as run:
        run.train(env_steps=200)
        assert (rewards[0], rewards[-1]) == ({-1}, {-2})
        run.call_envs("set_price", 3)
        run.train(env_steps=100)
    assert rewards[-1] == {-3} and "their rewards must agree" in "".join(capsys.readouterr())


def test_the_ring_picks_evenly_among_the_rows_that_it_still_holds():
    ring, marks = Ring(6, 1), np.int8([STEP] * 4 + [CUT])
    tails = np.full(1, -1)
    ring.append(marks, np.zeros(5, np.int64), tails)
    ring.append(np.int8([STEP] * 3 + [TRUNCATED]), np.zeros(4, np.int64), tails)  # Keys 2 to 7 are left.
    shares = np.array([0, 0.34, 0.67, 0.999, 1, np.nan])
    picked = lambda *arguments: ring.keys(ring.among(np.full(6, 4), shares, *arguments)).tolist()  # noqa: E731
    assert picked(9, False) == [5, 6, 7, 7, 7, 7]
    assert picked(9, True) == [3, 4, 6, 7, 7, 7]
    assert picked(1, True) == [4, 4, 5, 5, 5, 5]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": {"id": "CartPole-v1", "kwargs": None}}, "needs a Dict observation whose achieved_goal"),
        ({"env.wrappers": [lambda env: gymnasium.wrappers.TransformReward(env, lambda r: 2 * r)]}, "TransformReward changes the rewards or the goals"),
        ({"env.wrappers": [lambda env: gymnasium.wrappers.TransformObservation(env, lambda seen: {key: 1 - bits for key, bits in seen.items()}, None)]}, "TransformObservation changes"),
        ({"env.wrappers": [lambda env: gymnasium.wrappers.FrameStackObservation(env, 3)]}, "FrameStackObservation changes"),
        ({"env.wrappers": [Doubling]}, "reward was -2, but compute_reward gives -1"),
        ({"policy.model.recurrent": "gru"}, "cannot serve a recurrent model"),
        ({"policy.on_episode": lambda episode: {}}, "would undo policy.on_episode"),
    ],
)  # fmt: skip
def test_what_cannot_be_relabelled_is_refused(settings, message):
    with pytest.raises(repertory.ConfigError, match=message):
        repertory.train("dqn-her-bits.yaml", settings | {"cluster.mode": "serial"}, quiet=True)


def test_a_reward_that_needs_info_says_how_to_keep_it():
    with pytest.raises(repertory.ConfigError, match="reads 'toll'.*policy.keep_info"):
        repertory.train(
            "dqn-her-bits.yaml", {"env.kwargs": None, "cluster.mode": "serial"}, env=lambda: Walk([])
        )


def test_hindsight_flips_bits_that_the_same_run_without_it_cannot():
    settings = {
        "env.kwargs.bits": 12,
        "cluster.mode": "serial",
        "stop.mean_return": 0.9,
        "evaluator.every_steps": 2000,
    }
    result = repertory.train("dqn-her-bits.yaml", settings, quiet=True)
    without = settings | {"replay.her": False, "stop.env_steps": result.env_steps}
    assert (
        result.status == "solved"
        and repertory.train("dqn-her-bits.yaml", without, quiet=True).best_return < 0.2
    )
