"""The supervisor of a run that `repertory.Run` controls from another thread."""

import collections
import contextlib
import math
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal

from repertory.actors.monitoring.events import Event
from repertory.actors.monitoring.monitor import Monitor
from repertory.actors.planning.plan import Plan
from repertory.actors.protocol.messages import CheckpointSaved, LoadWeights, Paused, SaveCheckpoint, SetBudget
from repertory.actors.runtime.actor import Port, handles
from repertory.actors.runtime.messages import Address, Poll
from repertory.actors.runtime.unit_runner import UnitRunner
from repertory.actors.session.supervisor import RunSupervisor
from repertory.core.config.changes import Changes
from repertory.core.errors import RunError, UsageError

_REQUEST_CHECK_SECONDS = 0.01
_IDLE_STATUS_SECONDS = 0.2
_BUDGETED_ACTORS = ("replay", "learner")


@dataclass(frozen=True)
class Request:
    """One call of `repertory.Run`, on its way to the supervisor.

    Attributes:
        verb: What is asked. `start` only waits until the actors have started. `train` and `wait` are answered
            with the metrics once the training that `train` allowed is done, or before that with an empty dict
            if there are events. `save` has the learner obey `order`. `change` publishes `changes`.
        env_steps: For `train`, the most env steps to add.
        updates: For `train`, the most updates to add.
        interrupted: The caller sets this to have the training paused at once.
        answer: Receives the call's result or its error.
    """

    verb: Literal["start", "train", "wait", "save", "change"]
    env_steps: float = math.inf
    updates: float = math.inf
    order: SaveCheckpoint | LoadWeights = field(default_factory=SaveCheckpoint)
    changes: Changes = field(default_factory=dict)
    interrupted: threading.Event = field(default_factory=threading.Event)
    answer: Future[Any] = field(default_factory=Future)


@dataclass(frozen=True)
class Control:
    """What passes between `repertory.Run` and its supervisor.

    Attributes:
        wants_events: Whether there are callbacks, for which `events` is filled.
    """

    wants_events: bool
    requests: queue.SimpleQueue[Request] = field(default_factory=queue.SimpleQueue)
    events: collections.deque[Event] = field(default_factory=collections.deque)


class ControlledSupervisor(RunSupervisor):
    """A supervisor that lets the run train only as far as its requests ask, one request at a time.

    For a `train` request it gives replay and the learner a budget. When either says `Paused`, it withdraws
    the budget, and polls every actor for its last metrics. Meanwhile the caller may run callbacks, whose own
    requests are served as training goes on.
    """

    def __init__(
        self,
        port: Port,
        runner: UnitRunner,
        plan: Plan,
        monitor: Monitor,
        stop_requested: Callable[[], bool],
        control: Control,
    ) -> None:
        super().__init__(port, runner, plan, monitor, stop_requested)
        self._monitor = monitor
        self._control = control
        self._serial = plan.config.cluster.mode == "serial"
        self._request: Request | None = None  # This one is being served.
        self._budget = SetBudget(0, 0, 0)
        self._training = False  # The budget has yet to be reached.
        # Once it has been, the actors are polled, and these have yet to answer.
        self._awaited_reports: set[Address] = set()
        if control.wants_events:
            monitor.subscribers.append(self._on_event)

    def start(self) -> None:
        super().start()
        self.port.timers.after(_REQUEST_CHECK_SECONDS, self._check_requests)

    def _check_requests(self) -> None:
        """Starts on the next request, if none is being served."""
        if self.stopping:
            return
        self.port.timers.after(_REQUEST_CHECK_SECONDS, self._check_requests)
        # An actor that has died since it was polled will never answer.
        self._awaited_reports = {
            actor for actor in self._awaited_reports if actor == self.address_of(actor.name)
        }
        self._answer_if_due()
        if self.started and not self._request and not self._concluding:
            with contextlib.suppress(queue.Empty):
                self._start_request(self._control.requests.get_nowait())
        self._wait_for_request()

    def _wait_for_request(self) -> None:
        """In serial mode, blocks until there is a request for the actors to work on, or a request to stop.

        The process is then the caller's between calls, so no actor may move until the next one.
        """
        while self._serial and self.started and not (self._request or self.stopping or self._concluding):
            if self._stop_requested():
                self._end("stopped")
                return
            try:
                self._start_request(self._control.requests.get(timeout=_IDLE_STATUS_SECONDS))
            except queue.Empty:
                self._monitor.show()

    def _start_request(self, request: Request) -> None:
        self._request = request
        counters = self._monitor.counters
        if request.verb == "start":
            self._answer(None)
        elif request.verb == "train":
            self._training = True
            self._set_budget(counters.env_steps + request.env_steps, counters.updates + request.updates)
        elif request.verb == "wait":
            self._answer_if_due()
        elif request.verb == "change":
            try:
                self._monitor.change(request.changes)
            except UsageError as error:
                self._answer(error)
            else:
                self._answer(True)
        elif request.verb == "save" and (learner := self.address_of("learner")):
            self.port.send(learner, request.order)

    def _serving(self, *verbs: str) -> bool:
        return self._request is not None and self._request.verb in verbs

    def _answer(self, value: object) -> None:
        """Completes the request that is being served, with `value` as its result or its error.

        The status is written first, so that what the caller reads next is never older than its call.
        """
        assert self._request
        if self._serial and (self.stopping or self._concluding):
            return  # The run's end answers the caller.
        request = self._request
        self._request = None
        self._monitor.show()
        if isinstance(value, Exception):
            request.answer.set_exception(value)
        else:
            request.answer.set_result(value)

    def _answer_if_due(self) -> None:
        """Answers a caller who waits for training, if that is done or there are events for it."""
        if not (self._request and self._serving("train", "wait")):
            return
        if self._training and self._request.interrupted.is_set():
            self._pause()
        if not (self._training or self._awaited_reports):
            self._answer(self._monitor.latest())
        elif self._control.events and not self._request.interrupted.is_set():
            self._answer({})

    def _on_event(self, event: Event) -> None:
        self._control.events.append(event)
        self.port.timers.after(0, self._hand_over)  # The monitor is in the middle of its work.

    def _hand_over(self) -> None:
        """Gives the caller its turn, if that is due."""
        self._answer_if_due()
        self._wait_for_request()

    def _set_budget(self, env_steps: float, updates: float) -> None:
        """Lets the run go on until its counters reach these totals."""
        self._budget = SetBudget(self._budget.number + 1, env_steps, updates)
        for name in _BUDGETED_ACTORS:
            if address := self.address_of(name):
                self.port.send(address, self._budget)

    def admitted(self, address: Address) -> None:
        super().admitted(address)
        # An actor that has just started, or restarted, has missed what was sent before.
        if address.name in _BUDGETED_ACTORS:
            self.port.send(address, self._budget)
        if address.name == "learner" and self._request and self._serving("save"):
            self.port.send(address, self._request.order)

    @handles(Paused)
    def _on_paused(self, sender: Address, message: Paused) -> None:
        if self._training and message.number == self._budget.number:
            self._pause()

    def _pause(self) -> None:
        """Withdraws the budget, and asks every actor for its last metrics."""
        self._training = False
        self._set_budget(0, 0)
        self._awaited_reports = {address for address, _ in self.admitted_actors()}
        for address in self._awaited_reports:
            self.port.send(address, Poll())

    @handles(Poll)
    def _on_polled(self, sender: Address, message: Poll) -> None:
        self._awaited_reports.discard(sender)
        self._hand_over()

    @handles(CheckpointSaved)
    def _on_checkpoint_saved(self, learner: Address, message: CheckpointSaved) -> None:
        if self._serving("save"):
            error = message.error
            self._answer(RunError(f"the checkpoint could not be saved: {error}") if error else True)
            self._wait_for_request()
