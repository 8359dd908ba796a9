# PSRO on Kuhn poker: best responses to the equilibrium of those before them.
#
#   python -m actors.launch psro-kuhn.yaml

env: {id: repertory/Kuhn-v0}

policy:
  algorithm: dqn
  model: {hidden: []}     # on 12 one-hot observations, this is a table
  gamma: 1
  n_step: 1
  huber: 10               # a best response needs mean winnings, and clipped errors would give a median
  lr: 3e-3
  batch_size: 256
  target_every: 20
  epsilon: 0.5

collector: {count: 1, envs: 128, fragment: 8}
replay: {sampler: uniform, capacity: 20_000, samples_per_insert: 8}   # small, to forget earlier opponents

league:
  opponents: psro
  every_steps: 60_000     # of training against each mixture
  pool: 24
  games: 1_000            # for each entry of the payoff table

evaluator:                # it scores the mixture, which is also what load_policy gives
  metric: -exploitability # exact, from the environment's own judge
  episodes: 100
  envs: 200
  every_steps: null       # only when the mixture changes

stop: {mean_return: -0.04, env_steps: 30_000_000}
