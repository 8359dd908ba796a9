"""A whole config: its top-level keys, and the entries under `policies`."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, SerializeAsAny, model_validator

from repertory.core.settings.actors import (
    CollectorSettings,
    EvaluatorSettings,
    LeagueSettings,
    LearnerSettings,
)
from repertory.core.settings.cluster import ClusterSettings
from repertory.core.settings.data import DataSettings
from repertory.core.settings.env import EnvSettings
from repertory.core.settings.policy import REVISIONS, PolicySettings
from repertory.core.settings.replay import ReplaySettings
from repertory.core.settings.run import CheckpointSettings, MetricsSettings, StopSettings, SupervisionSettings
from repertory.core.settings.types import UNSET, File, Flag, Patterns, Reference, Section, Text, Whole

DEFAULT_POLICY = "default"


class PolicyEntry(Section):
    """One policy's settings, after `policy`, `replay` and its entry under `policies` are combined."""

    agents: Patterns = Field(default_factory=list)
    """The policy plays the agents whose names match these patterns, such as `red_*`. An agent that matches
    several policies goes to the first."""
    independent: Flag = False
    """If true, each of the entry's agents gets a policy of its own, named `<policy>.<agent>`."""
    frozen: Flag = False
    """If true, the policy acts but is not trained."""
    load: File | None = None
    """The policy starts from the weights at this path, and keeps them if it is frozen. This takes the
    place of `learner.load` for the policy."""
    script: Literal["random"] | Reference | None = None
    """A script plays the policy's agents in place of a network. Give `random`, or a function from an
    observation to an action as `module:function`."""
    settings: SerializeAsAny[PolicySettings]
    replay: ReplaySettings

    @model_validator(mode="after")
    def _script_or_weights(self) -> Self:
        if self.script and (self.load or self.frozen):
            raise ValueError("should have either a script or weights")
        return self


# The keys that only an entry under `policies` has. Its other keys override `policy` and `replay`.
ENTRY_KEYS = ("agents", "independent", "frozen", "load", "script")


class Config(Section):
    """A whole config, validated. `core.config.load.load_config` makes one from a file or a dict."""

    seed: Whole = 0
    """Every random stream of the run is derived from this seed."""
    preset: Literal["speed", "balanced", "quality"] = "balanced"
    """This chooses the defaults of the keys that trade time against env steps. `speed` makes fewer updates
    for each step, and `quality` makes more. Keys that the config gives always win."""
    run_dir: Text | None = None
    """The run writes its checkpoints, metrics and logs to this directory. The default is `runs/<config
    name>-<time>`."""
    import_paths: list[Text] = Field(default_factory=list)
    """Your modules are looked for in these folders, which are relative to the config file. By default, a
    config that names a module adds its own folder."""
    env: EnvSettings
    """This section says which environment to train on, and how to build it. An offline run needs it only
    for scores."""
    policy: SerializeAsAny[PolicySettings]
    """This section chooses the algorithm, its hyperparameters and the network."""
    policies: dict[str, PolicyEntry] = UNSET
    """This section gives the agents of one environment several policies, by name. Each entry may override
    any key of `policy`, and the `replay` section."""
    policy_map: Reference | None = None
    """This `module:function` takes an agent's name and returns the name of its policy. If it returns
    `None`, the `agents` patterns under `policies` decide."""
    league: LeagueSettings = UNSET
    """This section sets up self-play against snapshots of the policy."""
    collector: CollectorSettings = UNSET
    """This section sets up the collectors, which step the environments."""
    replay: ReplaySettings = UNSET
    """This section says how the algorithms that learn from replay store and sample their steps."""
    data: DataSettings = UNSET
    """This section names recorded episodes to learn from, alone or beside the run's own."""
    learner: LearnerSettings = UNSET
    """This section sets up the learner, which makes the updates."""
    evaluator: EvaluatorSettings = UNSET
    """This section says how the weights are scored during the run, and how often."""
    checkpoint: CheckpointSettings = UNSET
    """This section says how often checkpoints are saved, and what is kept."""
    stop: StopSettings = UNSET
    """This section gives the rules that end the run. The first one to be met ends it."""
    supervision: SupervisionSettings = UNSET
    """This section says when an actor counts as hung, and how often one may be restarted."""
    metrics: MetricsSettings = UNSET
    """This section says how often metrics and progress are written, and how much is logged."""
    cluster: ClusterSettings = UNSET
    """This section says where the run's actors go: on this machine, on several, or on Ray."""

    @property
    def all_policies(self) -> dict[str, PolicyEntry]:
        """The entries under `policies`, or one default entry for all agents if there are none."""
        if self.policies:
            return self.policies
        return {DEFAULT_POLICY: PolicyEntry(agents=["*"], settings=self.policy, replay=self.replay)}

    def entry(self, policy: str) -> PolicyEntry:
        """Returns the entry that a policy comes from.

        An independent agent's policy is named `entry.agent`.
        """
        return self.all_policies[policy.partition(".")[0]]

    def at_revisions(self, revisions: Mapping[str, int]) -> Self:
        """Returns a copy in which every `model.revision` that was `auto` has a number.

        `revisions` is keyed by entry. An entry that it lacks takes the newest revision in it.
        """
        newest = max(revisions.values(), default=REVISIONS[0])

        def with_revision(name: str, settings: PolicySettings) -> PolicySettings:
            if settings.model.revision != "auto":
                return settings
            return settings.at_revision(revisions.get(name, newest))

        policies = {
            name: entry.model_copy(update={"settings": with_revision(name, entry.settings)})
            for name, entry in self.policies.items()
        }
        policy = with_revision(DEFAULT_POLICY, self.policy)
        return self.model_copy(update={"policy": policy, "policies": policies})

    @property
    def listens(self) -> bool:
        """Whether other hosts may attach: at `cluster.listen`, or because Ray starts them."""
        on_ray = self.cluster.mode == "ray" and self.learner.hosts > 1
        return bool(self.cluster.listen or self.cluster.ray_collectors or on_ray)

    @property
    def evaluation_opponents(self) -> list[str]:
        """The opponents that scores are against.

        A league always has one, since in self-play the mean return would say nothing.
        """
        if self.evaluator.opponents:
            return self.evaluator.opponents
        return ["random"] if self.league.opponents else []

    def resolved(self) -> dict[str, Any]:
        """Returns plain values that load back to this config, except for `run_dir`."""
        data = self.model_dump(exclude={"run_dir", "policies"})
        for name, entry in self.policies.items():
            role = entry.model_dump(include=set(ENTRY_KEYS), exclude_defaults=True)
            settings = entry.settings.model_dump()
            if settings["algorithm"] == data["policy"]["algorithm"]:
                settings = _differences(settings, data["policy"])
            replay = _differences(entry.replay.model_dump(), data["replay"])
            data.setdefault("policies", {})[name] = {**role, **settings, "replay": replay}
        return data


def _differences(section: dict[str, Any], shared: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if value != shared[key]}
