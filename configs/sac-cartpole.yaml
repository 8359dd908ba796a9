# SAC with a choice of actions, on CartPole.
#
#   python -m actors.launch sac-cartpole.yaml

env: {id: CartPole-v1}

policy:
  algorithm: sac
  model: {hidden: [64, 64]}
  batch_size: 128
  n_step: 3
  temperature: 0.2

replay: {samples_per_insert: 32, capacity: 100_000}   # one update for every 4 steps
evaluator: {episodes: 10, every_steps: 10_000, confirm_episodes: 100}
stop: {mean_return: 475, env_steps: 200_000}
