"""What `auto` decides, on machines that the tests only imagine."""

import dataclasses
import os

import pytest
import torch

from repertory.actors.monitoring.bottleneck import Load
from repertory.actors.planning.plan_text import describe
from repertory.actors.planning.planner import make_plan
from repertory.actors.planning.probe import probe
from repertory.actors.planning.resource_needs import MemoryEstimate
from repertory.actors.runtime.messages import Report
from repertory.actors.runtime.system.resource_limits import Machine
from repertory.core.config.load import load_config
from repertory.core.errors import ConfigError


def plan(settings=None, algorithm="dqn", cores=2, memory=2**40, gpus=0, env="Spaced", **kwargs):
    data = {
        "env": {"factory": f"tests.support.envs:{env}", "kwargs": kwargs},
        "policy": {"algorithm": algorithm},
    }
    config = load_config(data, settings).config
    return make_plan(config, dataclasses.replace(probe(config), gpus=gpus), Machine(cores, memory))


def test_a_small_network_is_native_and_acts_in_the_collectors():
    small = plan()
    assert small.inference == "collector" and small.policies[0].training.native
    assert "native kernels" in describe(small) and "0.25 updates per agent step" in describe(small)


@pytest.mark.parametrize(
    ("settings", "kwargs", "reason"),
    [
        ({"learner.native": False}, {}, "learner.native is false"),
        ({"learner.bf16": True, "collector.inference": "learner"}, {}, "learner.bf16"),
    ],
)
def test_the_plan_says_why_pytorch_is_used(settings, kwargs, reason):
    chosen = plan(settings, **kwargs)
    assert chosen.inference == "learner" and f"({reason})" in describe(chosen)


def test_a_gpu_is_used_when_there_is_one_and_what_can_be_is_captured():
    ours = plan({"collector.inference": "learner"}, gpus=1)
    assert (ours.groups, ours.envs) == (2, 8)
    (policy,) = ours.policies
    assert (policy.training.device, policy.serving.device, policy.acting.device) == ("cuda", "cuda", "cpu")
    assert policy.training.graphs and policy.acting.native
    custom = {"policy.model.encoder": "tests.support.models:CueEncoder"}
    for settings, updates, inference, forced in [
        ({}, True, True, False),
        ({"learner.native": False}, True, False, False),  # Nothing has shown that its rows can be padded.
        ({"learner.native": False, "learner.cuda_graphs": True}, True, True, True),
        ({"learner.cuda_graphs": False}, False, False, False),
        ({"policy.optimizer": "sgd", "learner.cuda_graphs": True}, False, True, True),
    ]:
        (policy,) = plan(custom | settings, gpus=1, env="Cue").policies
        assert (policy.training.graphs, policy.serving.graphs) == (updates, inference)
        assert policy.training.graphs_forced == policy.serving.graphs_forced == forced


@pytest.fixture
def listed_gpu(monkeypatch):
    """The machine lists a GPU. Using it raises whatever is put in the list that this returns."""
    errors, ones = [], torch.ones

    def ones_anywhere(*args, device=None, **kwargs):
        if str(device).startswith("cuda") and errors:
            raise errors[0]
        return ones(*args, **kwargs)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("repertory.actors.planning.gpus._DEVICE_FILES", (os.devnull,))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", ones_anywhere)
    return errors


def probed(settings, **kwargs):
    return probe(load_config({"env": {"factory": "tests.support.envs:Spaced", "kwargs": kwargs}, "policy": {"algorithm": "dqn"}}, settings).config)  # fmt: skip


@pytest.mark.parametrize(
    ("settings", "observation", "gpus"),
    [({}, "box", 0), ({}, "image", 1), ({"learner.native": True}, "image", 0), ({"learner.native": False}, "box", 1),
     ({"learner.device": "cuda"}, "box", 1), ({"learner.cuda_graphs": True}, "box", 1)],
)  # fmt: skip
def test_auto_leaves_a_small_network_on_the_cpu(listed_gpu, settings, observation, gpus):
    assert probed(settings, observation=observation).gpus == gpus


def test_a_gpu_that_does_not_work_is_passed_over_with_a_warning_unless_it_was_asked_for(listed_gpu):
    listed_gpu.append(RuntimeError("The NVIDIA driver on your system is too old\nand more"))
    found = probed({"learner.native": False})
    assert found.gpus == 0 and "is too old), so the learner runs on the CPU" in str(found.concerns[-1])
    with pytest.raises(ConfigError, match="learner.device is cuda, but .* driver on your system is too old"):
        probed({"learner.device": "cuda"})


@pytest.mark.parametrize(
    ("algorithm", "cores", "kwargs", "collectors", "threads"),
    [("dqn", 1, {}, 1, 1), ("dqn", 8, {}, 6, 1), ("ppo", 2, {}, 2, 2), ("dqn", 200, {}, 32, 1),
     ("dqn", 16, {"observation": "image"}, 6, 10), ("ppo", 4, {"observation": "image"}, 4, 4)],
)  # fmt: skip
def test_auto_sizes_a_run_from_the_cores(algorithm, cores, kwargs, collectors, threads):
    sized = plan({"collector.count": "auto"}, algorithm, cores, **kwargs)
    assert (sized.collectors, sized.policies[0].training.threads) == (collectors, threads)


def test_auto_shrinks_to_fit_in_memory():
    sized = plan({"collector.count": "auto"}, cores=32, memory=2**29)
    assert 1 < sized.collectors < 10 and MemoryEstimate.of(sized).total <= 2**29


def test_a_round_is_the_same_size_for_any_number_of_collectors():
    plans = [plan({"collector.count": count}, "ppo") for count in (1, 2, 5)]
    assert [(each.policies[0].table.wants.steps, each.fragment) for each in plans] == [
        (2048, 128),
        (2048, 128),
        (2048, 52),
    ]


@pytest.mark.parametrize(
    ("settings", "kwargs", "message"),
    [
        ({}, {"observation": "text"}, "the observation is a Text space"),
        ({}, {"action": "bounded"}, r"dqn cannot serve the action space Box\(2 float64\): .*; ppo,"),
        ({"policy.algorithm": "td3"}, {"action": "tuple"}, "td3 cannot serve the action space Tuple"),
        ({"policy.algorithm": "ppo", "policy.rollout_steps": 128}, {}, "over all environments"),
        ({"replay.warmup": 10**6}, {}, "exceeds replay.capacity"),
        (
            {"replay.capacity": 10**8},
            {"observation": "image"},
            r"needs about 27\d.\d GiB .* but 24.0 GiB is available",
        ),
        ({"replay.capacity": 10**12}, {}, "needs about .* GiB .* lower replay.capacity"),
        ({"learner.native": True, "learner.bf16": True}, {}, "learner.bf16 needs PyTorch"),
        ({"learner.device": "cuda:1"}, {"gpus": 1}, "PyTorch finds 1 GPU"),
        ({"stop.mean_return": 1, "evaluator.episodes": 0}, {}, "needs the evaluator"),
        ({"collector.overlap": True}, {}, "needs inference in the learner"),
        ({"policies": {"a": {"agents": "fast_*"}}}, {"env": "Shifts"}, "no policy matches the agents slow"),
    ],
)
def test_a_run_that_cannot_work_is_refused(settings, kwargs, message):
    with pytest.raises(ConfigError, match=message):
        plan(settings, memory=24 * 2**30, **kwargs)


@pytest.mark.parametrize(
    ("settings", "busy", "stage", "advice"),
    [
        ({}, {"collector-0": {"environments": 0.9}, "learner": {"updates": 0.2}}, "collector", "raise collector.count"),
        ({}, {"collector-0": {"acting": 0.2}, "learner": {"updates": 0.95}}, "learner", "samples_per_insert"),
        ({}, {"replay": {"sampling": 0.9}, "learner": {"updates": 0.3}}, "replay", "collector.fragment"),
        ({"policy.algorithm": "ppo"}, {"collector-0": {"acting": 0.3}, "learner": {"updates": 0.7}}, "learner", "policy.lag=1"),
        ({"collector.inference": "learner"}, {"collector-0": {"messages": 0.4}, "learner": {"updates": 0.3}}, "inference", "collector.envs"),
    ],
)  # fmt: skip
def test_the_limiting_stage_is_named_with_what_to_change(settings, busy, stage, advice):
    load = Load()
    for name, spent in busy.items():
        load.add(name, Report(1, sum(spent.values()), spent, None, {}))
    found, text = load.bottleneck(plan(settings, cores=8))
    assert found == stage and advice in text


@pytest.mark.parametrize(
    ("env", "advised"),
    [
        ({"id": "CartPole-v1"}, ["compiled"]),
        ({"id": "CartPole-v1", "vector": True}, ["compiled"]),
        ({"id": "CartPole-v1", "vector": "compiled"}, []),
        ({"id": "CartPole-v0"}, ["true"]),
        ({"id": "CartPole-v0", "vector": True}, []),
        ({"id": "Acrobot-v1"}, []),
        ({"id": "repertory/Kuhn-v0"}, []),
        ({"factory": "tests.support.envs:Spaced"}, []),
    ],
)
def test_a_vector_implementation_is_advised_only_where_one_is_unused(env, advised):
    load = Load()
    load.add("collector-0", Report(1, 0.9, {"environments": 0.9}, None, {}))
    _, text = load.bottleneck(plan({"env": {"factory": None} | env}, cores=8))
    assert text.split("env.vector=")[1:] == advised


def test_the_plan_says_that_psro_is_scored_at_each_snapshot():
    config = load_config("psro-kuhn.yaml").config
    assert "100 episodes at each snapshot" in describe(make_plan(config, probe(config), Machine(2, 2**40)))
