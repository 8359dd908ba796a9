"""A policy that was learned from data starts a run of another algorithm, and acts there as it did."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import flatten

import repertory
from repertory.core.data.spaces import Space
from repertory.parts import BC
from tests.support import datasets
from tests.support.cases import Shared
from tests.support.envs import Dials

MODEL = {"model": {"hidden": [8]}, "normalize_observations": True}
QUIET = {"cluster": {"mode": "serial"}, "evaluator": {"episodes": 0}}


class Mine(BC):
    pass


def clone(action, policy):
    env = Dials(action, 0)
    source = datasets.record("data", env, lambda *_: env.action_space.sample(), 5)
    config = QUIET | {
        "data": {"source": source},
        "policy": MODEL | {"lr": 0.05} | policy,
        "stop": {"updates": 20},
    }
    return repertory.train(config, quiet=True).run_dir


def heir(run_dir, action, policy):
    config = QUIET | {"policy": MODEL | policy, "learner": {"load": run_dir}}
    with repertory.Run(config, env=lambda: Dials(action, 0)) as run:
        return run.save()


@pytest.mark.parametrize(
    ("action", "cloned", "heirs"),
    [
        ("bounded", {"algorithm": "bc"}, [{"algorithm": "sac"}, {"algorithm": "td3"}]),
        (
            "hybrid",
            {"algorithm": "bc", "like": "ppo", "scale_actions": True},
            [{"algorithm": "ppo", "scale_actions": True}],
        ),
        (
            "bounded",
            {"algorithm": Mine, "model": {"factory": Shared}},
            [{"algorithm": "sac", "model": {"factory": Shared}}],
        ),
        (
            "bounded",
            {"algorithm": "bc", "like": "ppo", "model": {"factory": Shared}},
            [{"algorithm": "ppo", "model": {"factory": Shared}}],
        ),
        ("hybrid", {"algorithm": "iql"}, [{"algorithm": "sac"}]),
    ],
)
def test_the_heir_acts_as_the_clone_did(action, cloned, heirs):
    run_dir, space = clone(action, cloned), Dials(action, 0).action_space

    def actions(path):
        policy = repertory.load_policy(path)
        return [flatten(space, policy.act(np.float32([level]))) for level in np.linspace(-3, 3, 9)]

    repertory.export(run_dir, "clone.pt2")
    leaves = torch.export.load("clone.pt2").module()(torch.linspace(-3, 3, 9)[:, None])
    exported = [
        flatten(
            space, Space.of(space, "").tree(dict(zip(Space.of(space, "").fields(), row, strict=True)).get)
        )
        for row in zip(*(leaf.numpy() for leaf in leaves), strict=True)
    ]
    np.testing.assert_allclose(exported, actions(run_dir), atol=1e-5)
    for policy in heirs:
        np.testing.assert_allclose(actions(heir(run_dir, action, policy)), actions(run_dir), atol=1e-5)


def test_an_heir_that_would_act_otherwise_is_refused_with_the_remedy():
    run_dir = clone("bounded", {"algorithm": "bc"})
    for policy, message in [
        ({"algorithm": "ppo"}, "has the policy of sac; train bc with policy.like: ppo"),
        (
            {"algorithm": "sac", "model": {"hidden": [8], "activation": "tanh"}},
            "with relu. Set policy.model.activation",
        ),
        ({"algorithm": "sac", "model": {"hidden": [9]}}, r"its hidden layers are \[8\]"),
        ({"algorithm": "sac", "normalize_observations": False}, "moments.observation does not fit"),
    ]:
        with pytest.raises(repertory.ConfigError, match=message):
            heir(run_dir, "bounded", policy)
    with pytest.raises(repertory.ConfigError, match="trained with like sac"):
        repertory.evaluate(run_dir, lambda: Dials("bounded", 0), overrides={"policy.like": "ppo"})
