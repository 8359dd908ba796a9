"""The work of one `attach` command: it asks the head for its run, serves it, and perhaps the next."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from repertory.actors.planning.plan import Plan
from repertory.actors.planning.planner import plan_as_given
from repertory.actors.planning.probe import probe
from repertory.actors.planning.resource_needs import LEAST_FILES, MemoryEstimate, open_files, provided_for
from repertory.actors.protocol import wire
from repertory.actors.protocol.messages import Unlinked
from repertory.actors.remote import handshake
from repertory.actors.remote.host.notice_queue import NoticeQueue
from repertory.actors.remote.host.supervisor import HostSupervisor
from repertory.actors.remote.key import Key
from repertory.actors.remote.sockets import ClientSocket
from repertory.actors.runtime.actor import Port
from repertory.actors.runtime.output.streams import tell
from repertory.actors.runtime.system.arena import Arena
from repertory.actors.runtime.system.resource_limits import Machine
from repertory.actors.runtime.unit_runner import UnitRunner
from repertory.actors.session.modes import ProcessMode, open_processes
from repertory.actors.session.signals import Signals
from repertory.core.errors import ConfigError, RunError, UsageError
from repertory.core.settings.config import Config
from repertory.core.settings.endpoint import Endpoint

_OFFER_SECONDS = 5
_POLL_MS = 100  # A signal waits at most this long while an offer is awaited.
_REFUSAL_EVENTS = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


def request_offer(address: Endpoint, key_file: Path, signals: Signals) -> wire.Offer:
    """Asks the head at `address` what run it offers to attached hosts.

    Raises:
        RunError: No head answers, though one may later.
        UsageError: The head does not accept this host's key, or cannot be used by this Repertory.
        Interrupted: One of the `signals` has come.
    """
    key = Key.read(key_file)
    deadline = time.monotonic() + _OFFER_SECONDS
    refusals = 0
    # ZeroMQ waits for ever for a socket that an exception has left half made or half closed.
    with signals.deferred():
        client = ClientSocket(address, key)
        try:
            refusal_events = client.socket.get_monitor_socket(_REFUSAL_EVENTS)
            poller = zmq.Poller()
            poller.register(client.socket, zmq.POLLIN)
            poller.register(refusal_events, zmq.POLLIN)
            client.connect()
            client.send(wire.RequestOffer())
            # A single refusal may come from a head that is ending.
            while refusals < 2 and time.monotonic() < deadline:
                signals.raise_if_received()
                if refusal_events in dict(poller.poll(_POLL_MS)):
                    recv_monitor_message(refusal_events)
                    refusals += 1
                for packet in client.received():
                    if isinstance(packet, wire.Offer):
                        return packet
        except wire.WireError as error:
            raise UsageError(
                f"the head at {address} cannot be used: {error}; install the same Repertory"
            ) from None
        finally:
            client.abandon()
    if refusals:
        raise UsageError(f"{address} does not accept the key {key_file}; copy the head's cluster.key")
    raise RunError(f"no head answers at {address}; check its cluster.listen and any firewall, or add --wait")


@dataclass
class Attachment:
    """This host's part in the runs of one head.

    Attributes:
        address: Where the head listens.
        key_file: This host's copy of the head's key.
        collectors: How many collectors to run, or None for one on each core.
        overrides: This host's own settings, by dotted key.
        wait: Whether to wait for a head without limit, and serve one run after another.
        patience: For how many seconds a lost head is waited for, without `wait`.
        logs: The folder for each collector's output, if that is kept.
        signals: Says afterwards whether a signal ended the attachment.
    """

    address: Endpoint
    key_file: Path
    collectors: int | None
    overrides: Mapping[str, Any]
    wait: bool
    patience: float
    logs: Path | None
    signals: Signals = field(default_factory=Signals)

    def run(self) -> None:
        """Serves the head until its run ends or a signal comes. With `wait`, it serves the next run too."""
        handshake.require_host_settings(self.overrides)
        with open_files(LEAST_FILES), self.signals.installed():
            offer = self._await_offer(patience=0)
            notices = NoticeQueue()
            while dismissal := self._serve(offer, notices):
                if dismissal.why == "refused":
                    raise RunError(f"the head refused this host: {dismissal.text}")
                if dismissal.why == "rejoin":
                    raise RunError(f"the head has been out of reach for {self.patience:g} s")
                tell(dismissal.text or "the run has ended")
                if dismissal.why == "ended":
                    if not self.wait:
                        return
                    notices = NoticeQueue()  # This run's notices mean nothing to the next.
                offer = self._await_offer(self.patience)

    def _await_offer(self, patience: float) -> wire.Offer:
        """Asks for an offer until one comes, for `patience` seconds, or without limit if `wait` is set."""
        self.signals.graceful = False
        deadline = time.monotonic() + patience
        last_told = ""
        while True:
            self.signals.raise_if_received()
            try:
                return request_offer(self.address, self.key_file, self.signals)
            except (RunError, UsageError) as error:
                refused = isinstance(error, UsageError)
                if not self.wait and (refused or time.monotonic() > deadline):
                    raise
                text = f"{error}; waiting" if refused else f"waiting for {self.address}"
                if text != last_told:
                    tell(text)
                    last_told = text
                time.sleep(0.5)

    def _serve(self, offer: wire.Offer, notices: NoticeQueue) -> Unlinked | None:
        """Runs collectors for one offer. Returns why the link to the head ended, or None after a signal."""
        config = handshake.config_of(offer, self.overrides)
        with contextlib.closing(Arena()) as arena, open_processes(config, arena) as mode:
            plan = self._plan(config, offer, mode)
            same_source = plan.source == offer.source
            if not same_source:
                tell("warning: the source of the environment differs here from the head's")
            self.signals.graceful = True

            def make_supervisor(port: Port, runner: UnitRunner) -> HostSupervisor:
                return HostSupervisor(
                    port,
                    runner,
                    plan,
                    notices=notices,
                    same_source=same_source,
                    patience=math.inf if self.wait else self.patience,
                    say=tell,
                    stop_requested=lambda: self.signals.received is not None,
                )

            find_logs = self.logs.absolute if self.logs else None
            with provided_for(plan, arena):
                supervisor = mode.supervise(plan, make_supervisor, logs=find_logs)
        if supervisor.failure:
            raise RunError(supervisor.failure)
        return None if self.signals.received else supervisor.dismissal

    def _plan(self, config: Config, offer: wire.Offer, mode: ProcessMode) -> Plan:
        """Makes this host's plan, and refuses one that does not match the head's or fit in memory."""
        probed = mode.probe(functools.partial(probe, config, attached=True))
        machine = Machine.detect()
        handshake.require_same_spaces(offer, probed)
        count = self.collectors or min(machine.cores, wire.MOST_COLLECTORS)
        plan = handshake.attached(plan_as_given(config, probed, machine), offer, count)
        estimate = MemoryEstimate.of(plan)
        if estimate.total > machine.memory:
            raise ConfigError(f"{count} collectors need {estimate} of memory; lower --collectors")
        return dataclasses.replace(plan, listen=self.address, key_file=self.key_file)
