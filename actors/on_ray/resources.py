"""Works out what the head and each Ray group ask of Ray, and whether a cluster's nodes could ever give it."""

import collections
import math
from collections.abc import Mapping
from typing import NamedTuple

from repertory.core.errors import ConfigError
from repertory.core.settings.config import Config

_SLACK = 1e-6  # With it, three of 0.1 fit in 0.3, although their quotient is just below 3.


class Resources(NamedTuple):
    """The CPUs and GPUs that a node has, or that a job needs. Either may be a fraction."""

    cpus: float
    gpus: float

    def __str__(self) -> str:
        cpus = f"{self.cpus:g} CPU(s)"
        return f"{cpus} and {self.gpus:g} GPU(s)" if self.gpus else cpus

    def room_for(self, need: "Resources", beside: "Resources | None" = None) -> float:
        """Returns how many of `need` fit on this node, once `beside` has been taken from it.

        A fraction of a GPU cannot span two. The result is infinite if nothing is needed.
        """
        taken = beside or Resources(0, 0)
        by_cpus = _times_in(self.cpus - taken.cpus, need.cpus) if need.cpus else math.inf
        if not need.gpus:
            return by_cpus
        whole_gpus = self.gpus - math.ceil(taken.gpus)
        if need.gpus >= 1:
            by_gpus = whole_gpus // need.gpus
        else:
            rest_of_shared_gpu = math.ceil(taken.gpus) - taken.gpus
            by_gpus = whole_gpus * _times_in(1, need.gpus) + _times_in(rest_of_shared_gpu, need.gpus)
        return min(by_cpus, by_gpus)


def _times_in(available: float, each: float) -> int:
    """Returns how many whole times `each` fits in `available`."""
    return math.floor(available / each + _SLACK)


class Demand(NamedTuple):
    """All that a run asks of Ray."""

    head: Resources
    group: Resources  # for each Ray group
    groups: int
    shards: int = 0  # besides the head, each of which needs what the head does

    @classmethod
    def of(cls, config: Config) -> "Demand":
        """Returns a config's demand, with each `auto` in `cluster.ray` decided."""
        ray = config.cluster.ray
        group = Resources(cpus=ray.collectors if ray.cpus == "auto" else ray.cpus, gpus=ray.gpus)
        return cls(
            head=_head_resources(config), group=group, groups=ray.groups, shards=config.learner.hosts - 1
        )

    def __str__(self) -> str:
        return f"{self._trainers}, and {self.groups} group(s) with {self.group} each"

    @property
    def _trainers(self) -> str:
        return (
            f"a head and {self.shards} shard(s) with {self.head} each"
            if self.shards
            else f"a head with {self.head}"
        )

    def head_nodes(self, nodes: Mapping[str, Resources], *, growing: bool) -> list[str]:
        """Returns the ids of the nodes that could hold the head, and leave room for every other job.

        Args:
            nodes: The resources of each node, by its id.
            growing: Whether the cluster can add nodes, so that only the head must fit on these.

        Raises:
            ConfigError: There is no such node.
        """
        fitting = [node_id for node_id, node in nodes.items() if node.room_for(self.head) >= 1]
        if not fitting:
            raise ConfigError(
                f"the head needs {self.head} on one node, but {_describe(nodes)}. Lower"
                " cluster.ray.head_cpus, which by default counts collector.count, or cluster.ray.head_gpus",
                "cluster.ray",
            )
        if growing:
            return fitting
        if sum(node.room_for(self.head) for node in nodes.values()) <= self.shards:
            raise ConfigError(
                f"there is no room for {self._trainers}: {_describe(nodes)}. Lower learner.hosts or"
                " cluster.ray.head_cpus, or set cluster.ray.autoscale if the cluster can grow",
                "learner.hosts",
            )
        room = {node_id: self._room_for_groups(nodes, node_id) for node_id in fitting}
        most = max(room.values())
        if most < self.groups:
            raise ConfigError(
                f"beside {self._trainers} there is room for {most:g} group(s) with {self.group}, not"
                f" {self.groups}: {_describe(nodes)}. Lower cluster.ray.groups, cpus or gpus, or set"
                " cluster.ray.autoscale if the cluster can grow",
                "cluster.ray",
            )
        return [node_id for node_id in fitting if room[node_id] >= self.groups]

    def _room_for_groups(self, nodes: Mapping[str, Resources], head_node: str) -> float:
        """Returns how many Ray groups fit, with the head on that node and the shards spread over all."""
        trainers = collections.Counter([head_node])
        for _ in range(self.shards):
            free = (each for each, node in nodes.items() if node.room_for(self.head) > trainers[each])
            trainers[min(free, key=trainers.__getitem__)] += 1
        taken = {each: Resources(*(trainers[each] * amount for amount in self.head)) for each in nodes}
        return sum(min(node.room_for(self.group, taken[each]), self.groups) for each, node in nodes.items())


def _head_resources(config: Config) -> Resources:
    """Returns what the head needs.

    By default, that is a CPU for each learner and for each of the head's own collectors, and a GPU for each
    learner if `learner.device` names one.
    """
    ray, learner = config.cluster.ray, config.learner
    collectors = 1 if config.collector.count == "auto" else config.collector.count
    uses_gpu = learner.device.startswith("cuda")
    default_gpus = learner.count if uses_gpu else 0
    head = Resources(
        cpus=learner.count + collectors if ray.head_cpus == "auto" else ray.head_cpus,
        gpus=default_gpus if ray.head_gpus == "auto" else ray.head_gpus,
    )
    if uses_gpu and not head.gpus:
        message = f"learner.device is {learner.device}, but cluster.ray.head_gpus is 0"
        raise ConfigError(message, "cluster.ray.head_gpus")
    return head


def _describe(nodes: Mapping[str, Resources]) -> str:
    """Says how many nodes of each size the cluster has, for an error."""
    counts = collections.Counter(nodes.values())
    sizes = "; ".join(f"{counts[size]} x {size}" for size in sorted(counts))
    return f"the Ray cluster's {len(nodes)} node(s) have {sizes}"
