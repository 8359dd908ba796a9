"""Shards: two hosts solve CartPole together, each training on the steps of its own collectors.

Every update is made by both learners, which add up their gradients. Here both hosts are on this machine.
Across a network that you trust, listen on `tcp://0.0.0.0:7000`, copy the key to the other host, and run the
same `attach` command there.

    python examples/shards.py
"""

import json
import subprocess
import sys

import repertory

REPERTORY = [sys.executable, "-m", "repertory"]


def main() -> None:
    overrides = {
        "learner.hosts": 2,  # counting the head
        "cluster.listen": "tcp://127.0.0.1:0",  # port 0 picks a free one
        "collector.count": 1,  # on each host
        "stop.env_steps": 1_000_000,
        "stop.seconds": 120,  # a head would wait for ever if the other host never came
    }
    with repertory.Run("ppo.yaml", overrides) as head:
        address = json.loads(subprocess.check_output([*REPERTORY, "status", head.run_dir, "--json"]))[
            "listen"
        ]
        shard = subprocess.Popen(
            [*REPERTORY, "attach", address, "--key", head.run_dir / "cluster.key", "--learner"]
        )

        head.train(updates=100)
        head.set({"policy.lr": 2e-3})  # Both learners take this up at the same update.
        summary = head.train()  # until a stop rule holds

    shard.wait()  # a host exits when the run ends
    print(f"A return of {summary['best_return']:.0f}, after {summary['updates']:,} updates on two hosts.")
    assert summary["status"] == "solved"


if __name__ == "__main__":
    main()
