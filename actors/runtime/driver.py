"""Runs one actor on a thread of its own. This is the only place where an actor's thread waits."""

import collections
import os
import select
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from repertory.actors.runtime.actor import Actor, Callback, JobDone, Port, Readable, Timers
from repertory.actors.runtime.messages import SUPERVISOR, Address, Message
from repertory.actors.runtime.system.heartbeat import Heartbeat
from repertory.actors.runtime.transport import Mailbox

_REBIND_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 60


class Driver(Port):
    """A driver is the event loop of one actor, and also that actor's port."""

    def __init__(self, address: Address, mailbox: Mailbox, heartbeat: Heartbeat | None = None) -> None:
        timers = Timers(time.monotonic)
        super().__init__(address, timers=timers, chores=timers)
        self._mailbox = mailbox
        self._heartbeat = heartbeat
        self._jobs = _BackgroundJobs()
        self._sources: list[Readable] = [self._jobs]

    def send(self, to: Address, message: Message) -> None:
        self._mailbox.send(to, message)

    def forget(self, peer: Address) -> None:
        self._mailbox.forget(peer)

    def offload(self, job: Callback, done: JobDone) -> None:
        self._jobs.submit(job, done)

    def wait_for_jobs(self) -> None:
        self._jobs.wait_for_jobs()

    def watch(self, source: Readable) -> None:
        self._sources.append(source)

    def run(self, actor: Actor) -> None:
        """Drives an actor that has been started, until it stops.

        Each pass waits for input, delivers the messages, fires the timers, and gives one turn of work.
        """
        # The loop runs for every message, so it keeps what it needs in locals.
        mailbox = self._mailbox
        timers = self.timers
        heartbeat = self._heartbeat
        sources = self._sources
        clock = time.monotonic
        queue_descriptor = mailbox.queue_descriptor
        express_descriptor = mailbox.express_descriptor

        poller = self._make_poller()
        self.every(_REBIND_SECONDS, mailbox.rebind)
        wait_seconds = 0.0
        while not actor.stopped:
            if heartbeat:
                heartbeat.beat()
            events = poller.poll(1000 * wait_seconds)
            self.charged_until = clock()

            for descriptor, _ in events:
                if descriptor == express_descriptor:
                    _deliver(mailbox.express(), actor)
                elif descriptor == queue_descriptor:
                    mailbox.drained = False
                else:
                    source = next(source for source in sources if source.fileno() == descriptor)
                    source.on_readable()
                    if source.fileno() != descriptor:  # The source has replaced its descriptor.
                        poller = self._make_poller()
            if not mailbox.drained:
                _deliver(mailbox.queued(), actor)
            if timers.next_due <= self.charged_until:
                timers.fire()
            self.charge("messages")

            busy = actor.runnable
            if busy and not actor.stopped:
                actor.work()
                self.charge(actor.activity)
                busy = actor.runnable

            if busy or not mailbox.drained:
                wait_seconds = 0
            else:
                wait_seconds = min(max(timers.next_due - self.charged_until, 0), _LONGEST_WAIT_SECONDS)

    def _make_poller(self) -> "select.poll":
        poller = select.poll()
        poller.register(self._mailbox.queue_descriptor, select.POLLIN)
        poller.register(self._mailbox.express_descriptor, select.POLLIN)
        for source in self._sources:
            poller.register(source.fileno(), select.POLLIN)
        return poller

    def close(self) -> None:
        """Closes the mailbox and the background thread. Only messages to the supervisor are still sent."""
        self._mailbox.close(flush_to=SUPERVISOR)
        self._jobs.close()


def _deliver(messages: Iterable[tuple[Address, Message]], actor: Actor) -> None:
    for sender, message in messages:
        if actor.stopped:
            return
        actor.receive(sender, message)


class _BackgroundJobs:
    """Runs slow I/O on one thread, which wakes the driver through a pipe when a job is done."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1)
        self._pending: collections.deque[tuple[Future[None], JobDone]] = collections.deque()
        self._read_end, self._write_end = os.pipe()

    def submit(self, job: Callback, done: JobDone) -> None:
        """Queues a job. `done` is called later, on the driver's thread."""
        future = self._executor.submit(job)
        self._pending.append((future, done))
        future.add_done_callback(lambda _: os.write(self._write_end, b"."))

    def fileno(self) -> int:
        return self._read_end

    def on_readable(self) -> None:
        os.read(self._read_end, 64)
        while self._pending and self._pending[0][0].done():
            self._complete_oldest()

    def _complete_oldest(self) -> None:
        """Waits for the oldest job, and calls its `done`."""
        future, done = self._pending.popleft()
        done(future.exception())

    def wait_for_jobs(self) -> None:
        """Waits for every job, and calls its `done`."""
        while self._pending:
            self._complete_oldest()

    def close(self) -> None:
        """Waits for the thread to end, and closes the pipe."""
        self._executor.shutdown()
        os.close(self._read_end)
        os.close(self._write_end)
