"""The `replay` section of a config."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

from repertory.core.settings.schedule import Schedule, at_most_one
from repertory.core.settings.types import Auto, Count, Fraction, Positive, Section, Whole, is_reference
from repertory.core.user_code import name_of

SAMPLERS = ("prioritized", "uniform", "fifo")


def _check_sampler(value: Any) -> Any:
    if not (value in SAMPLERS or callable(value) or is_reference(value)):
        raise ValueError(f"should be {', '.join(SAMPLERS)} or module:Class")
    return value


class TurnSettings(Section):
    """The `replay.turns` section makes collecting and training alternate."""

    samples: Count | None = None
    """Each turn collects this many agent steps. Give either `samples` or `episodes`."""
    episodes: Count | None = None
    """Each turn collects this many episodes. Give either `samples` or `episodes`."""
    updates: Count
    """After each turn's collecting, the learner makes this many updates."""

    @model_validator(mode="after")
    def _samples_or_episodes(self) -> Self:
        if (self.samples is None) == (self.episodes is None):
            raise ValueError("should have either `samples` or `episodes`")
        return self


class HindsightSettings(Section):
    """The `replay.her` section gives drawn steps goals that their episodes in fact reached."""

    goals: Positive = 4
    """So many of the drawn steps get another goal for each one that keeps its own."""
    strategy: Literal["future", "final", "episode"] = "future"
    """This says which achieved goal a step gets: a random later one of its episode with `future`, the last
    with `final`, or any with `episode`."""
    horizon: Annotated[Count, Field(le=2**20)] = 1000
    """A step's new goal was achieved at most this many steps away from it."""


def _section_or_flag(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value


class ReplaySettings(Section):
    """The `replay` section says how steps are stored and sampled, and paces collecting against training."""

    sampler: Annotated[Any, AfterValidator(_check_sampler), PlainSerializer(name_of)] = "prioritized"
    """This says how steps are chosen for a batch: `prioritized`, `uniform`, `fifo`, or by your own
    `module:Class`. With `fifo` the other defaults make a plain queue, which has no warm-up and no ratio,
    delivers each step once, and makes collectors wait when it is full. The default is `uniform` for SAC,
    TD3, BC and IQL."""
    capacity: Count = 100_000
    """Replay holds this many steps, and the last observation of each episode takes a place too. A queue
    takes four times the memory, so that it never overwrites a step. The default is 1,000,000 for SAC, TD3
    and IQL."""
    warmup: Whole = 1000
    """This many agent steps are stored before the first update."""
    alpha: Fraction = 0.6
    """Prioritized sampling draws a step in proportion to its priority raised to this power. A value of 0
    samples uniformly."""
    beta: Annotated[Schedule, AfterValidator(at_most_one)] = Field(default=0.4)  # type: ignore[assignment]
    """This is the exponent of the importance weights that correct for prioritized sampling. It may be a
    schedule. The weights are divided by the largest in their batch."""
    samples_per_insert: Positive | None = 16
    """This many steps are sampled for each agent step that is stored after the warm-up. Whichever of
    collecting and training is faster waits for the other; with `null`, neither waits. The default is
    `policy.batch_size` for SAC, TD3 and IQL."""
    tolerance: Count | Auto = "auto"
    """Collecting may run this many agent steps ahead of `replay.samples_per_insert`, while sampling never
    runs ahead. `auto` grows with the number of collectors."""
    max_reuse: Annotated[Count, Field(lt=2**31)] | None = None
    """A step is removed from replay once it has been sampled this many times. By default there is no
    limit, except with `fifo`, where it is 1."""
    max_staleness: Whole | None = None
    """A step is removed before it would train weights that are more than this many updates newer than
    those that collected it. By default there is no limit."""
    turns: TurnSettings | None = None
    """This section makes collecting and training take strict turns, in place of the ratio
    `replay.samples_per_insert`."""
    her: Annotated[HindsightSettings | None, BeforeValidator(_section_or_flag)] = None
    """This section, or just `true`, turns hindsight replay on, for an environment with goals."""

    @model_validator(mode="before")
    @classmethod
    def _queue_defaults(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("sampler") == "fifo":
            max_reuse = value.get("max_reuse") or 1
            return {"samples_per_insert": None, "warmup": 0, **value, "max_reuse": max_reuse}
        return value
