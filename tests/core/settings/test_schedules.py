"""Schedules' exact values, their saved form, and presets."""

import math

import pytest

import repertory
from repertory.core.config.load import load_config
from tests.support.levels import CONFIG, halving


def load(overrides, algorithm="ppo"):
    config = {"env": {"id": "CartPole-v1"}, "policy": {"algorithm": algorithm}, "stop": {"env_steps": 100}}
    return load_config(config, overrides).config


@pytest.mark.parametrize(
    ("given", "values"),
    [
        ({"schedule": "cosine", "start": 3, "end": 1}, {0: 3, 25: 2 + math.sqrt(0.5), 50: 2, 100: 1, 150: 1}),
        ({"start": 4, "end": 0, "warmup": 20}, {0: 0, 5: 1, 20: 4, 60: 2, 100: 0}),
        ({"start": 4, "warmup": 200}, {0: 0, 100: 2, 200: 4, 900: 4}),
        ({"points": [[10, 1], [20, 3], [20, 8], [30, 0]]}, {0: 1, 15: 2, 19: 2.8, 20: 8, 25: 4, 99: 0}),
        ("tests.support.levels:halving", {0: 1, 200: 0.25}),
        (halving, {100: 0.5}),
        ({"function": halving, "warmup": 200}, {100: 0.25}),
    ],
)
def test_a_schedule_has_its_exact_values_and_has_them_again_when_saved(given, values):
    config = load({"policy.lr": given, "policy.entropy": given})
    for policy in (config.policy, load_config(config.resolved()).config.policy):
        for schedule in (policy.lr, policy.entropy):
            assert {count: schedule.at(count) for count in values} == pytest.approx(values)


def test_an_override_of_another_form_replaces_a_schedule_and_never_merges_into_it():
    points, line = {"points": [[0, 9], [50, 7]]}, {"start": 4, "end": 2}
    for before, after, value in [(points, line, 3), (line, points, 7), (line, {"end": 0}, 2)]:
        saved = load({"policy.lr": before}).resolved()
        assert load_config(saved, {"policy": {"lr": after}}).config.policy.lr.at(50) == value
    assert load({"env.kwargs": points, "env": {"kwargs": line}}).env.kwargs == points | line


def test_a_constant_entropy_weight_is_a_number_for_users_losses():
    assert type(load({"policy.entropy": "1e-2"}).policy.entropy) is float


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"policy.lr": {"points": [[5, 1], [2, 1]]}}, "policy.lr should have its `points` in rising order"),
        ({"policy.lr": {"points": [[5, 1]], "start": 2}}, "either `points`, or `start` and `end`"),
        ({"replay.beta": lambda count: 2}, "gave 2 .* between 0 and 1"),
        ({"policy.lr": {"schedule": "piecewise"}}, "policy.lr needs `points`"),
        ({"policy.lr": {"start": 1, "end": 0, "warmup": 100}}, "shorter than its 100 steps"),
        ({"policy.lr": lambda count: -1}, "gave -1 for 0 env_steps"),
        ({"policy.lr": lambda: 1}, "is called with the env_steps so far"),
        ({"replay.beta": {"points": [[0, 2]]}}, "between 0 and 1"),
    ],
)
def test_a_schedule_that_makes_no_sense_is_refused(settings, said):
    with pytest.raises(repertory.ConfigError, match=said):
        repertory.train(CONFIG, settings | {"stop.env_steps": 100})


def test_a_scripts_own_schedule_is_among_the_metrics_and_is_not_needed_to_act():
    def rate(env_steps):
        return env_steps * 1e-6

    with repertory.Run(CONFIG, {"policy.lr": rate, "policy.clip": {"points": [[0, 0], [32, 0.5]]}}) as run:
        metrics = run.train(env_steps=16)
    assert [metrics[f"schedule/{name}"] for name in ("lr", "clip", "entropy")] == pytest.approx(
        [16e-6, 0.25, 0.01]
    )
    assert repertory.load_policy(run.save("copy")).act([0, 0, 0]) in (0, 1)


@pytest.mark.parametrize("algorithm", ["dqn", "sac", "ppo", "appo", "impala", "a3c"])
def test_presets_differ_and_are_saved_as_the_keys_that_they_stand_for(algorithm):
    saved = [load({"preset": preset}, algorithm).resolved() for preset in ("speed", "balanced", "quality")]
    assert len({str(config | {"preset": None}) for config in saved}) == 3
    for config in saved:
        assert load_config(config, {"preset": "speed"}).config.resolved() == config | {"preset": "speed"}


def test_a_configs_own_keys_win_over_its_preset():
    assert (
        load({"preset": "speed"}).policy.epochs
        < 7
        == load({"preset": "speed", "policy.epochs": 7}).policy.epochs
    )
    assert load({"preset": "quality", "replay.sampler": "fifo"}, "dqn").replay.samples_per_insert is None
