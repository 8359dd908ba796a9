"""Wraps the two ends of the one TCP connection between a host and its head.

The connection is encrypted, and each end admits only a peer that holds the cluster's key.
"""

import contextlib
import hmac
import os
import socket
from collections.abc import Iterator, Sequence

import zmq
from zmq.auth.thread import ThreadAuthenticator

from repertory.actors.protocol import wire
from repertory.actors.protocol.crossing import Crossing
from repertory.actors.remote.key import Key
from repertory.actors.runtime.system import addresses
from repertory.core.errors import ConfigError
from repertory.core.settings.endpoint import Endpoint

_LINGER_MS = 1000  # the time that a closing socket has to send its last packets
_DONT_WAIT = int(zmq.DONTWAIT)
_ZAP_DOMAIN = "repertory"
# The kernel would take 4 MB of weights for each connection. With many hosts, that uses up the memory that it
# allows TCP, and it drops packets. What is in flight does not count, so a distant host is no slower.
_MOST_UNSENT_BYTES = 1 << 17


def listen_at(wanted: Endpoint) -> socket.socket:
    """Returns a socket that listens at `cluster.listen`, for each gateway of a run to take connections from.

    Raises:
        ConfigError: This machine cannot listen there.
    """
    try:
        listener = addresses.listen_at(*wanted)
    except OSError as error:
        raise ConfigError(f"cannot listen on {wanted}: {error.strerror}", "cluster.listen") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MOST_UNSENT_BYTES)  # it is inherited
    return listener


class _WatchedSocket:
    """A ZeroMQ socket that a driver can `watch`, so that a packet wakes the actor.

    ZeroMQ's descriptor only signals a change, so the actor must ask `readable` before it waits.
    """

    def __init__(self, kind: int, threads: int = 1) -> None:
        self._context = zmq.Context(threads)
        self.socket = self._context.socket(kind)

    def fileno(self) -> int:
        return self.socket.fileno()

    def on_readable(self) -> None:
        """Does nothing, since the actor reads the socket in its `work`."""

    @property
    def readable(self) -> bool:
        """Whether a message is waiting."""
        return bool(int(self.socket.events) & int(zmq.POLLIN))

    def close(self) -> None:
        """Closes the socket, once it has had a moment to send what is queued."""
        self._context.destroy(linger=_LINGER_MS)


class ServerSocket(_WatchedSocket):
    """The head's end of the connections to all hosts. It tells them apart by a name that ZeroMQ gives each.

    Args:
        listener: The descriptor of a socket from `listen_at`, which this takes over.
        key: The cluster's key.
        most_bytes: A larger frame than this ends its connection.
        most_queued: How many frames may wait to be sent on one connection.
        threads: How many threads share the connections, and so the work of encrypting.
    """

    def __init__(self, listener: int, key: Key, most_bytes: int, most_queued: int, threads: int = 1) -> None:
        super().__init__(zmq.ROUTER, threads)
        self._allowed_client = key.host.public
        # CURVE alone admits any client. ZAP checks which, and an enforced domain fails closed without it.
        self._zap = ThreadAuthenticator(self._context)
        self._zap.start()
        self._zap.configure_curve_callback(_ZAP_DOMAIN, self)
        server = self.socket
        server.curve_secretkey = key.head.secret
        server.curve_server = True
        server.zap_domain = _ZAP_DOMAIN.encode()
        server.zap_enforce_domain = 1
        server.router_mandatory = 1  # A frame that cannot be sent is then an error, and not dropped.
        server.maxmsgsize = most_bytes
        server.sndhwm = most_queued
        server.rcvhwm = 64
        server.tcp_keepalive = 1  # Without it, a host that vanished would keep a descriptor for ever.
        os.set_inheritable(listener, False)
        server.use_fd = listener
        server.bind("tcp://127.0.0.1:1")  # This only names the transport, since the socket is bound already.

    def callback(self, domain: str, public: bytes) -> bool:
        """Tells ZeroMQ's authenticator whether to admit the client that has this public key."""
        return hmac.compare_digest(public, self._allowed_client)

    def received(self) -> tuple[bytes, memoryview] | None:
        """Returns the next frame after the name of its connection, or None if none is waiting.

        A message of several frames gives one byte, which the decoder will refuse.
        """
        try:
            connection = self.socket.recv(_DONT_WAIT)
            frame = self.socket.recv(_DONT_WAIT, copy=False)
        except zmq.Again:
            return None
        if frame.more:
            self.socket.recv_multipart(_DONT_WAIT, copy=False)
            return connection, memoryview(b"?")
        return connection, frame.buffer

    def send(self, connection: bytes, frame: bytes | zmq.Frame) -> bool:
        """Queues a frame. Returns False if the connection has gone, or its peer has stopped reading."""
        try:
            self.socket.send(connection, _DONT_WAIT | int(zmq.SNDMORE))
            self.socket.send(frame, _DONT_WAIT, copy=False)
        except zmq.ZMQError:
            return False
        return True

    def close(self) -> None:
        self._zap.stop()
        super().close()


class ClientSocket(_WatchedSocket):
    """A host's end of its connection. It talks only to a head that holds the key."""

    def __init__(self, endpoint: Endpoint, key: Key) -> None:
        super().__init__(zmq.DEALER)
        client = self.socket
        client.curve_publickey = key.host.public
        client.curve_secretkey = key.host.secret
        client.curve_serverkey = key.head.public
        # The queues need no limit, since grants bound what is sent.
        client.sndhwm = 0
        client.rcvhwm = 0
        self._endpoint = endpoint

    def connect(self) -> None:
        """Starts to connect to the head, in the background."""
        endpoint = self._endpoint
        # ZeroMQ would look a name up for one kind of address only. One that is unknown may yet come to be.
        with contextlib.suppress(OSError):
            endpoint = endpoint._replace(host=addresses.resolved(endpoint.host))
        self.socket.ipv6 = endpoint.ipv6
        self.socket.connect(str(endpoint))

    def send(self, message: Crossing, blocks: Sequence[wire.Block] = ()) -> None:
        """Queues a message, or drops it if the head has turned this socket away, as its silence will show."""
        with contextlib.suppress(zmq.Again):
            self.socket.send(wire.encode(message, blocks), _DONT_WAIT, copy=False)

    def received(self) -> Iterator[tuple[Crossing, list[wire.Block]]]:
        """Yields the messages that are waiting. Raises `WireError` at one that cannot be decoded."""
        while self.readable:
            frame = self.socket.recv(_DONT_WAIT, copy=False)
            yield wire.FROM_HEAD.decode(frame.buffer)

    def abandon(self) -> None:
        """Closes the socket at once, and drops what it has not sent."""
        self._context.destroy(linger=0)
