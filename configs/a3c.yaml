# A3C on CartPole: collectors compute the gradients, and the learner applies them as they come.
#
#   python -m actors.launch a3c.yaml

env: {id: CartPole-v1}

policy:
  algorithm: a3c
  lr: 1e-3
  entropy: 0.01

collector:
  count: 2
  envs: 8
  fragment: 16          # steps of each environment behind one gradient

evaluator: {episodes: 10, every_steps: 10_000, confirm_episodes: 50}
stop: {mean_return: 485, env_steps: 500_000}
