"""`learner.hosts`: shards in network namespaces, with real processes, signals and partitions."""

import signal
from pathlib import Path

import numpy as np
import pytest

import repertory
from repertory.core.checkpoints import file_format
from repertory.core.errors import ConfigError
from tests.support import audit
from tests.support.launch import command

TWO_POLICIES = """
env: {factory: 'tests.support.envs:Shifts'}
policy: {algorithm: dqn}
policies:
  fast: {agents: 'fast_*', algorithm: 'tests.support.audit:AuditedPPO', log: fast, rollout_steps: 96, batch_size: 48, epochs: 2}
  slow: {agents: slow, algorithm: 'tests.support.audit:AuditedDQN', log: slow, batch_size: 8, n_step: 1, replay: {warmup: 40, samples_per_insert: 2}}
collector: {count: 1, envs: 2, fragment: 8}
evaluator: {episodes: 0}
stop: {env_steps: 1000}
"""
# With batch normalisation in its network, on a queue so that a step that is trained on twice shows.
MODEL = """
from torch import nn

class Encoder(nn.Sequential):
    def __init__(self, observation_space):
        super().__init__(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh())

    def forward(self, observation):
        return super().forward(observation.float())
"""
QUEUE = {
    "policy": {"algorithm": "tests.support.audit:AuditedDQN", "log": "log", "batch_size": 64, "model": {"encoder": "mine:Encoder"}},
    "replay": {"sampler": "fifo", "capacity": 400},
    "collector.count": 1,
    "evaluator.episodes": 0,
}  # fmt: skip


@pytest.fixture
def shards(launch, closing, network):
    """Starts a head, and a shard for each name."""

    def start(settings, *names, config=None):
        head = network.add("head")
        settings = {"learner.hosts": 1 + len(names), "cluster.listen": "tcp://0.0.0.0:7000"} | settings
        run = launch(settings, config, prefix=head)
        run.address = lambda listening=run.address: listening() and f"tcp://{network.address('head')}:7000"
        hosts = [run.attach("--learner", "--collectors", 1, prefix=network.add(name)) for name in names]
        return run, *map(closing, hosts)

    return start


def test_two_shards_train_two_policies_on_exact_steps_at_the_ratio_of_one_table(shards, network):
    Path("two.yaml").write_text(TWO_POLICIES)
    run, host = shards({"env.kwargs": {}}, "far", config=Path("two.yaml").absolute())
    run.until_said("training on 2 of 2 hosts: the head, far")
    summary = run.wait()
    host.wait()
    rounds, replayed = audit.read("fast"), audit.read("slow")
    assert summary["env_steps"] == 1000 and len(list(Path().glob("fast.*"))) == 2
    assert len(rounds) % 96 == 0 and np.abs(rounds["drift"]).max() < 1e-5
    assert audit.check_states("fast") == len(rounds) // 96 > 5 and audit.check_states("slow") > 5
    policies = file_format.read(run.run_dir / "checkpoints/latest").policies
    assert policies["fast"].updates == 4 * len(rounds) // 96 and 8 * policies["slow"].updates == len(replayed)
    stored = max(row.get("replay/slow/size", 0) for row in run.metrics())
    assert 2 * (stored - 40) - 8 <= len(replayed) <= 2 * (summary["env_steps"] - 40)
    assert "lost each other" not in run.output and "came to differ" not in run.output


def test_a_shard_may_die_hang_or_be_cut_off_and_the_checkpoint_resumes_on_one_host(shards, launch, network):
    Path("mine.py").write_text(MODEL)
    run, host = shards(QUEUE | {"cluster.timeout": 4}, "far")
    together, alone = "training on 2 of 2 hosts", "training on 1 of 2 hosts"

    def until_back(times):
        run.until_said(together, times)
        run.until_more(by=5)

    until_back(1)
    run.until(lambda: run.status()["hosts"])  # The gateway's list can be a beat behind the counters.
    assert "far: a learner and 1 collector(s)" in command("status", run.run_dir).stdout
    for each, name in (
        (run, "head"),
        (host, "far"),
    ):  # Besides the gateway's, each has one port, on its own address.
        assert [address.host for address in each.listening() if address.port != 7000] == [
            network.address(name)
        ]

    network.cut("far")
    run.until_said(alone)
    run.until_more(by=5)
    network.mend("far")
    until_back(2)
    (learner := host.named("learner")).suspend()
    run.until_said(alone, 2)
    learner.kill()
    until_back(3)
    run.signal_actor("learner", signal.SIGKILL)
    until_back(4)

    assert command("stop", run.run_dir).returncode == 0
    summary = run.wait()
    host.wait()
    audit.check(audit.read("log"), 3, faults=True, once=True)
    assert audit.check_states("log") > 3 and summary["restarts"] == 1 and "came to differ" not in run.output
    settings = {"learner.hosts": 1, "cluster.listen": None, "stop.updates": summary["updates"] + 5}
    assert launch(settings, resume=run.run_dir).wait()["updates"] == summary["updates"] + 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learner.min_hosts": 3}, "exceeds learner.hosts"),
        ({"learner.interface": "nowhere0"}, "no interface here has that name or address: lo"),
        ({"policy.algorithm": "a3c"}, "learner.hosts must be 1 with a3c"),
        ({"replay.capacity": 300, "replay.warmup": 9}, "less than one fragment on each of 2 hosts"),
    ],
)
def test_shards_that_could_not_work_are_refused(settings, message):
    config = {"env": {"id": "CartPole-v1"}, "policy": {"algorithm": "dqn"}, "learner": {"hosts": 2}}
    with pytest.raises(ConfigError, match=message):
        repertory.train(config | {"cluster": {"listen": "127.0.0.1:0"}}, settings)
