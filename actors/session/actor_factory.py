"""Makes the actor for each role in a plan."""

from collections.abc import Callable

from repertory.actors.acting.collector import Collector
from repertory.actors.acting.evaluator import Evaluator
from repertory.actors.acting.inference import Inference, ServedPolicy
from repertory.actors.learning.group.follower import Follower, ShardLearner
from repertory.actors.learning.learner import Learner
from repertory.actors.learning.replay import Replay
from repertory.actors.learning.shard_replay import ShardReplay
from repertory.actors.planning.plan import Plan
from repertory.actors.planning.shared_layout import SharedViews, Subscription
from repertory.actors.remote.head.gateway import Gateway
from repertory.actors.remote.host.collector_relay import CollectorRelay
from repertory.actors.remote.host.shard_relay import ShardRelay
from repertory.actors.runtime.actor import Actor, Port
from repertory.actors.runtime.system.arena import Arena
from repertory.actors.runtime.system.heartbeat import Heartbeat
from repertory.core.backends.select import make_network

_ACTOR_BY_ROLE: dict[str, Callable[[Port, Plan, SharedViews], Actor]] = {
    "collector": Collector,
    "replay": Replay,
    "learner": Learner,
    "evaluator": Evaluator,
    "gateway": Gateway,
    "relay": CollectorRelay,
}
_ON_A_SHARD = _ACTOR_BY_ROLE | {"replay": ShardReplay, "learner": ShardLearner, "relay": ShardRelay}


class PlannedActorFactory:
    """Makes a plan's actors in the process that will run them, once it has prepared that process."""

    def __init__(self, plan: Plan, arena: Arena) -> None:
        self._plan = plan
        self._shared = SharedViews(plan, arena)
        plan.prepare_process()

    def heartbeat(self, name: str) -> Heartbeat:
        return self._shared.heartbeat(name)

    def __call__(self, port: Port) -> Actor:
        if port.address.role == "inference":
            return Inference(port, self._served_policies, self._plan.config.learner.inference_wait)
        if port.address.role == "learner" and port.address.number:
            return Follower(port, self._plan, self._shared)
        if port.address.role == "collector" and self._plan.config.env.external:
            from repertory.actors.acting.external.collector import ExternalCollector  # which needs an extra

            return ExternalCollector(port, self._plan, self._shared)
        by_role = _ON_A_SHARD if self._plan.shard else _ACTOR_BY_ROLE
        return by_role[port.address.role](port, self._plan, self._shared)

    def _served_policies(self) -> list[ServedPolicy]:
        """Builds each policy's network for the inference actor, with the inference slots of all channels."""
        served = []
        for policy, inference_slots in zip(self._plan.policies, self._shared.inference_slots(), strict=True):
            algorithm = policy.algorithm()
            network = make_network(algorithm.wiring.acting(), policy.serving)
            network.pin(self._shared.memory("observations", policy.name))
            buffer = self._shared.buffer("weights", policy.name)
            subscription = Subscription(network, buffer, policy.acting_bytes)
            served.append(
                ServedPolicy(
                    subscription,
                    algorithm.wiring.way(exploring=True, whole=False),
                    inference_slots,
                    policy.lanes,
                )
            )
        return served
