"""The base class of the actors that follow a plan, such as the collector, replay and the learner."""

from repertory.actors.planning.live_config import LiveConfig
from repertory.actors.planning.plan import Plan
from repertory.actors.planning.shared_layout import SharedViews
from repertory.actors.runtime.actor import Port
from repertory.actors.runtime.worker import Worker


class PlannedActor(Worker):
    """A worker that has the run's plan, its live config, shared memory and counters, and seeds of its own.

    No other actor has the same seeds, nor does an earlier incarnation of this one, nor an earlier stretch
    of a resumed run.
    """

    def __init__(self, port: Port, plan: Plan, shared: SharedViews) -> None:
        super().__init__(port)
        self.plan = plan
        self.shared = shared
        self.live = LiveConfig(plan, shared)
        self.counters = shared.counters()
        self.heartbeat = shared.heartbeat(port.address.name)
        self.seeds = plan.seeds.child(*port.address, plan.env_steps_before)

    def seed_globals(self) -> None:
        """Seeds the process's global random generators, which users' code may draw from."""
        self.seeds.child("globals").seed_globals()
