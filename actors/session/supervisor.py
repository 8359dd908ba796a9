"""The supervisor of a run: it applies the stop rules and the curriculum's, and informs the monitor."""

import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Protocol

from repertory.actors.planning.live_config import LiveConfig
from repertory.actors.planning.plan import Plan
from repertory.actors.protocol.link import Dismiss
from repertory.actors.protocol.messages import (
    BudgetReached,
    Conclude,
    Concluded,
    Evaluated,
    HostReport,
    Hosts,
    Rescued,
    StageEnded,
    Standings,
    Written,
)
from repertory.actors.runtime.actor import Port, handles
from repertory.actors.runtime.messages import Address, Report
from repertory.actors.runtime.supervisor import Supervisor
from repertory.actors.runtime.unit_runner import UnitRunner
from repertory.core.config.changes import Changes

Status = Literal["solved", "finished", "stopped", "failed"]

_STOP_CHECK_SECONDS = 0.2
_LAST_SCORE_SECONDS = 10  # The last evaluation may overrun `stop.seconds` by this much.


class Listener(Protocol):
    """What the supervisor passes the run's news to. In a real run it is the monitor."""

    live: LiveConfig

    def reported(self, name: str, report: Report) -> None:
        """Takes the periodic report of the actor `name`."""

    def written(self, checkpoint: Written) -> None:
        """Takes the news that a checkpoint is on disk."""

    def change(self, changes: Changes) -> None:
        """Changes the live config."""

    def evaluated(self, result: Evaluated) -> None:
        """Takes the result of an evaluation."""

    def attached(self, hosts: list[HostReport]) -> None:
        """Takes the present state of the attached hosts."""

    def ranked(self, league: dict[str, Any]) -> None:
        """Takes the league's standings."""

    def announce(self, text: str) -> None:
        """Tells the user of an event, such as a restart."""


class RunSupervisor(Supervisor):
    """Supervises the head's actors, and ends the run when a stop rule holds or a stop is requested.

    A run that has used up a budget first concludes: the learner is asked to finish its work, with a last
    evaluation, and the actors are stopped when it has.

    Attributes:
        rescued: The directory that was made for the final checkpoint, if the run's own could not take it.
    """

    def __init__(
        self,
        port: Port,
        runner: UnitRunner,
        plan: Plan,
        listener: Listener,
        stop_requested: Callable[[], bool],
    ) -> None:
        supervision = plan.config.supervision
        super().__init__(port, runner, plan.units, supervision.max_restarts, supervision.window)
        self._plan = plan
        self._listener = listener
        self._stop_requested = stop_requested
        self._end_status: Status = "stopped"
        self._concluding = False
        self.rescued: Path | None = None

    @property
    def status(self) -> Status:
        """How the run ended, once it has."""
        return "failed" if self.failure else self._end_status

    def start(self) -> None:
        super().start()
        self.port.every(_STOP_CHECK_SECONDS, self._check_stop)

    def _check_stop(self) -> None:
        """Ends or concludes the run if a stop has been requested, or `stop.seconds` have passed."""
        overrun = self._plan.seconds() - (self._plan.config.stop.seconds or float("inf"))
        if self._stop_requested():
            self._end("stopped")
        elif overrun >= _LAST_SCORE_SECONDS:
            self._end("finished")
        elif overrun >= 0:
            self._conclude()

    def _end(self, status: Status) -> None:
        """Stops the actors. The first reason to stop is the one that is reported."""
        if not self.stopping:
            self._end_status = status
            self.shut_down()

    def shut_down(self, failure: str | None = None) -> None:
        # The shards go before the learner does, and it must not take that for a fault.
        if (
            self._plan.config.learner.hosts > 1
            and not self.stopping
            and (learner := self.address_of("learner"))
        ):
            self.port.send(learner, Dismiss("ended"))
        # The clients of a run that is over need not wait for a resume.
        over = self._plan.url and self._end_status != "stopped" and not (failure or self.stopping)
        if over and (collector := self.address_of(self._plan.scorer)):
            self.port.send(collector, Dismiss("ended"))
        super().shut_down(failure)

    def _conclude(self) -> None:
        """Asks the learner to conclude. One that is restarting is asked when it is admitted."""
        if not self._concluding:
            self._concluding = True
            if external := self._plan.config.env.external:  # Its last score needs clients, which may be gone.
                self.port.timers.after(external.episode_timeout, lambda: self._end("finished"))
            if learner := self.address_of("learner"):
                self.admitted(learner)

    def admitted(self, address: Address) -> None:
        if self._concluding and address.role == "learner":
            self.port.send(address, Conclude())

    @handles(BudgetReached)
    def _on_budget_reached(self, sender: Address, message: BudgetReached) -> None:
        self._conclude()

    @handles(Concluded)
    def _on_concluded(self, learner: Address, message: Concluded) -> None:
        self._end("finished")

    @handles(Evaluated)
    def _on_evaluated(self, learner: Address, result: Evaluated) -> None:
        self._listener.evaluated(result)
        if result.score.solved and result.stage == self._plan.config.env.last_stage:
            self._end("solved")
        elif result.score.solved:
            self._end_stage(result.stage)

    @handles(StageEnded)
    def _on_stage_ended(self, replay: Address, message: StageEnded) -> None:
        self._end_stage(message.stage)

    def _end_stage(self, stage: int) -> None:
        """Moves the curriculum on from a stage, unless it has already left that or the run is ending."""
        if stage == self._listener.live.config.env.stage and not (self._concluding or self.stopping):
            self._listener.change({"env.stage": stage + 1})

    @handles(Written)
    def _on_written(self, learner: Address, message: Written) -> None:
        self._listener.written(message)

    @handles(Rescued)
    def _on_rescued(self, learner: Address, message: Rescued) -> None:
        self.rescued = Path(os.fsdecode(message.run_dir))
        text = (
            f"{message.cause}, so the final checkpoint was saved in {self.rescued}\n"
            f"to continue: repertory launch --resume {shlex.quote(str(self.rescued))}"
        )
        self.failure = f"{self.failure}\n{text}" if self.failure else text

    @handles(Hosts)
    def _on_hosts(self, gateway: Address, message: Hosts) -> None:
        self._listener.attached(message.hosts)

    @handles(Standings)
    def _on_standings(self, learner: Address, message: Standings) -> None:
        self._listener.ranked(message.league)

    def reported(self, sender: Address, report: Report) -> None:
        self._listener.reported(sender.name, report)

    def announce(self, text: str) -> None:
        self._listener.announce(text)

    def stopped_badly(self, unit: str, cause: str) -> None:
        if unit == "learner" and not self.failure:
            self.failure = f"the final checkpoint was not saved, because the learner failed. {cause}"
        else:
            super().stopped_badly(unit, cause)

    @property
    def waiting_on(self) -> str | None:
        return "the learner to conclude" if self._concluding else None
