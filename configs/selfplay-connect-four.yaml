# Self-play on Connect Four. It needs the `multiagent` extra.
#
#   python -m actors.launch selfplay-connect-four.yaml

env: {id: classic/connect_four-v3}

policy:
  algorithm: ppo
  model: {conv: [], hidden: [128, 128], activation: relu}
  lr: 1e-3
  rollout_steps: 2048
  epochs: 4
  entropy: 0.03

collector: {envs: 16}

league:
  opponents: prioritized  # those that the newest snapshot does worst against come most often
  every_steps: 30_000
  pool: 8
  games: 10
  mirror: 0.3

evaluator: {opponents: [random], metric: win_rate, episodes: 100, envs: 50, every_steps: 30_000, confirm_episodes: 400}
stop: {mean_return: 0.975, env_steps: 2_000_000}
