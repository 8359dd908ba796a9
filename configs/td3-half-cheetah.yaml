# TD3 on HalfCheetah. It needs the `mujoco` extra.
#
#   python -m actors.launch td3-half-cheetah.yaml

env: {id: HalfCheetah-v5}

policy:
  algorithm: td3
  model: {hidden: [128, 128]}
  lr: 1e-3
  action_noise: 0.1
  random_steps: 10_000
  normalize_observations: true

collector: {count: 1, envs: 4, fragment: 8}
replay: {warmup: 10_000}          # then one update for every step
evaluator: {episodes: 3, every_steps: 10_000, confirm_episodes: 10}
stop: {mean_return: 5500, env_steps: 200_000}     # stop.mean_return=null trains on
