"""Extending an algorithm: PPO with curiosity drives a car up a hill that plain PPO never finds the top of.

MountainCar gives no hint until the car is at the top, and random pushes never get it there. Random network
distillation (Burda et al., 2019) pays a bonus for observations that are new. One network is fixed at its
random start, and another learns to copy it. The copy is poor where the agent has seldom been.

    python examples/curiosity.py
"""

from typing import Any

import numpy as np

import repertory
from repertory.native import STEP
from repertory.parts import PPO, Batch, Spaces, Trainer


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
        "env": {"id": "MountainCar-v0"},
        "policy": {"epochs": 4, "normalize_observations": True, "normalize_rewards": False},
        "evaluator": {"episodes": 10, "every_steps": 10_000},
        "stop": {"mean_return": -160, "env_steps": 1_000_000},
        "cluster": {"mode": "serial"},  # so that each seed gives one result
    }
    curious = repertory.train(config, algorithm=Curious)
    plain = repertory.train(config, {"stop.env_steps": curious.env_steps}, algorithm=PPO)

    print(
        f"After {curious.env_steps:,} steps, the curious car scores {curious.best_return:.0f}, and the plain"
        f" one {plain.best_return:.0f}. A car that never reaches the top scores -200."
    )
    assert curious.status == "solved" and plain.best_return == -200


if __name__ == "__main__":
    main()
