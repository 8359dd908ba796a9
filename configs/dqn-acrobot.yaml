# DQN on Acrobot. Every step costs 1, so the return is minus the time taken to swing up.
#
#   python -m actors.launch dqn-acrobot.yaml

env: {id: Acrobot-v1}

policy:
  algorithm: dqn
  model: {hidden: [128, 128]}
  lr: {start: 1e-3, end: 1e-4}    # over stop.env_steps
  batch_size: 128

replay:
  capacity: 50_000
  samples_per_insert: 32          # one update for every 4 steps

evaluator: {episodes: 20, every_steps: 5_000, confirm_episodes: 100}
stop: {mean_return: -82, env_steps: 150_000}
