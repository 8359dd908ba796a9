"""The `env` section of a config."""

import itertools
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, ValidationInfo, field_validator, model_validator

from repertory.core.settings import env_kwargs
from repertory.core.settings.external import ExternalSettings
from repertory.core.settings.types import (
    UNSET,
    Arguments,
    Count,
    Flag,
    Number,
    Patterns,
    Positive,
    Reference,
    Section,
    Text,
    Whole,
)


class Wrapper(Section):
    """An entry of `env.wrappers` names a wrapper and its arguments."""

    wrapper: Reference
    """This `module:callable` takes the environment and returns it wrapped. An entry without `kwargs` may
    be just this name."""
    kwargs: Arguments = UNSET
    """These keyword arguments are passed to the wrapper, after the environment."""

    @model_validator(mode="before")
    @classmethod
    def _from_bare_name(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"wrapper": value}


class StageEnd(Section):
    """A stage's `until` says when the curriculum moves on. The first rule to be met moves it."""

    mean_return: Number | None = None
    """The stage ends when the evaluator's score on it, by `evaluator.metric`, reaches this value and does
    so again on fresh episodes."""
    env_steps: Count | None = None
    """The stage ends when the whole run has taken this many env steps."""


class Stage(Section):
    """An entry of `env.curriculum` gives the environment's arguments for one stretch of the run."""

    kwargs: Arguments = UNSET
    """These keyword arguments are laid over `env.kwargs` during the stage."""
    until: StageEnd = UNSET
    """These rules end the stage. Every stage but the last needs one, and the last is ended by `stop`."""


class Call(Section):
    """An entry of `env.calls` names a method of the environment and its arguments."""

    method: Text
    """This is the name of a method of the environment, or of one of its wrappers."""
    args: Annotated[list[Any], BeforeValidator(env_kwargs.decode), PlainSerializer(env_kwargs.encode)] = (
        Field(default_factory=list)
    )
    """These positional arguments are passed to the method."""
    kwargs: Arguments = UNSET
    """These keyword arguments are passed to the method."""
    number: Whole = 0
    """`Run.call_envs` numbers its calls, so that an environment can tell a repeated one from the last."""


class EnvSettings(Section):
    """The `env` section says which environment to train on, and how to build it."""

    id: Text | None = None
    """This names the environment by a Gymnasium or PettingZoo id, or by a name given to
    `repertory.register`. The form `module:id` imports that module first."""
    factory: Reference | None = None
    """This `module:callable` builds the environment. Give either `env.factory` or `env.id`."""
    external: ExternalSettings | None = None
    """With this section in place of `env.id` or `env.factory`, simulators outside the run ask it for actions
    over HTTP. It needs the `serve` extra."""
    kwargs: Arguments = UNSET
    """These keyword arguments are passed to the environment's constructor or factory."""
    variants: list[Arguments] = Field(default_factory=list)
    """Each item of this list holds keyword arguments that are laid over `env.kwargs`. The environments
    take the items in turn, by their index on the host. A vector environment cannot have variants."""
    evaluation_kwargs: Arguments = UNSET
    """These keyword arguments are laid over `env.kwargs` and `env.variants`, in the environments that are
    used for evaluation."""
    curriculum: list[Stage] = Field(default_factory=list)
    """The run goes through these stages in order, and builds its environments anew for each. The spaces
    must be the same in all of them."""
    stage: Whole = 0
    """The run is in this stage of `env.curriculum`, counting from 0. It is raised in the run's
    `config.yaml` as the run moves on."""
    calls: list[Call] = Field(default_factory=list)
    """These methods are called, in order, on each training environment once it is built. `Run.call_envs`
    adds to this list."""
    imports: list[Text] = Field(default_factory=list)
    """Every process imports these modules first, for example so that they can register an environment."""
    wrappers: list[Wrapper] = Field(default_factory=list)
    """These wrappers are applied to each environment in order, so the first is the innermost."""
    vector: Flag | Literal["auto", "compiled", "envpool"] = "auto"
    """This says what steps an id's environments together. With true it is the id's own vector implementation,
    which `auto` takes only for Atari. With `compiled` it is Repertory's, and with `envpool` it is EnvPool."""
    player: Reference | None = None
    """This `module:Class` plays each seat of the environment with several agents, as in a hierarchy."""
    player_kwargs: Arguments = UNSET
    """These keyword arguments are passed to the constructor of `env.player`."""
    sides: Annotated[list[Patterns], Field(min_length=2, max_length=2)] | None = None
    """These two lists of name patterns divide a game's seats into two teams. A game with exactly two seats
    has two sides without this setting."""
    step_timeout: Positive = 60
    """An environment's step counts as hung after this many seconds."""
    reset_timeout: Positive = 120
    """Building, resetting or closing an environment counts as hung after this many seconds."""

    @model_validator(mode="after")
    def _id_or_factory(self, info: ValidationInfo) -> Self:
        both = self.id is not None and self.factory is not None
        if self.external and self.given:
            raise ValueError("should have `external` in place of `id` or `factory`, not beside it")
        if both or not (self.given or self.external or (info.context or {}).get("offline")):
            raise ValueError("should have either `id` or `factory`")
        return self

    @property
    def given(self) -> bool:
        """Whether an environment can be built. An offline or an external run does without."""
        return self.id is not None or self.factory is not None

    @model_validator(mode="after")
    def _stage_exists(self) -> Self:
        if self.stage > self.last_stage:
            raise ValueError(f"has no stage {self.stage}; the stages of its `curriculum` count from 0")
        return self

    @field_validator("curriculum")
    @classmethod
    def _check_stages(cls, stages: list[Stage]) -> list[Stage]:
        ends = [stage.until.mean_return is not None or bool(stage.until.env_steps) for stage in stages]
        if stages and (ends[-1] or not all(ends[:-1])):
            raise ValueError("should have an `until` in every stage but the last, which `stop` ends")
        steps = [stage.until.env_steps for stage in stages if stage.until.env_steps]
        if any(before >= after for before, after in itertools.pairwise(steps)):
            raise ValueError("should have `env_steps` that rise, since they count from the run's start")
        return stages

    @property
    def last_stage(self) -> int:
        """The number of the curriculum's last stage, or 0 without a curriculum."""
        return max(len(self.curriculum) - 1, 0)

    @property
    def present_stage(self) -> Stage:
        """The stage that the run is in. Without a curriculum, it changes nothing and never ends."""
        return self.curriculum[self.stage] if self.curriculum else Stage()

    def at_stage(self, stage: int) -> Self:
        """Returns a copy of these settings in another stage."""
        return self.model_copy(update={"stage": stage})

    @field_validator("imports", mode="before")
    @classmethod
    def _imports_as_list(cls, value: Any) -> Any:
        if value is None:
            return []
        return [value] if isinstance(value, str) else value
