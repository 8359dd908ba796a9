# Behaviour cloning copies a trained SAC policy from its episodes. It needs the `data` extra.
#
#   python -m actors.launch sac.yaml run_dir=runs/teacher
#   repertory record runs/teacher --episodes 100 --out pendulum-teacher
#   python -m actors.launch bc-pendulum.yaml

data: {source: pendulum-teacher}
env: {id: Pendulum-v1}            # only for the scores; without it, the run still learns

policy:
  algorithm: bc
  like: sac                       # its weights can start sac.yaml, with learner.load
  model: {hidden: [64, 64]}

evaluator: {episodes: 20, envs: 20}
stop: {updates: 10_000}
