"""A compiled batch of environments: PPO learns to trade a battery against the price of power.

The environment is two Numba functions that write into Repertory's own arrays, so no Python runs while the
collectors step. The policy is compared with a timetable, on the same days. It needs `pip install numba`.

    python examples/compiled_environment.py
"""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

import repertory
from repertory.parts import BatchArrays, BatchEnv

Array = NDArray[Any]
compiled: Callable[[Callable[..., None]], Callable[..., None]] = numba.njit

HOURS = 72  # in an episode
POWER = 0.25  # the share of the battery that an hour can fill or empty
LOSS = 0.1  # the share of what is sold that goes as heat
HOUR, CHARGE, SURPRISE, PRICE = range(4)  # the columns of the state


@compiled
def seed_numba(seed: int) -> None:
    np.random.seed(seed)  # Numba has a generator of its own, which only compiled code can seed.


@compiled
def show(state: Array, observation: Array) -> None:
    """Sets one battery's price for its hour, which is highest at 18:00, and writes what it sees."""
    phase = 2 * np.pi * (state[HOUR] - 18) / 24
    state[PRICE] = 1 + 0.4 * np.cos(phase) + state[SURPRISE]
    observation[0], observation[1] = np.cos(phase), np.sin(phase)
    observation[2], observation[3] = 2 * state[CHARGE] - 1, 2 * (state[PRICE] - 1)


@compiled
def reset(resetting: Array, state: Array, observation: Array) -> None:
    for env in range(len(state)):
        if resetting[env]:
            state[env, HOUR] = state[env, CHARGE] = state[env, SURPRISE] = 0
            show(state[env], observation[env])


@compiled
def step(action: Array, state: Array, observation: Array, reward: Array, truncated: Array) -> None:
    for env in range(len(state)):
        own = state[env]
        bought = min(max(POWER * action[env, 0], -own[CHARGE]), 1 - own[CHARGE])
        reward[env] = -own[PRICE] * bought * (1 if bought > 0 else 1 - LOSS)
        own[CHARGE] += bought
        own[HOUR] += 1
        own[SURPRISE] = 0.6 * own[SURPRISE] + np.random.normal(0, 0.3)
        show(own, observation[env])  # Even after the last hour: Repertory keeps it, and then calls `reset`.
        truncated[env] = own[HOUR] == HOURS


class Batteries(BatchEnv):
    """Batteries that each buy or sell once an hour. An action is the power, from -1 to sell to 1 to buy."""

    observation_space = spaces.Box(-np.inf, np.inf, (4,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, num_envs: int) -> None:
        self.num_envs = num_envs
        self.state = np.zeros((num_envs, 4))

    def seed(self, seeds: Array) -> None:
        seed_numba(seeds[0])

    def bind(self, arrays: BatchArrays) -> tuple[Callable[[], object], Callable[[], object]]:
        written = arrays.observation, arrays.reward, arrays.truncated
        return (
            functools.partial(reset, arrays.resetting, self.state, arrays.observation),
            functools.partial(step, arrays.action, self.state, *written),
        )


def timetable(observation: Array) -> Array:
    """Buys in the five hours that are cheapest on average, and sells in the five that are dearest."""
    return np.array([-np.sign(observation[0]) * (abs(observation[0]) > 0.8)], np.float32)


def main() -> None:
    config = {
        "policy": {"algorithm": "ppo", "gamma": 0.95, "rollout_steps": 8192, "epochs": 2},
        "collector": {"count": 1, "envs": 256},
        "evaluator": {"episodes": 64, "envs": 64, "every_steps": 250_000},
        "stop": {"env_steps": 500_000},
    }
    result = repertory.train(config, env=Batteries)

    scores = repertory.evaluate(result.run_dir, Batteries, episodes=50, baselines={"timetable": timetable})
    learned, fixed = scores["mean_return"], scores["baselines"]["timetable"]["mean_return"]
    print(f"Profit in three days: {learned:.2f} learned, {fixed:.2f} by the timetable.")
    assert learned > fixed


if __name__ == "__main__":
    main()
