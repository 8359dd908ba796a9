"""Many agents: the time for each as their number grows, and berth allocation beside its baseline."""

import statistics
import tempfile
from typing import Any

import numpy as np

import repertory
from bench.ours import CROWD, rate
from bench.pages import DOCS
from repertory.core.envs.shipped.berth import STANDING_POSITION, Berth

UNSEEN = 10**6  # a seed of arrivals that no run trains on


def by_the_standing_plan(seen: Any) -> Any:
    """A rule: ask for the position and the wait of first come, first served, and for cheap shore power."""
    return np.array([seen[STANDING_POSITION], seen[13], seen[6] < 0], np.float32)


def main() -> None:
    pairs = [
        [1e6 / rate(CROWD, {"env.kwargs.agents": n, "stop.seconds": 4}) for n in (20, 200)] for _ in range(3)
    ]
    few, many = (statistics.median(times) for times in zip(*pairs, strict=True))
    print(f"crowd: {few:.2f} µs for each agent step with 20 agents, and {many:.2f} µs with 200")
    with tempfile.TemporaryDirectory() as folder:
        repertory.train("berth-any-size.yaml", {"run_dir": folder}, quiet=True)
        for vessels in (10, 50, 200):
            size = {"env.kwargs.vessels": vessels}
            policy_costs, rule_costs = (
                repertory.evaluate(each, "repertory/Berth-v0", 100, UNSEEN, overrides=size)["measures"]
                for each in (folder, by_the_standing_plan)
            )
            costs = policy_costs["info/fcfs_cost"], policy_costs["info/cost"], rule_costs["info/cost"]
            print(
                "berth, {} vessels: baseline ${:,.0f}, policy ${:,.0f}, rule ${:,.0f}".format(vessels, *costs)
            )
        policy, env, over = repertory.load_policy(folder), Berth(50), False
    seen, _ = env.reset(seed=UNSEEN)
    while not over:
        seen, _, over, _, _ = env.step(np.array([policy.act(own) for own in seen]))
    (DOCS / "images/berth.svg").write_text(env.picture())


if __name__ == "__main__":
    main()
