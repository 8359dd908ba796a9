"""Everything that a run keeps in shared memory, and who may write each part."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from repertory.actors.planning.plan import Plan
from repertory.actors.runtime.system.arena import Arena, Regions
from repertory.actors.runtime.system.heartbeat import Heartbeat
from repertory.actors.runtime.system.versioned_buffer import WHOLE, VersionedBuffer
from repertory.core.backends.interface import Network
from repertory.core.data import columns
from repertory.core.data.columns import Columns, Fields
from repertory.core.models.weights import weights_nbytes

# A channel has so many fragment slots, and a table so many batch slots: one in use and one waiting, so that
# neither side idles.
SLOTS = 2
CHANGES_BYTES = 64 << 10  # of the JSON that says how the config has changed since the launch


class _Counter:
    """An attribute of `Counters` that is kept in one int64 of shared memory."""

    def __init__(self, index: int) -> None:
        self._index = index

    def __get__(self, counters: "Counters", owner: type) -> int:
        return counters.words[self._index]

    def __set__(self, counters: "Counters", value: int) -> None:
        counters.words[self._index] = value


class Counters:
    """The run's counters, in shared memory.

    Each has one writer and outlives it, so a restart loses no count.
    """

    NBYTES = 64

    # Replay writes these.
    env_steps = _Counter(0)
    agent_steps = _Counter(1)
    # The learner writes these. The last four are the time, in nanoseconds, and the env steps at this
    # launch's first and last updates.
    updates = _Counter(2)
    _first_time = _Counter(3)
    _first_steps = _Counter(4)
    _last_time = _Counter(5)
    _last_steps = _Counter(6)

    def __init__(self, memory: NDArray[np.uint8]) -> None:
        self.words = memory.view(np.int64).data

    def note_update(self) -> None:
        """Records the time and the env steps of an update, for `env_steps_per_second`."""
        self._last_time = time.monotonic_ns()
        self._last_steps = self.env_steps
        if not self._first_time:
            self._first_time = self._last_time
            self._first_steps = self._last_steps

    @property
    def training(self) -> bool:
        """Whether this launch has made an update."""
        return self._first_time > 0

    @property
    def env_steps_per_second(self) -> float:
        """The rate of env steps from this launch's first update to its last."""
        nanoseconds = self._last_time - self._first_time
        return 1e9 * (self._last_steps - self._first_steps) / nanoseconds if nanoseconds > 0 else 0.0


class InferenceSlot(NamedTuple):
    """Where a collector and the inference actor exchange one policy's inputs and outputs, a row to a lane.

    Attributes:
        observation: Is written by the collector, before it sends `Infer`.
        outputs: Is written by the inference actor, before it sends `Outputs`.
    """

    observation: Columns
    outputs: Columns


class Subscription:
    """A network that takes its weights from a versioned buffer, or only those `parts` of them."""

    def __init__(self, network: Network, buffer: VersionedBuffer, parts: Sequence[slice] = WHOLE) -> None:
        self.network = network
        self._parts = parts
        self._buffer = buffer
        self._version = -1

    def refresh(self) -> int:
        """Takes the newest weights, and returns their version."""
        version = self._buffer.read(self.network.weights.bytes, self._version, self._parts)
        if version != self._version:
            self._version = version
            self.network.refresh()
        return version


def league_buffers(plan: Plan) -> dict[tuple[str, str], int]:
    """Returns the size in bytes of each versioned buffer of a league, by its kind and name.

    Each place in the pool has a buffer for a snapshot of all policies. One more holds their shares, as
    float32.
    """
    league = plan.config.league
    if not league.opponents:
        return {}
    snapshot_bytes = sum(weights_nbytes(policy.weights) for policy in plan.policies)
    sizes = {("snapshot", str(place)): snapshot_bytes for place in range(league.pool)}
    sizes["shares", ""] = 4 * league.pool
    return sizes


def collector_buffers(plan: Plan) -> dict[tuple[str, str], int]:
    """Returns the size in bytes of each versioned buffer that collectors read, by its kind and name."""
    sizes = {}
    if plan.inference == "collector":
        sizes = {("weights", policy.name): weights_nbytes(policy.weights) for policy in plan.policies}
    return sizes | league_buffers(plan) | {("changes", ""): CHANGES_BYTES}


def collector_parts(plan: Plan) -> list[tuple[slice, ...]]:
    """Returns, for each of `collector_buffers`, the bytes that collectors read."""
    acting = {("weights", policy.name): policy.acting_bytes for policy in plan.policies}
    return [acting.get(key, WHOLE) for key in collector_buffers(plan)]


def regions(plan: Plan) -> Regions:
    """Lays out a plan's shared memory, as regions that are each known by a kind and a name."""
    layout = Regions()
    layout.add(("counters", ""), Counters.NBYTES)
    layout.add(("changes", ""), VersionedBuffer.nbytes(CHANGES_BYTES))
    layout.add(("sent", ""), 8 * plan.collectors)
    for unit in plan.units:
        for actor in unit.actors:
            layout.add(("heartbeat", actor), Heartbeat.NBYTES)
    for key, size in league_buffers(plan).items():
        layout.add(key, VersionedBuffer.nbytes(size))
    for policy in plan.policies:
        buffer_bytes = VersionedBuffer.nbytes(weights_nbytes(policy.weights))
        layout.add(("weights", policy.name), buffer_bytes)
        layout.add(("candidate", policy.name), buffer_bytes)
        fragment_bytes = columns.nbytes(policy.fragment, policy.fragment_rows)
        layout.add(("fragments", policy.name), plan.channels * SLOTS * fragment_bytes)
        if plan.trains:
            layout.add(("batches", policy.name), SLOTS * columns.nbytes(policy.batch, policy.batch_rows))
        if plan.inference == "learner":
            lanes = plan.channels * policy.lanes
            layout.add(("observations", policy.name), columns.nbytes(policy.inputs, lanes))
            layout.add(("outputs", policy.name), columns.nbytes(policy.outputs, lanes))
    return layout


class SharedViews:
    """Gives a process typed views of the regions of a run's shared memory."""

    def __init__(self, plan: Plan, arena: Arena) -> None:
        self._plan = plan
        self._arena = arena
        self._regions = regions(plan)

    def memory(self, kind: str, name: str = "") -> NDArray[np.uint8]:
        """Returns the bytes of one region."""
        return self._arena.view(self._regions[kind, name])

    def counters(self) -> Counters:
        """Returns the run's counters."""
        return Counters(self.memory("counters"))

    def sent(self) -> NDArray[np.int64]:
        """Returns the env steps that each collector has sent, as int64 [collector].

        A count goes on across the collector's restarts, and includes steps that never arrived.
        """
        return self.memory("sent").view(np.int64)

    def heartbeat(self, actor: str) -> Heartbeat:
        """Returns the heartbeat of the actor of that name."""
        return Heartbeat(self.memory("heartbeat", actor))

    def buffer(self, kind: str, name: str = "") -> VersionedBuffer:
        """Returns a versioned buffer.

        It is a policy's `weights` to act with, its `candidate` to score, one of `league_buffers`, or the
        config's `changes`.
        """
        return VersionedBuffer(self.memory(kind, name))

    def fragments(self, channel: int) -> list[list[Columns]]:
        """Returns the slots, as [slot][policy], in which one group of environments sends to replay."""
        first = channel * SLOTS
        return [self._fragment_slot(index) for index in range(first, first + SLOTS)]

    def batches(self, policy: str) -> list[Columns]:
        """Returns the slots in which a policy's table sends batches to the learner."""
        (plan,) = (plan for plan in self._plan.policies if plan.name == policy)
        return [self._slot("batches", policy, plan.batch, plan.batch_rows, slot) for slot in range(SLOTS)]

    def inference_slots(self, channel: int | None = None) -> list[InferenceSlot]:
        """Returns each policy's inference slot of one channel, or of all channels laid end to end."""
        slots = []
        for policy in self._plan.policies:
            all_lanes = self._plan.channels * policy.lanes
            observation = self._slot("observations", policy.name, policy.inputs, all_lanes)
            outputs = self._slot("outputs", policy.name, policy.outputs, all_lanes)
            if channel is not None:
                lanes = slice(channel * policy.lanes, (channel + 1) * policy.lanes)
                observation = {name: column[lanes] for name, column in observation.items()}
                outputs = {name: column[lanes] for name, column in outputs.items()}
            slots.append(InferenceSlot(observation, outputs))
        return slots

    def _fragment_slot(self, index: int) -> list[Columns]:
        return [
            self._slot("fragments", policy.name, policy.fragment, policy.fragment_rows, index)
            for policy in self._plan.policies
        ]

    def _slot(self, kind: str, policy: str, fields: Fields, rows: int, index: int = 0) -> Columns:
        """Views as columns the slot at `index`, in a region of slots that each hold `rows` of `fields`."""
        offset = index * columns.nbytes(fields, rows)
        return columns.view(fields, rows, self.memory(kind, policy)[offset:])
