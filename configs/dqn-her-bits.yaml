# DQN with hindsight replay flips 15 bits to match a goal. With replay.her=false it learns nothing.
#
#   python -m actors.launch dqn-her-bits.yaml

env: {id: repertory/BitFlipping-v0, kwargs: {bits: 15}}

policy:
  algorithm: dqn
  model: {hidden: [256]}
  gamma: 0.9
  lr: 1e-3
  batch_size: 128
  n_step: 1                       # later actions served another goal, so their rewards would mislead
  epsilon: 0.2

replay:
  her: {goals: 4, strategy: future}
  sampler: uniform
  samples_per_insert: 64

collector: {count: 1}
evaluator: {episodes: 50, envs: 50, metric: info/success}
stop: {mean_return: 0.99, env_steps: 50_000}
