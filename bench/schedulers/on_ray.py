"""Trains on two shards that Ray places on two nodes, each in a network namespace, and replaces one node."""

import contextlib
import sys
import tempfile
from pathlib import Path
from typing import Any

from tests.support.launch import Command, Launch
from tests.support.network import Network
from tests.support.ray_cluster import offline

_RAY = str(Path(sys.executable).with_name("ray"))
_SETTINGS = ["cluster.mode=ray", "learner.hosts=2", "collector.count=1", "cluster.ray.groups=0"]


def main() -> None:
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(contextlib.closing(Network()))  # It has no route to anywhere else.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="r", dir="/tmp")))
        prefixes = {}
        for name in ("first", "second"):
            (home / name).mkdir()
            prefixes[name] = [*network.add(name), *offline(home / name)]
        address = f"{network.address('first')}:6379"

        def start_node(name: str, *options: str) -> Any:
            words = [_RAY, "start", "--block", "--num-cpus=2", f"--object-store-memory={80 << 20}", *options]
            words.append(f"--node-ip-address={network.address(name)}")
            # `Command` adds words of its own, which the shell leaves unused.
            node = Command(home, "unused", prefix=[*prefixes[name], "sh", "-c", " ".join(["exec", *words])])
            stack.callback(node.close)
            node.until_said("Ray runtime started")
            return node

        start_node("first", "--head", "--port=6379", "--include-dashboard=false")
        second = start_node("second", f"--address={address}")
        (gate := home / "gate").touch()  # CartPole is slow while this is there.
        env = ["env.factory=tests.support.envs:Gated", f"env.kwargs.gate={gate}", "stop.env_steps=1e6"]
        prefix = [*prefixes["first"], f"RAY_ADDRESS={address}"]
        run = Launch(home / "run", "ppo.yaml", *_SETTINGS, *env, "evaluator.every_steps=40000", prefix=prefix)
        stack.callback(run.close)
        run.until_said("training on 2 of 2 hosts: the head, second")
        run.until_more()
        second.close()
        run.until_said("training on 1 of 2 hosts")
        start_node("second", f"--address={address}")
        run.until(lambda: run.output.count("training on 2 of 2 hosts") == 2, 180)
        gate.unlink()
        summary = run.wait()
        print(run.output)
        assert summary["status"] == "solved"


if __name__ == "__main__":
    main()
