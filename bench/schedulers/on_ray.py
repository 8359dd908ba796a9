"""Trains on two shards that Ray places on two nodes, each in a network namespace, and replaces one node."""

import contextlib
import secrets
import sys
import tempfile
from pathlib import Path
from typing import Any

from tests.support.launch import Command, Launch
from tests.support.network import Network
from tests.support.ray_cluster import offline

# `ray start` joins a second node only if Ray may find its own address by routing toward a public host, which
# `offline` forbids. So each node is started as that command would start it, and is told its address.
_NODE = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

own, cluster = sys.argv[1:3]
first = cluster.startswith(own + ":")
place = {"gcs_server_port": 6379, "include_dashboard": False} if first else {"gcs_address": cluster}
node = Node(RayParams(node_ip_address=own, num_cpus=2, object_store_memory=80 << 20, **place), head=first)
print("the node has started", flush=True)
signal.pause()
"""
_SETTINGS = ["cluster.mode=ray", "learner.hosts=2", "collector.count=1", "cluster.ray.groups=0"]


def main() -> None:
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(contextlib.closing(Network()))  # It has no route to anywhere else.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="r", dir="/tmp")))
        prefixes, token = {}, ["RAY_AUTH_MODE=token", f"RAY_AUTH_TOKEN={secrets.token_hex(32)}"]
        for name in ("first", "second"):
            (home / name).mkdir()
            prefixes[name] = [*network.add(name), *offline(home / name), *token]
        address = f"{network.address('first')}:6379"

        def start_node(name: str) -> Any:
            words = [sys.executable, "-c", _NODE, network.address(name), address]
            # `Command` adds words of its own, which the program leaves unused.
            node = Command(home, "unused", prefix=[*prefixes[name], *words])
            stack.callback(node.close)
            node.until_said("the node has started")
            return node

        start_node("first")
        second = start_node("second")
        (gate := home / "gate").touch()  # CartPole is slow while this is there.
        env = ["env.factory=tests.support.envs:Gated", f"env.kwargs.gate={gate}", "stop.env_steps=1e6"]
        prefix = [*prefixes["first"], f"RAY_ADDRESS={address}"]
        run = Launch(home / "run", "ppo.yaml", *_SETTINGS, *env, "evaluator.every_steps=40000", prefix=prefix)
        stack.callback(run.close)
        run.until_said("training on 2 of 2 hosts: the head, second")
        run.until_more()
        second.close()
        run.until_said("training on 1 of 2 hosts")
        start_node("second")
        run.until(lambda: run.output.count("training on 2 of 2 hosts") == 2, 180)
        gate.unlink()
        summary = run.wait()
        print(run.output)
        assert summary["status"] == "solved"


if __name__ == "__main__":
    main()
