# QMIX: two agents that see two squares around them must lift food together. It needs `pip install lbforaging`.
#
#   python -m actors.launch qmix-foraging.yaml

env: {id: "lbforaging:Foraging-2s-8x8-2p-2f-coop-v3"}

policy:
  algorithm: qmix
  model: {recurrent: gru, hidden: [64]}
  team_reward: sum
  gamma: 0.95
  lr: 5e-4
  batch_size: 320                 # steps of the whole team, in 32 sequences
  unroll_len: 10
  burn_in: 2
  target_every: 200
  epsilon: {steps: 200_000}
  normalize_observations: true

replay:
  capacity: 250_000
  samples_per_insert: 8

evaluator: {episodes: 50, envs: 50, every_steps: 50_000, confirm_episodes: 200, metric: info/team_return}
stop: {mean_return: 0.95, env_steps: 2_000_000}
