"""Settings and spaces on which two backends are held to each other."""

ODD = {"model": {"hidden": [19, 33]}, "batch_size": 13, "lr": 0.003}
DQN_ = {"algorithm": "dqn", "target_every": 4, **ODD}
PPO_ = {"algorithm": "ppo", "rollout_steps": 39, "epochs": 3, "entropy": 0.05, **ODD}
SAC_ = {"algorithm": "sac", "tau": 0.3, "random_steps": 0, **ODD}
CASES = {
    "ppo masked": (PPO_ | {"normalize_observations": True, "normalize_rewards": True}, "masked", "discrete"),
    "sac": (SAC_ | {"policy_delay": 2, "actor_lr": 0.001, "temperature_lr": 0.01}, "box", "bounded"),
    "sac single": (
        SAC_ | {"critics": 1, "tune_temperature": False, "normalize_observations": True},
        "nested",
        "box",
    ),
    "dqn": (DQN_, "box", "discrete"),
    "dqn dueling": (
        DQN_ | {"dueling": True, "weight_decay": 0.1, "max_grad_norm": 0.1},
        "nested",
        "discrete",
    ),
    "dqn single": (DQN_ | {"double": False, "model": {"hidden": []}}, "multi_discrete", "discrete"),
    "ppo": (PPO_ | {"batch_size": 16, "clip": {"start": 0.1, "end": 0.01, "steps": 3}}, "tuple", "discrete"),
    "ppo continuous": (PPO_ | {"value_clip": 0.01, "weight_decay": 0.01}, "bytes", "bounded"),
}
# On a CPU, the textbook's cases cover these.
ON_GPU = CASES | {
    "dqn masked": (DQN_ | {"normalize_observations": True}, "masked", "discrete"),
    "dqn branched": (DQN_ | {"dueling": True, "huber": 2.5}, "box", "multi_discrete"),
    "ppo hybrid": (PPO_, "box", "hybrid"),
    "appo": (PPO_ | {"algorithm": "appo"}, "box", "multi_discrete"),
    "impala": ({"algorithm": "impala", **ODD, "batch_size": 39}, "box", "bounded"),
    "cnn": (DQN_ | {"model": {}, "lr": 1e-5}, "image", "discrete"),
    "cnn, channels last": (PPO_ | {"model": {}, "lr": 1e-5}, "image_last", "discrete"),
    "quantiles": (DQN_ | {"quantiles": 5, "dueling": True}, "masked", "discrete"),
    "sac hybrid": (SAC_, "box", "hybrid"),
    "td3": (SAC_ | {"algorithm": "td3"}, "box", "bounded"),
    "iql": ({"algorithm": "iql", **ODD}, "box", "hybrid"),
    "bc": ({"algorithm": "bc", **ODD}, "box", "hybrid"),
    "rmsprop": (DQN_ | {"optimizer": "rmsprop"}, "box", "discrete"),
}
