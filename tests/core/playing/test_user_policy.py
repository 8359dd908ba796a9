"""A loaded policy on batches and on all agents, and its values, probabilities and module."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import flatten
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

import repertory
from repertory.core.checkpoints.loading import find_checkpoint
from tests.support import envs
from tests.support.cases import Shared
from tests.support.launch import QUICK
from tests.support.levels import Level

pytestmark = pytest.mark.usefixtures("one_thread")
REPLAYED = {"replay.warmup": 8, "policy.model.hidden": [7]}


def trained(env, algorithm="ppo", settings=(), **objects):
    config = QUICK | ({} if algorithm == "ppo" else {"policy": {"algorithm": algorithm, "batch_size": 8}})
    settings = {"run_dir": "run", "policy.lr": 0.05} | dict(settings)
    return repertory.train(config, settings, env=env, quiet=True, **objects).run_dir


def mlp(weights, head, features, activation):
    """A default head, in NumPy."""
    layers = sorted({int(name.split(".")[2]) for name in weights if name.startswith(f"heads.{head}.")})
    for layer in layers:
        features = weights[f"heads.{head}.{layer}.weight"] @ features + weights[f"heads.{head}.{layer}.bias"]
        features = features if layer == layers[-1] else activation(features)
    return features


def relu(values):
    return np.maximum(values, 0)


def test_a_critics_value_and_a_policys_probabilities_are_the_networks_in_the_environments_units():
    settings = {
        "policy.normalize_observations": True,
        "policy.normalize_rewards": True,
        "env.kwargs.level": 3,
    }
    run_dir = trained(Level, settings=settings)
    policy, weights = repertory.load_policy(run_dir), find_checkpoint(run_dir).policies["default"].weights
    observation = np.array([3, 1, 400], np.float32)
    _, mean, variance = weights["moments.observation"]
    features = (observation - mean) / np.sqrt(variance + 1e-8)
    odds, value = np.exp(mlp(weights, "policy", features, np.tanh)), mlp(weights, "value", features, np.tanh)
    assert policy.probabilities(observation) == pytest.approx(odds / odds.sum(), 1e-4)
    assert policy.probabilities(observation, mask=[0, 1]).tolist() == [0, 1]
    assert policy.value(observation) == pytest.approx(
        value[0] * weights["moments.returns"][2, 0] ** 0.5, 1e-4
    )
    assert policy.module(torch.tensor(observation[None]))["value"].item() == pytest.approx(value[0], 1e-4)


def test_dqns_value_is_its_best_allowed_q():
    run_dir = trained(Level, "dqn", REPLAYED | {"policy.dueling": True})
    policy, weights = repertory.load_policy(run_dir), find_checkpoint(run_dir).policies["default"].weights
    observation = np.array([1, 2, 3], np.float32)
    advantage = mlp(weights, "q", observation, relu)
    q = advantage - advantage.mean() + mlp(weights, "value", observation, relu)
    assert policy.value(observation) == pytest.approx(q.max(), 1e-4)
    assert policy.value(observation, mask=q != q.max()) == pytest.approx(q.min(), 1e-4)
    assert policy.probabilities(observation).tolist() == (q == q.max()).tolist()


def test_sacs_value_is_its_lower_q_of_the_greedy_action():
    run_dir = trained("Pendulum-v1", "sac", REPLAYED | {"evaluator.max_steps": 3})
    policy, weights = repertory.load_policy(run_dir), find_checkpoint(run_dir).policies["default"].weights
    observation = np.array([0.6, 0.8, 1], np.float32)
    both = np.append(observation, policy.act(observation) / 2)
    assert policy.value(observation) == pytest.approx(
        min(mlp(weights, q, both, relu)[0] for q in ("q1", "q2")), 1e-4
    )
    with pytest.raises(ValueError, match="continuous"):
        policy.probabilities(observation)


def test_the_module_of_a_users_model_is_theirs():
    policy = repertory.load_policy(trained(Level, model=Shared))
    assert type(policy.module) is Shared and not policy.module.training
    logits = policy.module(torch.ones(1, 3))["policy"]
    assert policy.probabilities(np.ones(3)) == pytest.approx(logits.softmax(1)[0].tolist())


@pytest.mark.parametrize("kwargs", [{"observation": "nested", "action": "hybrid"}, {"observation": "discrete", "action": "pair"}], ids=["nested", "discrete"])  # fmt: skip
def test_a_batch_gets_the_actions_of_its_rows(kwargs):
    env = envs.Spaced(**kwargs)
    policy = repertory.load_policy(trained(envs.Spaced, settings={"env.kwargs": kwargs}))
    env.observation_space.seed(0)
    singles = [env.observation_space.sample() for _ in range(9)]
    space = env.observation_space
    for batch in (singles, concatenate(space, singles, create_empty_array(space, 9))):
        actions = iterate(batch_space(env.action_space, 9), policy.act_batch(batch))
        for action, single in zip(actions, singles, strict=True):
            wanted = flatten(env.action_space, policy.act(single))
            assert flatten(env.action_space, action) == pytest.approx(wanted, abs=1e-5)
    for wrong in ([], singles[0]):
        with pytest.raises(ValueError, match=r"must have the shape \[rows"):
            policy.act_batch(wrong)


def test_each_row_of_a_batch_has_its_own_memory_which_looking_leaves_alone():
    settings = {"policy.model": {"recurrent": "gru", "memory": 4, "hidden": [4]}, "policy.unroll_len": 4}
    run_dir = trained("Pendulum-v1", settings=settings | {"evaluator.max_steps": 3})
    together, *apart = (repertory.load_policy(run_dir) for _ in range(3))
    for step, batch in enumerate(np.random.default_rng(0).normal(size=(6, 2, 3))):
        if step == 3:
            together.reset(np.array([False, True]))
            apart[1].reset()
        apart[0].value(batch[0])
        assert together.act_batch(batch) == pytest.approx(np.array([each.act(row) for each, row in zip(apart, batch, strict=True)]), abs=1e-6)  # fmt: skip
    with pytest.raises(ValueError, match="remembers agents or rows"):
        together.value(batch[0])
    with pytest.raises(ValueError, match="call reset"):
        together.act_batch(np.zeros((5, 3)))


@pytest.mark.parametrize("where", ["info", "observation"])
def test_a_batch_obeys_each_rows_mask(where):
    policy = repertory.load_policy(trained(envs.Doors(where)))
    flags, x = np.eye(4, dtype=np.int8)[[2, 0, 3]], np.zeros((3, 1), np.float32)
    batch, given = (x, flags) if where == "info" else ({"x": x, "action_mask": flags}, None)
    assert policy.act_batch(batch, mask=given).tolist() == [2, 0, 3]


def test_a_dict_of_agents_is_played_by_each_ones_policy():
    policies = {"fast": {"agents": "fast_*"}, "slow": {"agents": "slow"}}
    run_dir = trained(envs.Shifts, settings={"policies": policies})
    everyone, fast, slow = (repertory.load_policy(run_dir, name=name) for name in ("*", "fast", "slow"))
    observations, _ = envs.Shifts().reset(seed=0)
    wanted = {agent: (slow if agent == "slow" else fast).act(each) for agent, each in observations.items()}
    assert everyone.act(observations) == wanted and len(wanted) > 1
    assert everyone.value(observations)["fast_a"] == fast.value(observations["fast_a"])
    with pytest.raises(ValueError, match="plays only some of the agents"):
        repertory.evaluate(fast)
    with pytest.raises(ValueError, match="does not play 'slow'"):
        fast.act({"slow": next(iter(observations.values()))})
    with pytest.raises(ValueError, match="load one of fast, slow"):
        everyone.value(next(iter(observations.values())))
