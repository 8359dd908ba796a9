"""Which actor plays which role."""

from actors.collector import Collector
from actors.evaluator import Evaluator
from actors.follower import Follower
from actors.gateway import Gateway
from actors.inference import Inference, Served
from actors.learner import Learner
from actors.relay import Relay
from actors.replay import Replay
from actors.run.plan import Plan
from actors.run.shared import Shared, Subscription
from actors.runtime.actor import Actor, Port
from actors.runtime.memory import Arena
from actors.runtime.pulse import Pulse
from core.models.backends import make_network

_ROLES = {role.__name__.lower(): role for role in (Collector, Replay, Learner, Evaluator, Gateway, Relay)}


class Cast:
    def __init__(self, plan: Plan, arena: Arena) -> None:
        self._plan, self._shared = plan, Shared(plan, arena)
        plan.prepare_process()

    def pulse(self, name: str) -> Pulse:
        return self._shared.pulse(name)

    def __call__(self, port: Port) -> Actor:
        if port.address.role == "inference":
            return Inference(port, self._served, self._plan.config.learner.inference_wait)
        if port.address.role == "learner" and port.address.number:
            return Follower(port, self._plan, self._shared)
        return _ROLES[port.address.role](port, self._plan, self._shared)

    def _served(self) -> list[Served]:
        served = []
        for policy, seats in zip(self._plan.policies, self._shared.seats(), strict=True):
            network = make_network(policy.algorithm().model, policy.serving)
            network.pin(self._shared.memory("observations", policy.name))
            served.append(
                Served(Subscription(network, self._shared.board("weights", policy.name)), seats, policy.lanes)
            )
        return served
