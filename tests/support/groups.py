"""Builds a group of environments from a config, and holds one group to another."""

import numpy as np
import pytest

from repertory.core.config.load import load_config
from repertory.core.envs.agent_mapping import map_agents
from repertory.core.envs.build import build, probe
from repertory.core.envs.factory import EnvFactory
from repertory.core.seeds import Seeds


def group(env, count=2, settings=None, role="collector"):
    config = load_config({"env": env, "policy": {"algorithm": "ppo"}}, settings).config
    agent_mapping = map_agents(config, probe(config.env, Seeds(0)))
    return build(EnvFactory(config.env, role, Seeds(0), count), agent_mapping)


def random_actions(envs, rng):
    """Some of the real actions lie outside their bounds."""
    chosen = {}
    for policy, lanes in envs.lanes.items():
        layout = lanes.actions
        actions = layout.random(lanes.count, None, rng).reshape(lanes.count, -1)
        actions[:, layout.groups :] *= 1 + layout.reals
        chosen[policy] = actions.astype(layout.field.dtype).reshape(lanes.count, *layout.field.shape)
    return chosen


def assert_step_for_step(ours, theirs, ticks):
    """From the same seeds and actions, the lanes agree wherever they count. Returns the episodes."""
    rng = np.random.default_rng(0)
    for envs in (ours, theirs):
        envs.reset([7 * index + 3 for index in range(envs.count)])
    waiting = dict.fromkeys(ours.lanes, False)  # the lanes whose step is not yet complete
    for _ in range(ticks):
        for policy, lanes in ours.lanes.items():
            other = theirs.lanes[policy]
            assert (lanes.acting.tolist(), lanes.end.tolist()) == (other.acting.tolist(), other.end.tolist())
            ended = lanes.end != 0
            paid = waiting[policy] & (lanes.acting | ended)
            waiting[policy] = lanes.acting | (waiting[policy] & ~ended)
            np.testing.assert_allclose(lanes.reward[paid], other.reward[paid], 1e-6, 1e-6)
            for part, rows in (("observation", lanes.acting), ("final", ended)):
                for name, column in getattr(other, part).items():
                    np.testing.assert_allclose(getattr(lanes, part)[name][rows], column[rows], 1e-6, 1e-6, err_msg=name)  # fmt: skip
        chosen = random_actions(ours, rng)
        assert ours.step(chosen) == theirs.step(chosen)
    episodes = list(ours.finished)
    for episode, other in zip(episodes, theirs.finished, strict=True):
        assert episode[:3] == pytest.approx(other[:3]) and episode[3] == pytest.approx(other[3])
    assert np.allclose([ours.finished.means()[name] for name in theirs.finished.means()], list(theirs.finished.means().values()))  # fmt: skip
    return episodes
