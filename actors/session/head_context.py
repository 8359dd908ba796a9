"""What a session needs to know when it is a head that Ray has placed."""

from collections.abc import Callable
from dataclasses import dataclass

from repertory.actors.planning.plan import Plan
from repertory.actors.runtime.system.resource_limits import Machine
from repertory.core.config.load import LoadedConfig


@dataclass(frozen=True)
class HeadContext:
    """The config and the share of a node that Ray has given to a head.

    Attributes:
        loaded: The config, as the launcher loaded it.
        host: The node's address within the cluster.
        cpus: How many CPUs Ray has reserved for the head.
        on_started: Is called once the run directory and its key exist.
    """

    loaded: LoadedConfig
    host: str
    cpus: float
    on_started: Callable[[Plan], None]

    def machine(self) -> Machine:
        """Returns this machine with no more cores than Ray has reserved.

        Ray only counts CPUs, so it is the plan that must keep within them.
        """
        return Machine.detect().within(self.cpus)
