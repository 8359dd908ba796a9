"""Joint steps, the environments that teams come in, and what VDN and QMIX learn."""

import collections
import warnings

import gymnasium
import numpy as np
import pytest

import repertory
from repertory.parts import QMIX
from tests.support.games import ArrayLives, Battle, Lives, Meeting, ParallelLives, Squad, Uneven
from tests.support.quick import QUICK, until

ACTING, CENTRAL = "info['acting agents']", "info['central']"
SERIAL = {"cluster": {"mode": "serial"}, "supervision": {"max_restarts": 0}}


def joint_steps(env, count, settings=None):
    """The first steps of one environment, as the learner gets them, and the run's result."""
    seen = collections.defaultdict(list)

    class Watching(QMIX):
        def update(self, trainer, batch):
            for name, column in batch.host.items():
                seen[name] += column.tolist()
            yield

    config = SERIAL | {
        "policy": {"n_step": 1, "gamma": 1, "batch_size": 1},
        "replay": {"sampler": "fifo"},
        "collector": {"count": 1, "envs": 1, "fragment": 4},
        "learner": {"native": False},
        "evaluator": {"episodes": 1},
        "stop": {"env_steps": count},
    }
    return seen, repertory.train(config, settings, env=env, algorithm=Watching, quiet=True)


@pytest.mark.parametrize("env", [Lives, ArrayLives, ParallelLives])
def test_a_joint_step_has_the_agents_that_act_their_rewards_and_the_state(env):
    """A dies at step 4, C joins at 5, and the episode is truncated at 9."""
    steps, result = joint_steps(env, 18, {"policy.team_reward": "sum"})
    acting = [[True, True, False]] * 4 + [[False, True, False]] + [[False, True, True]] * 5
    assert steps[ACTING] == 2 * acting[:-1] and steps[f"next_{ACTING}"] == 2 * acting[1:]
    assert steps["reward"] == 2 * [time * sum(flags) for time, flags in enumerate(acting[:-1], 1)]
    assert steps[CENTRAL] == 2 * [[100 + time] for time in range(9)]
    assert steps[f"next_{CENTRAL}"] == 2 * [[101 + time] for time in range(9)] and set(steps["discount"]) == {
        1
    }
    for prefix, first in (("", 0), ("next_", 1)):
        shown = np.array(steps[f"{prefix}observation"])[..., 0] - (np.arange(18) % 9 + first)[:, None]
        assert not shown[np.array(steps[prefix + ACTING])].any()
    assert result.agent_steps == 2 * 17


def test_a_teams_episode_ends_as_its_last_agents_does():
    steps, _ = joint_steps(Uneven, 2)
    assert steps[f"next_{ACTING}"] == [[False, True]] * 2 and steps["discount"] == [1, 1]
    assert steps[f"next_{CENTRAL}"] == [[0, 1], [0, 2]]  # Without a state, the mixer sees the team.


def test_a_tuple_of_agents_may_end_one_by_one_and_have_masks():
    steps, result = joint_steps(
        lambda: gymnasium.Wrapper(Squad()), 3, {"evaluator.metric": "info/team_return"}
    )
    assert steps[ACTING] == [[True, True], [True, True], [False, True]]
    assert (steps["reward"], steps["discount"]) == ([5.5, 5.5, 10], [1, 1, 0])
    assert steps[CENTRAL] == [[0], [7], [14]]
    assert steps["action"][:2] == [[0, 1], [0, 1]] and result.best_return == 32


def test_a_tuple_environment_whose_wrapper_adds_up_the_rewards_stays_one_agent():
    class Joined(gymnasium.Wrapper):
        def step(self, action):
            observation, rewards, *_ = super().step((0, 1))
            return observation, sum(rewards), True, False, {}

        def reset(self, **options):
            return super().reset(**options)[0], {}

    assert repertory.evaluate("random", lambda: Joined(Squad()), 1)["returns"] == [11]


@pytest.mark.parametrize(("wins", "discount"), [(True, 0), (False, 1)])
def test_smacs_interface_gives_masks_a_state_and_a_time_limit_that_is_no_termination(wins, discount):
    steps, result = joint_steps(lambda: Battle(wins), 3)
    assert (steps["reward"], steps["discount"]) == ([1, 2, 3], [1, 1, discount])
    assert steps[f"next_{CENTRAL}"] == [[10], [20], [30]] and steps["observation"][2] == [[0, 2], [1, 2]]
    assert [actions[0] for actions in steps["action"]] == [1, 1, 0] and result.best_return == 6


@pytest.mark.parametrize("name", ["lbforaging:Foraging-2s-8x8-2p-2f-coop-v3", "rware:rware-tiny-2ag-v2"])
def test_the_real_tuple_environments_play_as_in_a_plain_loop(name):
    pytest.importorskip(name.partition(":")[0])
    seen, expected = [], []
    act = lambda observation: (seen.append(observation.tolist()), len(seen) % 5)[1]  # noqa: E731
    result = repertory.evaluate(act, name, seeds=[3], overrides={"evaluator.max_steps": 20})
    env = gymnasium.make(name)
    observations, _ = env.reset(seed=3)
    for _ in range(20):
        expected += [each.tolist() for each in observations]
        with warnings.catch_warnings(action="ignore"):
            observations, *_ = env.step(((len(expected) - 1) % 5, len(expected) % 5))
    assert seen == expected and result["lengths"] == [20]


def test_qmix_takes_the_risk_that_a_sum_of_values_cannot_see():
    """The two-step game of the QMIX paper, in which uniform exploration leads VDN to 7 and QMIX to 8."""
    policy = {
        "model": {"hidden": [16]},
        "epsilon": 1,
        "n_step": 1,
        "lr": 0.005,
        "huber": 100,
        "target_every": 20,
    }
    config = SERIAL | {
        "policy": policy,
        "replay": {"sampler": "uniform", "warmup": 200},
        "evaluator": {"episodes": 0},
    }
    runs = [
        repertory.train(config, {"stop.updates": 1000}, env=Meeting, algorithm=name, quiet=True)
        for name in ("vdn", "qmix")
    ]
    assert [repertory.evaluate(run.run_dir, Meeting, 1)["mean_return"] for run in runs] == [7, 8]


class Lingering(gymnasium.Env):
    """As in lbforaging, what one reset drew shows in the next episode."""

    n_agents, drawn = 2, 0.0
    observation_space = gymnasium.spaces.Tuple([gymnasium.spaces.Box(0, 1, (1,))] * 2)
    action_space = gymnasium.spaces.Tuple([gymnasium.spaces.Discrete(2)] * 2)

    def each(self, value):
        return value, value

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown, self.drawn = self.each(np.float32([self.drawn])), self.np_random.random()
        return self.shown, {}

    def step(self, actions):
        return self.shown, self.each(0.0), self.each(True), self.each(False), {}


class LingeringInDicts(Lingering):
    agents = ("a", "b")
    observation_space, action_space = Lingering.observation_space[0], Lingering.action_space[0]

    def each(self, value):
        return dict.fromkeys(self.agents, value)


@pytest.mark.parametrize("env", [Lingering, LingeringInDicts])
def test_finding_out_an_environments_style_leaves_its_episodes_repeatable(env):
    def first_seen():
        seen = []
        repertory.evaluate(lambda observation: (seen.append(observation.item()), 0)[1], env, episodes=2)
        return seen

    seen = first_seen()
    assert seen == first_seen() and len(set(seen)) == 2


def test_a_team_learns_from_an_attached_host_and_through_a_resume_and_each_agent_is_exported(
    launch, closing, tmp_path
):
    import torch

    config = tmp_path / "team.yaml"
    config.write_text("env: {factory: 'tests.support.games:Echoes'}\npolicy: {algorithm: qmix}")
    settings = {"cluster.listen": "127.0.0.1:0", "collector.count": 0, "collector.inference": "learner"}
    run = launch(QUICK["dqn"] | settings | {"stop.updates": 5}, config)
    closing(run.attach("--collectors", 1))
    assert run.wait()["updates"] == 5
    assert (
        launch(until(1) | {"stop.updates": None, "collector.count": 1}, resume=run.run_dir).wait()["status"]
        == "solved"
    )
    assert repertory.load_policy(run.run_dir).act({"red_0": 1, "red_1": 0}) == {"red_0": 1, "red_1": 0}
    repertory.export(run.run_dir, "agent.pt2")
    assert torch.export.load("agent.pt2").module()(torch.tensor([1, 0, 1]))[0].tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env.id": "CartPole-v1"}, "vdn trains a team, but there is only one agent; use dqn"),
        (
            {"env.id": "classic/tictactoe-v3", "league.opponents": "latest"},
            "are on two sides; give each side an entry",
        ),
    ],
)
def test_what_is_no_team_is_refused(settings, message):
    with pytest.raises(repertory.ConfigError, match=message):
        repertory.train(SERIAL | {"policy": {"algorithm": "vdn"}}, settings)
