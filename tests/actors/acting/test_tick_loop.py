"""The native loop of ticks does just what the general way does, and runs no Python of its own."""

import sys

import numpy as np
import pytest

import repertory
from repertory.actors.acting import collector, tick_loop
from repertory.core.algorithms.ppo import PPO
from repertory.core.checkpoints import file_format
from tests.support import audit

PPO_RUN = {"algorithm": "ppo", "rollout_steps": 64, "batch_size": 32, "epochs": 1}
REPLAY = {"batch_size": 8, "model": {"hidden": [8]}}
CARTPOLE, PENDULUM = ({"id": name, "vector": "compiled"} for name in ("CartPole-v1", "Pendulum-v1"))
COMPILED = {
    "ppo": {"env": CARTPOLE, "policy": PPO_RUN},
    "memory": {"env": CARTPOLE, "policy": PPO_RUN | {"model": {"recurrent": "gru"}, "reward_clip": 0.5, "keep_outputs": ["policy"]}},
    "dqn": {"env": CARTPOLE, "policy": REPLAY | {"algorithm": "dqn"}, "replay": {"warmup": 64, "samples_per_insert": 1}},
    "sac": {"env": PENDULUM, "policy": REPLAY | {"algorithm": "sac", "random_steps": 100}, "replay": {"warmup": 64, "samples_per_insert": 1}},
    "crowd": {"env": {"id": "repertory/Berth-v0", "vector": "compiled", "kwargs": {"vessels": 128}}, "policy": PPO_RUN | {"rollout_steps": 8192, "batch_size": 4096}},
    "agents": {"env": {"id": "repertory/Berth-v0", "vector": "compiled", "kwargs": {"vessels": 2}}, "policy": PPO_RUN},
}  # fmt: skip


class Moody(PPO):
    """Its `act` takes a branch that its program was not traced for, now and then."""

    def act(self, model, observation, state, mask, noise):
        if (observation.abs().amax(1) < 0.05).any():
            observation = observation * 2
        return super().act(model, observation, state, mask, noise)

    def draw_noise(self, explorer, rows):
        assert not 11 < rows < 256  # The probe asks for those, and a collector for one tick at a time.
        return super().draw_noise(explorer, rows)


OTHERS = {
    "gymnasium": {"env": {"id": "CartPole-v1"}, "policy": PPO_RUN},
    "branch": {"env": CARTPOLE, "policy": PPO_RUN | {"algorithm": Moody}},
    "masks": {"env": {"factory": "tests.support.batches:BatchOfDrifters"}, "policy": PPO_RUN, "policies": {"red": {"agents": ["red_*"]}, "blue": {"agents": ["blue_*"]}}},
}  # fmt: skip


def weights_after(config, name):
    settings = {"collector": {"count": 1, "envs": 4}, "evaluator.episodes": 0, "stop.env_steps": 512}
    result = repertory.train(config, settings | {"cluster.mode": "serial", "run_dir": name}, quiet=True)
    assert result.updates > 4
    return [
        policy.weights for policy in file_format.read(result.run_dir / "checkpoints/latest").policies.values()
    ]


@pytest.mark.parametrize("name", COMPILED | OTHERS)
def test_the_loop_trains_the_same_weights_and_with_a_compiled_environment_runs_no_python(name, monkeypatch):
    config, ticks, called, native = (COMPILED | OTHERS)[name], [], set(), tick_loop.take_ticks

    def watched(*arguments):
        sys.setprofile(lambda frame, event, _: event == "call" and called.add(frame.f_code.co_name))
        try:
            result = native(*arguments)
        finally:
            sys.setprofile(None)
        ticks.append(result[0])
        return result

    monkeypatch.setattr(tick_loop, "take_ticks", watched)
    ours = weights_after(config, "loop")
    monkeypatch.setattr(collector, "run_ticks", lambda *_: tick_loop.Ticked())
    np.testing.assert_equal(ours, weights_after(config, "general"))
    if name in COMPILED:
        assert not called and sum(ticks) == 512 // 4 - 1  # The first tick readies the program.
    else:
        assert called and max(ticks) > 1 and (name != "branch" or min(ticks) < 15)


@pytest.mark.parametrize(("algorithm", "read"), [("ppo", {"policy"}), ("a3c", {"policy", "value"}), (Moody, {"policy", "value"})])  # fmt: skip
def test_a_collector_is_given_only_the_heads_that_it_needs(algorithm, read, monkeypatch):
    models, make = [], collector.Collector._make_models
    monkeypatch.setattr(collector.Collector, "_make_models", lambda self: models.extend(make(self)) or models)
    weights_after({"env": CARTPOLE, "policy": {"algorithm": "a3c"} if algorithm == "a3c" else PPO_RUN | {"algorithm": algorithm}}, "run")  # fmt: skip
    arrays = models[0].network.weights.arrays
    assert {name.split(".")[1] for name, array in arrays.items() if "heads" in name and array.any()} == read


@pytest.mark.parametrize("lanes", [300, 263])
def test_many_lanes_act_in_the_loop_by_the_weights_of_their_round(lanes, monkeypatch, tmp_path):
    ticks, native = [], tick_loop.take_ticks
    monkeypatch.setattr(tick_loop, "take_ticks", lambda *given: ticks.append(native(*given)) or ticks[-1])
    policy = {"algorithm": audit.AuditedPPO, "log": f"{tmp_path}/log", "rollout_steps": 4 * lanes, "epochs": 1, "lr": 0.01}  # fmt: skip
    settings = {
        "collector": {"count": 1, "envs": lanes},
        "evaluator.episodes": 0,
        "stop.env_steps": 12 * lanes,
    }
    config = {
        "env": {"factory": "tests.support.batches:Traces"},
        "policy": policy,
        "cluster": {"mode": "serial"},
    }
    repertory.train(config, settings, quiet=True)
    rows = audit.read(policy["log"])
    audit.check(rows, once=True)
    assert sum(each[0] for each in ticks) >= 11 and np.abs(rows["drift"]).max() < 1e-5
