"""Defines an actor, and the port through which it reaches the rest of the run.

An actor is a mailbox and handlers. It never blocks: a handler puts work aside, and the actor's driver
calls `work` when the mailbox is empty. So the same actor can run in a process of its own (`driver.py`)
or on one thread with all the others (`serial_driver.py`).
"""

import collections
import heapq
import itertools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Protocol, TypeAlias, TypeVar

from repertory.actors.runtime.messages import Address, Message

Callback: TypeAlias = Callable[[], None]
JobDone: TypeAlias = Callable[[BaseException | None], None]  # It is given what the job raised, if anything.
_Handler = TypeVar("_Handler", bound=Callable[..., None])


class Timers:
    """Holds callbacks until they fall due on a clock.

    Attributes:
        next_due: The time of the earliest callback, or infinity if there is none.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.next_due = math.inf
        self._heap: list[tuple[float, int, Callback]] = []
        self._order = itertools.count()  # Callbacks that are due together run in the order of their setting.

    def after(self, seconds: float, callback: Callback) -> None:
        """Schedules `callback` to run once, `seconds` from now."""
        heapq.heappush(self._heap, (self.clock() + seconds, next(self._order), callback))
        self.next_due = self._heap[0][0]

    def fire(self) -> None:
        """Runs every callback that is due."""
        now = self.clock()
        while self.next_due <= now:
            _, _, callback = heapq.heappop(self._heap)
            self.next_due = self._heap[0][0] if self._heap else math.inf
            callback()


class Readable(Protocol):
    """A source of input from outside the run, which a driver can wait on beside the mailbox."""

    def fileno(self) -> int:
        """Returns the descriptor to wait on. It may change during `on_readable`."""

    def on_readable(self) -> None:
        """Handles the input that is waiting. It runs like a handler."""


class Port(ABC):
    """A port is an actor's only way to reach the rest of the run. The actor's driver supplies it.

    Attributes:
        address: The address of the actor.
        timers: Timers that may decide what is learned, so the serial driver runs them on a virtual clock.
        chores: Timers that never do, such as reports and displays. They follow the wall clock in every mode.
        spent: The seconds for which the actor has been busy, by activity.
        charged_until: The time up to which `spent` is complete. A driver moves it past the time it waits.
        given: A descriptor that the launcher holds open for this actor, if there is one.
        turn_length: The most units of work between two looks at the mailbox.
        turn_seconds: The time after which no more of them are begun.
    """

    given: int | None = None
    turn_length = 1 << 20
    turn_seconds = 0.02

    def __init__(self, address: Address, timers: Timers, chores: Timers) -> None:
        self.address = address
        self.timers = timers
        self.chores = chores
        self.spent: dict[str, float] = collections.defaultdict(float)
        self.charged_until = time.monotonic()

    @abstractmethod
    def send(self, to: Address, message: Message) -> None:
        """Sends a message without waiting.

        While both ends live, every message to an address arrives, and in order.
        """

    @abstractmethod
    def forget(self, peer: Address) -> None:
        """Frees what was kept for sending to a peer that is gone."""

    @abstractmethod
    def offload(self, job: Callback, done: JobDone) -> None:
        """Runs slow I/O in the background, one job at a time and in order. `done` then runs as a handler."""

    @abstractmethod
    def wait_for_jobs(self) -> None:
        """Waits for all offloaded jobs. This blocks, so only an actor that is stopping may call it."""

    def watch(self, source: Readable) -> None:
        """Wakes the actor whenever a source outside the run has input for it. Call it from `start`."""
        raise NotImplementedError("this driver has no way to wait for the outside world")

    def charge(self, activity: str, seconds: float | None = None) -> None:
        """Counts the time since the last charge as spent on `activity`, or only so many `seconds` of it."""
        now = time.monotonic() if seconds is None else self.charged_until + seconds
        self.spent[activity] += now - self.charged_until
        self.charged_until = now

    def every(self, seconds: float, callback: Callback) -> None:
        """Runs `callback` repeatedly as a chore, for the first time `seconds` from now."""

        def repeat() -> None:
            self.chores.after(seconds, repeat)
            callback()

        self.chores.after(seconds, repeat)

    def turn(self) -> Iterator[int]:
        """Counts off the units of work that one call of `Actor.work` may do.

        The count ends when it is time to look at the mailbox again.
        """
        clock = self.timers.clock
        deadline = clock() + self.turn_seconds
        for unit in range(self.turn_length):
            yield unit
            if clock() > deadline:
                return


def handles(*kinds: type[Message]) -> Callable[[_Handler], _Handler]:
    """Marks a method, which takes `(self, sender, message)`, as the handler of some kinds of message."""

    def mark(method: _Handler) -> _Handler:
        method.handles = kinds  # type: ignore[attr-defined]
        return method

    return mark


class Actor:
    """An actor is a part of a run that reacts to messages, and works between them.

    A subclass marks its handlers with `handles`. If it has work of its own, it overrides `runnable` and
    `work`. Its handlers, its timers and `work` run one at a time, so they need no locks.

    Attributes:
        activity: What a profile calls the time spent in `work`.
        stopped: The actor sets this to make its driver return.
        has_worked: Whether it has done real work once. Until then, a failure counts as a mistake in the
            set-up, which a restart would only repeat.
    """

    activity: ClassVar[str] = "work"
    _handlers: ClassVar[dict[type[Message], Callable[[Any, Address, Any], None]]] = {}

    def __init_subclass__(cls) -> None:
        added = {kind: method for method in vars(cls).values() for kind in getattr(method, "handles", ())}
        cls._handlers = cls._handlers | added

    def __init__(self, port: Port) -> None:
        self.port = port
        self.stopped = False
        self.has_worked = False

    def start(self) -> None:
        """Sets the actor going. It runs once, before any message is delivered."""

    def receive(self, sender: Address, message: Message) -> None:
        """Passes a message to the handler for its type."""
        self._handlers[type(message)](self, sender, message)

    @property
    def runnable(self) -> bool:
        """Whether the actor has work that it can do without another message."""
        return False

    def work(self) -> None:
        """Does one turn of work. The driver calls it while `runnable`, after emptying the mailbox."""

    @property
    def waiting_on(self) -> str | None:
        """Who must act before this actor can, and with what, in words for the status display."""
        return None

    def close(self) -> None:
        """Releases what would otherwise outlive the actor. It runs after a stop or an exception."""
