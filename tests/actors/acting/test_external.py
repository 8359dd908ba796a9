"""Runs whose episodes are driven by clients: what they store is exact, whoever fails."""

import contextlib
import itertools
import json
import shutil
import signal
import subprocess
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import repertory
from repertory.actors.acting.external.scores import ClientScores
from repertory.actors.commands.launch import main as launch_main
from repertory.client import Client, RequestError, RunEnded
from repertory.core.config.load import load_config
from repertory.core.data.spaces import Space
from repertory.core.envs.external import declared_info
from tests.support import audit
from tests.support.clients import Raw, play, playing, url_of
from tests.support.envs import EPISODE, SPACES, TIME, Trace
from tests.support.launch import ROOT

TRACE = {
    "observation_space": {"type": "Box", "shape": [5], "low": 0, "dtype": "float64"},
    "action_space": {"type": "Discrete", "n": 2},
}
DQN = {"algorithm": "tests.support.audit:AuditedDQN", "n_step": 3, "batch_size": 16, "log": "log"}
PPO = {
    "algorithm": "tests.support.audit:AuditedPPO",
    "rollout_steps": 64,
    "batch_size": 64,
    "epochs": 1,
    "log": "log",
}
EACH_STEP_ONCE = {"sampler": "fifo", "capacity": 256}


@pytest.fixture
def external(launch):
    def start(spaces, policy, **sections):
        config = {
            "env": {"external": {"listen": "127.0.0.1:0"} | spaces},
            "policy": policy,
            "evaluator": {"episodes": 0},
        }
        Path("external.json").write_text(json.dumps(config | sections))
        run = launch(config="external.json")
        return run, url_of(run)

    return start


class Stuttering(Client):
    """It loses every third answer, and so sends that request again."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._count = itertools.count()

    def _exchange(self, call, body):
        answer = super()._exchange(call, body)
        if next(self._count) % 3 == 0:
            raise ConnectionResetError
        return answer


def test_steps_are_exact_through_repeats_abandoned_episodes_a_crash_and_a_resume(external, launch):
    settings = TRACE | {"episode_timeout": 0.5}
    run, url = external(settings, DQN, replay=EACH_STEP_ONCE, collector={"envs": 6, "fragment": 4})
    rng, abandoned = np.random.default_rng(0), {}

    def in_parts(client):
        """It splits its rewards, often chooses for itself, and sometimes just walks away."""
        env = Trace()
        (observation, _), episode, reward = env.reset(), client.start(), 0
        while True:
            own = int(rng.integers(2)) if rng.random() < 0.3 else None
            action = episode.act(observation, reward, action=own)
            assert own in (None, action)
            if rng.random() < 0.01:
                abandoned[observation[EPISODE]] = observation[TIME]
                return
            observation, reward, terminated, truncated, _ = env.step(action)
            if rng.random() < 0.2:
                name = episode._name
                episode.reward(0.25)
                reward -= 0.25 * (episode._name == name)
            if truncated:
                episode.end(observation, reward, truncated=not terminated)
                return

    with playing(url, in_parts, in_parts, lambda client: play(client, Trace()), client=Stuttering):
        run.until_more("env_steps", 600)
        run.until_restarted(run.signal_actor("collector-0", signal.SIGKILL))
        run.until_more("env_steps", 300)
        run.process.terminate()
        assert run.wait(143)["restarts"] == 1
        before = len(audit.read("log"))
        run = launch({"env.external.listen": url.removeprefix("http://")}, resume=run.run_dir)
        run.until(lambda: len(audit.read("log")) > before + 300 and len(abandoned) > 6)
    run.until(lambda: Raw(url).get("/health")["episodes"] == 0)

    rows = audit.read("log")
    audit.check(rows, n_step=3, faults=True, once=True)
    for name, time in abandoned.items():  # The action that was never answered for is not stored.
        assert (rows["next"][rows["next"][:, EPISODE] == name, TIME] <= time).all()


def test_no_step_is_lost_and_none_of_a_scoring_episode_is_stored(external):
    run, url = external(TRACE, DQN | {"n_step": 1, "batch_size": 1}, replay=EACH_STEP_ONCE)
    client = Client(url)
    steps = sum(play(client, Trace(), score=number % 3 == 0) * (number % 3 != 0) for number in range(30))
    with client.start() as episode:  # Its last action has no outcome, so it has one step.
        env = Trace(lengths=[9])
        observation, reward, *_ = env.step(episode.act(env.reset()[0]))
        episode.act(observation, reward)
    run.until(lambda: len(audit.read("log")) == run.status()["env_steps"] == steps + 1)
    audit.check(audit.read("log"), once=True)
    for wrong in (-1, 1e12):
        with (
            pytest.raises(RequestError, match=r"observation\[3\]: .* outside its space's 0 to 1e"),
            client.start() as episode,
        ):
            episode.act([0, 0, 0, wrong, 0])
    assert Raw(url).get("/health")["episodes"] == 0
    with pytest.raises(RequestError, match="episode: it is missing"):
        client.act(np.zeros(5))
    with pytest.raises(RequestError, match="action: an episode that is marked for scoring"):
        client.start(score=True).act(np.zeros(5), action=1)


def test_when_the_learner_is_behind_clients_wait_only_as_long_as_they_say(external):
    run, url = external(TRACE | {"max_wait": 3600}, PPO, collector={"envs": 4})
    client, env = Client(url), Trace(lengths=[40])
    with (
        pytest.raises(RequestError, match="action: .*AuditedPPO learns only from its own actions"),
        client.start() as episode,
    ):
        episode.act(np.zeros(5), action=1)
    while not run.status()["updates"]:
        play(client, env)
    learner = run.signal_actor("learner", signal.SIGSTOP)
    assert sum(play(client, env, max_wait=0) for _ in range(10)) == 400  # more than a round and a log hold
    with pytest.raises(ConnectionError, match="Timeout"):
        Client(url, patience=0).start().act(np.zeros(5))
    run.until(
        lambda: (
            any(row.get("collector/unlogged") for row in run.metrics()) or not play(client, env, max_wait=0)
        )
    )

    run.signal_actor(learner["name"], signal.SIGCONT)
    with playing(url, lambda own: play(own, Trace(lengths=[40]), max_wait=0), lambda own: play(own, Trace())):
        run.until_more("updates", 8)
    audit.check(audit.read("log"), once=True)


def test_a_memory_lasts_across_steps_that_are_not_logged_and_ends_with_its_episode(external):
    box = {"type": "Box", "shape": [2], "low": -3, "high": 5}
    policy = {"algorithm": "td3", "action_noise": 0, "random_steps": 0, "batch_size": 16}
    policy["model"] = {"hidden": [8], "recurrent": "gru", "memory": 4}
    run, url = external(
        {"observation_space": box, "action_space": box},
        policy,
        collector={"envs": 1, "fragment": 32},
        replay={"warmup": 10_000},
    )
    client, observations = Client(url), np.random.default_rng(0).uniform(-2, 2, (150, 2)).astype(np.float32)
    with client.start() as episode:
        episode.act([1, 1])
    run.signal_actor("replay", signal.SIGSTOP)
    with client.start(max_wait=0) as episode:
        actions = [episode.act(each) for each in observations]
    run.until(lambda: (run.run_dir / "checkpoints/latest").exists())
    untrained = repertory.load_policy(run.run_dir)
    np.testing.assert_allclose(actions, [untrained.act(each) for each in observations], atol=1e-5)


CUE = {"type": "Discrete", "n": 3}
SMALL = {"model": {"hidden": [16]}, "lr": 0.01, "batch_size": 32}
REPLAY = {"replay": {"warmup": 100, "samples_per_insert": 32}}
POLICIES = {
    "dqn": SMALL | REPLAY | {"epsilon": 0.5},
    "ppo": SMALL | {"rollout_steps": 128, "epochs": 4},
    "impala": SMALL | {"entropy": 0},
    "sac": SMALL | REPLAY | {"random_steps": 10**9},
    "qmix": SMALL | REPLAY | {"epsilon": 0.5},
    "recurrent": SMALL | REPLAY | {"algorithm": "dqn", "epsilon": 0.5, "model": {"recurrent": "gru", "memory": 8, "hidden": []}, "unroll_len": 2, "burn_in": 0},
}  # fmt: skip


def test_several_policies_learn_with_masks_memory_a_state_and_logged_actions(external):
    """Each agent is paid for naming its cue. One must remember it, and one learns only from its client's actions."""
    agents = {name: {} for name in (*POLICIES, "qmix_2", "script")}
    agents["sac"] = {"action_space": {"type": "Box", "shape": [1], "low": -1, "high": 3}, "mask": False}
    policies = {name: {"algorithm": name, "agents": f"{name}*"} | own for name, own in POLICIES.items()}
    run, url = external(
        {"observation_space": CUE, "action_space": CUE, "mask": True, "agents": agents, "state_size": 2},
        {"algorithm": "dqn"},
        policies=policies | {"script": {"agents": "script", "script": "tests.support.games:echo"}},
        evaluator={"episodes": 16, "every_steps": 256, "confirm_episodes": 16, "metric": "info/right"},
        stop={"mean_return": 1, "env_steps": 100_000},
        collector={"envs": 16},
    )
    rng, raw = np.random.default_rng(0), Raw(url)

    def batch(kind, names, sequence, bodies):
        calls = [
            {"call": kind, "body": {"episode": name} | ({"sequence": sequence} if sequence else {}) | body}
            for name, body in zip(names, bodies, strict=True)
        ]
        answers = raw.post("batch", calls=calls)["answers"]
        assert all(each.get("status", 410) == 410 for each in answers), answers
        return None if any("error" in each for each in answers) else answers

    for number in itertools.count():
        names = [f"{number}-{lane}" for lane in range(16)]
        cues = [{agent: int(rng.integers(2)) for agent in agents} for _ in names]
        if not (started := batch("start", names, None, [{}] * 16)):
            break
        shown = [
            {"mask": dict.fromkeys(agents.keys() - {"sac"}, (1, 1, 0)), "state": [cue["qmix"], cue["qmix_2"]]}
            for cue in cues
        ]
        first = [
            each | {"observation": {"recurrent": cue["recurrent"]}}
            for each, cue in zip(shown, cues, strict=True)
        ]
        second = [
            each
            | {
                "observation": cue | {"recurrent": 2},
                "action": {} if start["scoring"] else {"sac": [rng.uniform(-1, 3)]},
            }
            for each, cue, start in zip(shown, cues, started, strict=True)
        ]
        if not (batch("act", names, 1, first) and (acted := batch("act", names, 2, second))):
            break
        ends = []
        for cue, answer in zip(cues, acted, strict=True):
            assert (
                all(action != 2 for action in answer["action"].values())
                and answer["action"]["script"] == cue["script"]
            )
            misses = {agent: abs(float(np.sum(answer["action"][agent])) - cue[agent]) for agent in agents}
            right = float(max(misses.values()) < 0.5)
            ends.append(
                {
                    "reward": {agent: 1 - miss for agent, miss in misses.items()},
                    "info": {"dqn": {"right": right}},
                }
            )
        if not batch("end", names, 3, ends):
            break
    assert run.wait()["status"] == "solved"
    assert repertory.load_policy(run.run_dir, name="ppo").act(1, mask=[1, 1, 0]) == 1


def test_a_run_whose_clients_have_gone_ends_without_its_last_score(external):
    run, url = external(
        TRACE | {"episode_timeout": 0.5},
        {"algorithm": "a3c"},
        evaluator={"episodes": 1},
        stop={"env_steps": 256},
    )
    client = Client(url)
    with contextlib.suppress(RunEnded):
        while Raw(url).get("/health").get("env_steps", 256) < 256:
            play(client, Trace(lengths=[32]), score=False)
    summary = run.wait()
    assert (summary["status"], summary["best_return"]) == ("finished", None) and summary["updates"]


@pytest.mark.skipif(not shutil.which("node"), reason="it needs Node")
def test_the_javascript_client_outlasts_a_crash_and_ends_with_the_run(launch):
    settings = {"env.external.listen": "127.0.0.1:0", "stop.env_steps": 1024, "policy.rollout_steps": 512}
    run = launch(settings | {"evaluator.episodes": 1}, "external.yaml")
    with subprocess.Popen(
        ["node", ROOT / "examples/serving/cartpole.mjs", url_of(run)], stdout=subprocess.PIPE, text=True
    ) as node:
        try:
            node.stdout.readline()
            run.signal_actor("collector-0", signal.SIGKILL)
            assert node.communicate(timeout=60)[0].endswith("the run has ended\n") and node.returncode == 0
        finally:
            node.kill()
    summary = run.wait()
    assert (summary["status"], summary["restarts"]) == ("finished", 1) and summary["best_return"] >= 8


def test_a_score_is_of_the_first_episodes_to_start_and_is_confirmed():
    config = {
        "env": {"external": TRACE},
        "policy": {"algorithm": "dqn"},
        "evaluator": {"episodes": 2, "confirm_episodes": 3},
    }
    notices = []
    scores, results = ClientScores(load_config(config, {"stop.mean_return": 10}).config, notices.append), []
    assert not scores.enlist("early")
    scores.begin(5, results.append)
    assert [scores.enlist(name) for name in ("long", "lost", "late")] == [True, True, False]
    scores.withdraw("lost")
    assert scores.enlist("short")
    for name, value in {"early": 0, "late": 0, "short": 2, "long": 30}.items():
        scores.finish(name, {"return": value})
    assert not results
    for value in (3, 4, 5):
        assert scores.enlist(value)
        scores.finish(value, {"return": value})
    assert [(each.score, each.solved, each.best, each.bar) for each in results] == [(4, False, False, 5)]

    scores.begin(5, results.append)  # Episodes that never give a score must not crowd out all training.
    enlisted = [(scores.enlist(number), scores.finish(number, {"length": 1}))[0] for number in range(220)]
    assert sum(enlisted) == 20 + 10 and len(notices) == 1 and "the measures are length" in notices[0]


@pytest.mark.parametrize("name", sorted(SPACES.keys() - {"text", "alike", "masked"}))
def test_a_gymnasium_space_is_saved_and_read_back_as_it_was(name):
    spaces = {"observation_space": SPACES[name], "action_space": gymnasium.spaces.Discrete(2)}
    config = load_config({"env": {"external": spaces}, "policy": {"algorithm": "dqn"}}).config
    (declared,) = declared_info(
        load_config(json.loads(json.dumps(config.resolved()))).config.env.external
    ).agents.values()
    assert declared.observation == Space.of(SPACES[name], "it")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env.external.listen=0.0.0.0:0", "env.external.token_file must name a file"),
        ("env.external.listen=nowhere", "env.external.listen should have the form HOST:PORT"),
        ("env.external.action_space=null", "should have an `action_space`"),
        ("env.external.action_space.type=Text", "env.external.action_space should have a `type`"),
        ("env.external.action_space.n=0", "env.external.action_space is not a valid Discrete"),
        ("env.external.observation_space.size=3", "takes shape, low, high, dtype; not shape, size"),
        ("env.external.observation_space.low=[1,2]", "env.external.observation_space is not a valid Box"),
        ("env.external.agents={a: {msk: true}}", "did you mean env.external.agents.a.mask?"),
        ("env.kwargs.size=3", "clients run the environment"),
        ("collector.count=2", "one collector holds every episode"),
        ("cluster.mode=serial", "cluster.mode cannot go with env.external"),
        ("evaluator.metric=win_rate", "the measures are return, length"),
    ],
)
def test_what_cannot_go_with_clients_is_refused(override, message, capsys):
    assert launch_main(["external.yaml", "env.external.listen=127.0.0.1:0", override, "--check"]) == 2
    assert message in capsys.readouterr().err
