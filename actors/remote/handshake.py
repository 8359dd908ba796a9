"""Makes the offer that a head sends to a host, and turns that offer into the same plan on the host."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

from repertory.actors.planning.plan import Plan
from repertory.actors.planning.probe import ProbeResult
from repertory.actors.protocol.wire import Offer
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


def layout(plan: Plan) -> str:
    """Returns a digest of the shapes of all the arrays that travel between a head and a host.

    Hosts and heads of different releases compare it, so these values and their `repr` must never change.
    """
    shapes = [
        (p.name, p.lanes, fragment_fields(p.table.step), p.fragment_rows, p.stacked, p.weights, p.inputs)
        for p in plan.policies
    ]
    return hashlib.sha256(repr(shapes).encode()).hexdigest()


def offer(plan: Plan, resolved: dict[str, Any], stream: list[int]) -> Offer:
    """Returns the head's offer to one host.

    `resolved` is the config as it stands now, and `stream` sets that host's seeds apart from all others.
    """
    by_agent = plan.agent_mapping.by_agent
    return Offer(
        launch=plan.launch,
        config=_config_for_hosts(plan, resolved),
        spaces={agent: spaces.to_json() for agent, spaces in by_agent.items()},
        source=plan.source,
        layout=layout(plan),
        stream=stream,
    )


def _config_for_hosts(plan: Plan, resolved: dict[str, Any]) -> dict[str, Any]:
    """Returns the run's config with the plan's sizes in it, and without what only the head has.

    A host lacks the head's folders, checkpoints and GPUs, and need not have its hooks or opponents.
    """
    config: dict[str, Any] = resolved | {"import_paths": None}
    config["collector"] = config["collector"] | {
        "count": plan.collectors,
        "envs": plan.groups * plan.envs,
        "inference": plan.inference,
        "overlap": plan.groups > 1,
    }
    config["learner"] = config["learner"] | {"device": "cpu", "count": 1, "load": None, "hooks": []}
    config["cluster"] = config["cluster"] | {"mode": "processes", "max_attached": plan.max_attached}
    config["evaluator"] = config["evaluator"] | {"opponents": [], "baselines": [], "video_steps": None}
    config["metrics"] = config["metrics"] | {"loggers": []}
    if "policies" in config:
        config["policies"] = {name: entry | {"load": None} for name, entry in config["policies"].items()}
    return config


def require_host_settings(overrides: Mapping[str, Any]) -> None:
    """Raises `UsageError` if a host's overrides touch a setting that is the head's to decide."""
    for key in overrides:
        if not any(f"{key}.".startswith(f"{allowed}.") for allowed in _HOST_SETTINGS):
            raise UsageError(f"{key} is the head's to set; a host may override {', '.join(_HOST_SETTINGS)}")


def config_of(offered: Offer, overrides: Mapping[str, Any]) -> Config:
    """Loads the config in an offer, with the host's own overrides."""
    return load_config(offered.config, overrides).config


def require_same_spaces(offered: Offer, probed: ProbeResult) -> None:
    """Raises `ConfigError` unless this host's environment has exactly the spaces of the head's."""
    head_spaces = {agent: Spaces.from_json(spaces) for agent, spaces in offered.spaces.items()}
    if problem := probed.env.difference(head_spaces, exactly=True):
        raise ConfigError(f"{problem} as on the head")


def attached(plan: Plan, offered: Offer, collectors: int) -> Plan:
    """Turns the plan that a host made from an offer into that of a host with so many collectors.

    Raises:
        ConfigError: The plan's arrays have other shapes than the head's.
    """
    if layout(plan) != offered.layout:
        raise ConfigError("the model or the algorithm has other shapes here than on the head")
    return dataclasses.replace(
        plan,
        collectors=collectors,
        max_attached=0,
        attached=True,
        launch=offered.launch,
        stream=tuple(offered.stream),
    )
