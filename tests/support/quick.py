"""Settings with which each algorithm learns a tiny task in seconds."""

SMALL = {"model": {"hidden": [32]}, "lr": 0.003}
QUICK = {
    "dqn": {"policy": SMALL | {"epsilon": {"steps": 2000}}, "replay.warmup": 200},
    "ppo": {"policy": SMALL | {"rollout_steps": 256, "batch_size": 64, "epochs": 4}},
    "appo": {"policy": SMALL | {"rollout_steps": 256, "batch_size": 64}},
    "impala": {"policy": SMALL | {"batch_size": 64, "entropy": 0}},
    "a3c": {"policy": SMALL | {"entropy": 0}, "collector.fragment": 4},
    "sac": {
        "policy": SMALL | {"batch_size": 32, "random_steps": 200, "temperature": 0.1},
        "replay": {"warmup": 200, "samples_per_insert": 16},
    },
    "td3": {
        "policy": SMALL | {"batch_size": 32, "random_steps": 200, "action_noise": 0.3},
        "replay": {"warmup": 200, "samples_per_insert": 16},
    },
}
DISCRETE = ["dqn", "ppo", "appo", "impala", "a3c"]


def until(score, episodes=30, env_steps=300_000):
    evaluator = {"episodes": episodes, "every_steps": 1024}
    return {"evaluator": evaluator, "stop": {"mean_return": score, "env_steps": env_steps}}
