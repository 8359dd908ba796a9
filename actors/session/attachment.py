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

from repertory.actors.planning.cluster_checks import require_interface
from repertory.actors.planning.plan import Plan
from repertory.actors.planning.planner import plan_as_given
from repertory.actors.planning.probe import probe
from repertory.actors.planning.resource_needs import LEAST_FILES, MemoryEstimate, open_files, provided_for
from repertory.actors.protocol.link import MOST_COLLECTORS, Dismiss, Offer
from repertory.actors.remote import handshake
from repertory.actors.remote.host.lookout import Lookout
from repertory.actors.remote.host.notice_queue import NoticeQueue
from repertory.actors.remote.host.supervisor import HostSupervisor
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


def request_offer(
    address: Endpoint, key_file: Path, signals: Signals, stack: contextlib.ExitStack, *, shard: bool = False
) -> tuple[Offer, Lookout]:
    """Asks the head at `address` what run it offers. The lookout that asked lasts until `stack` closes.

    Raises:
        RunError: No head answers, though one may later.
        UsageError: The head does not accept this host, or cannot be used by this Repertory.
        Interrupted: One of the `signals` has come.
    """
    # ZeroMQ waits for ever for a socket that an exception has left half made or half closed.
    with signals.deferred(), contextlib.ExitStack() as trying:
        lookout = trying.enter_context(contextlib.closing(Lookout(address, key_file)))
        offer = lookout.request_offer(shard=shard, check_signals=signals.raise_if_received)
        stack.enter_context(trying.pop_all())
    return offer, lookout


@dataclass
class Attachment:
    """This host's part in the runs of one head.

    Attributes:
        address: Where the head listens.
        key_file: This host's copy of the head's key.
        collectors: How many collectors to run, or None for one on each core, or on a shard as on the head.
        overrides: This host's own settings, by dotted key.
        wait: Whether to wait for a head without limit, and serve one run after another.
        patience: For how many seconds a lost head is waited for, without `wait`.
        logs: The folder for each actor's output, if that is kept.
        learner: Whether this host is a shard, with tables and learners of its own.
        cpus: How many of this machine's cores to count on, if not all.
        signals: Says afterwards whether a signal ended the attachment.
    """

    address: Endpoint
    key_file: Path
    collectors: int | None
    overrides: Mapping[str, Any]
    wait: bool
    patience: float
    logs: Path | None
    learner: bool = False
    cpus: float | None = None
    signals: Signals = field(default_factory=Signals)

    def run(self) -> None:
        """Serves the head until its run ends or a signal comes. With `wait`, it serves the next run too."""
        handshake.require_host_settings(self.overrides, shard=self.learner)
        with open_files(LEAST_FILES), self.signals.installed():
            patience = 0.0
            notices = NoticeQueue()
            while True:
                with contextlib.ExitStack() as stack:
                    dismissal = self._serve(*self._await_offer(patience, stack), notices)
                if not dismissal:
                    return
                if dismissal.why == "refused":
                    raise RunError(f"the head refused this host: {dismissal.text}")
                if dismissal.why == "rejoin":
                    raise RunError(f"the head has been out of reach for {self.patience:g} s")
                tell(dismissal.text or "the run has ended")
                if dismissal.why == "ended":
                    if not self.wait:
                        return
                    notices = NoticeQueue()  # This run's notices mean nothing to the next.
                patience = self.patience

    def _await_offer(self, patience: float, stack: contextlib.ExitStack) -> tuple[Offer, Lookout]:
        """Asks for an offer until one comes, for `patience` seconds, or without limit if `wait` is set."""
        self.signals.graceful = False
        deadline = time.monotonic() + patience
        last_told = ""
        while True:
            self.signals.raise_if_received()
            try:
                return request_offer(self.address, self.key_file, self.signals, stack, shard=self.learner)
            except (RunError, UsageError) as error:
                refused = isinstance(error, UsageError)
                if not self.wait and (refused or time.monotonic() > deadline):
                    raise
                text = f"{error}; waiting" if refused else f"waiting for {self.address}"
                if text != last_told:
                    tell(text)
                    last_told = text
                time.sleep(0.5)

    def _serve(self, offer: Offer, lookout: Lookout, notices: NoticeQueue) -> Dismiss | None:
        """Runs this host's actors for one offer. Returns why the link ended, or None after a signal."""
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
                    run_ended=lookout.run_ended,
                )

            find_logs = self.logs.absolute if self.logs else None
            with provided_for(plan, arena):
                supervisor = mode.supervise(plan, make_supervisor, logs=find_logs)
        if supervisor.failure:
            raise RunError(supervisor.failure)
        return None if self.signals.received else supervisor.dismissal

    def _plan(self, config: Config, offer: Offer, mode: ProcessMode) -> Plan:
        """Makes this host's plan, and refuses one that does not match the head's or fit in memory."""
        probed = mode.probe(functools.partial(probe, config, attached=True))
        machine = Machine.detect().within(self.cpus)
        require_interface(config)
        handshake.require_same_spaces(offer, probed)
        count = self.collectors or (None if self.learner else min(machine.cores, MOST_COLLECTORS))
        plan = handshake.attached(plan_as_given(config, probed, machine, count), offer, shard=self.learner)
        estimate = MemoryEstimate.of(plan)
        if estimate.total > machine.memory:
            needy = f"{'a shard with ' if self.learner else ''}{plan.collectors} collectors"
            advice = ", or the head's replay.capacity" if self.learner else ""
            raise ConfigError(f"{needy} would need {estimate} of memory; lower --collectors{advice}")
        return dataclasses.replace(plan, listen=self.address, key_file=self.key_file)
