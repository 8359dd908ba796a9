"""One learner's part in forming a group: it connects to the others, and takes the first learner's state."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from repertory.actors.learning.policy_learner import PolicyLearner
from repertory.actors.planning.plan import Plan
from repertory.actors.protocol.training import Entries, Form
from repertory.actors.runtime.actor import Port
from repertory.core.backends.all_reduce import AllReduce
from repertory.core.backends.collectives import Connection, GroupBrokenError, Rendezvous
from repertory.core.settings.config import Config

_POLL_SECONDS = 0.005
_FOR_EVER = 365 * 86400.0


def patience(config: Config) -> float:
    """Returns for how many seconds a learner waits for another, before it gives their group up."""
    if config.learner.hosts == 1:
        return _FOR_EVER  # On one host, it is for the supervisor to decide who has hung.
    return min(config.cluster.timeout, config.supervision.idle_timeout / 2)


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
        self._forming: tuple[int, Rendezvous] | None = None  # the generation, and where it meets

    def leave(self) -> None:
        """Leaves the present group, or gives up joining one."""
        self._forming = None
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
        rendezvous = Rendezvous()
        self._forming = forming = (form.generation, rendezvous)
        device = self._policy_learners[0].device
        connected: Future[Connection] = Future()

        def connect() -> None:
            try:
                connected.set_result(
                    Connection(
                        rank, size, rendezvous, address=form.address, seconds=self._seconds, device=device
                    )
                )
            except Exception as error:
                connected.set_exception(error)

        def poll() -> None:
            if self._forming is not forming:
                return
            if entries := rendezvous.take_own():
                self._send(Entries(form.generation, entries))
            if connected.done():
                self._finish(connected)
            else:
                self._port.timers.after(_POLL_SECONDS, poll)

        threading.Thread(target=connect, daemon=True).start()
        poll()

    def hear(self, message: Entries) -> None:
        """Takes in other learners' entries."""
        if self._forming and self._forming[0] == message.generation:
            self._forming[1].add(message.entries)

    def _finish(self, connected: Future[Connection]) -> None:
        self._forming = None
        try:
            self._all_reduce.connection = connected.result()
            for policy_learner in self._policy_learners:
                policy_learner.take_first_state()
        except GroupBrokenError as error:
            self.leave()
            self._on_failed(error)
        else:
            self._on_formed()
