# DQN with a small CNN on MinAtar Breakout (Young and Tian, 2019). It needs `pip install minatar`.
#
#   python -m actors.launch dqn-minatar.yaml

env:
  factory: minatar.gym:BaseEnv
  kwargs: {game: breakout, use_minimal_action_set: true}

policy:
  algorithm: dqn
  model: {conv: [[16, 3, 1]], conv_features: 128}   # the network of MinAtar's paper
  lr: 1e-3
  batch_size: 128
  target_every: 50
  epsilon: {start: 1, end: 0.03, steps: 50_000}

collector: {count: 1, envs: 32, fragment: 8, inference: collector}
replay: {warmup: 5_000, samples_per_insert: 8}      # one update for every 16 steps
evaluator: {episodes: 20, every_steps: 20_000, envs: 20, confirm_episodes: 100, max_steps: 5_000}
stop: {mean_return: 11.5, env_steps: 1_000_000}
