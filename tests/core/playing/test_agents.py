"""Whole runs of several agents: kinds of policy, centralised critics, players, leagues and matches."""

import json
import subprocess
import sys

import numpy as np
import pytest

import repertory
from repertory.core.checkpoints import file_format
from repertory.core.envs.shipped import kuhn
from tests.support.launch import ROOT, command

SMALL = {"model": {"hidden": [16]}, "lr": 0.005}
KINDS = {
    "dqn": {"algorithm": "dqn", "replay": {"warmup": 100}},
    "ppo": {"algorithm": "ppo", "rollout_steps": 256, "batch_size": 64, "epochs": 4},
    "appo": {"algorithm": "appo", "rollout_steps": 256, "batch_size": 64},
    "sac": {
        "algorithm": "sac",
        "batch_size": 32,
        "temperature": 0.1,
        "replay": {"warmup": 100, "samples_per_insert": 16},
    },
}


def train(env, settings, mode="serial", **kwargs):
    config = {
        "env": {"factory": f"tests.support.games:{env}", "kwargs": kwargs},
        "policy": KINDS["ppo"] | SMALL,
        "evaluator": {"episodes": 30, "every_steps": 500},
        "stop": {"env_steps": 100_000},
        "supervision": {"max_restarts": 0},
        "cluster": {"mode": mode},
    }
    return repertory.train(config, settings, quiet=True)


def metrics(result):
    rows = map(json.loads, (result.run_dir / "metrics.jsonl").read_text().splitlines())
    return {name: value for row in rows for name, value in row.items()}


@pytest.mark.parametrize(
    ("red", "blue", "inference"), [("dqn", "ppo", "learner"), ("appo", "sac", "collector")]
)
def test_groups_learn_with_algorithms_of_their_own(mode, red, blue, inference):
    settings = {
        "policy_map": "tests.support.games:by_colour",
        "policies": {"red": KINDS[red], "blue": KINDS[blue]},
    }
    result = train("Signals", settings | {"stop.mean_return": 0.97, "collector.inference": inference}, mode, continuous=blue == "sac")  # fmt: skip
    assert result.status == "solved"
    assert {
        "learner/red/loss",
        "learner/blue/loss",
        "collector/return/red",
        "evaluator/return/blue",
    } <= metrics(result).keys()
    assert [repertory.load_policy(result.run_dir, name="red").act(cue) for cue in (0, 1)] == [0, 1]


def test_independent_scripted_and_frozen_policies(mode):
    independent = {"red": {"agents": "red_*", "independent": True}, "blue": {"agents": "blue", "script": "tests.support.games:echo"}}  # fmt: skip
    first = train("Signals", {"policies": independent, "stop.mean_return": 1}, mode)
    saved = file_format.read(first.run_dir / "checkpoints/best").policies
    assert first.status == "solved" and list(saved) == ["red.red_0", "red.red_1"]
    assert json.loads(command("evaluate", first.run_dir, "--json").stdout)["mean_return"] == 1

    frozen = {"red": independent["red"] | {"frozen": True, "load": first.run_dir}, "blue": {"agents": "blue"}}
    second = train(
        "Signals", {"policies": frozen, "evaluator.metric": "return/blue", "stop.mean_return": 1}, mode
    )
    after = file_format.read(second.run_dir / "checkpoints/latest").policies
    np.testing.assert_equal(after["red.red_1"].weights, saved["red.red_1"].weights)
    assert second.status == "solved" and second.agent_steps == second.env_steps
    with pytest.raises(repertory.ConfigError, match="trained with model.activation None"):
        train("Signals", {"policies": frozen, "policy.model.activation": "relu"})


@pytest.mark.parametrize(
    ("critic", "native", "error"), [("own", True, 0.25), ("state", True, 0), ("team", False, 0)]
)
def test_only_a_centralised_critic_learns_what_an_agent_cannot_see(critic, native, error):
    settings = {
        "policy.critic": critic,
        "policy.normalize_rewards": False,
        "learner.native": native,
        "stop.env_steps": 1024,
        "evaluator.episodes": 0,
    }
    first = train("Secret", settings)
    result = repertory.train(first.run_dir, {"stop.env_steps": 1536}, resume=True, quiet=True)
    assert metrics(result)["learner/value_loss"] == pytest.approx(error, abs=0.03)
    assert repertory.load_policy(result.run_dir).act(0) in (0, 1)  # from its own observation alone


def test_a_step_whose_outcome_comes_rounds_later_is_still_trained_on():
    settings = {"collector": {"count": 1, "envs": 16}, "stop.mean_return": 0.5, "evaluator.episodes": 1}
    result = train(
        "Relay",
        settings | {"policy.normalize_advantage": False, "stop.env_steps": 8000, "stop.mean_return": None},
        length=40,
    )
    policy = repertory.load_policy(result.run_dir / "checkpoints/latest")
    assert (
        metrics(result)["replay/stale"] < 16 * 31
        and np.mean([policy.act(0, deterministic=False) for _ in range(200)]) > 0.7
    )


def test_a_scripted_side_is_never_scored_as_ours():
    policies = {"me": {"agents": "left"}, "bot": {"agents": "right", "script": "random"}}
    result = train("Duel", {"policies": policies, "evaluator.opponents": "random", "stop.mean_return": 0.95})
    assert result.status == "solved"


def test_the_hierarchy_learns_its_task():
    result = repertory.train("hierarchy.yaml", {"cluster.mode": "serial"}, quiet=True)
    assert result.status == "solved" and result.best_return >= 0.97


@pytest.mark.parametrize("where", ["serial", "attached"])
def test_a_snapshot_stays_as_it_was_and_plays_a_whole_episode(launch, closing, tmp_path, where):
    """The learning side moves at random, and a snapshot greedily: always the same move, which is its own."""
    (config := tmp_path / "duel.yaml").write_text(
        "env: {factory: 'tests.support.games:Duel'}\npolicy: {algorithm: dqn, epsilon: 1, lr: 0.1, model: {hidden: []}}"
    )
    league = {"opponents": "uniform", "every_steps": 200, "pool": 3, "games": 2, "sample": False}
    settings = {"league": league, "env.kwargs.log": tmp_path / "log", "env.evaluation_kwargs.log": None}
    settings |= {"replay.warmup": 50, "collector": {"envs": 2, "fragment": 4}, "stop.env_steps": 4000}
    remote = {"cluster.listen": "127.0.0.1:0", "collector.count": 0, "collector.inference": "learner"}
    run = launch(settings | ({"cluster.mode": "serial"} if where == "serial" else remote), config)
    if where == "attached":
        closing(run.attach("--collectors", 2))
    summary = run.wait()
    assert 0 <= summary["env_steps"] - summary["agent_steps"] <= 4  # only the learning side's are kept
    files = sorted(run.run_dir.glob("checkpoints/league/*"))
    greedy = {repertory.load_policy(path).act(0) for path in files}
    sides = np.loadtxt(tmp_path / "log", int).reshape(-1, 2, 6)
    steady = (sides == sides[:, :, :1]).all(2)
    assert (steady.sum(1) == 1).all() and 0.3 < steady[:, 0].mean() < 0.7
    assert len(files) > 3 and set(sides[steady][:, 0]) <= greedy and len(set(sides[steady][:, 0])) > 1
    kept = file_format.read(run.run_dir / "checkpoints/latest").league
    for member in kept.members:
        np.testing.assert_equal(member.weights["default"], file_format.read(files[member.number]).policies["default"].weights)  # fmt: skip
    moves = [repertory.load_policy(files[member.number]).act(0) for member in kept.members]
    assert kept.payoff == np.sign(np.subtract.outer(moves, moves)).tolist()
    assert "Elo" in command("status", run.run_dir).stdout


def test_psro_leaves_a_mixture_that_loads_and_resumes():
    settings = {
        "cluster.mode": "serial",
        "league": {"every_steps": 15_000, "games": 400},
        "stop.mean_return": -0.15,
    }
    first = repertory.train("psro-kuhn.yaml", settings | {"stop.env_steps": 40_000}, quiet=True)
    before = file_format.read(first.run_dir / "checkpoints/latest").league
    result = repertory.train(first.run_dir, {"stop.env_steps": 2e6}, resume=True, quiet=True)
    league = file_format.read(result.run_dir / "checkpoints/best").league
    assert result.status == "solved" and league.payoff[1][:2] == before.payoff[1][:2]
    members = [(m.share, repertory.load_policy(result.run_dir / f"checkpoints/league/{m.number:04d}")) for m in league.members]  # fmt: skip
    exact = kuhn.exploitability([(share, lambda _, seen, own=own: own.act(seen)) for share, own in members])
    assert exact == pytest.approx(-result.best_return) and exact <= 0.15
    mixture, bets = repertory.load_policy(result.run_dir), []
    for _ in range(400):
        mixture.reset()
        bets.append([mixture.act(seen) for seen in range(12)])
    expected = sum(share * np.array([own.act(seen) for seen in range(12)]) for share, own in members)
    np.testing.assert_allclose(np.mean(bets, 0), expected, atol=0.15)


def test_a_league_that_is_ended_and_founded_again_keeps_its_snapshots_and_its_best():
    league = {"opponents": "latest", "every_steps": 300, "games": 2}
    run = train("Duel", {"league": league, "stop.env_steps": 1024}).run_dir
    folder, best = run / "checkpoints", (run / "checkpoints/best").read_bytes()
    snapshots = {path.name: path.read_bytes() for path in (folder / "league").iterdir()}
    alone = repertory.train(run, {"league.opponents": None, "stop.env_steps": 2048}, resume=True, quiet=True)
    assert alone.best_return == 0 and [path.read_bytes() for path in folder.glob("best-until-*")] == [best]
    repertory.train(run, {"league": league, "stop.env_steps": 2304}, resume=True, quiet=True)
    kept = folder / "league-until-2048"
    assert len(snapshots) > 1 and {path.name: path.read_bytes() for path in kept.iterdir()} == snapshots
    assert command("evaluate", run, "--against", kept / "0001").returncode == 0


def test_matches_alternate_sides_against_a_checkpoint_chance_or_a_person():
    settings = {"league": {"opponents": "latest", "every_steps": 3000}, "evaluator.metric": "win_rate"}
    run = train("Duel", settings | {"stop.mean_return": 1, "evaluator.every_steps": 5000}).run_dir

    def match(*arguments):
        return json.loads(command("evaluate", *arguments, "--json").stdout)

    assert match(run, "--against", "random", "--episodes", 20)["wins"] >= 18
    assert match(run, "--against", run)["draws"] == 10
    first = run / "checkpoints/league/0000"
    margin = np.sign(repertory.load_policy(first).act(0) - repertory.load_policy(run).act(0))
    assert match(first, "--against", run, "--episodes", 3)["returns"] == [margin] * 3
    words = [sys.executable, "-m", "actors.evaluate", run, "--against", "human", "--episodes", "2"]
    typed = "fifty\n50\n" + "0\n" * 12
    played = subprocess.run(
        words, input=typed, capture_output=True, text=True, env={"PYTHONPATH": ROOT}, check=True
    )
    assert "2 wins, 0 draws, 0 losses" in played.stdout and played.stderr.count("not an action") == 2
    assert played.stderr.count("right, your move") == 8 and played.stderr.count("left, your move") == 6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"league.opponents": "uniform"},
            "needs a game of two sides; divide red_0, red_1, blue with env.sides",
        ),
        (
            {"env.sides": ["red*", "blue"], "evaluator.opponents": "nowhere"},
            "evaluator.opponents: there is no checkpoint",
        ),
        ({"policies.all.frozen": True}, "nothing to train"),
    ],
)
def test_a_game_that_cannot_be_judged_is_refused(settings, message):
    with pytest.raises(repertory.ConfigError, match=message):
        train("Signals", {"policies.all": {"agents": "*", "independent": True}} | settings)
