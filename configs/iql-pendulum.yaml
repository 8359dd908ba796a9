# IQL learns Pendulum from a record of random play. It needs the `data` extra.
#
#   repertory record random env.id=Pendulum-v1 --episodes 500 --out pendulum-random
#   python -m actors.launch iql-pendulum.yaml

data: {source: pendulum-random}
env: {id: Pendulum-v1}            # only for the scores; without it, the run still learns

policy:
  algorithm: iql
  model: {hidden: [128, 128]}
  expectile: 0.9                  # high, since the best of random actions is far above their mean
  beta: 3

evaluator: {episodes: 20, envs: 20}
stop: {updates: 50_000}
