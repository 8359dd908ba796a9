# Berth allocation: 50 vessels share one PPO policy. env.kwargs.vessels takes 10 to 200.
#
#   python -m actors.launch berth.yaml

env: {id: repertory/Berth-v0, vector: compiled, kwargs: {vessels: 50}}

policy:
  algorithm: ppo
  gamma: 0.5              # each round of planning nearly stands alone
  lr: {start: 2e-3, end: 0}
  rollout_steps: 8000     # agent steps
  batch_size: 500
  epochs: 4
  log_std: -1.5
  entropy: 0
  normalize_rewards: false

collector: {envs: 4}
evaluator: {metric: info/saving, episodes: 20, every_steps: 2_000}   # beside first come, first served
stop: {env_steps: 30_000}
