"""Collectors on other hosts: over loopback, and between network namespaces where those can be made."""

import os
import re
import signal
import socket
import stat
import time
from pathlib import Path

import numpy as np
import pytest

from repertory.actors.remote.key import Key
from tests.support import audit
from tests.support.launch import Command, command
from tests.support.network import free_address

HEAD = {"cluster.listen": "tcp://127.0.0.1:0", "collector.count": 0}
# Only for tests that wait for a silence, since a busy machine can make one that is this short.
IMPATIENT = HEAD | {"cluster.timeout": 4}
QUEUE = {"policy.algorithm": "tests.support.audit:AuditedDQN", "replay": {"sampler": "fifo", "capacity": 400}}
ROUNDS = {
    "policy": {
        "algorithm": "tests.support.audit:AuditedPPO",
        "rollout_steps": 64,
        "batch_size": 32,
        "epochs": 1,
    }
}


@pytest.fixture
def log(tmp_path):
    return str(tmp_path / "log")


def stop(run):
    assert command("stop", run.run_dir).returncode == 0
    return run.wait()


@pytest.mark.parametrize("algorithm", [QUEUE, ROUNDS], ids=["dqn", "ppo"])
@pytest.mark.parametrize("placement", [{"inference": "collector"}, {"inference": "learner", "overlap": True}])
def test_every_remote_step_arrives_once_and_exact(launch, closing, log, algorithm, placement):
    wide = {"policy.model.hidden": [160, 160]}  # Its weights travel in two pieces.
    run = launch(
        HEAD | algorithm | wide | {"policy.log": log, "collector": placement, "stop.env_steps": 1920}
    )
    host = closing(run.attach("--collectors", 2))
    assert run.wait()["env_steps"] == 1920
    host.wait()
    rows = audit.read(log)
    audit.check(rows, 3 if algorithm is QUEUE else 1, once=True)
    assert len(rows) > 1800 and np.abs(rows["drift"]).max() < 1e-5
    assert "the run has ended" in host.output and "Warning" not in run.output


@pytest.mark.parametrize("inference", ["collector", "learner"])
def test_stacks_of_frames_arrive_whole(launch, closing, inference):
    env = {"factory": "tests.support.envs:stacked_film", "kwargs": {}}
    Path("frames.yaml").write_text(
        f"env: {env}\npolicy: {{algorithm: 'tests.support.audit:FilmDQN', batch_size: 4}}"
    )
    settings = {"collector.inference": inference, "replay.samples_per_insert": 1, "stop.env_steps": 2000}
    run = launch(
        HEAD | settings | {"policy.model.conv": [], "evaluator.episodes": 0}, Path("frames.yaml").absolute()
    )
    closing(run.attach("--collectors", 1))
    assert run.wait()["updates"] == 250


def test_the_printed_command_works_and_only_the_head_listens(launch, closing, tmp_path):
    alone = launch(name="alone")
    alone.until_more()
    assert alone.listening() == [] and stat.S_IMODE(alone.sockets()[0].stat().st_mode) == 0o700
    run = launch(HEAD)
    run.address()
    words = re.search(r"python -m actors.attach (.*) --collectors 8", run.output)[1].split()
    host = closing(Command(run.run_dir, "attach", *words, "--collectors", 2))
    run.until(lambda: any(each["env_steps_per_second"] for each in run.status()["hosts"]))
    run.until(lambda: len([actor for actor in run.status()["actors"] if actor["role"] == "collector"]) == 2)
    assert len(run.listening()) == 1 and host.listening() == []
    assert stat.S_IMODE((run.run_dir / "cluster.key").stat().st_mode) == 0o600
    assert re.search(
        r"2 collector\(s\), [\d,]+ env steps/s, .* lag \d", command("status", run.run_dir).stdout
    )
    run.until(lambda: any("collector/return" in row for row in run.metrics()))
    host.process.send_signal(signal.SIGTERM)
    host.wait(143)
    run.until_said("it left")


def test_a_host_that_gives_up_tells_the_head_why(launch, closing):
    run = launch(HEAD | {"supervision.max_restarts": 0})
    host = closing(run.attach("--collectors", 1))
    run.until_more()
    host.named("collector-0").kill()
    host.wait(1)
    run.until_said("it left")
    assert re.search(r"on \S+: giving up, since collector-0 failed.*SIGKILL", run.output)


def test_any_process_on_either_side_may_die(launch, closing, log):
    run = launch(IMPATIENT | ROUNDS | {"policy.log": log})
    host = closing(run.attach("--collectors", 2))
    for victim in ("gateway", "replay", "learner"):
        run.until_more(by=20)
        run.until_restarted(run.signal_actor(victim, signal.SIGKILL))
    run.until_more(by=20)
    (relay := host.named("relay")).suspend()
    host.named("collector-1").kill()
    host.until_said("collector-1 failed")
    time.sleep(1.2)  # over a beat, so the relay dies holding the news
    relay.kill()
    run.until_said("relay failed")
    run.until_more(by=20)
    assert run.output.count("collector-1 failed") == run.output.count("relay failed") == 1
    host.process.kill()
    run.until(lambda: not run.status()["hosts"] and not host.processes())
    closing(run.attach("--collectors", 1))
    run.until_more(by=20)
    assert stop(run)["restarts"] == 3
    audit.check(audit.read(log), faults=True, once=True)


def test_a_host_returns_to_a_restarted_head_and_every_seed_differs(launch, closing, tmp_path):
    seeds = tmp_path / "seeds"
    Path("seeded.yaml").write_text(
        f"env: {{factory: 'tests.support.envs:Seeded', kwargs: {{log: {seeds}}}}}\npolicy: {{algorithm: dqn}}"
    )
    settings = {"collector": {"count": 1, "envs": 2}, "evaluator.episodes": 0, "checkpoint.every_steps": 200}
    run = launch(IMPATIENT | settings | {"cluster.listen": free_address()}, tmp_path / "seeded.yaml")
    hosts = [closing(run.attach("--collectors", 1)) for _ in range(2)]
    run.until(lambda: len(run.status()["hosts"]) == 2 and list(run.run_dir.glob("checkpoints/*1-step*")))
    run.process.kill()
    run.until(lambda: not run.processes(), alive=False)
    hosts[0].named("relay").kill()
    hosts[0].until_said("relay failed")
    resumed = launch({"cluster.timeout": 60}, resume=run.run_dir)
    resumed.until(lambda: len(resumed.status()["hosts"]) == 2)
    resumed.until_said("relay failed")  # news from while it was away
    stop(resumed)
    for host in hosts:
        host.wait()
    given = seeds.read_text().split()
    assert len(set(given)) == len(given) == 2 * 3 * 2


def test_with_wait_and_a_lasting_key_a_host_serves_one_run_after_another(launch, closing, tmp_path):
    address, key = free_address(), tmp_path / "lasting.key"
    Key.new().write(key)
    host = closing(Command(tmp_path, "attach", address, "--key", key, "--collectors", 1, "--wait"))
    for algorithm in ("dqn", "ppo"):
        settings = {"cluster.listen": address, "cluster.key": key, "policy.algorithm": algorithm}
        assert launch(HEAD | settings | {"stop.env_steps": 500}, name=algorithm).wait()["env_steps"] == 500
    host.until_said("the run has ended", 2)
    host.process.send_signal(signal.SIGINT)
    host.wait(130)


def test_a_host_that_will_not_do_is_told_why(launch, closing, tmp_path):
    source = (
        "import gymnasium\nfrom tests.support.envs import Spaced\ndef make(**k):\n    return Spaced(**k)\n"
    )
    for folder, text in (("head", source), ("edited", source + "# changed"), ("empty", None)):
        Path(folder).mkdir()
        if text:
            Path(folder, "mine.py").write_text(text)
    Path("head/run.yaml").write_text("env: {factory: 'mine:make'}\npolicy: {algorithm: dqn}")
    run = launch(HEAD | {"cluster.max_attached": 2}, tmp_path / "head/run.yaml")
    address, key = run.address(), run.run_dir / "cluster.key"
    Key.new().write(wrong := tmp_path / "wrong.key")
    cases = [
        ("head", [free_address(), "--key", key], 1, "no head answers at"),
        ("head", [address, "--key", wrong], 2, "does not accept the key"),
        ("head", [address, "--key", "mine.py"], 2, "is not a key"),
        ("head", ["localhost", "--key", key], 2, "tcp://HOST:PORT"),
        ("head", [address, "--key", key, "policy.lr=1"], 2, "policy.lr is the head's to set"),
        ("head", [address, "--key", key, "--collectors", 3], 1, "room for 2 more collectors"),
        ("head", [address, "--key", key, "env.kwargs.observation=bytes"], 2, "is Box(3 uint8), not Box(2x3"),
        ("head", [address, "--key", key, "--learner"], 2, "its learner.hosts is 1"),
        ("empty", [address, "--key", key], 2, "there is no module 'mine'"),
    ]
    hosts = [closing(Command(tmp_path / folder, "attach", *words)) for folder, words, _, _ in cases]
    for host, (_, _, status, message) in zip(hosts, cases, strict=True):
        host.wait(status)
        assert message in host.output and "Traceback" not in host.output
    edited = closing(Command(tmp_path / "edited", "attach", address, "--key", key, "--collectors", 1))
    run.until_said("Warning: the source of its environment differs")
    assert "warning: the source" in edited.output
    run.until_more()


def test_a_host_gives_up_on_a_head_that_stays_away(launch, closing):
    run = launch(IMPATIENT)
    host = closing(run.attach("--collectors", 1, "--patience", 0))
    run.until_more()
    run.process.kill()
    host.wait(1)
    assert "out of reach" in host.output


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["collector.count=0"], "cluster.listen must let others attach"),
        (["learner.hosts=2"], "cluster.listen must let the other hosts attach"),
        (["cluster.listen=7000"], "tcp://HOST:PORT"),
        (["cluster.listen=tcp://127.0.0.1:0", "cluster.mode=serial"], "needs cluster.mode processes"),
        (["cluster.listen=tcp://127.0.0.1:{port}"], "Address already in use"),
        (["cluster.listen=tcp://127.0.0.1:0", f"cluster.key={os.devnull}"], "is not a key"),
    ],
)
def test_a_head_that_could_not_work_is_refused(settings, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = command("launch", "ppo.yaml", *(each.format(port=taken.getsockname()[1]) for each in settings))
    assert done.returncode == 2 and message in done.stderr and not Path("runs").exists()


def test_a_host_that_is_cut_off_when_the_run_ends_hears_of_it_later(launch, closing, network):
    head, far = network.add("head"), network.add("far")
    run = launch(IMPATIENT | {"cluster.listen": f"{network.address('head')}:0"}, prefix=head)
    host = closing(run.attach("--collectors", 1, prefix=far))
    run.until_more()
    network.cut("far")
    host.until_said("detached")
    stop(run)
    network.mend("far")
    host.wait()
    assert "the run has ended" in host.output


class Hosts:
    """A head and two others, of which `far` can be cut off: in namespaces, or on loopback by pausing it."""

    def __init__(self, network, wake=signal.SIGCONT):
        self.network, self.wake = network, wake
        self.prefix = {name: network.add(name) if network else () for name in ("head", "near", "far")}
        self.listen = f"tcp://{network.address('head') if network else '127.0.0.1'}:0"

    def interrupt(self, run, far):
        relay = far.named("relay")
        self.network.cut("far") if self.network else relay.suspend()
        run.until_said("it was silent for 4 s")
        run.until_more("env_steps", 100)
        self.network.mend("far") if self.network else relay.send_signal(self.wake)
        run.until_said("of its env steps were lost on the way")


@pytest.fixture
def hosts(request):
    if request.param == "killed":  # the relay never reads what its collector sent during the pause
        return Hosts(None, signal.SIGKILL)
    return Hosts(request.getfixturevalue("network") if request.param == "namespaces" else None)


@pytest.mark.parametrize("hosts", ["loopback", "killed", "namespaces"], indirect=True)
def test_across_a_partition_every_step_is_stored_once_or_reported_lost(launch, closing, hosts, log, tmp_path):
    env = {"env.factory": "tests.support.envs:Counted", "env.kwargs.log": tmp_path / "taken"}
    settings = {"cluster.listen": hosts.listen, "collector.inference": "collector", "evaluator.episodes": 0}
    policy = {"policy": {"log": log, "n_step": 1, "batch_size": 1}, "stop.env_steps": 24_000}
    (gate := tmp_path / "gate").touch()
    run = launch(
        IMPATIENT | QUEUE | env | settings | policy | {"env.kwargs.gate": gate}, prefix=hosts.prefix["head"]
    )
    near, far = (
        closing(run.attach("--collectors", 1, prefix=hosts.prefix[name])) for name in ("near", "far")
    )
    run.until(lambda: [bool(host["env_steps"]) for host in run.status()["hosts"]] == [True, True])
    hosts.interrupt(run, far)
    gate.unlink()
    stored = run.wait()["env_steps"]
    near.wait()
    far.wait()
    said = re.findall(r"([\d,]+) of its env steps were lost", run.output)
    lost = sum(int(count.replace(",", "")) for count in said)  # 0 if it held no grant when it was cut off
    rows = audit.read(log)
    audit.check(rows, faults=True, once=True)
    assert len(rows) == stored == (tmp_path / "taken").stat().st_size - lost
