"""The settings that act in a collector, and that an update therefore cannot show."""

import dataclasses
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, Tuple

from repertory.native import FORBIDDEN
from repertory.native.steps.stepper import numbers_in
from tests.support import cases
from tests.support.recording import record_run
from tests.support.training import make
from tests.textbook.network import Network

ROWS = 100_000


def each(table):
    return pytest.mark.parametrize("case", table, ids=lambda case: case.name)


def explored(algorithm, name, output, blank, **moment):
    """Many actions, all from one output of the network."""
    explorer = {"env_steps": 0, "updates": 0, "collector": 0, "collectors": 1} | moment
    choice = {"action": np.repeat([blank], ROWS, 0)}
    outputs = {name: np.repeat(np.float32([output]), ROWS, 0)}
    algorithm.explore(outputs, choice, SimpleNamespace(rng=np.random.default_rng(0), **explorer))
    return choice["action"]


@torch.no_grad()
def outputs_of(run, case, steps):
    """What the initial network gave at these steps."""
    outputs, extras, activation = {"policy": 4, "value": 1}, {}, "tanh"
    if case.algorithm == "dqn":
        outputs, activation = {"q": 4}, "relu"
    elif case.algorithm == "sac":
        outputs, extras, activation = {"policy": 4, "q1": 1, "q2": 1}, {"q1": 2, "q2": 2}, "relu"
    network = Network(run, outputs, extras=extras, activation=activation, **case.policy["model"])
    return network(next(iter(outputs)), network.features([step.before for step in steps])).numpy()


EPSILON = {
    "dqn-epsilon-default": [({}, 1), ({"env_steps": 5_000}, 0.525), ({"env_steps": 30_000}, 0.05)],
    "dqn-epsilon-constant": [({}, 0.3), ({"env_steps": 10**6}, 0.3)],
    "dqn-epsilon-linear": [({"updates": 500}, 0.8), ({"env_steps": 250}, 0.65), ({"env_steps": 2000}, 0.2)],
    "dqn-epsilon-exponential": [({"env_steps": 500}, 1), ({"updates": 50}, 0.05 + 0.95 / math.e)],
    "dqn-epsilon-piecewise": [({"env_steps": 50}, 0.39), ({"env_steps": 250}, 0.7)],
    "dqn-epsilon-function": [({"env_steps": 200}, 0.25)],
    "dqn-epsilon-apex": [({}, 0.7), ({"collector": 1, "collectors": 4}, 0.7**2), ({"collector": 3, "collectors": 4}, 0.7**4)],
}  # fmt: skip


@each(cases.EPSILONS)
def test_epsilon_is_the_chance_of_a_uniform_action(case):
    algorithm = record_run(case).algorithm
    for moment, epsilon in EPSILON[case.name]:
        shares = np.bincount(explored(algorithm, "q", [0, 1, 3, 2], 0, **moment)) / ROWS
        assert shares == pytest.approx(epsilon / 4 + (1 - epsilon) * np.eye(4)[2], abs=0.01), moment


@each(cases.EPSILON_CLOCKS)
def test_epsilon_follows_the_runs_own_counts(case):
    run = record_run(case).run
    greedy = outputs_of(run, case, run.steps).argmax(1) == [step.choices[0] for step in run.steps]
    assert greedy[:16].mean() < 0.6 and greedy[24:].all()


@each([cases.RANDOM_STEPS])
def test_sac_is_uniform_for_its_random_steps_and_then_a_squashed_gaussian(case):
    algorithm, output, blank = record_run(case).algorithm, [0.5, -1, -2, -1], np.zeros(2, np.float32)
    before, after = (explored(algorithm, "policy", output, blank, env_steps=steps) for steps in (49, 50))
    np.testing.assert_allclose(np.quantile(before, [0, 0.25, 0.5, 1], 0).T, [[-1, -0.5, 0, 1]] * 2, atol=0.02)
    np.testing.assert_allclose(np.arctanh(after).mean(0), [0.5, -1], atol=0.01)
    np.testing.assert_allclose(np.arctanh(after).std(0), np.exp([-2, -1]), rtol=0.02)


@each([cases.TD3_NOISE])
def test_td3_is_uniform_for_its_random_steps_and_then_adds_scheduled_noise_within_bounds(case):
    algorithm, blank = record_run(case).algorithm, np.zeros(2, np.float32)
    before, after = (explored(algorithm, "policy", [0.2, 9], blank, env_steps=steps) for steps in (49, 50))
    np.testing.assert_allclose(np.quantile(before, [0, 0.25, 0.5, 1], 0).T, [[-1, -0.5, 0, 1]] * 2, atol=0.02)
    assert (after[:, 0].mean(), after[:, 0].std()) == pytest.approx((math.tanh(0.2), 0.2), abs=0.005)
    assert (after[:, 1].max(), np.mean(after[:, 1] == 1)) == pytest.approx((1, 0.5), abs=0.01)


def test_sac_samples_allowed_choices_uniformly_for_its_random_steps_and_then_by_its_policy():
    algorithm = make({"algorithm": "sac", "random_steps": 50}, action=Discrete(4))
    logits = [math.log(0.2), FORBIDDEN, math.log(0.5), math.log(0.3)]
    before, after = (
        np.bincount(explored(algorithm, "policy", logits, 0, env_steps=steps)) / ROWS for steps in (49, 50)
    )
    assert before == pytest.approx([1 / 3, 0, 1 / 3, 1 / 3], abs=0.01) and before[1] == 0
    assert after == pytest.approx([0.2, 0, 0.5, 0.3], abs=0.01) and after[1] == 0


def test_iql_samples_its_choices_and_a_gaussian_around_the_tanh_of_its_output():
    algorithm = make({"algorithm": "iql"}, action=Tuple([Discrete(2), Box(-9, 9, (1,))]))
    outputs = {"policy": [math.log(0.2), math.log(0.8), 0.5], "log_std": [math.log(0.1)]}
    choice = {"action": np.zeros((ROWS, 2), np.float32)}
    rows = {name: np.repeat(np.float32([row]), ROWS, 0) for name, row in outputs.items()}
    algorithm.explore(rows, choice, SimpleNamespace(rng=np.random.default_rng(0)))
    assert [*choice["action"].mean(0), choice["action"][:, 1].std()] == pytest.approx(
        [0.8, math.tanh(0.5), 0.1], abs=0.005
    )


def test_ppo_samples_its_policy_and_gives_each_samples_log_probability():
    algorithm = make({"algorithm": "ppo"}, action=Tuple([Discrete(4), Box(-9, 9, (1,))]))
    chances, mean, deviation = np.array([0.2, 0.0, 0.5, 0.3]), 1.5, 0.5
    logits = np.where(chances, 200 + np.log(chances + 1e-9), FORBIDDEN)
    outputs = {"policy": [*logits, mean], "log_std": [math.log(deviation)]}
    choice = {"action": np.zeros((ROWS, 2), np.float32), "log_prob": np.zeros(ROWS, np.float32)}
    algorithm.explore(
        {name: np.repeat(np.float32([row]), ROWS, 0) for name, row in outputs.items()},
        choice,
        SimpleNamespace(rng=np.random.default_rng(0)),
    )
    chosen, real = choice["action"][:, 0].astype(int), choice["action"][:, 1]
    assert np.bincount(chosen) / ROWS == pytest.approx(chances, abs=0.01) and 1 not in chosen
    assert (real.mean(), real.std()) == pytest.approx((mean, deviation), abs=0.01)
    density = np.exp(-0.5 * ((real - mean) / deviation) ** 2) / (deviation * math.sqrt(2 * math.pi))
    np.testing.assert_allclose(choice["log_prob"], np.log(chances[chosen] * density), atol=1e-4)


@each(cases.OWN_EXPLORING)
def test_a_function_of_ones_own_chooses_the_actions(case):
    run = record_run(case).run
    taken = [step.choices[0] if run.groups else run.unscaled(step.reals) for step in run.steps]
    outputs = {"q" if run.groups else "policy": outputs_of(run, case, run.steps)}
    np.testing.assert_allclose(taken, cases.explore(outputs, None), atol=1e-5)


@each(cases.EPISODES)
def test_an_episodes_function_gets_what_was_kept_and_sets_the_rewards(case):
    episodes, (output,) = [], case.policy["keep_outputs"]

    def on_episode(episode):
        episodes.append(episode)
        return case.policy["on_episode"](episode)

    record = record_run(dataclasses.replace(case, policy=case.policy | {"on_episode": on_episode}))
    run = record.run
    ended = [[*step.backward(9), step] for step in run.steps if step.last]
    given = {episode["observation"][0].tobytes(): episode for episode in episodes}
    assert len(ended) > 2
    for steps in ended:
        episode = given[steps[0].before.observation.tobytes()]
        np.testing.assert_allclose(episode["reward"], [step.reward for step in steps], atol=1e-6)
        np.testing.assert_allclose(episode["info['first']"], [step.before.observation[0] for step in steps])
        np.testing.assert_allclose(episode[f"output[{output!r}]"], outputs_of(run, case, steps), atol=1e-6)
    if case.algorithm != "a3c":  # whose learner sees only gradients
        np.testing.assert_array_equal(record.columns[0]["reward"], record.columns[0]["observation"][:, 0])


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_float32_in_info_is_read_without_a_warning():
    assert numbers_in({"first": np.float32(2), "endless": np.float32("inf")}) == {"info/first": 2}


def test_a_real_action_is_clipped_for_the_environment_and_stored_as_it_was_sampled():
    record = record_run(cases.Case("ppo-narrow", cases.SMALL | cases.PPO, "bounded", steps=24))
    run, stored = record.run, record.columns[0]["action"]
    assert (stored < run.low).any()
    np.testing.assert_array_equal([step.reals for step in run.turns[0].steps], stored.clip(run.low, run.high))
