# PPO on HalfCheetah. It needs the `mujoco` extra.
#
#   python -m actors.launch ppo-half-cheetah.yaml

env: {id: HalfCheetah-v5}

policy:
  algorithm: ppo
  gamma: 0.98                     # a stride is short, and so is the horizon
  gae_lambda: 0.92
  lr: {start: 5e-4, end: 0}       # over stop.env_steps
  batch_size: 64
  log_std: -1
  entropy: 0                      # a bonus would keep the gait noisy
  normalize_observations: true    # over all collectors, and saved with the policy
  normalize_rewards: true

collector: {envs: 4}
evaluator: {episodes: 3, every_steps: 50_000, confirm_episodes: 10}
stop: {mean_return: 3000, env_steps: 1_000_000}   # stop.mean_return=null trains on
