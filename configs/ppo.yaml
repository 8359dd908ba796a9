# PPO on CartPole: collectors and the learner take turns, a round at a time.
#
#   python -m actors.launch ppo.yaml

seed: 0

env:
  id: CartPole-v1

policy:
  algorithm: ppo
  model: {hidden: [64, 64], activation: tanh}   # one such network for the policy, another for the value
  gamma: 0.99
  gae_lambda: 0.95
  lr: 1e-3
  rollout_steps: 2048     # a round, over all environments: 16 x 128
  epochs: 10
  batch_size: 256
  clip: 0.2
  lag: 0                  # 1 lets collectors go on during an update, with weights one round old

collector:
  count: 2
  envs: 8

evaluator:
  episodes: 10
  every_steps: 4_096
  confirm_episodes: 50

stop:
  mean_return: 475
  env_steps: 100_000
