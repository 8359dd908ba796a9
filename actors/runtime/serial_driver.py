"""Runs every actor on the caller's thread, on a virtual clock, for debugging and for testing the protocol.

In a fixed order, a run repeats to the bit. Given a random generator, the driver instead picks any
order that separate processes could produce, and a kill loses what the victim had not yet delivered.
"""

import bdb
import collections
import functools
import logging
import math
import os
import random
import time
from collections.abc import Callable

from repertory.actors.runtime.actor import Actor, Callback, JobDone, Port, Timers
from repertory.actors.runtime.messages import SUPERVISOR, Address, Codec, Message
from repertory.actors.runtime.output.causes import cause_of
from repertory.actors.runtime.unit_runner import ActorFactory, Exit, Unit

log = logging.getLogger(__name__)


class DeadlockError(RuntimeError):
    """No actor can run, and no timer is set. The message says who waits on what."""


class _SerialPort(Port):
    """This is the port of one actor under the serial driver. It also holds the actor's mailbox."""

    actor: Actor
    # Only a count ends a turn here, so that a run repeats.
    turn_length = 512
    turn_seconds = math.inf

    def __init__(self, driver: "SerialDriver", address: Address, unit: str) -> None:
        super().__init__(address, timers=Timers(lambda: driver.now), chores=Timers(driver.wall))
        self.unit = unit
        self.inbox: dict[Address, collections.deque[bytes]] = {}  # Each sender's frames are kept in order.
        self.callbacks: collections.deque[Callback] = collections.deque()
        self._driver = driver

    def send(self, to: Address, message: Message) -> None:
        if receiver := self._driver.ports.get(to):
            frame = self._driver.codec.encode(self.address, message)
            receiver.inbox.setdefault(self.address, collections.deque()).append(frame)

    def forget(self, peer: Address) -> None:
        """Does nothing, since nothing is kept for sending."""

    def offload(self, job: Callback, done: JobDone) -> None:
        """Runs the job at once, and leaves `done` for a later move."""
        try:
            job()
        except Exception as error:
            self.callbacks.append(functools.partial(done, error))
        else:
            self.callbacks.append(functools.partial(done, None))

    def wait_for_jobs(self) -> None:
        while self.callbacks:
            self._run_callback()

    def _run_callback(self) -> None:
        callback = self.callbacks.popleft()
        callback()

    def deliver(self, sender: Address) -> None:
        """Hands the actor the oldest message from `sender`."""
        frame = self.inbox[sender].popleft()
        if not self.inbox[sender]:
            del self.inbox[sender]
        sender, message = self._driver.codec.decode(frame)
        self.actor.receive(sender, message)
        self.charge("messages")

    def work(self) -> None:
        """Gives the actor one turn of work."""
        self.actor.work()
        self.charge(self.actor.activity)

    def moves(self) -> list[Callback]:
        """Returns each thing that the actor could do next, in the order that a driver prefers."""
        moves: list[Callback] = [functools.partial(self.deliver, sender) for sender in self.inbox]
        if self.callbacks:
            moves.append(self._run_callback)
        if self.timers.next_due <= self._driver.now:
            moves.append(self.timers.fire)
        if self.actor.runnable:
            moves.append(self.work)
        return moves


class SerialDriver:
    """Drives a supervisor and all its workers on one thread. It is also the supervisor's `UnitRunner`.

    Args:
        factory: Makes the workers.
        codec: Every message passes through it, as it would between processes.
        shuffle: If it is given, it picks the order of events. Otherwise the order is fixed.
        wall: The clock that chores follow.

    Attributes:
        now: The time on the virtual clock.
        port: The supervisor's port.
        ports: The port of each living actor, with the supervisor's.
    """

    on_exit: Callable[[Exit], None]

    def __init__(
        self,
        factory: ActorFactory,
        codec: Codec,
        shuffle: random.Random | None = None,
        wall: Callable[[], float] = time.monotonic,
    ) -> None:
        self.codec = codec
        self.wall = wall
        self.now = 0.0
        self._factory = factory
        self._shuffle = shuffle
        self.port = _SerialPort(self, SUPERVISOR, SUPERVISOR.name)
        self.ports = {SUPERVISOR: self.port}

    def spawn(self, unit: Unit, incarnation: int) -> None:
        ports = [_SerialPort(self, Address(name, incarnation), unit.name) for name in unit.actors]
        for port in ports:
            port.actor = self._factory(port)
            self.ports[port.address] = port
            if self._shuffle:
                port.turn_length = self._shuffle.choice((1, 3, port.turn_length))
        for port in ports:
            if port.address in self.ports:  # The unit has gone if an earlier actor's start raised.
                self._perform(port, port.actor.start)

    def kill(self, unit: str, cause: str) -> None:
        self._end_unit(Exit(unit, cause))

    def pid(self, unit: str) -> int:
        return os.getpid()

    def _end_unit(self, event: Exit) -> None:
        """Closes a unit's actors, and queues the news for the supervisor."""
        ended = self._ports_of(event.unit)
        for port in ended:
            del self.ports[port.address]
            port.actor.close()
            if self._shuffle and event.cause:
                self._lose_messages_from(port.address, self._shuffle)
        if ended:
            self.port.callbacks.append(lambda: self.on_exit(event))

    def _lose_messages_from(self, sender: Address, shuffle: random.Random) -> None:
        """Drops any number of a dead actor's newest messages, as a killed process may not have sent them."""
        for receiver in self.ports.values():
            undelivered = receiver.inbox.get(sender)
            if not undelivered:
                continue
            for _ in range(shuffle.randint(0, len(undelivered))):
                undelivered.pop()
            if not undelivered:
                del receiver.inbox[sender]

    def _perform(self, port: _SerialPort, move: Callback) -> None:
        """Makes one move of one actor, and ends its unit if it raised or if all of the unit has stopped."""
        port.charged_until = time.monotonic()
        if port is self.port:  # Nobody supervises the supervisor, so its errors go to the caller.
            move()
            return
        try:
            move()
        except bdb.BdbQuit:  # The user has quit the debugger.
            raise
        except (Exception, SystemExit) as error:
            log.exception("%s raised", port.address.name)
            cause = f"It raised:\n{cause_of(error)}"
            self._end_unit(Exit(port.unit, cause, never_worked=not port.actor.has_worked))
        else:
            if port.actor.stopped and all(other.actor.stopped for other in self._ports_of(port.unit)):
                self._end_unit(Exit(port.unit, cause=None))

    def run(self, supervisor: Actor, before_step: Callback = lambda: None) -> None:
        """Starts the supervisor, and drives every actor until it stops.

        Args:
            supervisor: An actor that was made with `self.port`.
            before_step: It is called before each pass of the loop, so that a test can interfere.

        Raises:
            DeadlockError: Nothing can happen any more.
        """
        self.port.actor = supervisor
        try:
            supervisor.start()
            while not supervisor.stopped:
                before_step()
                for port in self._running():
                    self._perform(port, port.chores.fire)
                moved = self._move_at_random(self._shuffle) if self._shuffle else self._move_in_order()
                if not moved:
                    self._skip_to_next_timer()
        finally:
            for port in self.ports.values():
                port.actor.close()

    def _running(self) -> list[_SerialPort]:
        return [port for port in self.ports.values() if not port.actor.stopped]

    def _ports_of(self, unit: str) -> list[_SerialPort]:
        return [port for port in self.ports.values() if port.unit == unit]

    def _move_in_order(self) -> bool:
        """Lets each actor in turn empty its mailbox and then work once. Returns whether any of them moved."""
        moved = False
        self.now += 1e-4  # Time passes, so that a timer falls due even if some actor always has work.
        for port in self._running():
            while port.address in self.ports and not port.actor.stopped:
                moves = port.moves()
                if not moves:
                    break
                self._perform(port, moves[0])
                moved = True
                if moves[0] == port.work:
                    break
        return moved

    def _move_at_random(self, shuffle: random.Random) -> bool:
        """Makes one move, drawn from those of all the actors. Returns whether there was any."""
        self.now += shuffle.random() * 1e-3
        options = [(port, move) for port in self._running() for move in port.moves()]
        if not options:
            return False
        port, move = shuffle.choice(options)
        self._perform(port, move)
        return True

    def _skip_to_next_timer(self) -> None:
        self.now = min(port.timers.next_due for port in self._running())
        if self.now == math.inf:
            waits = [
                f"{port.address.name} waits on {port.actor.waiting_on}"
                for port in self._running()
                if port.actor.waiting_on
            ]
            raise DeadlockError("no actor can run: " + "; ".join(waits))
