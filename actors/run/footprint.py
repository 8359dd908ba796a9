"""How much memory a run will need, apart from what its environments use themselves."""

from dataclasses import dataclass

from actors.run.plan import Plan
from actors.run.shared import regions
from core import columns
from core.errors import ConfigError
from core.models.weights import weights_nbytes

_PROCESS = 40 << 20
_TORCH = 260 << 20
_MODEL_COPIES = 16  # weights, gradient, moments and target, a checkpoint and a candidate of them, and readers


def size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


@dataclass(frozen=True)
class Footprint:
    replay: int
    shared: int
    processes: int

    @classmethod
    def of(cls, plan: Plan) -> "Footprint":
        policies, evaluators = plan.policies, int(plan.config.evaluator.episodes > 0)
        torches = int(any(policy.why_torch for policy in policies))
        if any(not policy.acting.native for policy in policies):
            torches += evaluators + plan.collectors * (plan.inference == "collector")
        processes = _PROCESS * (len(plan.units) + 2) + _TORCH * torches
        for policy in policies:
            logs = columns.nbytes(policy.fragment, policy.fragment_rows + 2 * policy.lanes)
            processes += plan.collectors * plan.groups * logs + _MODEL_COPIES * weights_nbytes(policy.weights)
            processes += columns.nbytes(policy.batch, policy.batch_rows)  # the learner's shuffled copy
        return cls(sum(policy.table.nbytes for policy in policies), regions(plan).size, processes)

    @property
    def total(self) -> int:
        return self.replay + self.shared + self.processes

    def __str__(self) -> str:
        parts = f"replay {size(self.replay)}, shared {size(self.shared)}, processes {size(self.processes)}"
        return f"about {size(self.total)} ({parts})"

    def refusal(self, available: int) -> ConfigError:
        key, advice = "collector", "collector.count, collector.envs, collector.fragment or the model's size"
        if self.replay > self.total / 2:
            key, advice = "replay.capacity", "replay.capacity (for PPO, policy.rollout_steps)"
        return ConfigError(
            f"the run needs {self} of memory, but {size(available)} is available; lower {advice}", key
        )
