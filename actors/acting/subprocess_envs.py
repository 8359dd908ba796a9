"""Runs each environment in a process of its own, at its own pace, for `collector.manager: subprocess`.

Actions and outcomes pass through shared memory. A pipe to each process carries the order to step, with any
calls to make first, or to close. It brings back the answer: the env steps, finished episodes and logged
scalars, or the text of a failure.
"""

import contextlib
import dataclasses
import math
import mmap
import multiprocessing
import os
import pickle
import signal
import time
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import numpy as np

from repertory.actors.planning.plan import Plan
from repertory.actors.runtime.output.causes import cause_of, without_our_frames
from repertory.actors.runtime.processes.fork_server import die_with_parent
from repertory.actors.runtime.system import descendants
from repertory.actors.runtime.system.heartbeat import Heartbeat
from repertory.actors.runtime.user_metrics import LOGGED
from repertory.core.data import columns
from repertory.core.data.columns import Array, Columns, Field
from repertory.core.envs.build import build
from repertory.core.envs.factory import EnvFactory
from repertory.core.envs.interface import EnvError, EnvGroup, Lanes
from repertory.core.settings.env import Call, EnvSettings
from repertory.native import LOST
from repertory.native.steps.stepper import RESETTING

_BEAT_SECONDS = 0.25
_CLOSE_SECONDS = 1.5
_ACTIVITY_BYTES = 3 * 8  # three words of int64, as in `Heartbeat.activity`
_STEP = b"step"
_CLOSE = b""


def _outcome(lanes: Lanes) -> Columns:
    """Returns all the arrays of `lanes` that a step writes, by name."""
    results: Columns = {"reward": lanes.reward, "end": lanes.end, "acting": lanes.acting}
    return lanes.observation | columns.prefixed("final ", lanes.final) | results


@dataclasses.dataclass
class _Simulator:
    """One environment, and the process that runs it. A failure replaces the process, and keeps the rest."""

    factory: EnvFactory
    shared: dict[str, Columns]  # by policy: its lanes' outcome, and their `chosen` actions
    rows: dict[str, slice]  # by policy: its lanes among those of the whole group
    activity: Array  # as in `Heartbeat`
    process_marks: range  # by which the processes that the environment starts are found
    calls: list[Call] = dataclasses.field(default_factory=list)  # that go with its next order to step
    starts: int = 0
    rebuilt: bool = False  # after a failure, and it has yet to answer
    process: Any = None
    pipe: Any = None
    deadline: float = math.inf  # finite while it is at work
    timeout_setting: str = ""  # the name of the setting behind that deadline


class SubprocessEnvs(EnvGroup):
    """Steps a group of environments, each in its own process, without waiting for the slowest.

    A tick waits for `wait_num` environments, and `timeout` seconds more for the rest. One that is still
    at work is not `acting`, so its step completes at a later tick. Any failure, a segfault or a hang
    too, costs only that environment.
    """

    def __init__(self, factory: EnvFactory, plan: Plan, heartbeat: Heartbeat) -> None:
        super().__init__(factory.count)
        self._plan = plan
        self._heartbeat = heartbeat
        self.lanes = plan.agent_mapping.lanes(factory.count)
        self._outcomes = {name: _outcome(lanes) for name, lanes in self.lanes.items()}
        self._simulators = [self._make_simulator(factory, index) for index in range(factory.count)]

    def _make_simulator(self, group_factory: EnvFactory, index: int) -> _Simulator:
        """Sets up the shared memory of one environment, without starting its process."""
        shared = {}
        rows = {}
        for name, lanes in self.lanes.items():
            count = lanes.count // self.count  # this policy's lanes in one environment
            outcome = self._outcomes[name]
            fields = {key: Field(str(column.dtype), column.shape[1:]) for key, column in outcome.items()}
            chosen = lanes.actions.field
            fields["chosen"] = chosen._replace(dtype="float64") if lanes.actions.reals else chosen
            memory = np.frombuffer(mmap.mmap(-1, columns.nbytes(fields, count)), np.uint8)
            shared[name] = columns.view(fields, count, memory)
            rows[name] = slice(index * count, (index + 1) * count)
        factory = dataclasses.replace(group_factory, count=1, first=group_factory.first + index)
        activity = np.frombuffer(mmap.mmap(-1, _ACTIVITY_BYTES), np.int64)
        # In serial mode this process is the caller's, and has no mark.
        process_marks = descendants.own_marks(factory.first) or descendants.new_marks()
        return _Simulator(factory, shared, rows, activity, process_marks)

    def _start(self, simulator: _Simulator) -> None:
        """Forks a process, which builds and resets the environment from seeds that no earlier one had."""
        simulator.starts += 1
        simulator.calls.clear()  # Its factory makes them all.
        seeds = simulator.factory.seeds.child(simulator.starts)
        factory = dataclasses.replace(simulator.factory, seeds=seeds)
        simulator.pipe, child_pipe = multiprocessing.Pipe()
        simulator.process = multiprocessing.get_context("fork").Process(
            target=_simulate, args=(child_pipe, factory, self._plan, simulator, os.getpid())
        )
        simulator.process.start()
        child_pipe.close()
        self._set_deadline(simulator, "reset_timeout")

    def _set_deadline(self, simulator: _Simulator, setting: str) -> None:
        """Gives a simulator as long to answer as this setting of `env` allows."""
        simulator.deadline = time.monotonic() + getattr(self._plan.config.env, setting)
        simulator.timeout_setting = setting

    def reset(self) -> None:
        for simulator in self._simulators:
            self._start(simulator)
        self._gather(least=self.count, patience=0)

    def step(self, chosen: Mapping[str, Array]) -> int:
        for simulator in self._simulators:
            if simulator.deadline == math.inf:  # it is idle
                for name, rows in simulator.rows.items():
                    simulator.shared[name]["chosen"][:] = chosen[name][rows]
                with contextlib.suppress(OSError):  # its death is noticed on reading
                    simulator.pipe.send_bytes(pickle.dumps(simulator.calls) if simulator.calls else _STEP)
                simulator.calls.clear()
                self._set_deadline(simulator, "step_timeout")
        for lanes in self.lanes.values():
            lanes.acting[:] = 0
            lanes.end[:] = 0
        settings = self._plan.config.collector
        steps = self._gather(least=min(settings.wait_num, self.count), patience=settings.timeout)
        self.has_worked |= steps > 0
        return steps

    def follow(self, settings: EnvSettings, calls: Sequence[Call]) -> None:
        for simulator in self._simulators:
            simulator.factory.settings = settings
            simulator.calls += calls

    def rebuild(self) -> None:
        self.close()
        for simulator in self._simulators:
            simulator.rebuilt = True
        self.reset()

    def _gather(self, least: int, patience: float) -> int:
        """Waits for `least` answers, and `patience` seconds more for the rest. Returns their env steps."""
        busy = dict(enumerate(self._simulators))
        steps = 0
        stop_at = math.inf
        while busy:
            now = time.monotonic()
            if now > stop_at:
                break
            self._heartbeat.beat()  # the time limits are kept here, for each environment
            first_deadline = min(simulator.deadline for simulator in busy.values())
            wake_at = min(stop_at, now + _BEAT_SECONDS, first_deadline)
            ready = wait([simulator.pipe for simulator in busy.values()], max(wake_at - now, 0))
            for index, simulator in list(busy.items()):
                if simulator.pipe in ready or simulator.deadline < now:
                    taken = self._receive(index, simulator)
                    if taken is not None:
                        steps += taken
                        del busy[index]
            if self.count - len(busy) >= least:
                stop_at = min(stop_at, time.monotonic() + patience)
        return steps

    def _receive(self, index: int, simulator: _Simulator) -> int | None:
        """Deals with a simulator that has answered, died or run out of time.

        Returns:
            The env steps that it took, or None if it is still at work, as it is after being replaced.
        """
        resetting = simulator.activity[1] == RESETTING
        if resetting and simulator.timeout_setting == "step_timeout" and not simulator.pipe.poll():
            self._set_deadline(simulator, "reset_timeout")  # its episode has ended
            return None
        try:
            if simulator.pipe.poll():
                answer = simulator.pipe.recv()
            else:
                answer = f"it hung for more than env.{simulator.timeout_setting}"
        except (EOFError, OSError):
            simulator.process.join(_CLOSE_SECONDS)
            answer = f"its process ended with status {simulator.process.exitcode}"
        if isinstance(answer, str):
            self._replace(simulator, f"environment {simulator.factory.first} failed: {answer}")
            return None
        steps, finished, scalars = answer
        LOGGED.update(scalars)
        self.finished.singles += [(index, total, length, measures) for _, total, length, measures in finished]
        for name, rows in simulator.rows.items():
            for key, column in self._outcomes[name].items():
                column[rows] = simulator.shared[name][key]
            if simulator.rebuilt:
                self.lanes[name].end[rows] = LOST
        simulator.deadline = math.inf
        simulator.rebuilt = False
        return int(steps)

    def _replace(self, simulator: _Simulator, cause: str) -> None:
        """Starts a new process in place of one that failed, or raises as `EnvGroup` describes."""
        _kill(simulator)
        if self.on_fault is None or not self.has_worked:
            raise EnvError(cause)
        self.on_fault(cause)
        simulator.rebuilt = True
        self._start(simulator)

    def close(self) -> None:
        started = [simulator for simulator in self._simulators if simulator.process]
        for simulator in started:
            with contextlib.suppress(OSError):
                simulator.pipe.send_bytes(_CLOSE)
        deadline = time.monotonic() + _CLOSE_SECONDS
        for simulator in started:
            simulator.process.join(max(deadline - time.monotonic(), 0))
            _kill(simulator)


def _kill(simulator: _Simulator) -> None:
    """Kills a simulator's process, and any that its environment has started."""
    simulator.process.kill()
    simulator.process.join()
    simulator.pipe.close()
    descendants.kill(simulator.process_marks)


def _simulate(pipe: Connection, factory: EnvFactory, plan: Plan, simulator: _Simulator, parent: int) -> None:
    """Builds one environment, and steps it on each order from `pipe`. It runs in the forked process."""
    die_with_parent(parent)
    descendants.mark_this_process(simulator.process_marks)
    LOGGED.take()  # these are the collector's scalars, copied by the fork
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # they are the launcher's to act on
        signal.signal(number, lambda *_: None)
    envs = None
    try:
        factory.seeds.child("globals", factory.first).seed_globals()
        envs = build(factory, plan.agent_mapping, simulator.activity)
        envs.reset()
        _serve(pipe, envs, factory.settings, simulator.shared)
    except (EOFError, BrokenPipeError):
        pass  # the collector has gone
    except BaseException as error:
        wrapped = error.__cause__ if isinstance(error, EnvError) else None
        cause = without_our_frames(cause_of(wrapped)) if wrapped else cause_of(error)
        if envs:
            envs.close()
        pipe.send(f"\n{cause}")
        return
    if envs:
        envs.close()


def _serve(pipe: Connection, envs: EnvGroup, settings: EnvSettings, shared: dict[str, Columns]) -> None:
    """Answers with the outcome of the reset and then of each step, until it is told to close."""
    outcomes = {name: _outcome(lanes) for name, lanes in envs.lanes.items()}
    steps = 0
    while True:
        for name, outcome in outcomes.items():
            for key, column in outcome.items():
                shared[name][key][:] = column
        pipe.send((steps, list(envs.finished), LOGGED.take()))
        envs.finished.clear()
        order = pipe.recv_bytes()
        if order == _CLOSE:
            return
        if order != _STEP:
            envs.follow(settings, pickle.loads(order))
        steps = envs.step({name: arrays["chosen"] for name, arrays in shared.items()})
