"""A whole study: an attention policy learns to schedule jobs, and is compared with a dispatching rule.

It shows a masked environment, a model of your own, a curriculum, a baseline on the run's curves, a callback,
logging to MLflow, a comparison on paired episodes, a report and an export. MLflow's records go to `mlflow.db`
in the working folder, unless `MLFLOW_TRACKING_URI` says otherwise. It needs the `mlflow` extra.

    python examples/scheduling.py
"""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

import repertory

Observation = dict[str, NDArray[Any]]

SLOTS = 8  # the most jobs in an episode
LENGTH, WEIGHT, DUE = range(3)  # the columns of a job


class Machine(gymnasium.Env[Any, Any]):
    """One machine does some jobs in the order chosen. A late job costs its weight for each hour."""

    def __init__(self, jobs: int = SLOTS) -> None:
        self.count = jobs
        self.observation_space = gymnasium.spaces.Dict(
            jobs=gymnasium.spaces.Box(-SLOTS, SLOTS, (SLOTS, 3)),
            action_mask=gymnasium.spaces.MultiBinary(SLOTS),
        )
        self.action_space = gymnasium.spaces.Discrete(SLOTS)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self.waiting = np.arange(SLOTS) < self.count
        self.jobs = self.np_random.uniform(0.1, 1, (SLOTS, 3)).astype(np.float32)
        self.jobs[:, DUE] *= self.jobs[self.waiting, LENGTH].sum()
        return self.observe(), {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        assert self.waiting[action], "the mask forbids a job that is done"
        length = self.jobs[action, LENGTH]
        # Every waiting job pays for the part of this stretch in which it is late.
        late_hours = np.clip(length - self.jobs[:, DUE], 0, length)
        cost = float((late_hours * self.jobs[:, WEIGHT])[self.waiting].sum())
        self.jobs[:, DUE] -= length  # Due times are counted from now.
        self.waiting[action] = False
        return self.observe(), -cost, not self.waiting.any(), False, {}

    def observe(self) -> Observation:
        return {"jobs": self.jobs * self.waiting[:, None], "action_mask": self.waiting.astype(np.int8)}


class Attention(nn.Module):
    """Lets each waiting job attend to the others, and then scores it. It works for any number of jobs."""

    def __init__(self, space: gymnasium.spaces.Dict, outputs: Mapping[str, int], width: int = 32) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(3, width), nn.ReLU(), nn.Linear(width, width))
        self.attend = nn.TransformerEncoderLayer(width, 2, width, dropout=0, batch_first=True)
        self.heads = nn.Linear(width, 2)

    def forward(self, observation: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        waiting = observation["action_mask"] != 0
        jobs = self.attend(self.embed(observation["jobs"]), src_key_padding_mask=~waiting)
        score, cost = self.heads(jobs).unbind(2)
        return {"policy": score, "value": (cost * waiting).sum(1, keepdim=True)}


def earliest_due_date(observation: Observation) -> int:
    return int(np.where(observation["action_mask"], observation["jobs"][:, DUE], np.inf).argmin())


def show(event: repertory.Event) -> None:
    if event.kind == "evaluation":
        row = event.metrics
        print(
            f"stage {row['curriculum/stage']}, {event.env_steps:>6,} steps: {row['evaluator/score']:.2f},"
            f" against {row['baseline/earliest_due_date']:.2f} for the rule"
        )


def main() -> None:
    config = {
        "env": {
            "curriculum": [
                {"kwargs": {"jobs": 4}, "until": {"mean_return": -0.3, "env_steps": 8_000}},
                {"kwargs": {"jobs": 8}},
            ]
        },
        "policy": {
            "algorithm": "ppo",
            "gamma": 1,
            "rollout_steps": 1024,
            "epochs": 4,
            "lr": {"schedule": "cosine", "start": 5e-3, "end": 0},
        },
        "collector": {"count": 1, "envs": 32},
        "evaluator": {"episodes": 32, "envs": 32, "every_steps": 4096, "baselines": [earliest_due_date]},
        "metrics": {"loggers": ["mlflow"]},
        "stop": {"env_steps": 40_960},
    }
    run_dir = repertory.train(config, env=Machine, model=Attention, callbacks=[show], quiet=True).run_dir
    repertory.report(run_dir, "report.html")

    result = repertory.evaluate(run_dir, Machine, episodes=300, model=Attention, baselines=earliest_due_date)
    rule = result["baselines"]["earliest_due_date"]
    low, high = rule["difference_interval"]
    print(f"Cost of lateness: {-result['mean_return']:.2f} learned, {-rule['mean_return']:.2f} by the rule.")
    print(f"On the same 300 episodes the policy saves {low:.2f} to {high:.2f}, with 95% confidence.")

    # The exported program needs neither Repertory nor this file. Here it plays the first episode again.
    repertory.export(run_dir, "scheduler.pt2", model=Attention)
    program, env = torch.export.load("scheduler.pt2").module(), Machine()
    observation, _ = env.reset(seed=result["seeds"][0])
    total = 0.0
    for _ in range(SLOTS):
        (action,) = program(*(torch.tensor(observation[key][None]) for key in ("jobs", "action_mask")))
        observation, reward, *_ = env.step(int(action))
        total += reward
    assert low > 0 and np.isclose(total, result["returns"][0])


if __name__ == "__main__":
    main()
