"""Kills, freezes and cuts off the shards of a run at random, then checks all that its learners were given."""

import argparse
import collections
import random
import re
import signal
import statistics
import threading
import time

import psutil

from bench.chaos import POLICIES
from bench.shards.hosts import Hosts, running
from tests.support import audit

_TIMEOUT = 4
_STRIKES = {
    "kill a host": 3,
    "kill a shard's actor": 4,
    "kill the head's actor": 1,
    "freeze a shard's actor": 2,
    "cut a host off": 3,
    "separate two shards": 1,
}


def strike(hosts: Hosts, kind: str, rng: random.Random) -> None:
    name = rng.choice(hosts.names)
    shard, actor = hosts.shards[name], rng.choice(["learner", "learner", "replay", "relay", "collector-0"])
    if kind == "kill a host":
        shard.close()
        hosts.attach(name)
    elif kind == "kill a shard's actor":
        shard.named(actor).kill()
    elif kind == "kill the head's actor":
        hosts.run.until_restarted(
            hosts.run.signal_actor(rng.choice(["learner", "replay", "gateway"]), signal.SIGKILL)
        )
    elif kind == "freeze a shard's actor":
        (frozen := shard.named(actor)).suspend()
        psutil.wait_procs([frozen], 60)
    elif kind == "cut a host off":
        hosts.network.cut(name)
        time.sleep(rng.uniform(0, 3 * _TIMEOUT))
        hosts.network.mend(name)
    else:
        hosts.network.separate(*hosts.names)
        time.sleep(rng.uniform(0, 5 * _TIMEOUT))
        hosts.network.separate(*hosts.names, apart=False)


class Stalls(threading.Thread):
    """Watches for the longest time without an update."""

    def __init__(self, hosts: Hosts) -> None:
        super().__init__(daemon=True)
        self._status = hosts.run.status
        self.longest = 0.0

    def run(self) -> None:
        updates, since = 0, time.monotonic()
        while (status := self._status())["status"] == "running":
            self.longest = max(self.longest, time.monotonic() - since)
            if status["updates"] != updates:
                updates, since = status["updates"], time.monotonic()
            time.sleep(0.1)


def until_whole(hosts: Hosts) -> None:
    """Waits until all three hosts are training together again."""

    def whole() -> bool:
        before = audit.check_states(hosts.folder / "log", shards=3)
        time.sleep(1)
        news = re.findall(r"training on \d|lost each other", hosts.run.output)
        return news[-1:] == ["training on 3"] and audit.check_states(hosts.folder / "log", shards=3) > before

    hosts.run.until(whole, 120)


def storm(algorithm: str, events: int, seed: int) -> None:
    rng, stalls = random.Random(seed), collections.defaultdict(list)
    config = {
        "seed": seed,
        "env": {"factory": "tests.support.envs:Trace", "kwargs": {"pause": 0.0005}, "step_timeout": _TIMEOUT},
        "policy": POLICIES[algorithm] | {"log": "log"},
        "collector": {"count": 1, "envs": 2, "fragment": 8},
        "replay": {"sampler": "fifo", "capacity": 512},  # each step once, so that a repeat shows
        "evaluator": {"episodes": 0},
        "checkpoint": {"every_seconds": 1},
        "cluster": {"timeout": _TIMEOUT},
        "supervision": {"max_restarts": events},
    }
    with running(config, {}, 3) as hosts:
        run = hosts.run
        run.until_more()
        (watch := Stalls(hosts)).start()
        for kind in rng.choices(list(_STRIKES), list(_STRIKES.values()), k=events):
            time.sleep(rng.uniform(0, 0.5))
            watch.longest = 0
            strike(hosts, kind, rng)
            until_whole(hosts)
            stalls[kind].append(watch.longest)
        run.process.terminate()
        summary = run.wait(143)  # which also checks that no process or socket is left
        for shard in hosts.shards.values():
            shard.wait()
        rows, batches = audit.read(hosts.folder / "log"), audit.check_states(hosts.folder / "log")
        assert "came to differ" not in run.output
    audit.check(rows, POLICIES[algorithm].get("n_step", 1), faults=True, once=True)
    assert summary["restarts"] == len(stalls["kill the head's actor"]), (
        "an actor of the head failed by itself"
    )
    assert abs(rows["drift"]).max() < 1e-4, "a round was not collected by the weights that trained on it"
    print(f"{algorithm}: {len(rows):,} transitions exact; the shards' states alike at {batches:,} batches")
    for kind, seconds in stalls.items():
        if seconds:
            usual, most = statistics.median(seconds), max(seconds)
            print(f"  {kind}, {len(seconds)} times: no update for {usual:.1f} s, at most {most:.1f} s")


def main() -> None:
    options = argparse.ArgumentParser("python -m bench.shards.storm", description=__doc__)
    options.add_argument("algorithms", nargs="*", default=list(POLICIES))
    options.add_argument("--events", type=int, default=50)
    options.add_argument("--seed", type=int, default=0)
    arguments = options.parse_args()
    for algorithm in arguments.algorithms:
        storm(algorithm, arguments.events, arguments.seed)


if __name__ == "__main__":
    main()
