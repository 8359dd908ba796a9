"""RLtools' SAC and PPO with MKL, on Pendulum.

It compiles its training loop at first use, which is not timed.
"""

import os
import statistics
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from bench.scored import EPISODES, TRAININGS
from bench.timing import Rate, Scored, answer

# Without it RLtools is several times slower, which would be no fair test.
os.environ["RL_TOOLS_FORCE_MKL"] = "1"


def make_env() -> "gymnasium.Env[Any, Any]":
    return gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), np.float32(-1), np.float32(1))


def sac(seed: int, width: int, batch: int, threads: int) -> float:
    os.environ["MKL_NUM_THREADS"] = str(threads)
    from rltools import SAC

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


def ppo(seed: int, *, compiled: bool, threads: int = 1) -> Scored:
    os.environ["MKL_NUM_THREADS"] = str(threads)
    from rltools import PPO

    rounds = TRAININGS["pendulum-compiled" if compiled else "pendulum"].env_steps // 4096
    state = PPO(
        {"path": str(Path(__file__).with_name("rltools_pendulum"))} if compiled else make_env,
        interface_name="compiled" if compiled else "gymnasium",
        enable_evaluation=False,
        STEP_LIMIT=rounds,
        N_ENVIRONMENTS=4,
        ON_POLICY_RUNNER_STEPS_PER_ENV=1024,
        N_EPOCHS=2,
        BATCH_SIZE=256,
        GAMMA=0.9,
        ACTION_ENTROPY_COEFFICIENT=0,
        INITIAL_ACTION_STD=1,
    ).State(seed)
    state.step()
    began = time.perf_counter()
    for _ in range(rounds - 1):
        state.step()
    rate = (rounds - 1) * 4096 / (time.perf_counter() - began)
    return Scored(rate, statistics.fmean(_play(state, episode) for episode in range(EPISODES)))


def _play(state: Any, seed: int) -> float:
    env, total, over = make_env(), 0.0, False
    observation, _ = env.reset(seed=seed)
    while not over:
        observation, reward, _, over, _ = env.step(state.action(observation).clip(-1, 1))
        total += float(reward)
    return total


if __name__ == "__main__":
    answer(
        {
            "sac-small": lambda seed: sac(seed, 64, 100, threads=1),
            "sac": lambda seed: sac(seed, 256, 256, threads=2),
            "pendulum": lambda seed: ppo(seed, compiled=False),
            "pendulum-compiled": lambda seed: ppo(seed, compiled=True),
            "pendulum-compiled-threads": lambda seed: ppo(seed, compiled=True, threads=2),
        }
    )
