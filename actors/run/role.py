"""What the collector, replay, learner and evaluator have in common."""

from actors.run.plan import Plan
from actors.run.shared import Shared
from actors.runtime.actor import Port
from actors.runtime.worker import Worker


class Role(Worker):
    def __init__(self, port: Port, plan: Plan, shared: Shared) -> None:
        super().__init__(port)
        self.plan, self.shared, self.tally = plan, shared, shared.tally()
        self.pulse = shared.pulse(port.address.name)
        # No other actor, no earlier life of this one, and no earlier stretch of a resumed run has these.
        self.seeds = plan.seeds.child(*port.address, plan.env_steps_before)

    def seed_globals(self) -> None:
        self.seeds.child("globals").seed_globals()
