"""Your own algorithm: soft Q-learning, written whole, balances CartPole.

It shows the four things that an algorithm provides: its settings, what it needs of the runtime, how it
acts, and its loss. Collectors, replay, the evaluator, checkpoints and native speed come with no further code.

Soft Q-learning acts by a softmax of Q / temperature, and replaces the maximum in DQN's target by
temperature * logsumexp(Q / temperature).

    python examples/own_algorithm.py
"""

from typing import Any

import torch
from torch import Tensor

import repertory
from repertory.parts import (
    Algorithm,
    Explorer,
    ModelSpec,
    PolicySettings,
    Spaces,
    TargetUpdate,
    TransitionRows,
    Transitions,
)


class SoftQ(Algorithm):
    """Soft Q-learning, for a Discrete action space."""

    class Settings(PolicySettings):
        """These are keys under `policy`, beside the shared ones such as `lr` and `gamma`."""

        temperature: float = 0.1
        n_step: int = 5
        target_share: float = 0.1  # how far the target network moves toward the trained one at each update

    def __init__(self, settings: Settings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        # The default network, with one output, `q`, which acting needs too.
        heads = {"q": self.actions.logits}
        self.model = ModelSpec(spaces.observation, settings.model, heads, ("q",), "relu")
        self.wants = Transitions(settings.batch_size, settings.n_step, settings.gamma)
        self.target_update = TargetUpdate(share=settings.target_share)  # This gives the loss `model.target`.

    def draw_noise(self, explorer: Explorer, rows: int) -> dict[str, Any]:
        """Draws Gumbel noise, with which an argmax is a draw from the softmax."""
        return {"gumbel": explorer.rng.gumbel(size=(rows, self.actions.logits))}

    def act(self, model: Any, observation: Tensor, state: None, mask: None, noise: Any) -> Tensor:
        """Chooses an action for each row.

        Without noise it is the greedy one, which is scored and exported.
        """
        logits: Tensor = model["q"](observation) / self.settings.temperature
        return (logits if noise is None else logits + noise["gumbel"]).argmax(1)

    def loss(self, model: Any, batch: TransitionRows) -> dict[str, Any]:
        """Returns `loss`, which is minimised. Any other entry becomes a curve under `learner/`."""
        temperature = self.settings.temperature
        with torch.no_grad():
            next_q = model.target["q"](batch.next_observation)
            next_value = temperature * torch.logsumexp(next_q / temperature, dim=1)
            # `reward` is the discounted sum over n steps. `discount` is gamma ** n, or 0 after termination.
            target = batch.reward + batch.discount * next_value
        q = model["q"](batch.observation).gather(1, batch.action[:, None]).squeeze(1)
        return {"loss": torch.nn.functional.smooth_l1_loss(q, target), "q": q.mean()}


def main() -> None:
    config = {
        "env": {"id": "CartPole-v1"},
        "policy": {"temperature": 0.5, "n_step": 10, "gamma": 0.97, "lr": 0.003, "batch_size": 128},
        "replay": {"sampler": "uniform", "samples_per_insert": 8},
        "collector": {"count": 1},
        "evaluator": {"episodes": 10, "every_steps": 2_000},
        "stop": {"mean_return": 150, "env_steps": 500_000},
    }
    result = repertory.train(config, algorithm=SoftQ)

    print(
        f"The pole stays up for {result.best_return:.0f} steps. With random pushes it falls after about 22."
    )
    assert result.status == "solved"


if __name__ == "__main__":
    main()
