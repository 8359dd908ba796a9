# IMPALA on CartPole: one V-trace update on each batch.
#
#   python -m actors.launch impala.yaml

env: {id: CartPole-v1}

policy:
  algorithm: impala
  batch_size: 256       # agent steps, each used once
  lr: 2e-3
  lag: 4                # updates by which collecting may run ahead; replay/lag shows how far it does

evaluator: {episodes: 10, every_steps: 10_000, confirm_episodes: 50}
stop: {mean_return: 485, env_steps: 500_000}
