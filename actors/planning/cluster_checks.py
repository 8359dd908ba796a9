"""Refuses settings under which a run's hosts and learners could not meet or work together."""

import psutil

from repertory.actors.planning.plan import Plan
from repertory.actors.runtime.system import addresses
from repertory.core.errors import ConfigError
from repertory.core.settings.config import Config
from repertory.core.settings.endpoint import Endpoint


def check_cluster(config: Config) -> None:
    cluster = config.cluster
    if cluster.listen and cluster.mode == "serial":
        raise ConfigError("cluster.listen needs cluster.mode processes, not serial", "cluster.listen")
    if config.learner.count > 1 and cluster.mode == "serial":
        raise ConfigError("learner.count above 1 needs cluster.mode processes, not serial", "learner.count")
    attaching = config.listens
    if config.data.offline and attaching:
        message = "data.share is 1, so the run has no use for the collectors that would attach; lower it"
        raise ConfigError(message, "data.share")
    if config.collector.count == 0 and not (attaching or config.data.offline):
        raise ConfigError("collector.count is 0, so cluster.listen must let others attach", "collector.count")


def check_shards(config: Config) -> None:
    learner = config.learner
    if learner.min_hosts > learner.hosts:
        message = f"learner.min_hosts ({learner.min_hosts}) exceeds learner.hosts ({learner.hosts})"
        raise ConfigError(message, "learner.min_hosts")
    if learner.hosts == 1:
        return
    if not config.listens:
        message = f"learner.hosts is {learner.hosts}, so cluster.listen must let the other hosts attach"
        raise ConfigError(message, "learner.hosts")
    if config.data.source:
        message = "learner.hosts must be 1 with data.source, since a data set is read on one machine"
        raise ConfigError(message, "learner.hosts")
    require_interface(config)


def check_gpu_interface(plan: Plan) -> None:
    """NCCL keeps the first interface that it is given, and the head's learners may have to meet alone."""
    learner, listen = plan.config.learner, plan.config.cluster.listen
    on_gpus = plan.policies[0].training.device != "cpu" and learner.count > 1 and learner.hosts > 1
    if on_gpus and not learner.interface and listen and Endpoint.parse(listen).is_wildcard:
        message = "with several GPUs on each host, give learner.interface, or one address in cluster.listen"
        raise ConfigError(message, "learner.interface")


def require_interface(config: Config) -> None:
    """Raises `ConfigError` if this machine lacks the interface that `learner.interface` names."""
    wanted = config.learner.interface
    if wanted and not addresses.own_address_on(wanted):
        names = ", ".join(psutil.net_if_addrs())
        message = f"learner.interface is {wanted!r}, but no interface here has that name or address: {names}"
        raise ConfigError(message, "learner.interface")
