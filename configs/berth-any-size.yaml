# Berth allocation, with one policy for ports of any size. It trains on 10 vessels, where there is least to
# save, and its network starts from the position that the port has granted.
#
#   python -m actors.launch berth-any-size.yaml

env: {id: repertory/Berth-v0, vector: compiled, kwargs: {vessels: 10}}

policy:
  algorithm: ppo
  model: {factory: "repertory.core.envs.shipped.berth_model:FromStandingPlan"}
  gamma: 0.5              # each round of planning nearly stands alone
  lr: {start: 2e-3, end: 0}
  rollout_steps: 8000     # agent steps
  batch_size: 500
  epochs: 4
  log_std: -2.5
  entropy: 0
  normalize_rewards: false

collector: {envs: 20}
evaluator: {metric: info/saving, episodes: 100, envs: 100, every_steps: 20_000}
stop: {env_steps: 600_000}
