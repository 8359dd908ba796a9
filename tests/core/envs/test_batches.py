"""Environments that step as a batch: in place, compiled, or in another library's arrays."""

import ctypes
import functools
import multiprocessing
import operator
import subprocess
from types import MappingProxyType

import gymnasium
import numpy as np
import pytest

import repertory
from repertory.core.envs.build import probe
from repertory.core.envs.interface import EnvError
from repertory.core.errors import ConfigError
from repertory.core.seeds import Seeds
from repertory.core.settings.env import EnvSettings
from repertory.native import LOST, TERMINATED, TRUNCATED
from repertory.parts import BatchEnv
from tests.support import batches
from tests.support.envs import TIME, Trace
from tests.support.groups import assert_step_for_step, group


@pytest.mark.parametrize(
    ("name", "kwargs", "ticks"),
    [
        ("CartPole-v1", {}, 200),
        ("CartPole-v1", {"max_episode_steps": 15, "sutton_barto_reward": True}, 100),
        ("Pendulum-v1", {}, 420),
        ("Pendulum-v1", {"max_episode_steps": 9, "g": 3.7}, 30),
        ("repertory/Berth-v0", {"vessels": 1}, 7),
        ("repertory/Berth-v0", {}, 20),
        ("repertory/Berth-v0", {"vessels": 200, "rounds": 2, "load": 1.3}, 7),
    ],
)
def test_a_compiled_environment_follows_its_python_version(name, kwargs, ticks):
    compiled, python = (
        group({"id": name, "kwargs": kwargs, "vector": way}, 3) for way in ("compiled", False)
    )
    assert compiled.lanes["default"].spaces == python.lanes["default"].spaces
    assert len(assert_step_for_step(compiled, python, ticks)) >= 6


def test_a_policy_scores_the_same_in_either_version():
    def lean(observation):
        return int(observation[2] > 0)

    python, compiled = (repertory.evaluate(lean, "CartPole-v1", episodes=3, seed=5, overrides={"env.vector": way}) for way in (False, "compiled"))  # fmt: skip
    assert python["returns"] == compiled["returns"] and len(set(python["returns"])) > 1


def test_a_batch_of_one_agent_gives_what_its_environments_give():
    episodes = assert_step_for_step(group({"factory": batches.Traces}, 4), group({"factory": Trace}, 4), 60)
    assert {length for _, _, length, _ in episodes} == {1, 2, 3, 5, 9, 17}


SIDES = {"policies": {"red": {"agents": ["red_*"]}, "blue": {"agents": ["blue_*"]}}, "env.sides": [["red_*"], ["blue_*"]]}  # fmt: skip


@pytest.mark.parametrize("critic", ["own", "state", "team"])
@pytest.mark.parametrize("settings", [{}, SIDES])
def test_a_batch_of_many_agents_gives_what_the_array_interface_gives(settings, critic):
    ours, theirs = (group({"factory": each}, 3, settings | {"policy.critic": critic}) for each in (batches.BatchOfDrifters, batches.Drifters))  # fmt: skip
    episodes = assert_step_for_step(ours, theirs, 80)
    assert len(episodes) > 20 and ("side/1" in episodes[0][3]) == bool(settings)
    assert ours.running_episode(1, 0)[:3] == pytest.approx(theirs.running_episode(1, 0)[:3])


def test_the_environment_writes_into_the_lanes_themselves():
    class Noting(batches.Traces):
        def reset(self, arrays):
            self.written = arrays.observation

    envs = group({"factory": Noting})
    envs.reset()
    assert np.shares_memory(envs._members[0].written, envs.lanes["default"].observation["observation"])


@pytest.mark.parametrize("how", ["raise", "nan_reward", "nan_observation"])
def test_a_batch_that_fails_is_rebuilt_and_its_episodes_are_lost(how, tmp_path):
    kwargs = {"how": how, "at": 3, "once": str(tmp_path / "once"), "lengths": [9]}
    envs, faults = group({"factory": batches.Traces, "kwargs": kwargs}), []
    envs.on_fault, lanes = faults.append, envs.lanes["default"]
    envs.reset()
    chosen = {"default": np.zeros(2, np.int64)}
    assert envs.step(chosen) == 2
    step = envs.bound_step(chosen)
    assert [step(), step()] == [2, 0] and len(faults) == 1 and lanes.end.tolist() == [LOST] * 2
    assert step() == 2 and lanes.observation["observation"][:, TIME].tolist() == [1, 1]


def changed(**attributes):
    return {"factory": type("Changed", (batches.Traces,), attributes)}


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (changed(seed=BatchEnv.seed), {}, r"must have seed\(self, seeds\)"),
        (changed(step=BatchEnv.step), {}, "or bind"),
        (changed(__init__=lambda self: None), {}, "must set num_envs"),
        (changed(agent_names=("a", "a")), {}, "different names"),
        (changed(masked=True, action_space=gymnasium.spaces.Box(0, 1)), {}, "has no choices"),
        (changed(step=lambda self, arrays: (1, 2)), {}, "must write into its arrays"),
        (changed(step=lambda self, arrays: setattr(arrays, "reward", 1)), {}, "arrays.reward cannot be set"),
        (changed(step=lambda self, arrays: setattr(arrays, "done", 1)), {}, "arrays.done cannot be set"),
        (changed(reset=lambda self, arrays: arrays.acting.fill(False)), {}, "no agent is acting"),
        (changed(observation_space=gymnasium.spaces.Discrete(2), reset=lambda self, arrays: arrays.observation.fill(2)), {}, "outside its space"),
        (changed(info_names="cost"), {}, "not as one string"),
        (changed(info_names=["cost"], step=lambda self, arrays: operator.setitem(arrays.info, "cost", 1)), {}, "under 'cost' cannot be set"),
        (changed(bind=lambda self, arrays: None), {}, "bind must return two functions"),
        (changed(bind=lambda self, arrays: (lambda: arrays.reward.fill(1), print)), {}, "in that order"),
        (changed(step=lambda self, arrays: arrays.truncated.put(0, True), reset=lambda self, arrays: arrays.observation.__iadd__(1) is None), {}, "changed environment 1"),
        ({"factory": type("Plain", (), {"reset": lambda self, arrays: None, "step": None})}, {}, "must subclass repertory.parts.BatchEnv"),
        (changed(), {"policy.keep_info": {"x": []}}, "keep_info cannot serve"),
        (changed(), {"env.variants": [{}, {}]}, "cannot reach inside"),
        ({"id": "Acrobot-v1", "vector": "compiled"}, {}, "serves the ids CartPole-v1, Pendulum-v1"),
        ({"id": "CartPole-v1", "vector": "compiled", "kwargs": {"g": 1}}, {}, "env.kwargs has g"),
    ],
)  # fmt: skip
def test_a_mistake_in_a_batch_is_named(env, settings, message):
    def play():
        envs = group(env, settings=settings)
        envs.reset()
        envs.step({"default": np.zeros(2, np.int64)})

    with pytest.raises((ConfigError, EnvError), match=message):
        play()


C_SOURCE = """
#include <stdbool.h>
#include <stdint.h>
void reset(int64_t n, const bool *resetting, float *seen) {
    for (int64_t i = 0; i < n; i++) if (resetting[i]) seen[i] = 0;
}
void step(int64_t n, const int64_t *action, float *seen, double *reward, bool *truncated) {
    for (int64_t i = 0; i < n; i++) reward[i] = action[i], truncated[i] = ++seen[i] == i + 2;
}
"""


def test_an_environment_can_be_written_in_c(tmp_path):
    library = tmp_path / "count.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=C_SOURCE, text=True, check=True
    )

    class InC(BatchEnv):
        num_envs, observation_space, action_space = 2, gymnasium.spaces.Box(0, 9), gymnasium.spaces.Discrete(3, start=5)  # fmt: skip

        def seed(self, seeds):
            pass

        def bind(self, arrays):
            def bound(name, *given):
                pointers = [ctypes.c_void_p(array.ctypes.data) for array in given]
                return functools.partial(ctypes.CDLL(library)[name], ctypes.c_int64(2), *pointers)

            step = bound("step", arrays.action, arrays.observation, arrays.reward, arrays.truncated)
            return bound("reset", arrays.resetting, arrays.observation), step

    envs = group({"factory": InC})
    envs.reset()
    for _ in range(3):
        envs.step({"default": np.array([0, 2])})
    lanes = envs.lanes["default"]
    assert list(envs.finished) == [(0, 10, 2, {}), (1, 21, 3, {})] and lanes.end.tolist() == [0, TRUNCATED]
    assert (lanes.observation["observation"].tolist(), lanes.final["observation"][1]) == ([[1], [0]], 3)


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_a_vector_environment_may_keep_to_its_own_arrays(library):
    pytest.importorskip(library)
    play = functools.partial(batches.play_counters, library)
    if library == "torch":
        results = list(map(play, ["SameStep", "Disabled"]))
    else:  # Once JAX has started its threads, a process must not fork.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            results = pool.map(play, ["SameStep", "Disabled"])
    episodes = [(0, 2, 2, {"info/depth": 20}), (1, 6, 3, {"info/depth": 30})]
    assert results == [(episodes, [0, TERMINATED], [[1], [0]], [3])] * 2


def test_a_vector_environment_that_does_not_say_how_it_resets_is_warned_of():
    class Silent(batches.Counters):
        def __init__(self):
            super().__init__(2, "numpy", "SameStep")
            self.metadata = {}

    (concern,) = probe(EnvSettings(factory=Silent), Seeds(0)).concerns
    assert "does not say how it resets" in str(concern) and not concern.fatal


def test_a_vector_environment_of_tensors_may_want_numpys_actions():
    class Converting(batches.Counters):
        def step(self, actions):
            return super().step(self.arrays.from_numpy(actions))

    envs = group({"factory": Converting, "kwargs": {"library": "torch", "mode": "SameStep"}})
    envs.reset()
    assert [envs.step({"default": np.array([1, 2])}) for _ in range(2)] == [2, 2]
    assert [total for _, total, _, _ in envs.finished] == [2]


class Pairs(gymnasium.vector.VectorEnv):
    """Ends its first environment at every step, and gives what it is told to as `final_obs` and `final_info`."""

    num_envs, metadata = 2, MappingProxyType({"autoreset_mode": "SameStep"})
    single_action_space = gymnasium.spaces.Discrete(2)
    single_observation_space = gymnasium.spaces.Tuple([gymnasium.spaces.Discrete(9)] * 2)

    def __init__(self, final):
        self.final = final()

    def reset(self, *, seed=None):
        return (np.zeros(2, int),) * 2, {}

    def step(self, actions):
        return self.reset()[0], np.ones(2), np.array([True, False]), np.zeros(2, bool), self.final


def objects(*values):
    return np.fromiter(values, object)


@pytest.mark.parametrize("final_obs", [((1, 2), (3, 4)), [(1, 2), None], objects((1, 2), None), (np.array([1, 99]), np.array([2, 99]))])  # fmt: skip
@pytest.mark.parametrize(
    "final_info",
    [
        {"won": np.array([1, np.nan]), "goal": np.array([[5, 6], [0, 0]]), "other": np.ones(2), "_other": np.array([False, True])},
        {"won": objects(np.True_, None), "goal": objects([5, 6], None), "_won": np.array([True, False])},
        [{"won": True, "goal": [5, 6]}, None],
    ],
)  # fmt: skip
def test_an_ending_is_read_in_each_form_that_vector_environments_give(final_obs, final_info):
    env = {"factory": functools.partial(Pairs, lambda: {"final_obs": final_obs, "final_info": final_info})}
    envs = group(env, settings={"policy.keep_info": {"won": [], "goal": [2]}})
    envs.reset()
    envs.step({"default": np.zeros(2, np.int64)})
    assert [column[0].tolist() for column in envs.lanes["default"].final.values()] == [1, 2, 1, [5, 6]]
    assert list(envs.finished) == [(0, 1, 1, {"info/won": 1})]
