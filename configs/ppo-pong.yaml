# PPO on Pong, with the Nature CNN. It needs the `atari` extra, and a GPU to finish in good time.
#
#   python -m actors.launch ppo-pong.yaml

env:
  id: ALE/Pong-v5                 # 84x84 grey, 4 frames stacked, 4 skipped, sticky actions
  kwargs: {episodic_life: true}   # only for learning: every return is that of a whole game

policy:
  algorithm: ppo
  lr: {start: 2.5e-4, end: 0}     # over stop.env_steps
  rollout_steps: 1024             # 8 x 128
  epochs: 4
  batch_size: 256
  clip: 0.1
  entropy: 0.01
  normalize_rewards: false        # they are clipped instead

collector: {count: 2, envs: 4}
evaluator: {episodes: 4, every_steps: 100_000}
stop: {mean_return: 19, env_steps: 10_000_000}
