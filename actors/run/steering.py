"""A commander that takes its orders from `actors.Run`, on another thread."""

import contextlib
import math
import queue
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from actors.commander import Commander
from actors.protocol import Allow, Paused, Write, Wrote
from actors.run.monitor import Monitor
from actors.run.plan import Plan
from actors.runtime.actor import Port, handles
from actors.runtime.host import Host
from actors.runtime.messages import Address, Poll
from core.errors import RunError

_LOOK_SECONDS = 0.01
_REST_SECONDS = 0.2


class Order(NamedTuple):
    verb: str  # start | train | save
    answer: Future[Any]
    env_steps: float = math.inf  # more of them
    updates: float = math.inf


class Steered(Commander):
    def __init__(
        self,
        port: Port,
        host: Host,
        plan: Plan,
        monitor: Monitor,
        stop_requested: Callable[[], bool],
        orders: queue.SimpleQueue[Order],
    ) -> None:
        super().__init__(port, host, plan, monitor, stop_requested)
        self._monitor, self._orders, self._serial = monitor, orders, plan.config.cluster.mode == "serial"
        self._order: Order | None = None
        self._allowed = Allow(0, 0, 0)
        self._polled: set[Address] | None = None  # whose last report is still awaited

    def start(self) -> None:
        super().start()
        self.port.timers.after(_LOOK_SECONDS, self._look)

    def _look(self) -> None:
        if self.stopping:
            return
        self.port.timers.after(_LOOK_SECONDS, self._look)
        if self._polled is not None:
            self._polled = {each for each in self._polled if each == self.address_of(each.name)}
            self._answer_if_polled()
        if self.started and not self._order and not self._concluding:
            with contextlib.suppress(queue.Empty):
                self._obey(self._orders.get_nowait())

    def _rest(self) -> None:
        """In serial mode the process is the caller's between calls, so no actor moves until the next."""
        while not self._stop_requested():
            with contextlib.suppress(queue.Empty):
                self._obey(self._orders.get(timeout=_REST_SECONDS))
                return
            self._monitor.show()
        self._end("stopped")

    def _obey(self, order: Order) -> None:
        self._order, tally = order, self._monitor.tally
        if order.verb == "start":
            self._answer(None)
        elif order.verb == "train":
            self._allow(tally.env_steps + order.env_steps, tally.updates + order.updates)
        elif learner := self.address_of("learner"):
            self.port.send(learner, Write())

    def _answer(self, value: object) -> None:
        """The status is written first, so that what the caller reads next is never older than its call."""
        assert self._order
        if self._serial and (self.stopping or self._concluding):  # the caller is answered by the run's end
            return
        order, self._order, self._polled = self._order, None, None
        self._monitor.show()
        if isinstance(value, Exception):
            order.answer.set_exception(value)
        else:
            order.answer.set_result(value)
        if self._serial:
            self._rest()

    def _allow(self, env_steps: float, updates: float) -> None:
        self._allowed = Allow(self._allowed.number + 1, env_steps, updates)
        for address in filter(None, map(self.address_of, ("replay", "learner"))):
            self.port.send(address, self._allowed)

    def admitted(self, address: Address) -> None:
        super().admitted(address)
        if address.name in ("replay", "learner"):
            self.port.send(address, self._allowed)
        if address.name == "learner" and self._order and self._order.verb == "save":
            self.port.send(address, Write())

    @handles(Paused)
    def _on_paused(self, sender: Address, message: Paused) -> None:
        training = self._order and self._order.verb == "train" and self._polled is None
        if training and message.number == self._allowed.number:
            self._allow(0, 0)
            self._polled = {address for address, _ in self._members()}
            for address in self._polled:
                self.port.send(address, Poll())

    @handles(Poll)
    def _on_polled(self, sender: Address, message: Poll) -> None:
        if self._polled is not None:
            self._polled.discard(sender)
            self._answer_if_polled()

    def _answer_if_polled(self) -> None:
        if self._order and not self._polled:
            self._answer(self._monitor.latest())

    @handles(Wrote)
    def _on_wrote(self, learner: Address, message: Wrote) -> None:
        if self._order and self._order.verb == "save":
            self._answer(message.error and RunError(f"the checkpoint could not be saved: {message.error}"))
