# VDN: three agents share a network and cover three landmarks. It needs the `multiagent` extra.
#
#   python -m actors.launch vdn-spread.yaml

env: {id: mpe/simple_spread-v4}

policy:
  algorithm: vdn
  model: {hidden: [128, 128]}
  gamma: 0.95
  lr: {start: 1e-3, end: 1e-4}    # over stop.env_steps
  batch_size: 256                 # steps of the whole team
  epsilon: {steps: 100_000}
  normalize_observations: true

replay:
  sampler: uniform
  capacity: 200_000
  samples_per_insert: 10          # about one update for each episode of 25 steps

evaluator: {episodes: 50, envs: 50, every_steps: 50_000, confirm_episodes: 200}
stop: {mean_return: -15, env_steps: 2_000_000}     # of one agent; stop.mean_return=null trains on
