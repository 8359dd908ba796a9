# APPO on CartPole: PPO whose collectors go on during an update.
#
#   python -m actors.launch appo.yaml

env: {id: CartPole-v1}

policy:
  algorithm: appo
  rollout_steps: 1024
  epochs: 4
  lag: 2                # rounds by which collecting may run ahead; replay/lag shows how far it does

evaluator: {episodes: 10, every_steps: 10_000, confirm_episodes: 50}
stop: {mean_return: 485, env_steps: 500_000}
