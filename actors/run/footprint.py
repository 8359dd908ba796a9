"""How much memory a run will need, apart from what its environments use themselves."""

from dataclasses import dataclass

from actors.run.plan import Plan
from actors.run.shared import regions
from actors.runtime.memory import Arena
from core import columns
from core.errors import ConfigError
from core.models.weights import weights_nbytes

_PROCESS = 40 << 20
_TORCH = 260 << 20
_MODEL_COPIES = 16  # weights, gradient, moments and target, a checkpoint and a candidate of them, and readers


def size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def reserve(plan: Plan, arena: Arena) -> None:
    count = regions(plan).size
    try:
        arena.reserve(count)
    except OSError as error:
        raise ConfigError(f"cannot reserve {size(count)} of shared memory: {error.strerror}") from None


@dataclass(frozen=True)
class Footprint:
    replay: int
    shared: int
    processes: int

    @classmethod
    def of(cls, plan: Plan) -> "Footprint":
        policies, head = plan.policies, not plan.attached
        learners = plan.config.learner.count * head
        torches = learners if learners > 1 or any(policy.why_torch for policy in policies) else 0
        if any(not policy.acting.native for policy in policies):
            torches += head and plan.config.evaluator.episodes > 0
            torches += plan.collectors * (plan.inference == "collector")
        simulators = (
            plan.collectors * plan.groups * plan.envs * (plan.config.collector.manager == "subprocess")
        )
        processes, replay = _PROCESS * (len(plan.units) + 2 + simulators) + _TORCH * torches, 0
        for policy in policies:
            logs = columns.nbytes(policy.logged, policy.log_rows + 2 * policy.lanes)
            processes += plan.collectors * plan.groups * logs + _MODEL_COPIES * weights_nbytes(policy.weights)
            if head:
                processes += columns.nbytes(policy.batch, policy.batch_rows)  # the learner's shuffled copy
                replay += policy.table.nbytes
        return cls(replay, regions(plan).size, processes)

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
