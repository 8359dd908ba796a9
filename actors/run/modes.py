"""`cluster.mode`: the same actors, in processes of their own or all on this thread."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from actors.commander import Commander
from actors.protocol import MESSAGES
from actors.run.plan import Plan
from actors.run.probe import Findings
from actors.run.shared import Shared
from actors.runtime import process
from actors.runtime.actor import Port
from actors.runtime.host import Host
from actors.runtime.memory import Arena
from actors.runtime.messages import Codec
from actors.runtime.output.causes import cause_of
from actors.runtime.output.logs import Log, LogHandler
from actors.runtime.output.text import clipped
from actors.runtime.process_host import AnySupervisor, ProcessHost
from actors.runtime.processes import ChildError, Processes
from actors.runtime.serial import DeadlockError, SerialDriver
from actors.runtime.watchdog import Limit, Limits
from core.config.sections import Config
from core.errors import RunError, UsageError
from native.stepper import RESETTING, STEPPING

_PRELOAD = ("actors.run.cast", "actors.run.modes")
_IMPORT_SECONDS = 60  # allowed to the probe, besides `env.reset_timeout`
_PROBE_FAILED = "the environment or the model could not be built."

MakeCommander = Callable[[Port, Host], Commander]
Place = Callable[[], Path]  # says where a folder is now


class Mode(Protocol):
    def probe(self, probe: Callable[[], Findings]) -> Findings: ...
    def run(self, plan: Plan, make: MakeCommander, profile: bool) -> None: ...


@contextlib.contextmanager
def open_mode(config: Config, arena: Arena) -> Iterator[Mode]:
    if config.cluster.mode == "serial":
        yield _Serial(arena)
    else:
        with open_processes(config, arena) as mode:
            yield mode


@contextlib.contextmanager
def open_processes(config: Config, arena: Arena) -> Iterator["InProcesses"]:
    try:
        processes = Processes(arena, _PRELOAD)
    except OSError as error:
        raise UsageError(str(error)) from None
    with contextlib.closing(processes):
        yield InProcesses(config, arena, processes)


def _within(plan: Plan, name: str) -> Place:
    """Without the plan itself, which holds users' objects, since this goes to the keeper."""
    assert plan.claim
    return functools.partial(plan.claim.find, name)


def _cast(plan: Plan, arena: Arena) -> process.Stage:
    from actors.run.cast import Cast  # only workers need the roles, and Gymnasium with them

    return Cast(plan, arena)


@contextlib.contextmanager
def _logging_to(log: Log, level: str) -> Iterator[None]:
    handler, loggers = LogHandler(log.write), [logging.getLogger(name) for name in ("actors", "core")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(level.upper())
    try:
        yield
    finally:
        for logger, before in zip(loggers, levels, strict=True):
            logger.removeHandler(handler)
            logger.setLevel(before)
        handler.close()


class _Serial:
    def __init__(self, arena: Arena) -> None:
        self._arena = arena

    def probe(self, probe: Callable[[], Findings]) -> Findings:
        try:
            return probe()
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            raise RunError(f"{_PROBE_FAILED} It raised:\n{cause_of(error)}") from error

    def run(self, plan: Plan, make: MakeCommander, profile: bool) -> None:
        driver = SerialDriver(_cast(plan, self._arena), Codec(MESSAGES))
        commander = make(driver.port, driver)
        try:
            with (
                _logging_to(Log(_within(plan, "logs"), "serial"), plan.config.metrics.log_level),
                process.profiled(_within(plan, "profile") if profile else None, "serial"),
            ):
                driver.run(commander)
        except DeadlockError as error:
            commander.failure = str(error)


class InProcesses:
    def __init__(self, config: Config, arena: Arena, processes: Processes) -> None:
        self._config, self._arena, self._processes = config, arena, processes

    def probe(self, probe: Callable[[], Findings]) -> Findings:
        try:
            return self._processes.call(probe, self._config.env.reset_timeout + _IMPORT_SECONDS, UsageError)
        except ChildError as error:
            raise RunError(f"{_PROBE_FAILED} {clipped(str(error))}") from None

    def run(self, plan: Plan, make: MakeCommander, profile: bool) -> None:
        self.supervise(plan, make, _within(plan, "logs"), _within(plan, "profile") if profile else None)

    def supervise(
        self,
        plan: Plan,
        make: Callable[[Port, Host], AnySupervisor],
        logs: Place | None,
        profile: Place | None = None,
    ) -> AnySupervisor:
        env, supervision = self._config.env, self._config.supervision
        limits = Limits(
            calls={
                STEPPING: Limit(env.step_timeout, "env.step_timeout"),
                RESETTING: Limit(env.reset_timeout, "env.reset_timeout"),
            },
            idle=Limit(supervision.idle_timeout, "supervision.idle_timeout"),
            busy=Limit(supervision.busy_timeout, "supervision.busy_timeout"),
        )
        plan = dataclasses.replace(plan, scratch=self._processes.sockets)
        program = process.Program(functools.partial(_cast, plan), MESSAGES, logs, profile)
        return ProcessHost(self._processes, program, Shared(plan, self._arena).pulse, limits).run(make)
