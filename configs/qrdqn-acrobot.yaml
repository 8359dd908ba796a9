# Quantile DQN on Acrobot. Every step costs 1, so the return is minus the time taken to swing up.
#
#   python -m actors.launch qrdqn-acrobot.yaml

env: {id: Acrobot-v1}

policy:
  algorithm: dqn
  quantiles: 25
  model: {hidden: [128, 128]}
  dueling: true
  n_step: 1
  lr: {start: 2e-3, end: 1e-5}    # over stop.env_steps
  batch_size: 128

replay:
  capacity: 50_000
  samples_per_insert: 64          # one update for every 2 steps

evaluator: {episodes: 50, envs: 50, every_steps: 10_000, confirm_episodes: 100}
stop: {mean_return: -78, env_steps: 100_000}
