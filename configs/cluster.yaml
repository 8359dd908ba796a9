# DQN on CartPole: two collectors, prioritized 3-step replay, and inference batched in the learner.
#
#   python -m actors.launch cluster.yaml                  train until solved
#   python -m actors.launch cluster.yaml seed=1 --check   override a setting, and only print the plan

seed: 0

env:
  id: CartPole-v1

policy:
  algorithm: dqn
  model: {hidden: [128, 128]}
  gamma: 0.99
  lr: 2e-3
  batch_size: 64
  n_step: 3
  target_every: 100       # updates between copies to the target network
  epsilon: {start: 1.0, end: 0.1, steps: 10_000}   # falls linearly over this many env steps

collector:
  count: 2                # processes
  envs: 8                 # environments in each
  fragment: 32            # steps of each environment in one message to replay
  inference: learner      # one forward pass serves both; `collector` is faster for a network this small

replay:
  sampler: prioritized
  capacity: 100_000
  warmup: 1_000           # steps stored before the first update
  alpha: 0.6              # how strongly priorities count
  beta: {start: 0.4, end: 1.0, steps: 100_000}      # how fully importance weights correct for them
  samples_per_insert: 16  # with batches of 64, one update for every 4 steps, on any machine

evaluator:
  episodes: 10
  every_steps: 2_500
  confirm_episodes: 50    # fresh episodes that must reach the goal too

stop:                     # whichever comes first
  mean_return: 475
  env_steps: 100_000
