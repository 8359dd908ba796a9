"""Turns a signal into a request for a clean stop. A second Ctrl-C does not wait for that stop."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

# A wrapper such as `timeout` forwards the Ctrl-C that the terminal already sent. One so soon is ignored.
_ECHO_SECONDS = 0.05


class Interrupted(KeyboardInterrupt):
    """The signal `number` has ended a launch at once, without a clean stop."""

    def __init__(self, number: int) -> None:
        self.number = number


class Signals:
    """The handler of SIGINT, SIGTERM and SIGHUP for one launch.

    Attributes:
        received: The number of the first signal, once one has come.
        graceful: Whether the first signal only asks for a stop. The launch sets this once it has something
            to save. Until then, any signal raises `Interrupted`.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self.graceful = False
        self._received_at = 0.0

    def _handle(self, number: int, _: object) -> None:
        if self.received is None:
            self.received = number
            self._received_at = time.monotonic()
            if not self.graceful:
                raise Interrupted(number)
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _ECHO_SECONDS:
            raise Interrupted(number)

    def raise_if_received(self) -> None:
        """Raises `Interrupted` if a signal has come. Call it on each turn of a wait that has no limit.

        The handler alone is not enough. It raises nothing while `graceful` is set, and Python drops what it
        raises during a finalizer.
        """
        if self.received is not None:
            raise Interrupted(self.received)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Holds back the first signal's `Interrupted` until the block ends or calls `raise_if_received`."""
        before, self.graceful = self.graceful, True
        try:
            yield
        finally:
            self.graceful = before
            self.raise_if_received()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Handles the signals for as long as the block lasts. Off the main thread it does nothing."""
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # Under nohup it must stay ignored.
            numbers.append(signal.SIGHUP)
        previous_handlers = {}
        if threading.current_thread() is threading.main_thread():
            previous_handlers = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
