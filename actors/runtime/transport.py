"""Carries messages between the actors of one host.

Each actor has a mailbox, whose sockets are files in a directory that is private to the user.
"""

import collections
import contextlib
import os
import socket
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

import zmq

from repertory.actors.runtime.messages import Address, Codec, Message

_LINGER_MS = 1000  # A closing mailbox waits this long to send its last messages, if their reader lives.
_BURST = 256  # At most this many messages are read between two looks at the timers.
_LONGEST_PARENT_PATH = 50  # A socket's whole path may have only 107 bytes.
_EXPRESS_SUFFIX = "x"
_DATAGRAM_BYTES = 400
_NUMBER_BYTES = 8  # at the start of a frame
_MOST_SOCKETS = 1 << 13  # ZeroMQ's default limit is 1,023.
_DONT_WAIT = int(zmq.DONTWAIT)


def new_context() -> zmq.Context[zmq.Socket[bytes]]:
    """Returns a ZeroMQ context with room for a socket to every actor of a large run."""
    context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, _MOST_SOCKETS)
    return context


def socket_directory() -> Path:
    """Makes a private temporary directory whose path is short enough for a run's sockets."""
    parents = ["/tmp", "/var/tmp", "/dev/shm"]
    with contextlib.suppress(OSError):
        parents.insert(0, tempfile.gettempdir())
    for parent in parents:
        if parent.isascii() and len(parent) <= _LONGEST_PARENT_PATH:
            with contextlib.suppress(OSError):
                return Path(tempfile.mkdtemp(prefix="repertory-", dir=parent))
    raise OSError(
        f"none of {', '.join(parents)} can hold the run's sockets; set TMPDIR to a short path that can"
    )


def _ensure_directory(directory: Path) -> None:
    """Makes the sockets' directory again if the temporary folder was cleaned, and checks that it is ours."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = directory.lstat()
    if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode):
        raise PermissionError(f"{directory}, which held the run's sockets, has been replaced by another's")


def _datagram_socket() -> socket.socket:
    datagram_socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    datagram_socket.setblocking(False)
    return datagram_socket


class Mailbox:
    """A mailbox is the set of sockets through which one actor receives and sends.

    Most messages go through ZeroMQ queues. These have no high-water mark, so no send waits or drops: the
    protocol's credits bound them.

    ZeroMQ hands each message through an I/O thread at both ends. An `express` message skips those two
    wake-ups as a datagram, and takes ZeroMQ like any other if the datagram cannot be sent at once. Each
    message is numbered among those from its sender to its receiver, so that neither way overtakes the other.

    Attributes:
        express_descriptor: It is readable while an express message is waiting.
        queue_descriptor: It becomes readable when the queue changes. Since it signals only a change, it
            may be waited on only while `drained` is true.
        drained: Whether `queued` has emptied the queue. Whoever sees `queue_descriptor` signal clears this.
    """

    def __init__(
        self, context: zmq.Context[zmq.Socket[bytes]], directory: Path, address: Address, codec: Codec
    ) -> None:
        self._context = context
        self._directory = directory
        self._address = address
        self._codec = codec
        _ensure_directory(directory)

        self._outboxes: dict[Address, zmq.Socket[bytes]] = {}
        self._inbox = context.socket(zmq.PULL)
        self._inbox.rcvhwm = 0
        self._inbox.bind(f"ipc://{self._path(address)}")

        self._express_outboxes: dict[Address, socket.socket] = {}
        self._express_inbox = _datagram_socket()
        self._express_inbox.bind(self._path(address) + _EXPRESS_SUFFIX)

        self._sent: collections.Counter[Address] = collections.Counter()
        self._delivered: collections.Counter[Address] = collections.Counter()
        self._early: dict[tuple[Address, int], Message] = {}  # by their sender and number

        self.queue_descriptor = self._inbox.fileno()
        self.express_descriptor = self._express_inbox.fileno()
        self.drained = False

    def _path(self, address: Address) -> str:
        return f"{self._directory}/{address.name}.{address.incarnation}"

    def rebind(self) -> None:
        """Binds again any socket whose file has been removed, so that new peers can still connect.

        Connections that exist already outlast their files.
        """
        queue_path = self._path(self._address)
        express_path = queue_path + _EXPRESS_SUFFIX
        # An error is left to whichever actor cannot start because of it, which will give the cause.
        with contextlib.suppress(OSError, zmq.ZMQError):
            if not Path(queue_path).exists():
                _ensure_directory(self._directory)
                self._inbox.bind(f"ipc://{queue_path}")
                self.drained = False  # Any use of the socket may have taken its descriptor's signal.
            if not Path(express_path).exists():
                self._replace_express_inbox(express_path)

    def _replace_express_inbox(self, path: str) -> None:
        """Puts a new socket behind `express_descriptor`, and moves the old one's messages to the queue."""
        with _datagram_socket() as replacement:
            replacement.bind(path)
            # From here on, those who send to the old socket are refused, and use ZeroMQ.
            self._express_inbox.shutdown(socket.SHUT_RD)
            with contextlib.suppress(BlockingIOError):
                while frame := self._express_inbox.recv(_DATAGRAM_BYTES):
                    self._enqueue(self._address, frame)
            os.dup2(replacement.fileno(), self.express_descriptor, inheritable=False)

    def send(self, to: Address, message: Message) -> None:
        """Sends a message without waiting, even if its receiver has no mailbox yet."""
        frame = self._sent[to].to_bytes(_NUMBER_BYTES) + self._codec.encode(self._address, message)
        self._sent[to] += 1
        if message.express and len(frame) <= _DATAGRAM_BYTES:
            try:
                outbox = self._express_outboxes.get(to)
                if outbox is None:
                    outbox = self._connect_express(to)
                outbox.send(frame)
            except BlockingIOError:  # The peer's short queue of datagrams is full.
                pass
            except OSError:  # The peer is gone, or has a new socket.
                self._disconnect_express(to)
            else:
                return
        self._enqueue(to, frame)

    def _enqueue(self, to: Address, frame: bytes) -> None:
        outbox = self._outboxes.get(to)
        if outbox is None:
            outbox = self._context.socket(zmq.PUSH)
            self._outboxes[to] = outbox
            outbox.sndhwm = 0
            outbox.connect(f"ipc://{self._path(to)}")
        outbox.send(frame, _DONT_WAIT)

    def _connect_express(self, peer: Address) -> socket.socket:
        outbox = _datagram_socket()
        try:
            outbox.connect(self._path(peer) + _EXPRESS_SUFFIX)
        except OSError:
            outbox.close()
            raise
        self._express_outboxes[peer] = outbox
        return outbox

    def _disconnect_express(self, peer: Address) -> None:
        if outbox := self._express_outboxes.pop(peer, None):
            outbox.close()

    def queued(self) -> Iterator[tuple[Address, Message]]:
        """Yields a burst of the queued messages with their senders, and sets `drained` if none are left."""
        self.drained = False
        for _ in range(_BURST):
            try:
                frame = self._inbox.recv(_DONT_WAIT)
            except zmq.Again:
                self.drained = True
                return
            yield from self._in_order(frame)

    def express(self) -> Iterator[tuple[Address, Message]]:
        """Reads the datagram that `express_descriptor` signals, and yields the messages that are then due."""
        return self._in_order(self._express_inbox.recv(_DATAGRAM_BYTES))

    def _in_order(self, frame: bytes) -> Iterator[tuple[Address, Message]]:
        """Takes a frame, and yields each of its sender's messages that no longer waits for an earlier one."""
        sender, message = self._codec.decode(frame[_NUMBER_BYTES:])
        self._early[sender, int.from_bytes(frame[:_NUMBER_BYTES])] = message
        while (due := self._early.pop((sender, self._delivered[sender]), None)) is not None:
            self._delivered[sender] += 1
            yield sender, due

    def forget(self, peer: Address) -> None:
        """Closes the sockets to a peer that is gone, and removes the files of its mailbox."""
        if outbox := self._outboxes.pop(peer, None):
            outbox.close(linger=0)
        self._disconnect_express(peer)
        for suffix in ("", _EXPRESS_SUFFIX):
            with contextlib.suppress(OSError):
                Path(self._path(peer) + suffix).unlink()

    def close(self, flush_to: Address) -> None:
        """Closes every socket. Unsent messages are dropped, except those to `flush_to`."""
        self._express_inbox.close()
        for express_outbox in self._express_outboxes.values():
            express_outbox.close()
        self._inbox.close(linger=0)
        for peer, outbox in self._outboxes.items():
            outbox.close(linger=_LINGER_MS if peer == flush_to else 0)
