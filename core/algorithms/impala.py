"""IMPALA (Espeholt et al., 2018): one V-trace policy-gradient update on each batch, while collectors go on.

The loss is in `actor_critic`, and the update is in `on_policy`.
"""

from pydantic import Field

from repertory.core.algorithms.context import Batch
from repertory.core.algorithms.on_policy import Lag, OnPolicy, OnPolicySettings, Steps
from repertory.core.backends.interface import Trainer
from repertory.core.data.columns import Array, Columns
from repertory.core.data.policy_spaces import Spaces
from repertory.core.settings.schedule import NumberOrSchedule, Schedule
from repertory.core.settings.types import Flag, Fraction, Positive
from repertory.native import returns


class IMPALASettings(OnPolicySettings):
    """IMPALA's keys under `policy`."""

    lr: Schedule = Field(default=2e-3)  # type: ignore[assignment]
    batch_size: Steps = 256
    """The number of agent steps in one update, over all learners. Each batch is also one round."""
    lag: Lag = 4
    """The number of updates by which collecting may run ahead of training. At 0, the collectors and the
    learner take turns."""
    entropy: NumberOrSchedule = Field(default=0.01)  # type: ignore[assignment]
    normalize_advantage: Flag = False
    normalize_rewards: Flag = True
    vtrace_lambda: Fraction = 1
    """The λ of the V-trace targets. Lower values rely more on the critic, and higher values more on the
    rewards that followed."""
    rho_max: Positive = 1
    """V-trace's upper limit on the importance weight of a step's own temporal-difference error."""
    c_max: Positive = 1
    """V-trace's upper limit on the importance weights of the trace, which carries later errors back to
    earlier steps."""


class IMPALA(OnPolicy):
    """The importance-weighted actor-critic, which trains on each step once while its collectors go on.

    It has PPO's network, and its loss finds the same columns. Its batches are `Rounds` of one update each.
    The loss follows the plain policy gradient, on advantages and targets from V-trace.
    """

    Settings = IMPALASettings
    settings: IMPALASettings

    def __init__(self, settings: IMPALASettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces, steps=settings.batch_size, epochs=1)

    def targets(self, trainer: Trainer, batch: Batch, reward: Array) -> Columns:
        """Computes the critic's targets and the advantages by V-trace."""
        settings = self.settings
        value, log_prob = self.values_and_log_probs(trainer, batch, policy=True)
        target, advantage = returns.vtrace(
            reward,
            value,
            log_ratio=log_prob - batch.host["log_prob"],
            mark=batch.host["mark"],
            gamma=settings.gamma,
            lam=settings.vtrace_lambda,
            rho_max=settings.rho_max,
            c_max=settings.c_max,
        )
        # With the present log-probabilities in place of the recorded ones, the loss's ratio is 1.
        return {"advantage": advantage, "old_value": value, "target": target, "log_prob": log_prob}
