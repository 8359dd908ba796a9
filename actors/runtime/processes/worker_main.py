"""Defines what a worker process runs: each of its unit's actors, on a driver and a thread of its own."""

import contextlib
import cProfile
import faulthandler
import logging
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from repertory.actors.runtime.actor import Actor
from repertory.actors.runtime.driver import Driver
from repertory.actors.runtime.messages import Address, Codec, Message
from repertory.actors.runtime.output.causes import cause_of
from repertory.actors.runtime.output.logs import LogHandler
from repertory.actors.runtime.output.text import clipped
from repertory.actors.runtime.system.arena import Arena
from repertory.actors.runtime.system.heartbeat import Heartbeat
from repertory.actors.runtime.transport import Mailbox, new_context
from repertory.actors.runtime.unit_runner import ActorFactory, Unit

# A process that raised exits with one of these statuses, and its output ends with the marker and the cause.
RAISED = 70
RAISED_BEFORE_WORK = 71
CAUSE_MARKER = "--- the process is ending ---"

INTERRUPT = signal.SIGUSR1  # The launcher sends this to a process that has passed a time limit.


class SharedActorFactory(ActorFactory, Protocol):
    """This is an `ActorFactory` that is bound to the run's shared memory."""

    def heartbeat(self, name: str) -> Heartbeat:
        """Returns the heartbeat of the actor with that name."""


@dataclass(frozen=True)
class Program:
    """A program is what all the processes of a run have in common.

    Attributes:
        make_factory: Makes the actor factory, in the new process, from the run's shared memory.
        messages: The types of message that the actors exchange, besides those of supervision.
        logs: Returns the folder for log files, wherever it is now. With None, no logs are kept.
        profile: Returns the folder for cProfile's figures. With None, nothing is profiled.
    """

    make_factory: Callable[[Arena], SharedActorFactory]
    messages: Sequence[type[Message]]
    logs: Callable[[], Path] | None
    profile: Callable[[], Path] | None = None


@dataclass(frozen=True)
class Task:
    """A task is one incarnation of one unit, in the form that the fork server runs in a new process."""

    program: Program
    unit: Unit
    incarnation: int
    arena_descriptor: int
    sockets: Path

    def __call__(self, given: int | None = None) -> int:
        """Runs the unit's actors until all have stopped, and returns the exit status."""
        logging.basicConfig(level=logging.INFO, handlers=[LogHandler(_write_to_fork_server)])
        logging.info("%s starts, as process %d", self.unit.name, os.getpid())
        factory = self.program.make_factory(Arena(self.arena_descriptor))
        context = new_context()
        _handle_interrupts(factory.heartbeat(self.unit.name))

        # The actors start one after another, since two threads must not import torch at once.
        started = []
        for name in self.unit.actors:
            address = Address(name, self.incarnation)
            mailbox = Mailbox(context, self.sockets, address, Codec(self.program.messages))
            driver = Driver(address, mailbox, factory.heartbeat(name))
            driver.given = given
            actor = factory(driver)
            with _exiting_on_error(actor):
                actor.start()
            started.append((driver, actor))
        logging.info("%s is ready", self.unit.name)

        self._run_actors(started)
        context.term()
        return 0

    def _run_actors(self, started: list[tuple[Driver, Actor]]) -> None:
        """Runs the first actor on the main thread, which gets the signals, and each other on a new one."""
        (main_driver, main_actor), *others = started
        threads = [threading.Thread(target=_run_actor, args=other, daemon=True) for other in others]
        for thread in threads:
            thread.start()
        with profiled(self.program.profile, self.unit.name):
            _run_actor(main_driver, main_actor)
        for thread in threads:
            thread.join()


def _run_actor(driver: Driver, actor: Actor) -> None:
    with _exiting_on_error(actor):
        driver.run(actor)
    actor.close()
    driver.close()


def _write_to_fork_server(data: bytes) -> None:
    """Writes to the descriptor of standard error, whatever users' code has made of `sys.stderr`."""
    with contextlib.suppress(OSError):
        os.write(2, data)


def log_fatal_error(error: BaseException) -> None:
    """Writes the whole traceback for the log, and then the cause that the launcher will show."""
    whole_traceback = clipped("".join(traceback.format_exception(error)))
    _write_to_fork_server(f"{whole_traceback}{CAUSE_MARKER}\n{cause_of(error)}\n".encode())


@contextlib.contextmanager
def _exiting_on_error(actor: Actor) -> Iterator[None]:
    """Ends the whole process if the block raises, on whichever thread."""
    try:
        yield
    except BaseException as error:
        try:
            log_fatal_error(error)
        finally:
            # Closing an environment may hang, so none is closed. The fork server kills what they started.
            os._exit(RAISED if actor.has_worked else RAISED_BEFORE_WORK)


def _handle_interrupts(heartbeat: Heartbeat) -> None:
    """Makes `INTERRUPT` log every thread's stack, and raise inside a call that has a time limit."""

    def interrupt(*_: object) -> None:
        call_kind = heartbeat.activity[1]
        if call_kind:
            raise TimeoutError("the call passed its time limit")

    signal.signal(INTERRUPT, interrupt)
    faulthandler.enable()
    faulthandler.register(INTERRUPT, chain=True)


@contextlib.contextmanager
def profiled(folder: Callable[[], Path] | None, name: str) -> Iterator[None]:
    """Profiles the block into `<name>.prof` in the folder that `folder` returns, unless that is None."""
    if folder is None:
        yield
        return
    with cProfile.Profile() as profile:
        yield
    with contextlib.suppress(OSError):
        profile.dump_stats(folder() / f"{name}.prof")
