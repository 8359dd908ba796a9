# The run. Further entries, such as my_envs.py, are files beside it that the head and the collectors import.
apiVersion: v1
kind: ConfigMap
metadata:
  name: repertory-config
data:
  run.yaml: |
    env: {id: CartPole-v1}
    policy:
      algorithm: dqn
      model: {hidden: [128, 128]}
      lr: 2e-3
      target_every: 100
      epsilon: {start: 1.0, end: 0.1, steps: 10_000}
    collector: {count: 0, envs: 8}   # none in the head's pod
    evaluator: {episodes: 10, every_steps: 2_500}
    stop: {mean_return: 475, env_steps: 200_000}
