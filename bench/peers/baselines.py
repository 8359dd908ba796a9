"""Stable-Baselines3, or its JAX port SBX where that is installed.

Their best settings: environments in the same process, one torch thread (two for wide networks), and
off-policy updates many at a time.
"""

import time

STARTED = time.perf_counter()  # `solve` counts the imports

import importlib.util  # noqa: E402
from typing import Any  # noqa: E402

import numpy as np  # noqa: E402
import torch  # noqa: E402
from stable_baselines3.common.env_util import make_vec_env  # noqa: E402
from stable_baselines3.common.evaluation import evaluate_policy  # noqa: E402
from stable_baselines3.common.noise import NormalActionNoise  # noqa: E402

from bench.timing import Rate, answer  # noqa: E402

library: Any = importlib.import_module("sbx" if importlib.util.find_spec("sbx") else "stable_baselines3")
torch.set_num_threads(1)


def make_ppo(seed: int, lr: float) -> Any:
    envs = make_vec_env("CartPole-v1", 16, seed)
    return library.PPO("MlpPolicy", envs, lr, n_steps=128, batch_size=256, n_epochs=4, seed=seed)


def steady_rate(model: Any, cycle: int, warm_up_steps: int = 8192) -> float:
    rate = Rate(warm_up_steps)

    def on_step(*_: Any) -> bool:
        if model.num_timesteps % cycle == 0:
            rate.mark(model.num_timesteps)
        return not rate.done

    model.learn(10**7, on_step)
    return rate.value


def dqn(seed: int) -> float:
    model = library.DQN(
        "MlpPolicy",
        make_vec_env("CartPole-v1", 8, seed),
        learning_rate=1e-3,
        buffer_size=100_000,
        learning_starts=1000,
        batch_size=64,
        train_freq=32,
        gradient_steps=64,
        n_steps=3,
        target_update_interval=400,
        exploration_fraction=0.002,
        policy_kwargs={"net_arch": [64, 64]},
        seed=seed,
    )
    return steady_rate(model, 256)


def sac(seed: int) -> float:
    torch.set_num_threads(2)
    model = library.SAC(
        "MlpPolicy",
        make_vec_env("Pendulum-v1", 1, seed),
        learning_starts=256,
        batch_size=256,
        train_freq=16,
        gradient_steps=16,
        policy_kwargs={"net_arch": [256, 256]},
        seed=seed,
    )
    return steady_rate(model, 16, warm_up_steps=512)


def td3(seed: int) -> float:
    torch.set_num_threads(2)
    model = library.TD3(
        "MlpPolicy",
        make_vec_env("Pendulum-v1", 1, seed),
        learning_starts=256,
        batch_size=256,
        train_freq=16,
        gradient_steps=16,
        action_noise=NormalActionNoise(np.zeros(1), np.full(1, 0.1)),
        policy_kwargs={"net_arch": [400, 300]},
        seed=seed,
    )
    return steady_rate(model, 16, warm_up_steps=512)


def recurrent_ppo(seed: int) -> float:
    """sb3-contrib has only an LSTM.

    As in Repertory, the policy and the critic share it, and it has 64 units.
    """
    from sb3_contrib import RecurrentPPO

    network = {"lstm_hidden_size": 64, "shared_lstm": True, "enable_critic_lstm": False, "net_arch": [64, 64]}
    envs = make_vec_env("CartPole-v1", 16, seed)
    model = RecurrentPPO(
        "MlpLstmPolicy", envs, 3e-4, n_steps=128, batch_size=256, n_epochs=4, policy_kwargs=network, seed=seed
    )
    return steady_rate(model, 2048, warm_up_steps=4096)


def pong(seed: int) -> float:
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    torch.set_num_threads(2)
    envs = VecFrameStack(make_atari_env("ale_py:PongNoFrameskip-v4", 8, seed), 4)
    model = library.PPO("CnnPolicy", envs, 2.5e-4, n_steps=128, batch_size=256, n_epochs=4, seed=seed)
    return steady_rate(model, 1024, warm_up_steps=2048)


def solve(seed: int) -> float:
    model, envs = make_ppo(seed, 1e-3), make_vec_env("CartPole-v1", 10, seed + 1000)
    while True:
        model.learn(4096, reset_num_timesteps=False)
        if evaluate_policy(model, envs, 10)[0] >= 475:
            print(f"solved at {model.num_timesteps} env steps")
            return time.perf_counter() - STARTED


if __name__ == "__main__":
    answer(
        {
            "ppo": lambda seed: steady_rate(make_ppo(seed, 3e-4), 2048),
            "ppo-gru": recurrent_ppo,
            "dqn": dqn,
            "solve": solve,
            "sac": sac,
            "td3": td3,
            "pong": pong,
        }
    )
