"""What an algorithm or a batch of environments of your own is made from.

Subclass a built-in algorithm to change its loss or its update, or `Algorithm` to write a whole one. Subclass
`BatchEnv` to step many environments in place. `Batch`, `BatchArrays`, `Explorer`, `Learning`, `Rows`,
`Spaces`, `Store` and `Trainer` are what your code is given, and serve as annotations.
"""

from repertory.actors.learning.hooks import Learning
from repertory.core.algorithms.a3c import A3C
from repertory.core.algorithms.appo import APPO
from repertory.core.algorithms.base import Algorithm
from repertory.core.algorithms.bc import BC
from repertory.core.algorithms.context import Batch, Explorer
from repertory.core.algorithms.dqn import DQN
from repertory.core.algorithms.impala import IMPALA
from repertory.core.algorithms.iql import IQL
from repertory.core.algorithms.objectives import Objective, TargetUpdate
from repertory.core.algorithms.ppo import PPO
from repertory.core.algorithms.qmix import QMIX
from repertory.core.algorithms.sac import SAC
from repertory.core.algorithms.td3 import TD3
from repertory.core.algorithms.vdn import VDN
from repertory.core.backends.interface import Trainer
from repertory.core.data.columns import Field
from repertory.core.data.policy_spaces import Spaces
from repertory.core.data.rows import RoundRows, Rows, SequenceRows, TransitionRows
from repertory.core.envs.batch_env import BatchArrays, BatchEnv
from repertory.core.models.spec import ModelSpec
from repertory.core.replay.batches import Rounds, Sequences, Transitions
from repertory.core.replay.interface import BatchSpec
from repertory.core.replay.store import Store
from repertory.core.settings.policy import PolicySettings

__all__ = [
    "A3C",
    "APPO",
    "BC",
    "DQN",
    "IMPALA",
    "IQL",
    "PPO",
    "QMIX",
    "SAC",
    "TD3",
    "VDN",
    "Algorithm",
    "Batch",
    "BatchArrays",
    "BatchEnv",
    "BatchSpec",
    "Explorer",
    "Field",
    "Learning",
    "ModelSpec",
    "Objective",
    "PolicySettings",
    "RoundRows",
    "Rounds",
    "Rows",
    "SequenceRows",
    "Sequences",
    "Spaces",
    "Store",
    "TargetUpdate",
    "Trainer",
    "TransitionRows",
    "Transitions",
]
