"""Makes the offer that a head sends to a host, and turns that offer into the same plan on the host."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

from repertory.actors.planning.plan import Plan
from repertory.actors.planning.probe import ProbeResult
from repertory.actors.protocol.link import Offer
from repertory.core.config.load import load_config
from repertory.core.data.fragments import fragment_fields
from repertory.core.data.policy_spaces import Spaces
from repertory.core.errors import ConfigError, UsageError
from repertory.core.settings.config import Config

# The settings and sections that a host may override. All others are the head's.
_HOST_SETTINGS = (
    "env.kwargs",
    "env.variants",
    "env.imports",
    "env.step_timeout",
    "env.reset_timeout",
    "import_paths",
    "supervision",
)
_SHARD_SETTINGS = ("learner.device", "learner.interface", "learner.native", "learner.threads")


def layout(plan: Plan) -> str:
    """Returns a digest of the shapes of all the arrays that travel between a head and a host."""
    shapes = [
        (
            p.name,
            p.lanes,
            fragment_fields(p.table.step),
            p.fragment_rows,
            p.stacked,
            p.weights,
            p.inputs,
            p.batch,
        )
        for p in plan.policies
    ]
    return hashlib.sha256(repr(shapes).encode()).hexdigest()


def offer(plan: Plan, resolved: dict[str, Any], stream: list[int], *, shard: bool) -> Offer:
    """Returns the head's offer to one host.

    `resolved` is the config as it stands now, and `stream` sets that host's seeds apart from all others.
    """
    by_agent = plan.agent_mapping.by_agent
    return Offer(
        launch=plan.launch,
        config=_config_for_hosts(plan, resolved, shard),
        spaces={agent: spaces.to_json() for agent, spaces in by_agent.items()},
        source=plan.source,
        layout=layout(plan),
        backends=_backends(plan),
        stream=stream,
    )


def _backends(plan: Plan) -> list[str]:
    """Says what makes each policy's updates, which must be the same on every shard."""
    return [
        "the native kernels" if backend.native else f"PyTorch on {backend.device.partition(':')[0]}"
        for backend in (policy.training for policy in plan.policies)
    ]


def _config_for_hosts(plan: Plan, resolved: dict[str, Any], shard: bool) -> dict[str, Any]:
    """Returns the run's config with the plan's sizes in it, and without what only the head has.

    A host lacks the head's folders and checkpoints, and need not have its hooks or opponents. Only a shard
    needs GPUs like the head's.
    """
    config: dict[str, Any] = resolved | {"import_paths": None}
    config["collector"] = config["collector"] | {
        "count": plan.collectors,
        "envs": plan.groups * plan.envs,
        "inference": plan.inference,
        "overlap": plan.groups > 1,
    }
    config["learner"] = config["learner"] | {"load": None, "hooks": [], "interface": None}
    if shard:
        config["learner"] |= {"device": plan.policies[0].training.device.partition(":")[0]}
        # The other shards wait for an actor that hangs here, so it is not given long.
        idle = min(plan.config.supervision.idle_timeout, 2 * plan.config.cluster.timeout)
        config["supervision"] = config["supervision"] | {"idle_timeout": idle}
    else:
        config["learner"] |= {"device": "cpu", "count": 1}
    config["cluster"] = config["cluster"] | {"mode": "processes", "key": None}
    config["evaluator"] = config["evaluator"] | {"opponents": [], "baselines": [], "video_steps": None}
    config["metrics"] = config["metrics"] | {"loggers": []}
    if "policies" in config:
        config["policies"] = {name: entry | {"load": None} for name, entry in config["policies"].items()}
    return config


def require_host_settings(overrides: Mapping[str, Any], *, shard: bool) -> None:
    """Raises `UsageError` if a host's overrides touch a setting that is the head's to decide."""
    settings = _HOST_SETTINGS + _SHARD_SETTINGS if shard else _HOST_SETTINGS
    for key in overrides:
        if not any(f"{key}.".startswith(f"{allowed}.") for allowed in settings):
            raise UsageError(f"{key} is the head's to set; a host may override {', '.join(settings)}")


def config_of(offered: Offer, overrides: Mapping[str, Any]) -> Config:
    """Loads the config in an offer, with the host's own overrides."""
    return load_config(offered.config, overrides).config


def require_same_spaces(offered: Offer, probed: ProbeResult) -> None:
    """Raises `ConfigError` unless this host's environment has exactly the spaces of the head's."""
    head_spaces = {agent: Spaces.from_json(spaces) for agent, spaces in offered.spaces.items()}
    if problem := probed.env.difference(head_spaces, exactly=True):
        raise ConfigError(f"{problem} as on the head")


def attached(plan: Plan, offered: Offer, *, shard: bool) -> Plan:
    """Marks the plan that a host made from an offer as that of an attached host, or of a shard.

    Raises:
        ConfigError: The plan's arrays have other shapes than the head's, or a shard's updates would differ.
    """
    if layout(plan) != offered.layout:
        raise ConfigError("the model or the algorithm has other shapes here than on the head")
    for ours, theirs in zip(_backends(plan), offered.backends, strict=True):
        if shard and ours != theirs:
            message = f"updates would run in {ours} here, but in {theirs} on the head"
            raise ConfigError(f"{message}; give both the same learner.native and kind of learner.device")
    return dataclasses.replace(
        plan,
        attached=True,
        shard=shard,
        launch=offered.launch,
        stream=tuple(offered.stream),
    )
