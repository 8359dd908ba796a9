# SAC on HalfCheetah. It needs the `mujoco` extra.
#
#   python -m actors.launch sac-half-cheetah.yaml

env: {id: HalfCheetah-v5}

policy:
  algorithm: sac
  model: {hidden: [128, 128]}
  lr: 1e-3
  temperature: 0.2                # at the start; it is then tuned
  random_steps: 5_000
  normalize_observations: true

collector: {count: 1, envs: 4, fragment: 8}
replay: {warmup: 5_000}           # then one update for every step
evaluator: {episodes: 3, every_steps: 5_000, confirm_episodes: 10}
stop: {mean_return: 4200, env_steps: 150_000}     # stop.mean_return=null trains on
