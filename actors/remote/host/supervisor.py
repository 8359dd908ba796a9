"""Defines the supervisor of an attached host."""

import functools
import time
import uuid
from collections.abc import Callable

from repertory.actors.monitoring.bottleneck import Load
from repertory.actors.planning.plan import Plan
from repertory.actors.protocol.link import ActorState, Admit, Beat, Dismiss, sendable_metrics
from repertory.actors.protocol.messages import HostState
from repertory.actors.remote.host.notice_queue import NoticeQueue
from repertory.actors.runtime.actor import Port, handles
from repertory.actors.runtime.messages import Address, Means, Poll, Report
from repertory.actors.runtime.supervisor import Child, Supervisor
from repertory.actors.runtime.unit_runner import UnitRunner

_BEAT_SECONDS = 1
_STOP_CHECK_SECONDS = 0.2
_RETRY_SECONDS = 0.25
_POLL_SECONDS = 2  # the longest that a collector in the middle of a step may delay a rejoin


class HostSupervisor(Supervisor):
    """Restarts an attached host's actors, keeps a relay connected, and reports to the head through it.

    Args:
        port: The supervisor's port.
        runner: What runs the collectors and the relay.
        plan: This host's plan.
        notices: The notices that the head has yet to show. They may outlast this supervisor.
        same_source: Whether the environment's source here has the digest that the head offered.
        patience: For how many seconds to try to join a head that is out of reach.
        say: Prints a line on this host.
        stop_requested: Returns whether the user has asked this host to stop.
        run_ended: Returns whether the head has said, apart from the relay, that its run has ended.

    Attributes:
        dismissal: Why the supervisor stopped, if that was because its link to the head ended.
    """

    def __init__(
        self,
        port: Port,
        runner: UnitRunner,
        plan: Plan,
        *,
        notices: NoticeQueue,
        same_source: bool,
        patience: float,
        say: Callable[[str], None],
        stop_requested: Callable[[], bool],
        run_ended: Callable[[], bool],
    ) -> None:
        budget = plan.config.supervision
        super().__init__(port, runner, plan.units, budget.max_restarts, budget.window)
        self.dismissal: Dismiss | None = None
        self._plan = plan
        self._notices = notices
        self._same_source = same_source
        self._patience = patience
        self._say = say
        self._stop_requested = stop_requested
        self._run_ended = run_ended
        self._id = uuid.uuid4().hex  # by which the head knows this host again, when it rejoins
        self._unlinked_at: float | None = time.monotonic()  # None while the head has this host admitted
        self._polled: set[Address] = set()  # who must answer a `Poll` before a new relay joins
        # What the actors have reported, for the next beat.
        self._load = Load()
        self._means = Means()
        self._waiting_on: dict[str, str | None] = {}

    def start(self) -> None:
        super().start()
        self.port.every(_STOP_CHECK_SECONDS, self._stop_if_requested)
        self.port.every(_BEAT_SECONDS, self._beat)

    def _stop_if_requested(self) -> None:
        if self._stop_requested():
            self.shut_down()
        elif self._run_ended() and not self.stopping:
            self.dismissal = Dismiss("ended")
            self.shut_down()

    def shut_down(self, failure: str | None = None) -> None:
        """Stops the host, having first sent the head all remaining notices, and the failure if any."""
        relay = self._linked_relay()
        if relay and not self.stopping:
            if failure:
                self._notices.add(f"giving up, since {failure}")
            for beat in self._notices.beats():
                self._send_state(relay, beat)
        super().shut_down(failure)

    # The link to the head.

    def admitted(self, address: Address) -> None:
        """Polls the actors when a new relay is ready, and lets it join the run once they have answered.

        By then no collector can send to the previous relay, so the count of steps sent is final.
        """
        if address.role == "relay":
            self._polled = {member for member, _ in self.admitted_actors()}
            for member in self._polled:
                self.port.send(member, Poll())
            self.port.timers.after(_POLL_SECONDS, functools.partial(self._let_join, address))

    @handles(Poll)
    def _on_poll_answered(self, sender: Address, message: Poll) -> None:
        relay = self.address_of("relay")
        is_last_answer = self._polled == {sender}
        if relay and is_last_answer:
            self._let_join(relay)
        self._polled.discard(sender)

    def _let_join(self, relay: Address) -> None:
        """Tells a relay to join the run, unless it has been told so already or has been replaced."""
        if self._polled and relay == self.address_of("relay"):
            self._polled.clear()
            self._send_state(relay, Beat())

    def _send_state(self, relay: Address, beat: Beat) -> None:
        self.port.send(relay, HostState(self._id, self._same_source, beat))

    def _linked_relay(self) -> Address | None:
        """Returns the relay's address, if what is sent to it would reach the head."""
        if self._unlinked_at is not None or self._polled:
            return None
        return self.address_of("relay")

    @handles(Admit)
    def _on_linked(self, relay: Address, message: Admit) -> None:
        self._unlinked_at = None
        self._say(
            f"attached {'a learner and ' if self._plan.shard else ''}{self._plan.collectors} collector(s)"
        )

    @handles(Dismiss)
    def _on_unlinked(self, relay: Address, message: Dismiss) -> None:
        """Replaces the relay to try again, or stops if the head or the host's patience rules that out."""
        may_rejoin = message.why == "rejoin"
        was_linked = self._unlinked_at is None
        if self._unlinked_at is None:
            self._unlinked_at = time.monotonic()
            if may_rejoin:
                self._say(f"detached: {message.text}; trying again")
        if may_rejoin and time.monotonic() - self._unlinked_at < self._patience:
            # A head that is not ready for this host says so at once, so a pause keeps the tries few.
            self.port.timers.after(
                0 if was_linked else _RETRY_SECONDS, functools.partial(self._replace, relay)
            )
        elif not self.stopping:
            self.dismissal = message
            self.shut_down()

    def _replace(self, relay: Address) -> None:
        if relay == self.address_of("relay") and not self.stopping:
            self.renew("relay")

    # Reporting to the head.

    def reported(self, sender: Address, report: Report) -> None:
        self._waiting_on[sender.name] = report.waiting_on
        self._load.add(sender.name, report)
        self._means.update(report.metrics)

    def announce(self, text: str) -> None:
        """Prints a notice here, and queues it for the head."""
        self._say(text)
        self._notices.add(text)

    @handles(Beat)
    def _on_noticed(self, relay: Address, message: Beat) -> None:
        self._notices.acknowledge(message.noticed)

    def _beat(self) -> None:
        """Sends the head the actors' states, their metrics and the oldest notices, if it is linked."""
        relay = self._linked_relay()
        metrics = sendable_metrics(self._means.take())
        if not relay:
            self._means.update(metrics)  # Only those that can be sent are kept, so names cannot pile up.
            return
        members = [self._describe(name, child) for name, child in self.children.items() if name != "relay"]
        beat = Beat(members, metrics, notices=self._notices.oldest(), noticed=self._notices.first)
        self._send_state(relay, beat)
        self._load = Load()

    def _describe(self, name: str, child: Child) -> ActorState:
        return ActorState(
            name=name,
            pid=self.runner.pid(name),
            state=self.state(child, self._waiting_on.get(name)),
            restarts=child.restarts,
            busy=round(self._load[name].share(), 3) if name in self._load else 0.0,
        )
