"""Attaches a thousand light collectors to one head, and watches its memory, its time and whom it gives up.

Each collector is a host of its own, with both of a host's encrypted connections. It speaks the real protocol,
takes every version of the weights, and answers each grant with made-up steps after the time that a slow
simulator would take. They all share one process, in another network namespace than the head.
"""

import argparse
import contextlib
import heapq
import itertools
import select
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import zmq

from bench.shards.hosts import running
from repertory.actors.planning.planner import plan_as_given
from repertory.actors.planning.probe import probe
from repertory.actors.protocol import wire
from repertory.actors.protocol.channel import ChannelOpened, Fragment, Grant
from repertory.actors.protocol.link import ActorState, Admit, Beat, Join, Weights
from repertory.actors.remote import handshake
from repertory.actors.remote.key import Key
from repertory.actors.remote.packing import Packer
from repertory.actors.runtime.system import descriptors
from repertory.actors.runtime.system.resource_limits import Machine
from repertory.actors.session.attachment import request_offer
from repertory.actors.session.signals import Signals
from repertory.core.data import columns
from repertory.core.settings.endpoint import Endpoint
from repertory.native import CUT, STEP

POLICIES: dict[str, dict[str, Any]] = {
    "dqn": {"policy": {"algorithm": "dqn"}, "replay": {"samples_per_insert": 1}},
    "dqn-wide": {  # Its weights are 6.6 MB, as many as the Nature CNN acts with.
        "policy": {"algorithm": "dqn", "model": {"hidden": [1280, 1280]}},
        "replay": {"samples_per_insert": 0.1},
    },
    "ppo": {"policy": {"algorithm": "ppo", "rollout_steps": 32_000, "batch_size": 2000, "epochs": 2}},
}
COMMON = {
    "env": {"id": "CartPole-v1"},
    "collector": {"count": 0, "envs": 1, "fragment": 32, "inference": "collector"},
    "evaluator": {"episodes": 0},
}
_SAMPLES = 20


class Collector:
    def __init__(self, context: Any, address: Endpoint, key: Key, name: str, launch: str) -> None:
        self.socket, self.lookout = (context.socket(zmq.DEALER) for _ in range(2))
        self.lookout.probe_router = True
        for each in (self.socket, self.lookout):
            each.curve_publickey, each.curve_secretkey = key.host
            each.curve_serverkey = key.head.public
            each.connect(str(address))
        self.version = self.sequence = 0
        self.busy_until = 0.0
        self.heard_at = time.monotonic()
        self.socket.send(wire.encode(Join(launch, name, name, 1, 0, True)))


def collect(address: Endpoint, key_file: Path, count: int, step_seconds: float) -> None:
    """Runs the collectors until the run ends. Prints the longest time for which one did not hear from it."""
    with contextlib.ExitStack() as stack:
        offer, _ = request_offer(address, key_file, Signals(), stack)
    config = handshake.config_of(offer, {})
    (policy,) = plan_as_given(config, probe(config, attached=True), Machine(1, 2**40), 1).policies
    rows, packer = columns.allocate(policy.fragment, policy.fragment_rows), Packer()
    rows["observation"][:] = np.random.default_rng(0).normal(0, 0.1, rows["observation"].shape)
    members = [ActorState("collector-0", 1, "running", 0, 0.5)]
    beat = wire.encode(Beat(members, {"collector/return": (1.0, 1.0), "collector/length": (1.0, 1.0)}))

    descriptors.set_soft_limit(descriptors.limits()[1])
    context, key, poller = zmq.Context(), Key.read(key_file), select.epoll()
    context.set(zmq.MAX_SOCKETS, 2 * count + 8)
    everyone = [Collector(context, address, key, f"light{number}", offer.launch) for number in range(count)]
    by_descriptor = {each.socket.fileno(): each for each in everyone}
    for descriptor in by_descriptor:
        poller.register(descriptor, select.EPOLLIN)
    due: list[tuple[float, int, Collector, Grant | None]] = []
    order, longest_silence = itertools.count(), 0.0

    def act(collector: Collector, grant: Grant | None) -> None:
        if not grant:
            collector.socket.send(beat)
            heapq.heappush(due, (time.monotonic() + 1, next(order), collector, None))
            return
        rows["mark"][:], rows["mark"][grant.ticks], rows["version"][:] = STEP, CUT, collector.version
        fragment = Fragment(0, grant.slot, collector.sequence, [grant.ticks + 1], grant.ticks, grant.ticks)
        collector.socket.send(wire.encode(fragment, [packer.pack(rows, grant.ticks + 1)]))
        collector.sequence += 1

    ready = everyone
    while not everyone[0].lookout.events & zmq.POLLIN:  # which is sent only the end of the run
        while due and due[0][0] <= time.monotonic():
            _, _, collector, grant = heapq.heappop(due)
            act(collector, grant)
            ready.append(collector)  # Sending may have used up the signal of its descriptor.
        for collector in ready:
            while collector.socket.events & zmq.POLLIN:
                message, _ = wire.FROM_HEAD.decode(collector.socket.recv())
                now = time.monotonic()
                longest_silence, collector.heard_at = max(longest_silence, now - collector.heard_at), now
                if isinstance(message, Admit):
                    collector.socket.send(wire.encode(ChannelOpened(0, 0)))
                    act(collector, None)
                elif isinstance(message, Weights) and message.buffer == 0:
                    collector.version = message.version
                elif isinstance(message, Grant):
                    collector.busy_until = max(collector.busy_until, now) + message.ticks * step_seconds
                    heapq.heappush(due, (collector.busy_until, next(order), collector, message))
        ready = [by_descriptor[descriptor] for descriptor, _ in poller.poll(0.005)]
    print(f"  no collector went without a word from the head for over {longest_silence:.1f} s", flush=True)
    context.destroy(linger=0)
    assert longest_silence < config.cluster.timeout, "a real host would have given the head up"


def watch(name: str, count: int, seconds: float, step_seconds: float) -> None:
    settings = {"cluster.listen": "0.0.0.0:7000", "cluster.max_attached": count}
    with running(COMMON | POLICIES[name], settings, 1) as hosts:
        run, prefix = hosts.run, hosts.network.add("swarm")
        run.address()
        words = [f"{hosts.network.address('head')}:7000", run.run_dir / "cluster.key", count, step_seconds]
        swarm = subprocess.Popen(
            [*prefix, sys.executable, "-m", "bench.swarm", "--collect", *map(str, words)]
        )
        try:
            run.until(lambda: run.status()["hosts"])
            began = time.monotonic()
            run.until(lambda: len(run.status()["hosts"]) == count, 300)
            print(f"{name}: {count:,} hosts attached within {time.monotonic() - began:.0f} s", flush=True)
            time.sleep(15)
            processes = {
                each: psutil.Process(run.actor(each)["pid"]) for each in ("gateway", "replay", "learner")
            }
            processes |= {
                "supervisor": psutil.Process(run.process.pid),
                "the collectors": psutil.Process(swarm.pid),
            }
            before, used = run.status(), {each: sum(p.cpu_times()[:2]) for each, p in processes.items()}
            samples = []
            for _ in range(_SAMPLES):
                time.sleep(seconds / _SAMPLES)
                samples.append(sum(each.memory_full_info().pss for each in run.processes()) / 1e6)
            after = run.status()
            spent = after["seconds"] - before["seconds"]
            spent_by = {each: sum(p.cpu_times()[:2]) - used[each] for each, p in processes.items()}
            shares = (f"{each} {cpu / spent:.0%}" for each, cpu in spent_by.items())
            rate = (after["env_steps"] - before["env_steps"]) / spent
            print(f"  {rate:,.0f} env steps/s, of at most {count / step_seconds:,.0f}")
            if rate:
                costs = (
                    f"{each} {1e6 * spent_by[each] / spent / (rate / 32):,.0f} µs"
                    for each in ("gateway", "replay")
                )
                print(f"  for each fragment, with its weights: {', '.join(costs)}")
            print(f"  shares of a core: {', '.join(shares)}")
            quarters = [np.median(quarter) for quarter in np.split(np.array(samples), 4)]
            print(f"  the head's memory in each quarter: {', '.join(f'{each:.0f}' for each in quarters)} MB")
            given_up = run.output.count("detached")
            print(
                f"  {given_up} were given up; the head printed {len(run.output.splitlines())} lines",
                flush=True,
            )
            run.process.terminate()
            assert not run.wait(143)["restarts"] and not swarm.wait(30)
            assert not given_up and quarters[-1] < 1.03 * quarters[1]
        finally:
            swarm.kill()


def main() -> None:
    options = argparse.ArgumentParser("python -m bench.swarm", description=__doc__)
    options.add_argument("algorithms", nargs="*", default=list(POLICIES))
    options.add_argument("--collectors", type=int, default=1000)
    # ZeroMQ's queues take up their memory over each connection's first 500 messages or so.
    options.add_argument("--seconds", type=float, default=600)
    options.add_argument(
        "--step-seconds", type=float, default=0.02, help="that a collector takes over a step"
    )
    options.add_argument("--collect", nargs=4, help=argparse.SUPPRESS)
    arguments = options.parse_args()
    if arguments.collect:
        address, key_file, count, step_seconds = arguments.collect
        collect(Endpoint.parse(address), Path(key_file), int(count), float(step_seconds))
        return
    for name in arguments.algorithms:
        watch(name, arguments.collectors, arguments.seconds, arguments.step_seconds)


if __name__ == "__main__":
    main()
