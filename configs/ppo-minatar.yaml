# PPO with a flat MLP on MinAtar Breakout (Young and Tian, 2019). It needs `pip install minatar`.
# As in gymnax's version of the game, actions are not sticky, and an episode has at most 1,000 steps.
#
#   python -m actors.launch ppo-minatar.yaml

env:
  factory: minatar.gym:BaseEnv
  kwargs: {game: breakout, use_minimal_action_set: true, sticky_action_prob: 0}
  wrappers: [{wrapper: "gymnasium.wrappers:TimeLimit", kwargs: {max_episode_steps: 1000}}]

policy:
  algorithm: ppo
  model: {conv: [], activation: relu}
  lr: {start: 5e-3, end: 0}
  rollout_steps: 8192
  batch_size: 1024
  epochs: 4

collector: {count: 2, envs: 32, inference: collector}
evaluator: {episodes: 20, every_steps: 500_000, envs: 20}
stop: {env_steps: 10_000_000}
