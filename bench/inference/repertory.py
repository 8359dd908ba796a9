"""The workload on Repertory's own processes, transport, shared memory and batcher."""

import contextlib
import functools
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from gymnasium.spaces import Discrete

from bench.inference.workload import REQUESTS, Samples, Workload
from repertory.actors.acting.inference import Inference, ServedPolicy
from repertory.actors.planning.shared_layout import InferenceSlot, Subscription
from repertory.actors.protocol.channel import Infer, Outputs
from repertory.actors.protocol.messages import MESSAGES, Concluded
from repertory.actors.runtime.actor import Actor, Port, handles
from repertory.actors.runtime.messages import SUPERVISOR, Address, Message
from repertory.actors.runtime.processes.fork_client import ForkClient
from repertory.actors.runtime.processes.process_runner import ProcessRunner
from repertory.actors.runtime.processes.watchdog import Limit, Limits
from repertory.actors.runtime.processes.worker_main import Program
from repertory.actors.runtime.supervisor import Supervisor
from repertory.actors.runtime.system.arena import Arena, Regions
from repertory.actors.runtime.system.heartbeat import Heartbeat
from repertory.actors.runtime.system.versioned_buffer import VersionedBuffer
from repertory.actors.runtime.unit_runner import Unit, UnitRunner
from repertory.actors.runtime.worker import Worker
from repertory.core.algorithms.acting import Way
from repertory.core.algorithms.base import Algorithm
from repertory.core.algorithms.dqn import DQN
from repertory.core.backends.interface import Backend
from repertory.core.backends.select import make_network
from repertory.core.data import columns
from repertory.core.data.policy_spaces import Spaces
from repertory.core.data.spaces import Space
from repertory.core.models.weights import Weights, weights_nbytes
from repertory.core.preparing import prepare


class Observer(Worker):
    """Stands where a collector does, with one environment that draws random states."""

    watches = ("inference",)

    def __init__(self, port: Port, inference_slots: InferenceSlot, results: Path) -> None:
        super().__init__(port)
        self._slot, self._results = port.address.number, results
        self._shared = inference_slots.observation["observation"][self._slot]
        self._logits = inference_slots.outputs["q"][self._slot : self._slot + 1]
        self._rng = np.random.default_rng(self._slot)
        self._latencies: list[float] = []

    def joined(self, peer: Address) -> None:
        state = self._rng.random(self._shared.shape, self._shared.dtype)
        self._asked = time.perf_counter()
        np.copyto(self._shared, state)
        self.port.send(peer, Infer(self._slot, len(self._latencies) + 1 == REQUESTS))

    @handles(Outputs)
    def _on_outputs(self, agent: Address, message: Outputs) -> None:
        self.action = (self._logits + self._rng.gumbel(size=self._logits.shape)).argmax()  # from the softmax
        self._latencies.append(time.perf_counter() - self._asked)
        if len(self._latencies) < REQUESTS:
            self.joined(agent)
        else:
            self.port.send(SUPERVISOR, Concluded())

    def finish(self) -> None:
        (self._results / f"observer-{self._slot}").write_text(json.dumps(self._latencies))


class TimedInference(Inference):
    """The batcher, with a stopwatch."""

    def __init__(
        self, port: Port, load: Callable[[], list[ServedPolicy]], batch: bool, results: Path
    ) -> None:
        super().__init__(port, load, 1.0 if batch else None)  # as in the original, a batch waits for everyone
        self._results = results
        self._batches: list[tuple[float, int]] = []

    def receive(self, sender: Address, message: Message) -> None:
        if not self._requests:
            self._began = time.perf_counter()
        super().receive(sender, message)

    def work(self) -> None:
        size = len(self._requests)
        super().work()
        self._batches.append((time.perf_counter() - self._began, size))

    def finish(self) -> None:
        (self._results / "agent").write_text(json.dumps(self._batches))


class Coordinator(Supervisor):
    def __init__(self, port: Port, runner: UnitRunner, units: list[Unit]) -> None:
        super().__init__(port, runner, units, max_restarts=0, window=1)
        self._busy = len(units) - 1

    @handles(Concluded)
    def _on_concluded(self, observer: Address, message: Concluded) -> None:
        self._busy -= 1
        if not self._busy:
            self.shut_down()


class Stage:
    def __init__(
        self, workload: Workload, backend: Backend, regions: Regions, results: Path, arena: Arena
    ) -> None:
        self._workload, self._results, self._algorithm = workload, results, _algorithm(workload)
        self._backend = backend
        self._memory = {key: arena.view(region) for key, region in regions.items()}
        self.buffer = VersionedBuffer(self._memory["weights"])

    def heartbeat(self, name: str) -> Heartbeat:
        return Heartbeat(self._memory[name])

    def __call__(self, port: Port) -> Actor:
        spec = self._algorithm.model
        parts = {"states": spec.observation.fields(), "logits": spec.outputs}
        inference_slots = InferenceSlot(
            *(columns.view(f, self._workload.observers, self._memory[key]) for key, f in parts.items())
        )
        if port.address.role == "collector":
            return Observer(port, inference_slots, self._results)

        def load() -> list[ServedPolicy]:
            if self._backend.native:  # As in a run, the programs come ready-made.
                self._algorithm.wiring.adopt(prepare.for_acting(self._algorithm))
            network = make_network(self._algorithm.wiring.acting(), self._backend)
            return [ServedPolicy(Subscription(network, self.buffer), Way("outputs"), inference_slots, 1)]

        return TimedInference(port, load, self._workload.batch, self._results)


def _algorithm(workload: Workload) -> Algorithm:
    """An algorithm whose network is the workload's. Its Q-values stand for the logits."""
    model = {"conv": [], "hidden": [workload.out_features] * workload.nlayers, "activation": "identity"}
    states = Space("Box", "float32", workload.shape, (0,), (1,))
    actions = Space.of(Discrete(workload.out_features), "the actions")
    return DQN(DQN.Settings.model_validate({"algorithm": "dqn", "model": model}), Spaces(states, actions))


def run(workload: Workload, native: bool) -> Samples:
    spec, regions = _algorithm(workload).model, Regions()
    units = [
        Unit(("inference",), 0, 10),
        *(Unit((f"collector-{i}",), 1, 10) for i in range(workload.observers)),
    ]
    weights = Weights(fields := spec.plain_fields)
    weights.assign(spec.initial_heads(spec.observation.size, np.random.default_rng(0)))
    regions.add("weights", VersionedBuffer.nbytes(weights_nbytes(fields)))
    regions.add("states", columns.nbytes(spec.observation.fields(), workload.observers))
    regions.add("logits", columns.nbytes(spec.outputs, workload.observers))
    for unit in units:
        regions.add(unit.name, Heartbeat.NBYTES)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Arena()) as arena,
        contextlib.closing(ForkClient(arena, [__name__])) as processes,
    ):
        arena.reserve(regions.size)
        results, limit = Path(folder), Limit(120, "the benchmark's patience")
        stage = functools.partial(Stage, workload, Backend(native), regions, results)
        stage(arena).buffer.publish(0, weights.bytes)
        runner = ProcessRunner(
            processes, Program(stage, MESSAGES, None), stage(arena).heartbeat, Limits({}, limit, limit)
        )
        if failure := runner.run(functools.partial(Coordinator, units=units)).failure:
            raise RuntimeError(failure)
        latencies = [
            seconds for path in results.glob("observer-*") for seconds in json.loads(path.read_text())
        ]
        return Samples(json.loads((results / "agent").read_text()), latencies)
