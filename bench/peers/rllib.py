"""RLlib's PPO, sampling in its own process, which on two cores is as fast as remote runners.

Run it only through `offline`: at start-up, Ray looks for addresses outside the machine.
"""

import os

import ray
import torch
from ray.rllib.algorithms.ppo import PPOConfig

from bench.timing import Rate, answer


def ppo(seed: int) -> float:
    assert os.environ.get("REPERTORY_OFFLINE"), "run this through bench/peers/offline"
    torch.set_num_threads(1)
    ray.init(num_cpus=3, include_dashboard=False, log_to_driver=False)
    algorithm = (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(
            num_env_runners=0,
            num_envs_per_env_runner=16,
            rollout_fragment_length=128,
        )
        .training(
            train_batch_size_per_learner=2048, minibatch_size=256, num_epochs=4, lr=3e-4, use_kl_loss=False
        )
        .rl_module(
            model_config={"fcnet_hiddens": [64, 64], "fcnet_activation": "tanh", "vf_share_layers": False}
        )
        .debugging(seed=seed)
        .build_algo()
    )
    rate = Rate(4096)
    while not rate.done:
        rate.mark(algorithm.train()["num_env_steps_sampled_lifetime"])
    algorithm.stop()
    ray.shutdown()
    return rate.value


if __name__ == "__main__":
    answer({"ppo": ppo})
