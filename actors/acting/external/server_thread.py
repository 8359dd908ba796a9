"""Runs the HTTP server on a thread of its own, so that the collector never waits for a client."""

import asyncio
import collections
import os
import socket
import threading
from collections.abc import Callable
from typing import Any

import uvloop

from repertory.actors.serving.access import Credentials
from repertory.actors.serving.calls import Answer, Call, CallReader
from repertory.actors.serving.encodings import Refusal
from repertory.actors.serving.server import Server
from repertory.core.settings.external import ServerSettings


class ServerThread:
    """A server whose calls reach an actor as input that its driver can `watch`.

    Args:
        listener: The descriptor of a socket that listens.
        on_calls: Is given the calls that have arrived, on the actor's thread.
        health: Returns what `/health` adds to its status, on the server's thread.
    """

    def __init__(
        self,
        settings: ServerSettings,
        reader: CallReader,
        listener: int,
        on_calls: Callable[[list[Call]], None],
        health: Callable[[], dict[str, Any]],
    ) -> None:
        self._on_calls = on_calls
        self._arrived: collections.deque[Call] = collections.deque()
        self._signal = os.eventfd(0)
        self._server = Server(settings, Credentials.read(settings), reader, self._hand_over, health)
        self._loop = uvloop.new_event_loop()
        self._loop.run_until_complete(self._server.start(socket.socket(fileno=listener)))
        self._thread = threading.Thread(target=self._loop.run_forever, name="http", daemon=True)
        self._thread.start()

    def _hand_over(self, calls: list[Call]) -> None:
        self._arrived += calls
        os.eventfd_write(self._signal, 1)

    def fileno(self) -> int:
        return self._signal

    def on_readable(self) -> None:
        os.eventfd_read(self._signal)
        self._on_calls(self.arrived())

    def arrived(self) -> list[Call]:
        """Returns the calls that have come since the last look."""
        return [self._arrived.popleft() for _ in range(len(self._arrived))]

    def deliver(self, answers: list[tuple[Call, Answer]]) -> None:
        """Sends each call its answer."""
        if answers:
            self._loop.call_soon_threadsafe(self._server.deliver, answers)

    def refuse_all(self, refusal: Refusal) -> None:
        """Gives this answer to every call that waits, and to every later one."""
        self._loop.call_soon_threadsafe(self._server.refuse_all, refusal)

    def close(self) -> None:
        """Tells the clients that wait to try again, and ends the thread."""
        self.refuse_all(Refusal(503, None, "the run is stopping; try again"))
        asyncio.run_coroutine_threadsafe(self._server.stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        os.close(self._signal)
