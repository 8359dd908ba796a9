"""A learner after the first. It holds the same weights, and does its share of each of the leader's updates.

It takes a step only when the leader says that it is taking it, so it never waits for one that is not.
"""

import logging
from collections.abc import Iterator

from actors.protocol import Advance
from actors.run.pupil import enrol
from actors.run.role import Role
from actors.runtime.actor import handles
from actors.runtime.messages import Address

log = logging.getLogger(__name__)


class Follower(Role):
    watches = ("learner",)

    def prepare(self) -> None:
        self._pupils, _ = enrol(self, log.warning)
        self._steps: Iterator[None] | None = None

    @handles(Advance)
    def _on_advance(self, leader: Address, message: Advance) -> None:
        pupil = self._pupils[message.batch.policy]
        self._steps = self._steps or pupil.study(message.batch)
        if next(self._steps, True):
            self._steps, self.proven = None, True
            pupil.trainer.metrics()  # the leader's are the ones reported
        self.port.charge("updates")

    @property
    def waiting_on(self) -> str | None:
        return None if self._steps else "learner for a batch"
