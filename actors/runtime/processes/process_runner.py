"""Runs each of a supervisor's units as a process, and watches the processes for hangs."""

import contextlib
import functools
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from repertory.actors.runtime.actor import Port
from repertory.actors.runtime.driver import Driver
from repertory.actors.runtime.messages import SUPERVISOR, Codec
from repertory.actors.runtime.output.logs import Log
from repertory.actors.runtime.processes.fork_client import ForkClient
from repertory.actors.runtime.processes.watchdog import Limits, Watchdog
from repertory.actors.runtime.processes.worker_main import Program, Task
from repertory.actors.runtime.supervisor import Supervisor
from repertory.actors.runtime.system.heartbeat import Heartbeat
from repertory.actors.runtime.transport import Mailbox, new_context
from repertory.actors.runtime.unit_runner import Exit, Unit, UnitRunner

AnySupervisor = TypeVar("AnySupervisor", bound=Supervisor)

_WATCH_SECONDS = 0.25
_STACK_SECONDS = 1  # A hung process gets this long to log its stacks, which is enough on a crowded machine.


class ProcessRunner:
    """This is the `UnitRunner` whose units are processes.

    Args:
        processes: Starts and signals the processes.
        program: What each of them runs.
        heartbeat: Returns the heartbeat of the actor with a given name.
        limits: How long an actor may go without a sign of life.
        given: By unit, a descriptor that each of its incarnations is given a copy of.
    """

    on_exit: Callable[[Exit], None]

    def __init__(
        self,
        processes: ForkClient,
        program: Program,
        heartbeat: Callable[[str], Heartbeat],
        limits: Limits,
        given: Mapping[str, int] | None = None,
    ) -> None:
        self._given = given or {}
        self._fork_client = processes
        self._program = program
        self._heartbeat_of = heartbeat
        self._limits = limits
        self._watchdogs: dict[str, list[Watchdog]] = {}  # Each unit has one for each of its actors.
        self._last_watched = time.monotonic()
        # The supervisor sets `self.on_exit` later, so it is looked up at each exit.
        processes.on_exit = lambda event: self.on_exit(event)

    def spawn(self, unit: Unit, incarnation: int) -> None:
        heartbeats = [self._heartbeat_of(name) for name in unit.actors]
        for heartbeat in heartbeats:
            heartbeat.clear()
        self._watchdogs[unit.name] = [Watchdog(heartbeat, self._limits) for heartbeat in heartbeats]
        task = Task(
            program=self._program,
            unit=unit,
            incarnation=incarnation,
            arena_descriptor=self._fork_client.arena.descriptor,
            sockets=self._fork_client.sockets,
        )
        log = Log(self._program.logs, unit.name) if self._program.logs else None
        self._fork_client.start(unit.name, task, log, self._given.get(unit.name))

    def kill(self, unit: str, cause: str) -> None:
        self._fork_client.kill(unit, cause)

    def pid(self, unit: str) -> int | None:
        return self._fork_client.pid(unit)

    def run(self, make_supervisor: Callable[[Port, UnitRunner], AnySupervisor]) -> AnySupervisor:
        """Makes a supervisor, drives it on this thread until it stops, and returns it."""
        context = new_context()
        with contextlib.ExitStack() as stack:
            stack.callback(context.destroy, linger=0)
            mailbox = Mailbox(context, self._fork_client.sockets, SUPERVISOR, Codec(self._program.messages))
            self._driver = Driver(SUPERVISOR, mailbox)
            stack.callback(self._driver.close)
            supervisor = make_supervisor(self._driver, self)
            self._driver.every(_WATCH_SECONDS, self._watch_for_hangs)
            supervisor.start()
            self._driver.watch(self._fork_client)
            self._driver.run(supervisor)
            # The news of an exit may have overtaken the last reports.
            for sender, message in mailbox.queued():
                supervisor.receive(sender, message)
            return supervisor

    def _watch_for_hangs(self) -> None:
        now = time.monotonic()
        # If this process was suspended, the others may have been too, so that time does not count.
        seconds = min(now - self._last_watched, 4 * _WATCH_SECONDS)
        self._last_watched = now
        self._fork_client.watch_fork_server(seconds)
        for unit in self._watchdogs:
            if pid := self.pid(unit):
                self._check_unit(unit, pid, seconds)

    def _check_unit(self, unit: str, pid: int, seconds: float) -> None:
        """Interrupts a unit that has passed a limit, and kills it a moment later if the verdict is fatal."""
        watchdogs = self._watchdogs[unit]
        verdicts = [watchdog.check(pid, seconds) for watchdog in watchdogs]
        for verdict in verdicts:
            if verdict is None:
                continue
            self._fork_client.interrupt(unit)
            if verdict.fatal:
                watchdogs.clear()
                kill = functools.partial(self._kill_unless_replaced, unit, pid, verdict.cause)
                self._driver.timers.after(_STACK_SECONDS, kill)

    def _kill_unless_replaced(self, unit: str, pid: int, cause: str) -> None:
        if self.pid(unit) == pid:
            self.kill(unit, cause)
