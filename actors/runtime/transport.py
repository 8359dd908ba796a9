"""ZeroMQ between the actors of one host: each pulls from a socket in a directory private to the user."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import zmq

from actors.runtime.messages import Address, Codec, Message

_LINGER_MS = 1000  # for last words, if their reader still lives
_BURST = 256  # messages between two looks at the timers
_LONGEST_TEMP = 50  # a socket's path may have 107 bytes
_NOW = int(zmq.DONTWAIT)


def socket_directory() -> Path:
    parent = tempfile.gettempdir()
    return Path(
        tempfile.mkdtemp(prefix="repertory-", dir=parent if len(parent.encode()) <= _LONGEST_TEMP else "/tmp")
    )


class Mailbox:
    """Queues have no high-water mark, so no send waits or drops: the protocol's credits bound them."""

    def __init__(
        self, context: zmq.Context[zmq.Socket[bytes]], directory: Path, address: Address, codec: Codec
    ) -> None:
        self._context, self._directory, self._address, self._codec = context, directory, address, codec
        self._outboxes: dict[Address, zmq.Socket[bytes]] = {}
        self.socket = context.socket(zmq.PULL)
        self.socket.rcvhwm = 0
        self.socket.bind(f"ipc://{self._path(address)}")

    def _path(self, address: Address) -> Path:
        return self._directory / f"{address.name}.{address.incarnation}"

    def send(self, to: Address, message: Message) -> None:
        outbox = self._outboxes.get(to)
        if outbox is None:
            outbox = self._outboxes[to] = self._context.socket(zmq.PUSH)
            outbox.sndhwm = 0
            outbox.connect(f"ipc://{self._path(to)}")
        outbox.send(self._codec.encode(self._address, message), _NOW)

    def waiting(self) -> Iterator[tuple[Address, Message]]:
        for _ in range(_BURST):
            try:
                frame = self.socket.recv(_NOW)
            except zmq.Again:
                return
            yield self._codec.decode(frame)

    def forget(self, peer: Address) -> None:
        if outbox := self._outboxes.pop(peer, None):
            outbox.close(linger=0)
        self._path(peer).unlink(missing_ok=True)

    def close(self, last_words_to: Address) -> None:
        self.socket.close(linger=0)
        for peer, outbox in self._outboxes.items():
            outbox.close(linger=_LINGER_MS if peer == last_words_to else 0)
