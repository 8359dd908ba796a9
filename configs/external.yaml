# PPO for simulators that drive their own loop, here with the spaces of CartPole. It needs the `serve` extra.
#
#   python -m actors.launch external.yaml
#   node examples/serving/cartpole.mjs http://127.0.0.1:8791      # or any client of your own

env:
  external:
    listen: 127.0.0.1:8791
    observation_space: {type: Box, shape: [4]}
    action_space: {type: Discrete, n: 2}

policy:
  algorithm: ppo
  lr: 1e-3

evaluator: {episodes: 8, every_steps: 10_000, confirm_episodes: 16}   # played on the clients' episodes
stop: {mean_return: 475, env_steps: 500_000}
