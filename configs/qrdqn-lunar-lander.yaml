# Quantile DQN on LunarLander. It needs the `box2d` extra.
#
#   python -m actors.launch qrdqn-lunar-lander.yaml

env: {id: LunarLander-v3}

policy:
  algorithm: dqn
  quantiles: 25
  model: {hidden: [128, 128]}
  dueling: true
  lr: {start: 1e-3, end: 1e-4}    # over stop.env_steps
  batch_size: 128
  epsilon: {start: 1, end: 0.05, steps: 30_000}

replay: {samples_per_insert: 32}  # one update for every 4 steps
evaluator: {episodes: 10, every_steps: 20_000, confirm_episodes: 50}
stop: {mean_return: 230, env_steps: 300_000}
