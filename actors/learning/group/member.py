"""One learner's part in forming a group: it connects to the others, and takes the first learner's state."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from repertory.actors.learning.policy_learner import PolicyLearner
from repertory.actors.planning.plan import Plan
from repertory.actors.protocol.training import Entries, Form
from repertory.actors.runtime.actor import Port
from repertory.core.backends.all_reduce import AllReduce
from repertory.core.backends.collectives import (
    MOST_CONNECTING_SECONDS,
    Connection,
    GroupBrokenError,
    Rendezvous,
)
from repertory.core.settings.config import Config

_POLL_SECONDS = 0.005
_FOR_EVER = 365 * 86400.0


def patience(config: Config) -> float:
    """Returns for how many seconds a learner waits for another, before it gives their group up."""
    if config.learner.hosts == 1:
        return _FOR_EVER  # On one host, it is for the supervisor to decide who has hung.
    return min(config.cluster.timeout, config.supervision.idle_timeout / 2)


class _Attempt(NamedTuple):
    """One learner's attempt to get into one group."""

    generation: int
    rank: int
    size: int
    deadline: float
    rendezvous: Rendezvous
    connected: Future[Connection]


class Member:
    """Brings one learner into each group that is formed, without keeping it from its mailbox meanwhile.

    Args:
        send: Passes this learner's entries on toward the others.
        on_formed: Is called when the learner is in the group, with the first learner's state.
        on_failed: Is told why, if it could not get in.
    """

    def __init__(
        self,
        port: Port,
        plan: Plan,
        all_reduce: AllReduce,
        policy_learners: Sequence[PolicyLearner],
        *,
        send: Callable[[Entries], None],
        on_formed: Callable[[], None],
        on_failed: Callable[[GroupBrokenError], None],
    ) -> None:
        import torch.distributed  # noqa: F401 (now, since the other learners would have to wait for it later)

        self._port = port
        self._seconds = patience(plan.config)
        self._all_reduce = all_reduce
        self._policy_learners = policy_learners
        self._send = send
        self._on_formed = on_formed
        self._on_failed = on_failed
        self._attempt: _Attempt | None = None

    def leave(self) -> None:
        """Leaves the present group, or gives up joining one."""
        if attempt := self._attempt:
            self._attempt = None
            attempt.connected.add_done_callback(_close)
        for policy_learner in self._policy_learners:
            policy_learner.forget_group()
        if connection := self._all_reduce.connection:
            self._all_reduce.connection = None
            connection.close()

    def join(self, form: Form) -> None:
        """Starts to connect to the other learners."""
        self.leave()
        local_size = self._all_reduce.local_size
        rank, size = form.place * local_size + self._all_reduce.local_rank, form.shards * local_size
        if size == 1:
            self._on_formed()
            return
        deadline = self._port.timers.clock() + 2 * min(self._seconds, MOST_CONNECTING_SECONDS)
        self._attempt = attempt = _Attempt(form.generation, rank, size, deadline, Rendezvous(), Future())
        device = self._policy_learners[0].device

        def connect() -> None:
            try:
                connection = Connection(
                    rank, size, attempt.rendezvous, address=form.address, seconds=self._seconds, device=device
                )
            except Exception as error:
                attempt.connected.set_exception(error)
            else:
                attempt.rendezvous.store.set(f"connected/{rank}", "")
                attempt.connected.set_result(connection)

        threading.Thread(target=connect, daemon=True).start()
        self._poll(attempt)

    def hear(self, message: Entries) -> None:
        """Takes in other learners' entries."""
        if self._attempt and self._attempt.generation == message.generation:
            self._attempt.rendezvous.add(message.entries)

    def _poll(self, attempt: _Attempt) -> None:
        """Passes entries on, until all are connected and the first learner says that it is sending its state.

        Nobody waits for the state before that, since until then the first learner may call the group off.
        """
        if attempt is not self._attempt:
            return
        store, done = attempt.rendezvous.store, attempt.connected.done()
        if done and not attempt.rank and store.check([f"connected/{rank}" for rank in range(attempt.size)]):
            store.set("sending", "")
        if entries := attempt.rendezvous.take_own():
            self._send(Entries(attempt.generation, entries))
        if done and (attempt.connected.exception() or store.check(["sending"])):
            self._finish(attempt)
        elif self._port.timers.clock() > attempt.deadline:
            self.leave()
            self._on_failed(GroupBrokenError("Not all connected in time"))
        else:
            self._port.timers.after(_POLL_SECONDS, lambda: self._poll(attempt))

    def _finish(self, attempt: _Attempt) -> None:
        self._attempt = None
        try:
            self._all_reduce.connection = attempt.connected.result()
            for policy_learner in self._policy_learners:
                policy_learner.take_first_state()
        except GroupBrokenError as error:
            self.leave()
            self._on_failed(error)
        else:
            self._on_formed()


def _close(connected: Future[Connection]) -> None:
    if not connected.exception():
        connected.result().close()
