seed: 0
import_paths: []
env:
  id: CartPole-v1
  factory: null
  kwargs: {}
  imports: []
  vector: false
  step_timeout: 60.0
  reset_timeout: 120.0
policy:
  algorithm: dqn
  model:
    hidden: [4]
    activation: null
    conv: null
    encoder: null
    factory: null
  gamma: 0.99
  lr: 0.001
  batch_size: 64
  weight_decay: 0.0
  max_grad_norm: 10.0
  adam_eps: 1e-08
  n_step: 3
  double: true
  dueling: true
  target_every: 100
  epsilon: {schedule: linear, start: 1.0, end: 0.05, steps: 20000, base: 0.4, 
      spread: 7.0}
collector: {count: 2, envs: 2, fragment: auto, inference: auto, overlap: auto}
replay: {sampler: prioritized, capacity: 128, warmup: 64, alpha: 0.6, beta: 0.4, 
    samples_per_insert: 16.0, tolerance: auto, max_reuse: null, max_staleness: 
    null}
learner: {device: auto, count: 1, native: auto, threads: auto, load: null, 
    inference_wait: 0.002, cuda_graphs: auto, bf16: false}
evaluator: {episodes: 1, every_steps: 5000, envs: 10, confirm_episodes: null, 
    max_steps: 27000}
checkpoint: {every_seconds: 60.0, every_steps: null, every_updates: null, keep: 
    1, replay: true}
stop: {mean_return: null, env_steps: 512, updates: null, seconds: null}
supervision: {max_restarts: 10, window: 900.0, idle_timeout: 60.0, busy_timeout: 
    3600.0}
metrics: {every_seconds: 1.0}
cluster: {mode: serial, listen: null}
