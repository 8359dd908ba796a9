"""One run on a Ray cluster: starts the head, then its groups, and replaces a group that is lost."""

import contextlib
import pickle
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import cloudpickle
import ray

from actors.on_ray import cluster
from actors.on_ray.jobs import Begun, Ended, Group, Head
from actors.on_ray.placed import Placed
from actors.on_ray.resources import Demand
from actors.on_ray.shipment import Shipment
from actors.run.signals import Interrupted, Signals
from actors.runtime.output.streams import tell
from core.errors import RunError

_LEAVING_SECONDS = 10


@dataclass
class _Seat:
    """A group, and those that replace it."""

    name: str
    job: Placed | None = None
    due: float = 0
    losses: list[float] = field(default_factory=list)


class Placement:
    def __init__(self, head: Head, demand: Demand, shipment: Shipment, signals: Signals) -> None:
        self.failure: str | None = None  # why the groups could not go on
        self._job, self._demand, self._shipment, self._signals = head, demand, shipment, signals
        self._config = head.loaded.config
        self._seats = [_Seat(f"group {index}") for index in range(demand.groups)]
        self._group_orders: object = None

    def _orders(self, job: Head | Group) -> object:
        return ray.put(pickle.dumps((self._shipment, Path.cwd(), cloudpickle.dumps(job))))

    def run(self, berths: Sequence[str]) -> Ended:
        need = self._demand.head._replace(cpus=0) if self._job.check else self._demand.head
        orders = self._orders(self._job)
        head = Placed("the head", orders, need, quiet=self._job.quiet, **cluster.among(berths))
        try:
            self._watch(head, berths)
        finally:
            self._dismiss([head, *self._groups()])
        # A signal that the launcher did not send, as when a node is drained, is no clean end.
        if head.ended and (not head.ended.signalled or self._signals.received or self.failure):
            return head.ended
        if self._signals.received:
            raise Interrupted(self._signals.received)
        advice = f"; continue with `repertory launch --resume {head.begun.run_dir}`" if head.begun else ""
        raise RunError(f"the head was lost: {head.gone}{advice}")

    def _groups(self) -> list[Placed]:
        return [seat.job for seat in self._seats if seat.job]

    def _watch(self, head: Placed, berths: Sequence[str]) -> None:
        stopping = False
        while not head.gone:
            Placed.listen([head, *self._groups()])
            if not head.running and not head.gone and not cluster.nodes().keys() & set(berths):
                head.gone = "every node that could hold it has left the cluster"
            if not head.begun or head.gone or stopping:
                continue
            self._signals.patient = True
            if self._signals.received or self.failure:
                stopping = True
                head.signal(signal.SIGTERM)
            else:
                for seat in self._seats:
                    self._fill(seat, head.begun)

    def _fill(self, seat: _Seat, begun: Begun) -> None:
        job, now = seat.job, time.monotonic()
        if job is None and now >= seat.due:
            assert begun.address
            self._group_orders = self._group_orders or self._orders(
                Group(begun.address, begun.key, self._config.cluster.ray.collectors)
            )
            need, quiet = self._demand.group, self._job.quiet
            seat.job = Placed(seat.name, self._group_orders, need, quiet=quiet, scheduling_strategy="SPREAD")
        elif job and job.ended and job.ended.error:  # it has had its own restarts, or could never work
            self.failure = f"{seat.name} failed: {job.ended.error}"
        elif job and job.gone and not job.ended:
            self._lose(seat, job.gone, begun, now)

    def _lose(self, seat: _Seat, how: str, begun: Begun, now: float) -> None:
        budget, settings = self._config.supervision, self._config.cluster
        seat.job, seat.losses = None, [*(then for then in seat.losses if now - then < budget.window), now]
        if len(seat.losses) > budget.max_restarts:
            self.failure = (
                f"{seat.name} was lost {len(seat.losses)} time(s) in {budget.window:g} s, more than"
                f" supervision.max_restarts allows; the last time, {how}"
            )
            return
        # The head keeps a lost group's room until it has been silent for `cluster.timeout`.
        held = settings.timeout + 2
        lost = sum(now - then < held for each in self._seats for then in each.losses)
        seat.due = now if settings.placed + lost * settings.ray.collectors <= begun.room else now + held
        text = f"{seat.name} was lost and is being replaced: {how}"
        tell(text, sys.stderr)
        with contextlib.suppress(OSError), (begun.run_dir / "logs/commander.log").open("a") as log:
            print(time.strftime("%Y-%m-%d %H:%M:%S"), text, file=log)

    def _dismiss(self, jobs: list[Placed]) -> None:
        deadline = time.monotonic() + _LEAVING_SECONDS
        try:
            for job in jobs:
                if not job.gone:  # to a head that is already stopping, this is the second Ctrl-C
                    job.signal(signal.SIGINT)
            while any(job.running and not job.gone for job in jobs) and time.monotonic() < deadline:
                Placed.listen(jobs)
        finally:
            for job in jobs:
                job.release()
