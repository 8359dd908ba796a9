# SAC with hindsight replay rolls a ball to a goal in a maze. It needs `pip install gymnasium-robotics`.
#
#   python -m actors.launch sac-her-maze.yaml

env:
  id: "gymnasium_robotics:PointMaze_UMaze-v3"
  kwargs: {continuing_task: false}    # an episode ends at the goal, with its only reward

policy:
  algorithm: sac
  model: {hidden: [128, 128]}
  gamma: 0.98
  temperature: 0.02
  random_steps: 5_000

replay:
  her: {goals: 4, strategy: future}
  samples_per_insert: 128         # one update for every 2 steps
  warmup: 5_000

collector: {count: 1, envs: 4, fragment: 8}
evaluator: {episodes: 20, envs: 20, every_steps: 10_000, metric: info/success}
stop: {mean_return: 0.99, env_steps: 100_000}
