"""The workloads whose speed comes with a score. Every contender trains for the same number of env steps.

Peers import this from their own environments, so it needs nothing.
"""

from typing import Any, NamedTuple

EPISODES = 100  # on which the last policy is scored, greedily


class Training(NamedTuple):
    """One workload, as Repertory's config and what is laid over it. Nothing is scored while it is timed."""

    config: dict[str, Any] | str
    env_steps: int
    overrides: dict[str, Any]
    measure: str = "return"

    def settings(self, seed: int) -> dict[str, Any]:
        return self.overrides | {"seed": seed, "evaluator.episodes": 0, "stop.env_steps": self.env_steps}


_PPO = {"algorithm": "ppo", "entropy": 0, "log_std": 0, "normalize_rewards": False, "batch_size": 256}
_PENDULUM = {
    "env": {"id": "Pendulum-v1"},
    "policy": _PPO
    | {"rollout_steps": 4096, "epochs": 2, "lr": 1e-3, "gamma": 0.9, "scale_actions": True}
    | {"model": {"activation": "relu"}},
}
_CARTPOLES = {
    "env": {"id": "CartPole-v1"},
    "policy": _PPO | {"rollout_steps": 8192, "epochs": 4, "lr": 3e-4},
    "collector": {"count": 2, "envs": 256},
}
_COMPILED = {"env.vector": "compiled"}
TRAININGS = {
    "pendulum": Training(_PENDULUM, 100 * 4096, {"collector.count": 2, "collector.envs": 2}),
    "pendulum-compiled": Training(
        _PENDULUM, 500 * 4096, _COMPILED | {"collector.count": 1, "collector.envs": 4}
    ),
    "ppo-batched": Training(_CARTPOLES, 250 * 8192, _COMPILED),
    "ppo-batched-gymnasium": Training(_CARTPOLES, 250 * 8192, {"env.vector": True}),
    "berth": Training("berth.yaml", 8000, {"env.kwargs.vessels": 200}, "info/saving"),
}
