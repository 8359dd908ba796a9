"""Refuses what cannot go with `env.external`, whose environments the run can neither build nor reset."""

from repertory.core import optional_packages
from repertory.core.envs.agent_mapping import AgentMapping
from repertory.core.envs.env_info import EnvInfo
from repertory.core.errors import ConfigError
from repertory.core.playing.evaluation import certain_measures, score
from repertory.core.settings.config import Config

_ONE_COLLECTOR = "one collector holds every episode, and answers without the learner"
_NO_MATCHES = "it cannot arrange its clients' episodes"


def probe_env(config: Config) -> EnvInfo:
    """Checks an external run's config, and returns what it declares of the environment."""
    from repertory.core.envs.external import declared_info  # which imports Gymnasium

    assert config.env.external
    collector, evaluator = config.collector, config.evaluator
    conflicts = {
        "cluster.mode": (config.cluster.mode == "serial", "clients do not follow a virtual clock"),
        "cluster.listen": (config.listens, _ONE_COLLECTOR),
        "collector.count": (collector.count not in (1, "auto"), _ONE_COLLECTOR),
        "collector.inference": (collector.inference == "learner", _ONE_COLLECTOR),
        "data.share": (config.data.offline, "at 1 no client is heard; lower it, or use `repertory serve`"),
        "env.curriculum": (bool(config.env.curriculum), _NO_MATCHES),
        "league.opponents": (bool(config.league.opponents), _NO_MATCHES),
        "evaluator.opponents": (bool(evaluator.opponents), _NO_MATCHES),
        "evaluator.baselines": (bool(evaluator.baselines), _NO_MATCHES),
    }
    for key, (given, reason) in conflicts.items():
        if given:
            raise ConfigError(f"this {key} cannot go with env.external: {reason}", key)
    for module in ("aiohttp", "uvloop"):
        optional_packages.require(module, "env.external", "serve")
    return declared_info(config.env.external)


def check_metric(config: Config, agent_mapping: AgentMapping) -> None:
    """Refuses an `evaluator.metric` that no client's episode could have."""
    metric = config.evaluator.metric
    if not metric.removeprefix("-").startswith("info/"):
        score(metric, dict.fromkeys(certain_measures(agent_mapping, matches=False), 0.0))
