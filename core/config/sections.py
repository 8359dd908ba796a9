"""Every setting but the algorithms' own. docs/config.md describes them."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, SerializeAsAny, field_serializer, field_validator, model_validator

from core.config.endpoint import Endpoint
from core.config.fields import (
    Arguments,
    Auto,
    Count,
    File,
    Flag,
    Fraction,
    NonNegative,
    Number,
    Patterns,
    Positive,
    Reference,
    Section,
    Text,
    Whole,
)
from core.config.schedule import Schedule, at_most_one
from core.references import name_of

UNSET: Any = {}  # a section that is all defaults; pydantic validates a copy into the section's class
DEFAULT_POLICY = "default"


class EnvSettings(Section):
    id: Text | None = None
    factory: Reference | None = None
    kwargs: Arguments = UNSET
    variants: list[Arguments] = Field(default_factory=list)
    evaluation_kwargs: Arguments = UNSET
    imports: list[Text] = Field(default_factory=list)
    vector: Flag | Auto = "auto"
    player: Reference | None = None
    player_kwargs: Arguments = UNSET
    sides: Annotated[list[Patterns], Field(min_length=2, max_length=2)] | None = None
    step_timeout: Positive = 60
    reset_timeout: Positive = 120

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.id is None) == (self.factory is None):
            raise ValueError("should have either `id` or `factory`")
        return self

    @field_validator("imports", mode="before")
    @classmethod
    def _one_import(cls, value: Any) -> Any:
        return [] if value is None else [value] if isinstance(value, str) else value


def _layer(layer: list[int]) -> list[int]:
    if 0 in layer[:3]:
        raise ValueError("should have at least 1 for its channels, kernel and stride")
    return layer


class ModelSettings(Section):
    hidden: list[Count] | None = None  # [64, 64]; none after convolutions
    activation: Literal["relu", "tanh", "elu", "gelu", "silu", "identity"] | None = None
    conv: list[Annotated[list[Whole], Field(min_length=3, max_length=4), AfterValidator(_layer)]] | None = (
        None
    )
    conv_features: Count | None = None
    recurrent: Literal["lstm", "gru"] | None = None
    memory: Count = 64
    encoder: Reference | None = None
    factory: Reference | None = None

    @property
    def custom(self) -> bool:
        return self.encoder is not None or self.factory is not None


class PolicySettings(Section):
    """What all algorithms share. Each extends it with its own keys and defaults."""

    algorithm: Any
    model: ModelSettings = UNSET
    gamma: Fraction = 0.99
    lr: Schedule = Field(default=1e-3)  # type: ignore[assignment]
    batch_size: Count = 64
    weight_decay: NonNegative = 0
    max_grad_norm: Positive | None = 10
    adam_eps: Positive = 1e-8
    normalize_observations: Flag = False
    reward_clip: Positive | Auto | None = "auto"

    def replay_defaults(self) -> dict[str, Any]:
        """Where this algorithm's differ from `ReplaySettings`."""
        return {}

    @field_serializer("algorithm")
    def _named(self, value: Any) -> str:
        return name_of(value)


class ReplaySettings(Section):
    sampler: Literal["prioritized", "uniform", "fifo"] = "prioritized"
    capacity: Count = 100_000
    warmup: Whole = 1000
    alpha: Fraction = 0.6
    beta: Annotated[Schedule, AfterValidator(at_most_one)] = Field(default=0.4)  # type: ignore[assignment]
    samples_per_insert: Positive | None = 16
    tolerance: Count | Auto = "auto"
    max_reuse: Annotated[Count, Field(lt=2**31)] | None = None
    max_staleness: Whole | None = None

    @model_validator(mode="before")
    @classmethod
    def _queue_defaults(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("sampler") == "fifo":
            return (
                {"samples_per_insert": None, "warmup": 0} | value | {"max_reuse": value.get("max_reuse") or 1}
            )
        return value


class CollectorSettings(Section):
    count: Annotated[Whole, Field(le=1024)] | Auto = 2
    envs: Annotated[Count, Field(le=65536)] | Auto = "auto"
    fragment: Count | Literal["auto", "episode"] = "auto"
    longest_episode: Count = 1000
    manager: Literal["inline", "subprocess"] = "inline"
    wait_num: Count = 1
    timeout: NonNegative = 0.002
    inference: Literal["auto", "learner", "collector"] = "auto"
    overlap: Flag | Auto = "auto"


class LearnerSettings(Section):
    device: str = "auto"
    count: Annotated[Count, Field(le=64)] = 1
    native: Flag | Auto = "auto"
    threads: Annotated[Count, Field(le=1024)] | Auto = "auto"
    load: File | None = None
    inference_wait: NonNegative = 0.002
    cuda_graphs: Flag | Auto = "auto"
    bf16: Flag = False

    @field_validator("device")
    @classmethod
    def _device(cls, value: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", value):
            raise ValueError("should be auto, cpu, cuda or cuda:N")
        return value


class EvaluatorSettings(Section):
    episodes: Whole = 10
    every_steps: Count = 5000
    envs: Annotated[Count, Field(le=65536)] = 10
    confirm_episodes: Count | None = None  # three times `episodes`
    max_steps: Count = 27_000
    metric: Text = "return"
    opponents: Patterns = Field(default_factory=list)

    @field_validator("opponents")
    @classmethod
    def _paths(cls, names: list[str]) -> list[str]:
        return [name if is_script(name) else str(Path(name).expanduser().absolute()) for name in names]


def is_script(opponent: str) -> bool:
    """Otherwise it is a path."""
    return opponent == "random" or bool(re.fullmatch(r"[\w.]+:[\w.]+", opponent))


class LeagueSettings(Section):
    opponents: Literal["latest", "uniform", "prioritized", "psro"] | None = None
    every_steps: Count = 20_000
    pool: Annotated[Count, Field(ge=2, le=256)] = 16
    games: Count = 20
    mirror: Fraction = 0
    sample: Flag | Auto = "auto"

    @property
    def sampled(self) -> bool:
        """Whether snapshots draw their actions. PSRO's are best responses, which need not."""
        return self.opponents != "psro" if self.sample == "auto" else self.sample


class CheckpointSettings(Section):
    every_seconds: Positive | None = 60
    every_steps: Count | None = None
    every_updates: Count | None = None
    keep: Count = 3
    replay: Flag = False


class StopSettings(Section):
    mean_return: Number | None = None
    env_steps: Count | None = None
    updates: Count | None = None
    seconds: Positive | None = None


class SupervisionSettings(Section):
    max_restarts: Whole = 10
    window: Positive = 900
    idle_timeout: Annotated[Number, Field(ge=2)] = 60
    busy_timeout: Annotated[Number, Field(ge=2)] = 3600


class MetricsSettings(Section):
    every_seconds: Annotated[Number, Field(ge=0.1)] = 1


def _whole_above_one(gpus: float) -> float:
    if gpus > 1 and not gpus.is_integer():
        raise ValueError("should be a fraction of one GPU, or a whole number")
    return gpus


Gpus = Annotated[NonNegative, AfterValidator(_whole_above_one)]


class RaySettings(Section):
    groups: Annotated[Whole, Field(le=4096)] = 1
    collectors: Annotated[Count, Field(le=1024)] = 2  # this, `cpus` and `gpus` are for each group
    cpus: NonNegative | Auto = "auto"
    gpus: Gpus = 0
    head_cpus: NonNegative | Auto = "auto"
    head_gpus: Gpus | Auto = "auto"
    autoscale: Flag = False


class ClusterSettings(Section):
    mode: Literal["processes", "serial", "ray"] = "processes"
    listen: Text | None = None
    key: File | None = None
    max_attached: Annotated[Count, Field(le=16384)] | Auto = "auto"
    timeout: Annotated[Number, Field(ge=2)] = 10
    ray: RaySettings = UNSET

    @property
    def placed(self) -> int:
        """How many collectors Ray attaches."""
        return self.ray.groups * self.ray.collectors if self.mode == "ray" else 0

    @field_validator("listen")
    @classmethod
    def _endpoint(cls, value: str | None) -> str | None:
        return value and str(Endpoint.parse(value))


class Policy(Section):
    """One policy, after `policy`, `replay` and its entry under `policies` are combined."""

    agents: Patterns = Field(default_factory=list)
    independent: Flag = False
    frozen: Flag = False
    load: File | None = None
    script: Literal["random"] | Reference | None = None
    settings: SerializeAsAny[PolicySettings]
    replay: ReplaySettings

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.script and (self.load or self.frozen):
            raise ValueError("should have either a script or weights")
        return self


ROLE_KEYS = ("agents", "independent", "frozen", "load", "script")


class Config(Section):
    seed: Whole = 0
    run_dir: Text | None = None
    import_paths: list[Text] = Field(default_factory=list)
    env: EnvSettings
    policy: SerializeAsAny[PolicySettings]
    policies: dict[str, Policy] = UNSET
    policy_map: Reference | None = None
    league: LeagueSettings = UNSET
    collector: CollectorSettings = UNSET
    replay: ReplaySettings = UNSET
    learner: LearnerSettings = UNSET
    evaluator: EvaluatorSettings = UNSET
    checkpoint: CheckpointSettings = UNSET
    stop: StopSettings = UNSET
    supervision: SupervisionSettings = UNSET
    metrics: MetricsSettings = UNSET
    cluster: ClusterSettings = UNSET

    @property
    def all_policies(self) -> dict[str, Policy]:
        return self.policies or {
            DEFAULT_POLICY: Policy(agents=["*"], settings=self.policy, replay=self.replay)
        }

    def entry(self, policy: str) -> Policy:
        """An independent agent's policy is named `entry.agent`."""
        return self.all_policies[policy.partition(".")[0]]

    @property
    def judges(self) -> list[str]:
        """The opponents that scores are against. In self-play, the mean return would say nothing."""
        return self.evaluator.opponents or (["random"] if self.league.opponents else [])

    def resolved(self) -> dict[str, Any]:
        """Plain values that load back to this config, but for `run_dir`."""
        data = self.model_dump(exclude={"run_dir", "policies"})
        for name, policy in self.policies.items():
            own, replay = policy.settings.model_dump(), policy.replay.model_dump()
            if own["algorithm"] == data["policy"]["algorithm"]:
                own = _changes(own, data["policy"])
            entry = {
                **policy.model_dump(include=set(ROLE_KEYS), exclude_defaults=True),
                **own,
                "replay": _changes(replay, data["replay"]),
            }
            data.setdefault("policies", {})[name] = entry
        return data


def _changes(own: dict[str, Any], shared: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in own.items() if value != shared[key]}
