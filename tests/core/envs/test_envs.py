import dataclasses
import json

import gymnasium
import numpy as np
import pytest

from repertory.core.data.spaces import Space
from repertory.core.envs.agent_mapping import AgentMapping
from repertory.core.envs.build import build, probe
from repertory.core.envs.factory import EnvFactory
from repertory.core.envs.interface import EnvError
from repertory.core.errors import ConfigError
from repertory.core.playing.evaluation import Evaluation
from repertory.core.playing.opponents import ScriptedPolicy
from repertory.core.seeds import Seeds
from repertory.core.settings.env import EnvSettings
from repertory.native import LOST
from tests.support import envs as parts


def make(factory, count=2, **kwargs):
    settings = EnvSettings(factory=factory, kwargs=kwargs)
    agents = probe(settings, Seeds(0)).agents
    agent_mapping = AgentMapping({"p": tuple(agents)}, {"p": next(iter(agents.values()))})
    envs = build(EnvFactory(settings, "collector", Seeds(0), count), agent_mapping)
    envs.agent_mapping = agent_mapping
    envs.reset()
    return envs


def step(envs):
    return envs.step({"p": np.zeros(envs.lanes["p"].count, np.int64)})


@pytest.mark.parametrize("name", [name for name in parts.SPACES if name not in ("text", "huge", "alike")])
def test_a_space_survives_json_and_its_observations_keep_their_dtype(name):
    original = parts.SPACES[name]
    space = Space.from_json(json.loads(json.dumps(dataclasses.asdict(Space.of(original, "")))))
    assert space.to_gymnasium() == original
    envs = make(parts.Spaced, 1, observation=name)
    stored = space.tree(lambda column: envs.lanes["p"].observation[column][0, ...])
    assert original.contains(stored)
    np.testing.assert_equal(stored, envs._members[0].seen)


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        ("box", np.zeros((3, 2)), r"observation has shape \(3, 2\), but its space says \(2, 3\)"),
        ("box", np.full((2, 3), np.inf), "observation holds NaN or infinity"),
        ("discrete", 2, "observation holds 2, which is outside its space"),
        ("discrete", 0.7, "observation holds 0.7, which does not fit int64"),
        ("bytes", np.array([1, 300, 1]), "observation holds 300, which does not fit uint8"),
        ("bytes", np.array([1, np.nan, 1]), "observation holds nan, which does not fit uint8"),
        ("nested", {"y": 0.5, "z": {"b": 0}}, r"observation\['z'\]\['a'\] is missing"),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
def test_a_bad_observation_names_its_environment_and_leaf(space, observation, message):
    envs = make(parts.Spaced, observation=space)
    envs._members[1].seen = observation
    with pytest.raises(EnvError, match=f"environment 1 failed: ValueError: {message}"):
        step(envs)


def test_whole_numbers_may_come_in_any_dtype():
    envs = make(parts.Spaced, 1, observation="bytes")
    envs._members[0].seen = np.array([0.0, 7.0, 255.0])
    step(envs)
    assert envs.lanes["p"].observation["observation"].tolist() == [[0, 7, 255]]


@pytest.mark.parametrize("vector", [False, True])
def test_a_mask_that_reset_does_not_give_is_not_ignored(vector):
    class Late(parts.Spaced):
        def step(self, action):
            return *super().step(action)[:4], {"action_mask": np.ones(self.action_space.n, np.int8)}

    envs = make((lambda: gymnasium.vector.SyncVectorEnv([Late] * 2)) if vector else Late)
    with pytest.raises(EnvError, match="info has action_mask only after a step"):
        step(envs)


@pytest.mark.parametrize("how", ["raise", "nan_reward", "nan_observation"])
def test_one_failing_environment_is_rebuilt_without_its_neighbours(how, tmp_path):
    envs, faults = make(parts.Faulty, 3, how=how, at=2, once=tmp_path / "once", lengths=[9]), []
    envs.on_fault, before = faults.append, list(envs._members)
    assert [step(envs), step(envs)] == [3, 2]
    assert envs.lanes["p"].end.tolist() == [LOST, 0, 0]
    assert envs.lanes["p"].observation["observation"][:, parts.TIME].tolist() == [0, 2, 2]
    assert [new is old for new, old in zip(envs._members, before, strict=True)] == [False, True, True]
    assert len(faults) == 1 and faults[0].startswith("environment 0 failed:\nTraceback")


def evaluate(envs, episodes, max_steps=1000):
    rng = np.random.default_rng(0)
    policy_by_agent = dict.fromkeys(envs.agent_mapping.by_agent, ScriptedPolicy(lambda _: 0, rng))
    evaluation = Evaluation(envs, envs.agent_mapping, [(1, policy_by_agent)], episodes, max_steps, rng)
    while not evaluation.done:
        evaluation.tick()
    return evaluation


@pytest.mark.parametrize("count", [2, 4, 10])
def test_each_environment_plays_a_fixed_quota(count):
    evaluation = evaluate(make(parts.short_or_long, count), 10)
    assert np.mean(evaluation.lengths) == evaluation.mean_return == 50.5


def test_an_endless_episode_is_scored_as_it_stands():
    assert evaluate(make(parts.short_or_long), 2, max_steps=30).returns == [1, 30]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_vector_environments_episodes_are_counted_whole(mode):
    evaluation = evaluate(make(parts.vector_trace, 3, mode=mode, lengths=[3]), 7)
    assert evaluation.lengths == [3] * 7
    assert all(6 <= total < 9 for total in evaluation.returns) and len(set(evaluation.returns)) == 7


def test_a_multi_agent_return_is_the_mean_over_agents():
    evaluation = evaluate(make(parts.Shifts, shifts={"a": (0, 4), "b": (0, 1)}), 2)
    assert evaluation.lengths == [4, 4]
    assert all(5.5 <= total < 8 for total in evaluation.returns)  # (1 + 2 + 3 + 4 and 1) / 2, plus 5 ids / 2


class VecEnv(parts.Constant):
    def step_async(self, actions):
        raise NotImplementedError


class OldSpace(parts.Constant):
    observation_space = type("Box", (), {"__module__": "gym.spaces.box"})()


class Objectives(parts.Constant):
    def step(self, action):
        return np.ones(1, np.float32), [1.0, 2.0], False, False, {}


@pytest.mark.parametrize(
    ("factory", "cure"),
    [
        (VecEnv, "vector environment of old Gym. Return one environment"),
        (OldSpace, "old `gym` package; declare it with gymnasium.spaces"),
        (Objectives, r"the reward is \[1.0, 2.0\], not one number. Add up"),
        (dict, "returned a dict, not an environment"),
    ],
)
def test_an_environment_of_another_interface_is_told_what_to_do(factory, cure):
    with pytest.raises((ConfigError, EnvError), match=cure):
        step(make(factory))
