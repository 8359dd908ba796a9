"""The `checkpoint`, `stop`, `supervision` and `metrics` sections of a config."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from repertory.core.settings.types import Count, Flag, Number, Positive, Section, Whole, one_or_many


class CheckpointSettings(Section):
    """The `checkpoint` section says how often a run is saved, and what is kept."""

    every_seconds: Positive | None = 60
    """A checkpoint is due this many seconds after the last one, and `null` turns this trigger off. No
    checkpoint is started while the last is still being written."""
    every_steps: Count | None = None
    """A checkpoint is due each time this many env steps have passed. This adds to the other triggers."""
    every_updates: Count | None = None
    """A checkpoint is due each time this many updates have been made. This adds to the other triggers."""
    keep: Count = 3
    """This many of the newest numbered checkpoints are kept, and older ones are deleted. `best` is kept as
    well."""
    replay: Flag = False
    """If true, the contents of replay are saved too, so that a resumed run or a restarted replay actor
    does not start empty."""


class StopSettings(Section):
    """The `stop` section gives the rules that end a run. The first one to be met ends it."""

    mean_return: Number | None = None
    """The run ends as solved when the evaluator's score, by `evaluator.metric`, reaches this value and
    does so again on fresh episodes."""
    env_steps: Count | None = None
    """The run ends after this many env steps, to within one tick of one collector. An offline run counts
    the steps of its batches."""
    updates: Count | None = None
    """The run ends after this many updates (gradient steps), summed over all policies."""
    seconds: Positive | None = None
    """The run ends after this many seconds. Scoring the last weights may take up to ten seconds more."""


class SupervisionSettings(Section):
    """The `supervision` section says when an actor counts as hung, and how often one may fail."""

    max_restarts: Whole = 10
    """Each actor may fail and be restarted this many times within `supervision.window`. One more failure
    ends the run."""
    window: Positive = 900
    """A failure counts towards `supervision.max_restarts` for this many seconds."""
    idle_timeout: Annotated[Number, Field(ge=2)] = 60
    """An actor that is asleep, deadlocked or paused counts as hung after this many seconds away from its
    mailbox."""
    busy_timeout: Annotated[Number, Field(ge=2)] = 3600
    """An actor that is computing, or waiting for a core or a disk, counts as hung after this many seconds
    away from its mailbox."""


class MetricsSettings(Section):
    """The `metrics` section says how often a run reports, and how much it logs."""

    every_seconds: Annotated[Number, Field(ge=0.1)] = 1
    """This many seconds pass between rows of the run's metrics."""
    print_seconds: Annotated[Number, Field(ge=0.5)] = 5
    """When the output is not a terminal, this many seconds pass between lines of progress."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The actors' logs keep messages of this level and above: `debug`, `info`, `warning` or `error`."""
    loggers: Annotated[list[Literal["wandb", "mlflow"]], BeforeValidator(one_or_many)] = Field(
        default_factory=list
    )
    """The run also sends its config, metrics, videos and best checkpoint to these trackers: `wandb`,
    `mlflow` or both. Each needs the extra of its name."""
