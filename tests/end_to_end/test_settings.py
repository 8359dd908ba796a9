"""A setting takes effect, means the same for any number of environments, or is refused."""

import numpy as np
import pytest

from core import checkpoints


def weights_of(result):
    return checkpoints.read(result.run_dir / "checkpoints/latest").policies["default"].weights


@pytest.mark.parametrize(("envs", "fragment"), [(1, 20), (4, 3), (16, 1)])
def test_rewards_are_scaled_alike_however_they_are_collected(train, envs, fragment):
    policy = {"rollout_steps": 80, "batch_size": 80, "epochs": 1, "gamma": 0.9, "normalize_rewards": True}
    collector = {"count": 1, "envs": envs, "fragment": fragment}
    settings = {"policy": policy | {"normalize_observations": True}, "collector": collector}
    weights = weights_of(train("Constant", settings | {"stop.env_steps": 160}, "ppo", length=10))
    so_far = np.cumsum(0.9 ** np.arange(10))
    assert weights["moments.returns"][:, 0] == pytest.approx([160, so_far.mean(), so_far.var()], rel=1e-5)
    assert weights["moments.observation"][0, 0] == 160  # and no closing row
