# DQN on Pong, with the Nature CNN. It needs the `atari` extra, and a GPU to finish in good time.
#
#   python -m actors.launch dqn-pong.yaml

env:
  id: ALE/Pong-v5                 # 84x84 grey, 4 frames stacked, 4 skipped, sticky actions
  kwargs: {episodic_life: true}   # only for learning: every return is that of a whole game

policy:
  algorithm: dqn
  dueling: true
  lr: 1e-4
  adam_eps: 1.5e-4
  batch_size: 32
  target_every: 500
  epsilon: {start: 1, end: 0.01, steps: 100_000}

collector: {count: 2, envs: 8, fragment: 16}

replay:
  capacity: 200_000               # 1.5 GB, since each frame is kept once
  warmup: 10_000
  alpha: 0.5
  beta: {start: 0.4, end: 1}
  samples_per_insert: 8           # one update for every 4 steps

evaluator: {episodes: 4, every_steps: 100_000}
stop: {mean_return: 19, env_steps: 5_000_000}
