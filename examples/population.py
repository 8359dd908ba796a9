"""Population-based training: several runs learn side by side, and the worst copies the best as they go.

It shows `Run.load` and `Run.set`, which give a live run other weights and other settings. Most members start
with a learning rate that is far too low, and the population finds its way to a better one.

    python examples/population.py
"""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import repertory

ROUNDS = 5
STEPS_IN_A_ROUND = 4096


def main() -> None:
    rng = random.Random(0)
    rates = [1e-6, 1e-5, 1e-3]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as threads:
        settings = {"stop": {"mean_return": None}, "collector.count": 1, "evaluator.episodes": 5}
        runs = [
            stack.enter_context(repertory.Run("ppo.yaml", settings | {"seed": seed, "policy.lr": rate}))
            for seed, rate in enumerate(rates)
        ]
        for number in range(ROUNDS):
            # Each run has processes of its own, so these threads only wait.
            list(threads.map(lambda run: run.train(env_steps=STEPS_IN_A_ROUND), runs))
            scores = [run.evaluate(episodes=10, seed=number)["mean_return"] for run in runs]
            print(
                ", ".join(f"{score:5.1f} at lr {rate:.1e}" for score, rate in zip(scores, rates, strict=True))
            )

            worst, *_, best = sorted(range(len(runs)), key=scores.__getitem__)
            rates[worst] = rates[best] * rng.choice([0.8, 1.25])
            runs[worst].load(runs[best].save())
            runs[worst].set({"policy.lr": rates[worst]})
    assert min(rates) > 1e-4 and max(scores) > 200


if __name__ == "__main__":
    main()
