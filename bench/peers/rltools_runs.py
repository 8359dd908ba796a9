"""RLtools' SAC with MKL, on Gymnasium's Pendulum.

It compiles its training loop at first use, which is not timed.
"""

import os

import gymnasium
import numpy as np

from bench.timing import Rate, answer

os.environ["RL_TOOLS_FORCE_MKL"] = (
    "1"  # Without it RLtools is several times slower, which would be no fair test.
)


def sac(seed: int, width: int, batch: int, threads: int) -> float:
    os.environ["MKL_NUM_THREADS"] = str(threads)
    from rltools import SAC

    def make_env() -> "gymnasium.Env[object, object]":
        return gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), np.float32(-1), np.float32(1))

    sizes = {
        "ACTOR_BATCH_SIZE": batch,
        "CRITIC_BATCH_SIZE": batch,
        "ACTOR_HIDDEN_DIM": width,
        "CRITIC_HIDDEN_DIM": width,
    }
    state = SAC(
        make_env, interface_name=f"width{width}", enable_evaluation=False, STEP_LIMIT=200_000, **sizes
    ).State(seed)
    rate, steps = Rate(2 * batch), 0
    while not rate.done:
        state.step()
        steps += 1
        rate.mark(steps)
    return rate.value


if __name__ == "__main__":
    answer(
        {
            "sac-small": lambda seed: sac(seed, 64, 100, threads=1),
            "sac": lambda seed: sac(seed, 256, 256, threads=2),
        }
    )
