# Self-play on tic-tac-toe. It needs the `multiagent` extra.
#
#   python -m actors.launch selfplay-tictactoe.yaml

env: {id: classic/tictactoe-v3}   # turn-based, with a mask in each observation

policy:
  algorithm: dqn
  model: {conv: [], hidden: [128, 128]}   # no convolutions, so that it runs on the native path
  lr: {start: 1e-3, end: 1e-4}
  n_step: 1
  batch_size: 128
  epsilon: {start: 1, end: 0.3, steps: 20_000}   # high, so that it also meets bad moves, and punishes them

replay: {samples_per_insert: 32}

league:
  opponents: uniform      # over a pool of earlier selves, one for a whole game
  every_steps: 20_000
  pool: 8
  mirror: 0.5             # in half of the games it plays itself as it is now, and learns from both seats

evaluator:                # in a zero-sum game, only a fixed opponent can show progress
  opponents: [random]
  metric: -loss_rate
  episodes: 200
  envs: 50
  every_steps: 20_000
  confirm_episodes: 1000

stop: {mean_return: -0.005, env_steps: 1_000_000}
