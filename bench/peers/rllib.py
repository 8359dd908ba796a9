"""RLlib's PPO, sampling in its own process, which on two cores is as fast as remote runners.

Run it only through `offline`: at start-up, Ray looks for addresses outside the machine.
"""

import os
from collections.abc import Callable
from typing import Any

import ray
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from bench.crowd import Crowd
from bench.timing import Rate, answer


def steady_rate(config: Any, seed: int, epochs: int, batch: int, counter: Callable[[Any], int]) -> float:
    assert os.environ.get("REPERTORY_OFFLINE"), "run this through bench/peers/offline"
    torch.set_num_threads(1)
    ray.init(num_cpus=3, include_dashboard=False, log_to_driver=False)
    model = {"fcnet_hiddens": [64, 64], "fcnet_activation": "tanh", "vf_share_layers": False}
    config = config.training(minibatch_size=batch, num_epochs=epochs, lr=3e-4, use_kl_loss=False)
    algorithm, rate = config.rl_module(model_config=model).debugging(seed=seed).build_algo(), Rate(4096)
    while not rate.done:
        rate.mark(counter(algorithm.train()))
    algorithm.stop()
    ray.shutdown()
    return rate.value


def env_steps(result: Any) -> int:
    return int(result["num_env_steps_sampled_lifetime"])


def ppo(seed: int) -> float:
    config = PPOConfig().environment("CartPole-v1").training(train_batch_size_per_learner=2048)
    config = config.env_runners(num_env_runners=0, num_envs_per_env_runner=16, rollout_fragment_length=128)
    return steady_rate(config, seed, 4, 256, env_steps)


def crowd(seed: int) -> float:
    def build(self: Any, config: Any = None) -> None:
        MultiAgentEnv.__init__(self)
        Crowd.__init__(self)

    config = PPOConfig().environment(type("RLlibCrowd", (Crowd, MultiAgentEnv), {"__init__": build}))
    config = config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
    config = config.env_runners(num_env_runners=0, num_envs_per_env_runner=2, rollout_fragment_length=80)
    config = config.training(train_batch_size_per_learner=160)  # env steps, of 50 agent steps each
    config = config.experimental(_validate_config=False)  # it compares those with a batch of agent steps
    return steady_rate(config, seed, 4, 500, lambda result: 50 * env_steps(result))


if __name__ == "__main__":
    answer({"ppo": ppo, "crowd": crowd})
