# PPO on LunarLander. It needs the `box2d` extra.
#
#   python -m actors.launch ppo-lunar-lander.yaml

env: {id: LunarLander-v3}

policy:
  algorithm: ppo
  gamma: 0.999                    # the reward for landing comes hundreds of steps late
  gae_lambda: 0.98
  lr: {start: 1e-3, end: 1e-4}    # over stop.env_steps
  rollout_steps: 4096
  batch_size: 128
  epochs: 4
  entropy: 0.01

evaluator: {episodes: 10, every_steps: 40_000, confirm_episodes: 50}
stop: {mean_return: 260, env_steps: 1_500_000}
