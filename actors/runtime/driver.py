"""Runs one actor on a thread of its own. This is the only place where anything waits."""

import collections
import math
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import zmq

from actors.runtime.actor import Actor, Callback, Port, Timers
from actors.runtime.messages import SUPERVISOR, Address, Message
from actors.runtime.pulse import Pulse
from actors.runtime.transport import Mailbox

_READABLE = int(zmq.POLLIN)


class Readable(Protocol):
    def fileno(self) -> int: ...
    def on_readable(self) -> None: ...


class Driver(Port):
    def __init__(self, address: Address, mailbox: Mailbox, pulse: Pulse | None = None) -> None:
        timers = Timers(time.monotonic)
        super().__init__(address, timers, timers)
        self._mailbox, self._pulse = mailbox, pulse
        self._jobs = _Jobs()

    def send(self, to: Address, message: Message) -> None:
        self._mailbox.send(to, message)

    def forget(self, peer: Address) -> None:
        self._mailbox.forget(peer)

    def offload(self, job: Callback, done: Callable[[BaseException | None], None]) -> None:
        self._jobs.submit(job, done)

    def settle(self) -> None:
        self._jobs.settle()

    def run(self, actor: Actor, *others: Readable) -> None:
        """Until the actor, already started, has stopped."""
        mailbox, timers, sources = self._mailbox, self.timers, (self._jobs, *others)
        while not actor.stopped:
            if self._pulse:
                self._pulse.beat()
            wait = 0 if actor.runnable else min(max(timers.next_due - time.monotonic(), 0), 60)
            watched: list[Any] = [(source.fileno(), _READABLE) for source in sources]
            for ready, _ in zmq.zmq_poll([(mailbox.socket, _READABLE), *watched], math.ceil(wait * 1000)):
                if ready is mailbox.socket:
                    actor.timed("messages", self._deliver, actor)
                else:
                    next(source for source in sources if source.fileno() == ready).on_readable()
            if timers.next_due <= time.monotonic():
                timers.fire()
            if actor.runnable and not actor.stopped:
                actor.timed(actor.activity, actor.work)

    def _deliver(self, actor: Actor) -> None:
        for sender, message in self._mailbox.waiting():
            actor.receive(sender, message)
            if actor.stopped:
                return

    def close(self) -> None:
        self._mailbox.close(last_words_to=SUPERVISOR)
        self._jobs.close()


class _Jobs:
    """A thread for slow I/O, which wakes the driver through a pipe."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1)
        self._pending: collections.deque[tuple[Future[None], Callable[[BaseException | None], None]]]
        self._pending = collections.deque()
        self._read, self._write = os.pipe()

    def submit(self, job: Callback, done: Callable[[BaseException | None], None]) -> None:
        future = self._executor.submit(job)
        self._pending.append((future, done))
        future.add_done_callback(lambda _: os.write(self._write, b"."))

    def fileno(self) -> int:
        return self._read

    def on_readable(self) -> None:
        os.read(self._read, 64)
        while self._pending and self._pending[0][0].done():
            self._complete()

    def _complete(self) -> None:
        future, done = self._pending.popleft()
        done(future.exception())

    def settle(self) -> None:
        while self._pending:
            self._complete()

    def close(self) -> None:
        self._executor.shutdown()
        os.close(self._read)
        os.close(self._write)
