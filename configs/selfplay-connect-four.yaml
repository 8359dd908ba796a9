# Self-play on Connect Four. It needs the `multiagent` extra.
#
#   python -m actors.launch selfplay-connect-four.yaml

env: {id: classic/connect_four-v3}

policy:
  algorithm: dqn
  model: {conv: [], hidden: [128, 128]}   # no convolutions, so that it runs on the native path
  gamma: 0.8              # a quick win is worth more
  lr: {start: 1e-3, end: 1e-4}
  n_step: 1
  batch_size: 128
  epsilon: {start: 1, end: 0.7, steps: 20_000}   # high, so that it also meets bad moves, and punishes them

replay: {samples_per_insert: 16}
collector: {envs: 16}

league:
  opponents: prioritized  # those that the newest snapshot does worst against come most often
  every_steps: 30_000
  pool: 8
  games: 4
  mirror: 0.9

evaluator: {opponents: [random], metric: win_rate, episodes: 100, envs: 50, every_steps: 30_000, confirm_episodes: 400}
stop: {mean_return: 0.97, env_steps: 1_000_000}
