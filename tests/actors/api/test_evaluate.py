"""`evaluate`, `export` and `report` from Python, baselines, and videos."""

import json
import re
import statistics
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import actors
import repertory
from repertory.core.playing.confidence import paired_difference
from tests.support.launch import command
from tests.support.levels import CONFIG, Level, Lottery, ones, sync_levels

LOTTERY = CONFIG | {"env": {"factory": "tests.support.levels:Lottery"}, "stop": {"updates": 2}}


def by_hand(env, act, seeds):
    returns = []
    for seed in seeds:
        (observation, _), ended = env.reset(seed=seed), False
        returns.append(0)
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            returns[-1] += reward
            ended = terminated or truncated
    return returns


@pytest.mark.parametrize("env", [None, Lottery, Lottery(), lambda num_envs: sync_levels(num_envs, Lottery), lambda: sync_levels(3, Lottery)], ids=["saved", "class", "instance", "vector", "fixed"])  # fmt: skip
def test_every_kind_of_policy_plays_the_episodes_that_its_seeds_list(env):
    repertory.train(LOTTERY, quiet=True)
    policy = repertory.load_policy("run")
    result = repertory.evaluate("run", env, episodes=13, baselines=[policy, ones, "random"])
    assert (
        result["returns"] == by_hand(Lottery(), policy.act, result["seeds"])
        and len(set(result["seeds"])) == 13
    )
    again, rule, random = (result["baselines"][name] for name in ("run", "ones", "random"))
    assert again["difference_interval"] == [0, 0] and rule["returns"] == by_hand(
        Lottery(), ones, result["seeds"]
    )
    assert all(0 <= most - drawn <= 4 for most, drawn in zip(rule["returns"], random["returns"], strict=True))
    # The returns spread over hundreds, and the pairing takes that out.
    assert np.ptp(random["difference_interval"]) < 4 < np.ptp(random["interval"])


def test_a_function_is_scored_without_a_run_and_gets_one_episode_after_another():
    times = []

    def rule(observation):
        times.append(observation[1])
        return 0

    result = repertory.evaluate(rule, Lottery, seeds=np.array([7, 3, 7]))
    assert times == [0, 1, 2, 3] * 3 and json.dumps(result["seeds"]) == "[7, 3, 7]"
    assert result["returns"] == by_hand(Lottery(), rule, [7, 3, 7])
    vector = repertory.evaluate(ones, "CartPole-v1", seeds=[1, 2], overrides={"env.vector": True})
    assert vector["lengths"] == repertory.evaluate(ones, "CartPole-v1", seeds=[1, 2])["lengths"]
    for arguments, said in [({}, "needs an environment"), ({"env": Level, "seeds": []}, "at least 1")]:
        with pytest.raises(ValueError, match=said):
            repertory.evaluate(rule, **arguments)


def test_a_function_and_a_network_meet_the_same_variant_in_each_episode():
    repertory.train(
        CONFIG, {"env.variants": [{"level": n} for n in (1, 2, 3)], "stop.updates": 1}, quiet=True
    )
    result = repertory.evaluate("run", episodes=14, baselines={"rule": ones})
    assert result["returns"] == result["baselines"]["rule"]["returns"] == ([4, 8, 12] * 5)[:14]


def test_an_override_wins_over_the_stage_and_a_model_is_only_for_the_runs_that_had_one():
    stages = [{"kwargs": {"level": 1}, "until": {"env_steps": 999}}, {"kwargs": {"level": 2}}]
    repertory.train(CONFIG, {"env.curriculum": stages, "stop.updates": 1}, quiet=True)
    assert repertory.evaluate("run", overrides={"env.kwargs.level": 5})["mean_return"] == 20
    assert repertory.evaluate("run", overrides={"env.stage": 1})["mean_return"] == 8
    assert (
        repertory.evaluate(ones, model=torch.nn.Linear, baselines="run")["baselines"]["run"]["difference"]
        == 0
    )


def test_a_paired_interval_is_students_on_the_differences_and_counts_a_match_once():
    mean, (low, high) = paired_difference([11, 22, 33, 46], [10, 20, 30, 40], [0, 1, 2, 3])
    assert (mean, high - mean) == pytest.approx((3, 3.182 * statistics.stdev([1, 2, 3, 6]) / 2))
    assert low == pytest.approx(2 * mean - high)
    assert paired_difference([1, 3, 5, 3], [0] * 4, [0, 0, 1, 1])[1] == pytest.approx(
        [3 - 12.706, 3 + 12.706]
    )


def test_the_command_compares_as_the_function_does():
    repertory.train(LOTTERY, quiet=True)
    Path("rules.py").write_text("def zeros(observation): return 0")
    done = command("evaluate", "tests.support.levels:ones", "--baseline", "rules:zeros", "--baseline", "run", "--seeds", "4,5")  # fmt: skip
    assert "the policy gets 4 more (paired 95% interval 4 to 4: better)" in done.stdout, done.stderr
    printed = json.loads(command("evaluate", "run", "--json", "--baseline", "random").stdout)
    assert printed == repertory.evaluate("run", baselines="random")


def test_a_scripts_own_model_and_environment_are_evaluated_filmed_exported_and_reported():
    class Mine(torch.nn.Linear):
        def __init__(self, space, outputs):
            super().__init__(3, 3)

        def forward(self, observation):
            policy, value = super().forward(observation / 1000).split([2, 1], 1)
            return {"policy": policy, "value": value}

    env = Lottery(render_mode="rgb_array")
    settings = {"evaluator": {"baselines": ["random", ones], "video_steps": 64}, "stop": {"updates": None, "env_steps": 160}}  # fmt: skip
    repertory.train(LOTTERY, settings, env=env, model=Mine, quiet=True)
    state, path = torch.get_rng_state(), list(sys.path)
    result = repertory.evaluate("run", env, episodes=2, video="videos", model=Mine)
    description = actors.export("run", "policy.pt2", model=Mine)
    assert torch.equal(state, torch.get_rng_state()) and sys.path == path

    program = torch.export.load("policy.pt2").module()
    assert result["returns"] == by_hand(
        env, lambda seen: program(torch.tensor(seen[None]))[0].item(), result["seeds"]
    )
    assert description == json.loads(Path("policy.pt2.json").read_text())
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    videos = [*Path("videos").iterdir(), *Path("run/videos").iterdir()]
    assert len(videos) >= 4 and Path("run/videos/step-160.mp4") in videos
    assert {ffmpeg.count_frames_and_secs(str(video))[0] for video in videos} == {4}

    last = next(
        row
        for row in map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
        if "evaluator/score" in row
    )
    assert 0 < last["baseline/ones"] - last["baseline/random"] < 4
    assert repertory.report("run", "report.html") == 1
    assert re.findall(r'class="baseline".*?<text.*?>(\w+)<', Path("report.html").read_text()) == [
        "ones",
        "random",
    ]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"evaluator.video_steps": 9, "env.factory": "tests.support.envs:Constant"}, "evaluator.video_steps: a video needs"),
        ({"evaluator.baselines": "nowhere"}, "evaluator.baselines: there is no checkpoint"),
    ],
)  # fmt: skip
def test_a_video_or_a_baseline_that_cannot_be_had_is_refused_at_launch(settings, said):
    with pytest.raises(repertory.ConfigError, match=said):
        repertory.train(LOTTERY, settings)


def test_a_video_that_fails_costs_only_the_videos(capsys):
    class Flickering(Level):
        def render(self):
            assert self.time < 2, "no more film"
            return super().render()

    settings = {"evaluator.video_steps": 16}
    result = repertory.train(LOTTERY, settings, env=Flickering, quiet=True)
    assert (result.status, result.restarts) == ("finished", 0) and result.best_return is not None
    assert capsys.readouterr().err.count("no more videos are recorded") == 1
