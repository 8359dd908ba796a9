"""The subclass of the `dqn-loss` workload, which is the one in the manual's page on extending."""

from typing import Any

from repertory.parts import DQN


class Predicting(DQN):
    """Also learns to predict the reward."""

    def __init__(self, settings: Any, spaces: Any) -> None:
        super().__init__(settings, spaces)
        self.model = self.model.plus(heads={"reward": 1})

    def loss(self, model: Any, batch: Any) -> dict[str, Any]:
        results = super().loss(model, batch)
        predicted = model(batch["observation"])["reward"][:, 0]
        error = (predicted - batch["reward"]).square().mean()
        return results | {"loss": results["loss"] + 0.1 * error, "prediction_error": error}
