"""A `Host` whose units are processes, watched for hangs."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import TypeVar

from actors.runtime.actor import Port
from actors.runtime.driver import Driver
from actors.runtime.host import Exit, Host, Unit
from actors.runtime.messages import SUPERVISOR, Codec
from actors.runtime.output.logs import Log
from actors.runtime.process import Program, Task
from actors.runtime.processes import Processes
from actors.runtime.pulse import Pulse
from actors.runtime.supervisor import Supervisor
from actors.runtime.transport import Mailbox, new_context
from actors.runtime.watchdog import Limits, Watchdog

AnySupervisor = TypeVar("AnySupervisor", bound=Supervisor)

_WATCH_SECONDS = 0.25
_STACK_SECONDS = 1  # for a doomed process to log its stacks, even on a crowded machine


class ProcessHost:
    on_exit: Callable[[Exit], None]

    def __init__(
        self, processes: Processes, program: Program, pulse: Callable[[str], Pulse], limits: Limits
    ) -> None:
        self._processes, self._program, self._pulse, self._limits = processes, program, pulse, limits
        self._watchdogs: dict[str, list[Watchdog]] = {}
        self._watched = time.monotonic()
        self.kill, self.pid = processes.kill, processes.pid
        processes.on_exit = lambda event: self.on_exit(event)

    def spawn(self, unit: Unit, incarnation: int) -> None:
        pulses = [self._pulse(name) for name in unit.actors]
        for pulse in pulses:
            pulse.clear()
        self._watchdogs[unit.name] = [Watchdog(pulse, self._limits) for pulse in pulses]
        processes, program = self._processes, self._program
        task = Task(program, unit, incarnation, processes.arena.descriptor, processes.sockets)
        processes.start(unit.name, task, Log(program.logs, unit.name) if program.logs else None)

    def run(self, make_supervisor: Callable[[Port, Host], AnySupervisor]) -> AnySupervisor:
        """Drives the supervisor on this thread, until it stops."""
        context = new_context()
        with contextlib.ExitStack() as stack:
            stack.callback(context.destroy, linger=0)
            mailbox = Mailbox(context, self._processes.sockets, SUPERVISOR, Codec(self._program.messages))
            self._driver = stack.enter_context(contextlib.closing(Driver(SUPERVISOR, mailbox)))
            supervisor = make_supervisor(self._driver, self)
            self._driver.every(_WATCH_SECONDS, self._watch)
            supervisor.start()
            self._driver.watch(self._processes)
            self._driver.run(supervisor)
            for sender, message in mailbox.queued():  # last reports, overtaken by the news of an exit
                supervisor.receive(sender, message)
            return supervisor

    def _watch(self) -> None:
        # If this process was suspended, the others may have been too: that time does not count.
        now = time.monotonic()
        seconds, self._watched = min(now - self._watched, 4 * _WATCH_SECONDS), now
        self._processes.watch_keeper(seconds)
        for unit, watchdogs in self._watchdogs.items():
            if not (pid := self.pid(unit)):
                continue
            for verdict in filter(None, [watchdog.check(pid, seconds) for watchdog in watchdogs]):
                self._processes.interrupt(unit)
                if verdict.fatal:
                    watchdogs.clear()
                    self._driver.timers.after(
                        _STACK_SECONDS, functools.partial(self._doom, unit, pid, verdict.cause)
                    )

    def _doom(self, unit: str, pid: int, cause: str) -> None:
        if self.pid(unit) == pid:
            self.kill(unit, cause)
