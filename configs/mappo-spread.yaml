# MAPPO: three agents share a policy and cover three landmarks. It needs the `multiagent` extra.
#
#   python -m actors.launch mappo-spread.yaml

env: {id: mpe/simple_spread-v4}

policy:
  algorithm: ppo
  critic: state                   # the critic also sees the global state; the actors only their own
  gamma: 0.9
  lr: 1e-3
  rollout_steps: 3600             # agent steps: 48 episodes
  batch_size: 300
  epochs: 8
  entropy: 0.01
  normalize_observations: true
  normalize_rewards: true

evaluator: {episodes: 20, envs: 20, every_steps: 12_000, confirm_episodes: 100}
stop: {mean_return: -18.5, env_steps: 2_000_000}   # of one agent; stop.mean_return=null trains on
