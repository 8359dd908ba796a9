"""Tianshou's DQN with prioritized replay, in its own collect-then-update loop."""

import gymnasium
import torch
from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, PrioritizedVectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.utils.net.common import Net
from tianshou.utils.torch_utils import policy_within_training_step

from bench.timing import Rate, answer


def dqn(seed: int) -> float:
    torch.set_num_threads(1)
    envs = DummyVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 8)
    envs.seed(seed)
    net = Net(state_shape=4, action_shape=2, hidden_sizes=[64, 64])
    policy = DiscreteQLearningPolicy(model=net, action_space=envs.action_space[0], eps_training=0.05)
    algorithm = DQN(
        policy=policy, optim=AdamOptimizerFactory(1e-3), n_step_return_horizon=3, target_update_freq=100
    )
    buffer = PrioritizedVectorReplayBuffer(100_000, 8, alpha=0.6, beta=0.4)
    collector, rate = Collector(algorithm, envs, buffer, exploration_noise=True), Rate(2048)
    collector.reset()
    with policy_within_training_step(policy):
        while not rate.done:
            collector.collect(n_step=256)
            for _ in range(64):
                algorithm.update(buffer, 64)
            rate.mark(collector.collect_step)
    return rate.value


if __name__ == "__main__":
    answer({"dqn": dqn})
