"""Learning from logs: a table of past decisions becomes a data set, and IQL learns a better rule from it.

A workshop noted, for each machine and each day, its wear, whether it was serviced, and what that day cost.
Its staff followed habits of their own. No simulator is needed to learn from those notes. This program has
one only to make the table up, and to check the result.

    python examples/logged_decisions.py
"""

import csv
import itertools
import os
import warnings
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import gymnasium
import minari
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import repertory

WEAR, SERVICE = spaces.Box(0, 1, (1,)), spaces.Discrete(2)


class Machine(gymnasium.Env[Any, Any]):
    """A service costs 1 and takes the wear away. A worn machine wastes more each day."""

    observation_space, action_space = WEAR, SERVICE

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.wear, self.day = 0.0, 0
        return np.array([self.wear], np.float32), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        cost = 1 if action else 2 * self.wear**2
        self.wear = 0 if action else min(self.wear + self.np_random.uniform(0, 0.2), 1)
        self.day += 1
        return np.array([self.wear], np.float32), -cost, False, self.day == 100, {}


def write_log(path: Path) -> None:
    """Makes up the workshop's table. Each machine's keeper services it at random, at a rate of their own."""
    rng, machine = np.random.default_rng(0), Machine()
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["machine", "day", "wear", "serviced", "cost"])
        for number in range(100):
            (wear,), _ = machine.reset(seed=number)
            rate = rng.uniform(0.02, 0.5)
            for day in range(100):
                serviced = int(rng.random() < rate)
                (next_wear,), reward, *_ = machine.step(serviced)
                table.writerow([number, day, wear, serviced, -reward])
                wear = next_wear


def to_data_set(path: Path, name: str) -> Path:
    """Makes an episode of each machine's rows, and returns the data set's folder."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: (row["machine"], int(row["day"])))
    episodes = []
    for _, group in itertools.groupby(rows, lambda row: row["machine"]):
        days = list(group)
        steps = days[:-1]  # What the last day's decision led to is unknown, so only its wear is used.
        episodes.append(
            EpisodeBuffer(
                observations=[np.array([day["wear"]], np.float32) for day in days],
                actions=[int(day["serviced"]) for day in steps],
                rewards=[-float(day["cost"]) for day in steps],
                terminations=[False] * len(steps),  # The log ends, but the machine goes on.
                truncations=[day is steps[-1] for day in steps],
            )
        )
    with warnings.catch_warnings(action="ignore"):  # Minari asks for an author, a description and more.
        data_set = minari.create_dataset_from_buffers(
            name, episodes, observation_space=WEAR, action_space=SERVICE
        )
    return Path(data_set.spec.data_path).parent


def main() -> None:
    Path("runs").mkdir(exist_ok=True)
    folder = Path(mkdtemp(prefix="workshop-", dir="runs")).absolute()
    os.environ["MINARI_DATASETS_PATH"] = str(folder)  # Minari's own default is ~/.minari/datasets.
    write_log(folder / "log.csv")
    config = {
        "data": {"source": to_data_set(folder / "log.csv", "workshop-v0")},
        "policy": {
            "algorithm": "iql",
            "model": {"hidden": [32, 32]},
            "gamma": 0.9,
            "lr": 0.003,
            "tau": 0.05,
            "beta": 10,
        },
        "stop": {"updates": 3000},
    }
    result = repertory.train(config)

    learned = -repertory.evaluate(result.run_dir, Machine, episodes=30)["mean_return"] / 100
    logged = np.loadtxt(folder / "log.csv", delimiter=",", skiprows=1)[:, -1].mean()
    print(f"The learned rule costs {learned:.2f} a day, where the logged decisions cost {logged:.2f}.")
    assert learned < 0.75 * logged


if __name__ == "__main__":
    main()
