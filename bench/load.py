"""Loads an HTTP server with clients that each send their next request when the last is answered.

Peers import this from their own environments, so it needs nothing.
"""

import contextlib
import json
import select
import socket
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator

from bench.timing import SECONDS

_BODY = json.dumps({"observation": [0.013, -0.207, 0.041, 0.338]})
_REQUEST = (
    "POST /v1/act HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
    f"Content-Length: {len(_BODY)}\r\n\r\n{_BODY}"
).encode()


def latencies(port: int, clients: int, seconds: float) -> list[float]:
    """Returns the seconds that each request took, of those that were answered in so many seconds."""
    times: list[float] = []
    with contextlib.ExitStack() as stack:
        poller, connections, sent, received = stack.enter_context(select.epoll()), {}, {}, {}
        for _ in range(clients):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connections[connection.fileno()] = connection
            poller.register(connection, select.EPOLLIN)

        def send(number: int) -> None:
            sent[number], received[number] = time.perf_counter(), b""
            connections[number].sendall(_REQUEST)

        for number in connections:
            send(number)
        deadline = time.perf_counter() + seconds
        while time.perf_counter() < deadline:
            for number, _ in poller.poll(1):
                received[number] += connections[number].recv(4096)
                if received[number].endswith(b"}"):
                    times.append(time.perf_counter() - sent[number])
                    assert received[number].startswith(b"HTTP/1.1 200") and b'{"action":' in received[number]
                    send(number)
    return times


@contextlib.contextmanager
def _serving(command: Callable[[int], list[str]]) -> Iterator[int]:
    """Runs the server that `command` gives for a port, until it is warm, and gives that port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen(command(port), stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(ConnectionRefusedError):
                    if latencies(port, 4, 1):
                        break
                time.sleep(0.1)
            yield port
        finally:
            server.terminate()


def requests_a_second(command: Callable[[int], list[str]]) -> float:
    """With 64 clients."""
    with _serving(command) as port:
        return len(latencies(port, 64, SECONDS)) / SECONDS


def p99_microseconds(command: Callable[[int], list[str]]) -> float:
    """With one client."""
    with _serving(command) as port:
        return 1e6 * statistics.quantiles(latencies(port, 1, SECONDS / 2), n=100)[-1]
