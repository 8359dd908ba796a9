# SAC on Pendulum.
#
#   python -m actors.launch sac.yaml

env: {id: Pendulum-v1}

policy:
  algorithm: sac
  model: {hidden: [64, 64]}       # for the actor and for each critic; the default is 256 x 256
  lr: 1e-3
  batch_size: 256
  random_steps: 1_000             # of uniform actions, at the start

collector: {count: 1, envs: 4, fragment: 8}   # small, so that few steps are taken with old weights
replay: {samples_per_insert: 256}             # one update for every step
evaluator: {episodes: 50, envs: 50, every_steps: 2_000, confirm_episodes: 200}
stop: {mean_return: -150, env_steps: 20_000}
