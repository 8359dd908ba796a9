"""Extending an algorithm: PPO with curiosity opens a combination lock that plain PPO never does.

The lock pays nothing until 30 choices in a row are right, which takes chance over a billion steps. Random
network distillation (Burda et al., 2019) pays a bonus for observations that are new. One network is fixed at
its random start, and another learns to copy it. The copy is poor where the agent has seldom been.

    python examples/curiosity.py
"""

from typing import Any

import gymnasium
import numpy as np

import repertory
from repertory.native import STEP
from repertory.parts import PPO, Batch, Spaces, Trainer

CODE = np.random.default_rng(0).integers(2, size=30)


class Lock(gymnasium.Env[Any, Any]):
    """Shows how many digits of the code are right so far. A wrong digit starts it over."""

    observation_space = gymnasium.spaces.Discrete(len(CODE) + 1)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.right = self.tries = 0
        return self.right, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        self.right = self.right + 1 if action == CODE[self.right] else 0
        self.tries += 1
        opened = self.right == len(CODE)
        return self.right, float(opened), opened, self.tries == 100, {}


class Curious(PPO):
    """PPO with a bonus for the novelty of the observation that each step leads to."""

    class Settings(PPO.Settings):  # type: ignore[misc, valid-type]
        curiosity: float = 1  # the bonus's standard deviation

    settings: Settings

    def __init__(self, settings: Settings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.model = self.model.plus(heads={"fixed": 32, "copy": 32})

    def targets(self, trainer: Trainer, batch: Batch, reward: Any) -> dict[str, Any]:
        """Adds the bonus to the round's rewards, from which PPO then computes its advantages."""
        outputs = trainer.predict(batch.data, ["fixed", "copy"])
        novelty = np.square(outputs["copy"] - outputs["fixed"]).mean(1)
        bonus = np.roll(novelty, -1)  # A step's next observation is in the next row.
        steps = bonus[batch.host["mark"] == STEP]
        bonus = (bonus - steps.mean()) / (steps.std() + 1e-8)
        return super().targets(trainer, batch, reward + self.settings.curiosity * bonus)

    def loss(self, model: Any, batch: Any) -> dict[str, Any]:
        """Also trains the copy. The fixed network gets no gradient, so it never changes."""
        results = super().loss(model, batch)
        outputs = model(batch.observation, ["fixed", "copy"])
        error = (outputs["copy"] - outputs["fixed"].detach()).square().mean()
        return results | {"loss": results["loss"] + error, "novelty": error}


def main() -> None:
    config = {
        "policy": {"epochs": 4, "normalize_rewards": False},
        "evaluator": {"episodes": 1, "every_steps": 10_000},
        "stop": {"mean_return": 1, "env_steps": 100_000},
        "cluster": {"mode": "serial"},  # so that each seed gives one result
    }
    curious = repertory.train(config, env=Lock, algorithm=Curious)
    plain = repertory.train(config, env=Lock, algorithm=PPO)

    print(
        f"With curiosity, PPO scores {curious.best_return:g} after {curious.env_steps:,} steps. Without it,"
        f" PPO scores {plain.best_return:g} after {plain.env_steps:,}. An open lock scores 1."
    )
    assert (curious.best_return, plain.best_return) == (1, 0)


if __name__ == "__main__":
    main()
