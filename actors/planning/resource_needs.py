"""The memory and the open files that a run will need, apart from what its environments use themselves."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from repertory.actors.planning.plan import Plan
from repertory.actors.planning.shared_layout import regions
from repertory.actors.runtime.system import descriptors
from repertory.actors.runtime.system.arena import Arena
from repertory.core.data import columns
from repertory.core.errors import ConfigError
from repertory.core.models.weights import weights_nbytes

_PROCESS_BYTES = 40 << 20
_TORCH_BYTES = 260 << 20  # A process that imports PyTorch takes this much more.
_SUPERVISING_PROCESSES = 2  # These are the launcher and the fork server.
# The weights, their gradient, moments and target, a checkpoint and a candidate of them, and their readers.
_MODEL_COPIES = 16

LEAST_FILES = 40  # Any process may need this many open files.
_FILES_PER_PEER = 4
_FILES_PER_ENV_PROCESS = 3


def _size_text(nbytes: float) -> str:
    return f"{nbytes / 2**30:,.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:,.1f} MiB"


def _env_processes_per_collector(plan: Plan) -> int:
    return plan.groups * plan.envs if plan.config.collector.manager == "subprocess" else 0


@contextlib.contextmanager
def open_files(count: int, spare: int = 0) -> Iterator[None]:
    """Makes room for `count` more open files while the block lasts, or refuses the run.

    There is room for `spare` more besides, if the hard limit allows.
    """
    held = descriptors.count_open()
    _, hard = descriptors.limits()
    if held + count > hard:
        raise ConfigError(
            f"the run needs {count:,} open files besides the {held:,} that this process holds, but the hard"
            f" limit is {hard:,}; raise it (ulimit -Hn), or lower collector.count"
        )
    with descriptors.room_for(count + spare):
        yield


@contextlib.contextmanager
def provided_for(plan: Plan, arena: Arena) -> Iterator[None]:
    """Reserves the shared memory and the open files that a plan needs, or refuses the run.

    The actors inherit the launcher's limit on open files.
    """
    shared_bytes = regions(plan).size
    try:
        arena.reserve(shared_bytes)
    except OSError as error:
        message = f"cannot reserve {_size_text(shared_bytes)} of shared memory: {error.strerror}"
        raise ConfigError(message) from None
    needed = _files_needed(plan)
    with open_files(needed, spare=needed + 3 * plan.max_attached):
        yield


def _files_needed(plan: Plan) -> int:
    """Returns the most open files that one process of the run needs."""
    env_processes = _env_processes_per_collector(plan)
    if plan.config.cluster.mode == "serial":  # One process holds every collector, and has no peers.
        return LEAST_FILES + _FILES_PER_ENV_PROCESS * env_processes * plan.collectors
    peers = sum(len(unit.actors) for unit in plan.units)
    return LEAST_FILES + max(_FILES_PER_PEER * peers, _FILES_PER_ENV_PROCESS * env_processes)


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory that a plan will need on this machine, in bytes.

    Attributes:
        replay: The tables, once they are full.
        shared: The shared memory between the actors.
        processes: What the processes hold by themselves: interpreters, models and private buffers.
    """

    replay: int
    shared: int
    processes: int

    @classmethod
    def of(cls, plan: Plan) -> "MemoryEstimate":
        """Estimates the needs of a head's plan, or of an attached host's."""
        env_processes = plan.collectors * _env_processes_per_collector(plan)
        process_count = len(plan.units) + _SUPERVISING_PROCESSES + env_processes
        processes = _PROCESS_BYTES * process_count + _TORCH_BYTES * _torch_processes(plan)
        replay = 0
        for policy in plan.policies:
            logged_per_group = columns.nbytes(policy.logged, policy.log_rows + 2 * policy.stored_lanes)
            processes += plan.collectors * plan.groups * logged_per_group
            processes += _MODEL_COPIES * weights_nbytes(policy.weights)
            if plan.trains:
                processes += columns.nbytes(policy.batch, policy.batch_rows)  # The learner shuffles a copy.
                replay += policy.table.nbytes
        return cls(replay=replay, shared=regions(plan).size, processes=processes)

    @property
    def total(self) -> int:
        """All three parts together."""
        return self.replay + self.shared + self.processes

    def __str__(self) -> str:
        parts = (
            f"replay {_size_text(self.replay)}, shared {_size_text(self.shared)},"
            f" processes {_size_text(self.processes)}"
        )
        return f"about {_size_text(self.total)} ({parts})"

    def refusal(self, available: int) -> ConfigError:
        """Returns the error for a machine with too few bytes `available`, which says what to lower."""
        if self.replay > self.total / 2:
            key = "replay.capacity"
            advice = "replay.capacity (for PPO, policy.rollout_steps; for a data set, data.capacity)"
        else:
            key = "collector"
            advice = "collector.count, collector.envs, collector.fragment or the model's size"
        return ConfigError(
            f"the run needs {self} of memory, but {_size_text(available)} is available; lower {advice}", key
        )


def _torch_processes(plan: Plan) -> int:
    """Counts the processes on this machine that will import PyTorch."""
    config = plan.config
    is_head = not plan.attached
    count = 0
    if plan.trains and (
        config.learner.in_group
        or any(policy.why_torch or not policy.programs.ready_to_train for policy in plan.policies)
    ):
        count += config.learner.count
    if not all(policy.acting.native for policy in plan.policies):
        if is_head and config.evaluator.episodes > 0 and not config.env.external:
            count += 1
        if plan.inference == "collector":
            count += plan.collectors
    return count
