"""Asks a head what its run is, and then listens for nothing but that run's end."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

import zmq
from zmq.utils.monitor import recv_monitor_message

from repertory.actors.protocol.link import Dismiss, Offer, RequestOffer
from repertory.actors.protocol.wire import WireError
from repertory.actors.remote.key import Key
from repertory.actors.remote.sockets import ClientSocket
from repertory.core.errors import RunError, UsageError
from repertory.core.settings.endpoint import Endpoint

_OFFER_SECONDS = 5
_POLL_MS = 100  # A signal waits at most this long while an offer is awaited.
_REFUSAL_EVENTS = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


class Lookout:
    """A host's second connection to its head, which lasts while relays come and go.

    It carries nothing after the offer, so no silence ends it. A host that is still starting when the run
    ends, or is cut off just then, hears of the end here: the head's kernel goes on sending it after the head
    has exited.
    """

    def __init__(self, address: Endpoint, key_file: Path) -> None:
        self._address = address
        self._key_file = key_file
        self._client = ClientSocket(address, Key.read(key_file))
        self._client.socket.probe_router = True  # So each gateway hears of it, also after a restart.
        self._ended = False

    def request_offer(self, *, shard: bool, check_signals: Callable[[], None]) -> Offer:
        """Connects, and returns what the head offers to a host that only collects, or to a shard.

        Raises:
            RunError: No head answers, though one may later.
            UsageError: The head does not accept this host, or cannot be used by this Repertory.
        """
        address, client = self._address, self._client
        deadline = time.monotonic() + _OFFER_SECONDS
        refusals = 0
        refusal_events = client.socket.get_monitor_socket(_REFUSAL_EVENTS)
        poller = zmq.Poller()
        poller.register(client.socket, zmq.POLLIN)
        poller.register(refusal_events, zmq.POLLIN)
        client.connect()
        client.send(RequestOffer(shard))
        try:
            # A single refusal may come from a head that is ending.
            while refusals < 2 and time.monotonic() < deadline:
                check_signals()
                if refusal_events in dict(poller.poll(_POLL_MS)):
                    recv_monitor_message(refusal_events)
                    refusals += 1
                for message, _ in client.received():
                    if isinstance(message, Offer):
                        return message
                    if isinstance(message, Dismiss) and message.why == "refused":
                        raise UsageError(f"the head at {address} refused this host: {message.text}")
        except WireError as error:
            raise UsageError(
                f"the head at {address} cannot be used: {error}; install the same Repertory"
            ) from None
        finally:
            client.socket.disable_monitor()
        if refusals:
            raise UsageError(
                f"{address} does not accept the key {self._key_file}; copy the head's cluster.key"
            )
        raise RunError(
            f"no head answers at {address}; check its cluster.listen and any firewall, or add --wait"
        )

    def run_ended(self) -> bool:
        """Returns whether the head has said that its run has ended."""
        with contextlib.suppress(WireError):  # Another head has the port now, which the relay will find too.
            for message, _ in self._client.received():
                self._ended |= isinstance(message, Dismiss) and message.why == "ended"
        return self._ended

    def close(self) -> None:
        self._client.abandon()
