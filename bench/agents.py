"""Many agents: the time for each as their number grows, and berth allocation beside its baseline."""

import statistics
import tempfile

import numpy as np

import repertory
from bench.ours import CROWD, rate
from bench.pages import DOCS
from repertory.core.envs.shipped.berth import Berth

UNSEEN = 10**6  # a seed of arrivals that no run trains on


def main() -> None:
    pairs = [
        [1e6 / rate(CROWD, {"env.kwargs.agents": n, "stop.seconds": 4}) for n in (20, 200)] for _ in range(3)
    ]
    few, many = (statistics.median(times) for times in zip(*pairs, strict=True))
    print(f"crowd: {few:.2f} µs for each agent step with 20 agents, and {many:.2f} µs with 200")
    with tempfile.TemporaryDirectory() as folder:
        repertory.train("berth.yaml", {"run_dir": folder}, quiet=True)
        for vessels in (10, 50, 100, 200):
            size = {"env.kwargs.vessels": vessels}
            found = repertory.evaluate(folder, episodes=100, seed=UNSEEN, overrides=size)["measures"]
            speed = rate(
                "berth.yaml", size | {"evaluator.episodes": 0, "stop": {"seconds": 5, "env_steps": 10**9}}
            )
            costs = f"${found['info/cost']:,.0f} against ${found['info/fcfs_cost']:,.0f}"
            print(f"berth, {vessels} vessels: {speed:,.0f} agent steps/s; the policy of 50 costs {costs}")
        policy, env, over = repertory.load_policy(folder), Berth(50), False
    seen, _ = env.reset(seed=UNSEEN)
    while not over:
        seen, _, over, _, _ = env.step(np.array([policy.act(own) for own in seen]))
    (DOCS / "images/berth.svg").write_text(env.picture())


if __name__ == "__main__":
    main()
