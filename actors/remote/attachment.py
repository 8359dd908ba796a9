"""One `attach` command: asks the head for its run, serves it, and perhaps the next."""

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

from actors.protocol import Unlinked
from actors.remote import terms, wire
from actors.remote.foreman import Foreman
from actors.remote.key import Key
from actors.remote.notices import Outbox
from actors.remote.sockets import Line
from actors.run.footprint import LEAST_FILES, Footprint, open_files, provided_for
from actors.run.modes import InProcesses, open_processes
from actors.run.plan import Plan
from actors.run.planner import plan_as_given
from actors.run.probe import probe
from actors.run.signals import Signals
from actors.runtime.actor import Port
from actors.runtime.host import Host
from actors.runtime.machine import Machine
from actors.runtime.memory import Arena
from actors.runtime.output.streams import tell
from core.config.endpoint import Endpoint
from core.config.sections import Config
from core.errors import ConfigError, RunError, UsageError

_KNOCK_SECONDS = 5
_REFUSALS = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


def knock(address: Endpoint, key_file: Path) -> wire.Offer:
    """Raises `RunError` if nobody answers, and `UsageError` if this host will never do."""
    line, deadline = Line(address, Key.read(key_file)), time.monotonic() + _KNOCK_SECONDS
    try:
        monitor, poller, refusals = line.socket.get_monitor_socket(_REFUSALS), zmq.Poller(), 0
        for source in (line.socket, monitor):
            poller.register(source, zmq.POLLIN)
        line.connect()
        line.send(wire.Knock())
        while refusals < 2 and (left := deadline - time.monotonic()) > 0:  # one may be a head that is ending
            if monitor in dict(poller.poll(math.ceil(1000 * left))):
                recv_monitor_message(monitor)
                refusals += 1
            for packet in line.received():
                if isinstance(packet, wire.Offer):
                    return packet
    except wire.WireError as error:
        raise UsageError(
            f"the head at {address} cannot be used: {error}; install the same Repertory"
        ) from None
    finally:
        line.abandon()
    if refusals:
        raise UsageError(f"{address} does not accept the key {key_file}; copy the head's cluster.key")
    raise RunError(f"no head answers at {address}; check its cluster.listen and any firewall, or add --wait")


@dataclass
class Attachment:
    address: Endpoint
    key_file: Path
    collectors: int | None  # None for one a core
    overrides: Mapping[str, Any]
    wait: bool
    patience: float
    logs: Path | None
    signals: Signals = field(default_factory=Signals)

    def run(self) -> None:
        """Until the run ends or a signal comes."""
        terms.require_own(self.overrides)
        with open_files(LEAST_FILES), self.signals.installed():
            offer, notices = self._await_offer(0), Outbox()
            while farewell := self._serve(offer, notices):
                if farewell.why == "refused":
                    raise RunError(f"the head refused this host: {farewell.text}")
                if farewell.why == "rejoin":
                    raise RunError(f"the head has been out of reach for {self.patience:g} s")
                tell(farewell.text or "the run has ended")
                if farewell.why == "ended":
                    if not self.wait:
                        return
                    notices = Outbox()  # they are no news to another run
                offer = self._await_offer(self.patience)

    def _await_offer(self, patience: float) -> wire.Offer:
        self.signals.patient, deadline, told = False, time.monotonic() + patience, ""
        while True:
            try:
                return knock(self.address, self.key_file)
            except (RunError, UsageError) as error:
                if not self.wait and (isinstance(error, UsageError) or time.monotonic() > deadline):
                    raise
                text = f"{error}; waiting" if isinstance(error, UsageError) else f"waiting for {self.address}"
                if text != told:
                    tell(told := text)
                time.sleep(0.5)

    def _serve(self, offer: wire.Offer, notices: Outbox) -> Unlinked | None:
        """None after a signal."""
        config = terms.config_of(offer, self.overrides)
        with contextlib.closing(Arena()) as arena, open_processes(config, arena) as mode:
            plan = self._plan(config, offer, mode)
            if not (same_source := plan.source == offer.source):
                tell("warning: the source of the environment differs here from the head's")
            self.signals.patient = True

            def make(port: Port, host: Host) -> Foreman:
                return Foreman(
                    port,
                    host,
                    plan,
                    notices=notices,
                    same_source=same_source,
                    patience=math.inf if self.wait else self.patience,
                    say=tell,
                    stop_requested=lambda: self.signals.received is not None,
                )

            with provided_for(plan, arena):
                foreman = mode.supervise(plan, make, self.logs.absolute if self.logs else None)
        if foreman.failure:
            raise RunError(foreman.failure)
        return None if self.signals.received else foreman.farewell

    def _plan(self, config: Config, offer: wire.Offer, mode: InProcesses) -> Plan:
        findings, machine = mode.probe(functools.partial(probe, config)), Machine.detect()
        terms.require_same_spaces(offer, findings)
        count = self.collectors or min(machine.cores, wire.MOST_COLLECTORS)
        plan = terms.attached(plan_as_given(config, findings, machine), offer, count)
        if (footprint := Footprint.of(plan)).total > machine.memory:
            raise ConfigError(f"{count} collectors need {footprint} of memory; lower --collectors")
        return dataclasses.replace(plan, listen=self.address, key_file=self.key_file)
