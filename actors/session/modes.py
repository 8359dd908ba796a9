"""The ways to run a plan's actors, by `cluster.mode`: in processes of their own, or all on this thread."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from repertory.actors.planning.plan import Plan
from repertory.actors.planning.probe import ProbeResult
from repertory.actors.planning.shared_layout import SharedViews
from repertory.actors.protocol.messages import MESSAGES
from repertory.actors.runtime.actor import Port
from repertory.actors.runtime.messages import Codec
from repertory.actors.runtime.output.causes import cause_of
from repertory.actors.runtime.output.logs import Log, LogHandler
from repertory.actors.runtime.output.text import clipped
from repertory.actors.runtime.processes import worker_main
from repertory.actors.runtime.processes.fork_client import ChildError, ForkClient
from repertory.actors.runtime.processes.process_runner import AnySupervisor, ProcessRunner
from repertory.actors.runtime.processes.watchdog import Limit, Limits
from repertory.actors.runtime.serial_driver import DeadlockError, SerialDriver
from repertory.actors.runtime.system.arena import Arena
from repertory.actors.runtime.unit_runner import UnitRunner
from repertory.actors.session.supervisor import RunSupervisor
from repertory.core.errors import RunError, UsageError
from repertory.core.settings.config import Config
from repertory.native.steps.stepper import RESETTING, STEPPING

_PRELOAD = ("repertory.actors.session.actor_factory", __name__)  # The fork server imports these once.
_IMPORT_SECONDS = 60  # The probe may take this long, besides `env.reset_timeout`.
_PROBE_FAILED = "the environment or the model could not be built."

MakeSupervisor = Callable[[Port, UnitRunner], RunSupervisor]
FindFolder = Callable[[], Path]  # A run directory can be moved, so a folder is found anew for each use.


class Mode(Protocol):
    """Where a run's probe and its actors are executed."""

    def probe(self, probe: Callable[[], ProbeResult]) -> ProbeResult:
        """Calls `probe` where the actors will run. A failure other than a `UsageError` is a `RunError`."""

    def run(self, plan: Plan, make_supervisor: MakeSupervisor) -> None:
        """Runs the plan's actors under a new supervisor, until that has stopped them all."""


@contextlib.contextmanager
def open_mode(config: Config, arena: Arena) -> Iterator[Mode]:
    """Opens the mode that `cluster.mode` asks for."""
    if config.cluster.mode == "serial":
        yield SerialMode(arena)
    else:
        with open_processes(config, arena) as mode:
            yield mode


@contextlib.contextmanager
def open_processes(config: Config, arena: Arena) -> Iterator["ProcessMode"]:
    """Starts the fork server for as long as the block lasts, and gives the mode that uses it."""
    try:
        fork_client = ForkClient(arena, _PRELOAD)
    except OSError as error:
        raise UsageError(str(error)) from None
    with contextlib.closing(fork_client):
        yield ProcessMode(config, arena, fork_client)


def _folder_finder(plan: Plan, name: str) -> FindFolder:
    """Returns a function that finds the folder `name` of the run directory.

    The function is sent to the fork server, so it must not refer to the plan, which holds users' objects.
    """
    assert plan.claim
    return functools.partial(plan.claim.find, name)


def _make_factory(plan: Plan, arena: Arena) -> worker_main.SharedActorFactory:
    # Only a process that runs actors needs their modules, and Gymnasium with them.
    from repertory.actors.session.actor_factory import PlannedActorFactory

    return PlannedActorFactory(plan, arena)


@contextlib.contextmanager
def _logging_to(log: Log, level: str) -> Iterator[None]:
    """Sends Repertory's logging to `log` for as long as the block lasts."""
    handler = LogHandler(log.write)
    logger = logging.getLogger("repertory")
    level_before = logger.level
    logger.addHandler(handler)
    logger.setLevel(level.upper())
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level_before)
        handler.close()


class SerialMode:
    """Runs the probe and every actor on the calling thread."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena

    def probe(self, probe: Callable[[], ProbeResult]) -> ProbeResult:
        try:
            return probe()
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            raise RunError(f"{_PROBE_FAILED} It raised:\n{cause_of(error)}") from error

    def run(self, plan: Plan, make_supervisor: MakeSupervisor) -> None:
        driver = SerialDriver(_make_factory(plan, self._arena), Codec(MESSAGES))
        supervisor = make_supervisor(driver.port, driver)
        log = Log(_folder_finder(plan, "logs"), "serial")
        profile_folder = _folder_finder(plan, "profile") if plan.profiled else None
        try:
            with (
                _logging_to(log, plan.config.metrics.log_level),
                worker_main.profiled(profile_folder, "serial"),
            ):
                driver.run(supervisor)
        except DeadlockError as error:
            supervisor.failure = str(error)


class ProcessMode:
    """Runs the probe and each unit of actors in a process of its own, which the fork server makes."""

    def __init__(self, config: Config, arena: Arena, fork_client: ForkClient) -> None:
        self._config = config
        self._arena = arena
        self._fork_client = fork_client

    def probe(self, probe: Callable[[], ProbeResult]) -> ProbeResult:
        timeout = self._config.env.reset_timeout + _IMPORT_SECONDS
        try:
            return self._fork_client.call(probe, timeout, UsageError)
        except ChildError as error:
            raise RunError(f"{_PROBE_FAILED} {clipped(str(error))}") from None

    def run(self, plan: Plan, make_supervisor: MakeSupervisor) -> None:
        profile_folder = _folder_finder(plan, "profile") if plan.profiled else None
        self.supervise(plan, make_supervisor, logs=_folder_finder(plan, "logs"), profile=profile_folder)

    def supervise(
        self,
        plan: Plan,
        make_supervisor: Callable[[Port, UnitRunner], AnySupervisor],
        logs: FindFolder | None,
        profile: FindFolder | None = None,
    ) -> AnySupervisor:
        """Runs the plan's actors under the head's or a host's supervisor, and returns it once it has ended.

        `logs` and `profile` find the folders for each process's output and profile, if those are kept.
        """
        program = worker_main.Program(functools.partial(_make_factory, plan), MESSAGES, logs, profile)
        heartbeat_of = SharedViews(plan, self._arena).heartbeat
        given = {} if plan.listener is None else {"collector-0" if plan.url else "gateway": plan.listener}
        runner = ProcessRunner(self._fork_client, program, heartbeat_of, self._time_limits(), given)
        return runner.run(make_supervisor)

    def _time_limits(self) -> Limits:
        """Returns the times after which the watchdog takes a process to have hung."""
        env = self._config.env
        supervision = self._config.supervision
        return Limits(
            calls={
                STEPPING: Limit(env.step_timeout, "env.step_timeout"),
                RESETTING: Limit(env.reset_timeout, "env.reset_timeout"),
            },
            idle=Limit(supervision.idle_timeout, "supervision.idle_timeout"),
            busy=Limit(supervision.busy_timeout, "supervision.busy_timeout"),
        )
