"""IMPALA (Espeholt et al., 2018): one V-trace policy-gradient step on each batch of lagging steps."""

from pydantic import Field

from core.algorithms.base import Batch
from core.algorithms.rounds import Lag, OnRounds, RoundSettings, Steps
from core.columns import Array, Columns
from core.config.fields import Flag, Fraction, NonNegative, Positive
from core.config.schedule import Schedule
from core.models.interface import Trainer
from core.spaces import Spaces
from native import returns


class IMPALASettings(RoundSettings):
    lr: Schedule = Field(default=2e-3)  # type: ignore[assignment]
    batch_size: Steps = 256
    """agent steps in one update, which is also a round"""
    lag: Lag = 4
    entropy: NonNegative = 0.01
    normalize_advantage: Flag = False
    normalize_rewards: Flag = True
    vtrace_lambda: Fraction = 1
    """the λ of its returns"""
    rho_max: Positive = 1
    """V-trace's limit on a step's own weight"""
    c_max: Positive = 1
    """and on the weights of the trace"""


class IMPALA(OnRounds):
    Settings = IMPALASettings
    settings: IMPALASettings

    def __init__(self, settings: IMPALASettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces, settings.batch_size, epochs=1)

    def targets(self, trainer: Trainer, batch: Batch, reward: Array) -> Columns:
        settings, host = self.settings, batch.host
        value, log_prob = self.appraise(trainer, batch, policy=True)
        target, advantage = returns.vtrace(
            reward, value, log_prob - host["log_prob"], host["mark"],
            settings.gamma, settings.vtrace_lambda, settings.rho_max, settings.c_max,
        )  # fmt: skip
        return {"advantage": advantage, "old_value": value, "target": target, "log_prob": log_prob}
