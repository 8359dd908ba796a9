"""Trains an algorithm on made-up batches, without a run around it."""

import numpy as np
import pytest

from repertory.core.algorithms import lookup
from repertory.core.algorithms.context import Batch, Explorer
from repertory.core.config.load import load_config
from repertory.core.data import columns, fragments
from repertory.core.data.policy_spaces import Spaces
from repertory.core.data.spaces import Space
from repertory.core.replay.batches import Transitions
from repertory.core.seeds import Seeds
from repertory.native import CUT, STEP, TERMINATED
from tests.support.envs import SPACES


def make(policy, observation="box", action="discrete"):
    settings = load_config({"env": {"id": "unused"}, "policy": policy}).config.policy
    spaces = (
        Space.of(SPACES.get(space) if isinstance(space, str) else space, "")
        for space in (observation, action)
    )
    return lookup.find(settings.algorithm)(settings, Spaces(*spaces))


def step_fields(algorithm):
    return fragments.step_fields(algorithm.spaces.seen, algorithm.recorded)


def observations(space, rows, seed):
    gym_space, batch = space.to_gymnasium(), space.blank(rows)
    gym_space.seed(seed)
    for row in range(rows):
        sample = gym_space.sample()
        for writer in space.writers(batch):
            writer.write(sample, row)
    return batch


def update(algorithm, trainer, seed):
    """On a batch that depends only on the seed. Returns the priorities, if any."""
    rng, space = np.random.default_rng(seed), algorithm.spaces.observation
    dqn = isinstance(algorithm.wants, Transitions)
    rows = 39 if dqn else 41
    host = columns.allocate(
        algorithm.wants.fields(fragments.step_fields(space.fields(), algorithm.recorded)), rows
    )
    host |= observations(space, rows, seed)
    outputs = {
        name: 0.1 * rng.standard_normal((rows, *f.shape), np.float32)
        for name, f in algorithm.model.outputs.items()
    }
    if algorithm.mask:
        host[algorithm.mask][:, 1] = 1
        outputs = {name: algorithm.actions.masked(x, host[algorithm.mask]) for name, x in outputs.items()}
    algorithm.explore(outputs, host, Explorer(rng))
    host["reward"][:] = 2 * rng.standard_normal(rows)
    if fragments.RUNNING_RETURN in host:
        host[fragments.RUNNING_RETURN][:] = 3 * rng.standard_normal(rows)
    if dqn:
        host |= columns.prefixed("next_", observations(space, rows, seed + 99))
        host["discount"][:], host["weight"][:] = rng.random((2, rows))
    else:
        host["mark"][:] = [STEP] * 20 + [TERMINATED] + [STEP] * 19 + [CUT]
    batch = Batch(host, trainer.put(host), seed)
    for _ in algorithm.learn(trainer, batch):
        pass
    return trainer.fetch(batch.data["priority"]) if dqn else np.zeros(0)


def assert_same_state(actual, expected, atol=2e-5):
    actual, expected = (
        {k: v for k, v in t.state().items() if not k.startswith("random/")} for t in (actual, expected)
    )
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-3, atol=atol, err_msg=name)


def assert_same_training(algorithm, backend, reference, atol=2e-5):
    ours, theirs = algorithm.trainer(backend, Seeds(0)), algorithm.trainer(reference, Seeds(0))
    for seed in range(4):
        np.testing.assert_allclose(
            update(algorithm, ours, seed), update(algorithm, theirs, seed), atol=10 * atol
        )
        actual, expected = ours.metrics(), theirs.metrics()
        assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=atol)
    assert_same_state(ours, theirs, atol)
