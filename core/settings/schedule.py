"""Schedules, for settings that change over a run."""

import bisect
import itertools
import math
import sys
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    WrapSerializer,
    model_serializer,
    model_validator,
)

from repertory.core import user_code
from repertory.core.errors import ConfigError
from repertory.core.settings.types import Count, NonNegative, Reference, Section, Whole, is_reference

_Point = Annotated[list[NonNegative], Field(min_length=2, max_length=2)]
_KEY_OF_SHAPE = {"piecewise": "points", "function": "function"}  # These shapes use no `start` or `end`.
_UNUSED_ENDS = {"start": 0, "end": 0, "steps": 1}


class Schedule(Section):
    """A value that changes as a run goes on. A plain number makes a constant one."""

    schedule: Literal["linear", "exponential", "cosine", "piecewise", "function"] = "linear"
    """This is the shape of the schedule. `linear` and `cosine` reach `end` after `steps` and stay there.
    With `exponential`, the gap to `end` shrinks by a factor of e every `steps`. Giving `points` makes it
    `piecewise`, and giving `function` makes it `function`."""
    start: NonNegative
    """The schedule has this value at the start of the run, or at the end of its `warmup`."""
    end: NonNegative
    """The schedule moves towards this value."""
    steps: Count
    """This is the length of the schedule, counted in its `unit`. Unless the setting has a default length,
    it is taken from `stop.env_steps` or `stop.updates`, whichever has that unit."""
    unit: Literal["env_steps", "updates"] = "env_steps"
    """This says what the schedule counts: `env_steps` or `updates`."""
    warmup: Whole = 0
    """The value rises in a straight line from 0 for this long, counted in the schedule's `unit`. A warm-up
    is part of `steps`. With no `end` or `schedule`, the value then stays at `start`."""
    points: Annotated[list[_Point], Field(min_length=1)] | None = None
    """A piecewise schedule joins these `[count, value]` pairs by straight lines, and is level outside them.
    Two points with the same count make a jump."""
    function: Reference | None = None
    """This `module:function` takes the count so far, in the schedule's `unit`, and returns the value. It
    may also be given in place of the whole schedule."""
    _is_fraction: bool = False

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any, info: ValidationInfo) -> Any:
        """Fills in what a short form leaves out. The loader passes the `stop` section as the context."""
        if callable(value) or is_reference(value):
            value = {"function": value}
        if isinstance(value, int | float | str):
            return {"start": value, "end": value, "steps": 1}
        if not isinstance(value, dict):
            return value
        for shape, key in _KEY_OF_SHAPE.items():
            if value.get(key) is not None or value.get("schedule") == shape:
                if value.get("schedule", shape) != shape or any(value.get(end) for end in ("start", "end")):
                    raise ValueError(
                        f"should have either `{key}`, or `start` and `end`; to change its shape,"
                        " override it whole"
                    )
                return _UNUSED_ENDS | value | {"schedule": shape}
        if not cls.model_fields["steps"].is_required():
            return value
        if {"warmup", "start"} <= value.keys() and not value.keys() & {"end", "schedule"}:
            return {"end": value["start"], "steps": 1} | value
        return value if "steps" in value else cls._with_length(value, stop_rules=info.context or {})

    @classmethod
    def _with_length(cls, value: dict[str, Any], stop_rules: dict[str, Any]) -> dict[str, Any]:
        unit = str(value.get("unit", "env_steps"))
        if budget := stop_rules.get(unit):
            return {"steps": budget} | value
        if unit in ("env_steps", "updates") and value.keys() <= cls.model_fields.keys():
            raise ValueError(f"needs `steps`, since there is no stop.{unit} to take its length from")
        return value

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if key := _KEY_OF_SHAPE.get(self.schedule):
            if getattr(self, key) is None:
                raise ValueError(f"needs `{key}`, since it is {self.schedule}")
            if self.points and self.function:
                raise ValueError("should have either `points` or `function`")
        elif self.warmup >= self.steps and self.start != self.end:
            raise ValueError(f"should have a `warmup` that is shorter than its {self.steps:,} steps")
        if any(before[0] > after[0] for before, after in itertools.pairwise(self.points or ())):
            raise ValueError("should have its `points` in rising order of their counts")
        return self

    @model_serializer(mode="wrap")
    def _collapse(self, handler: SerializerFunctionWrapHandler) -> Any:
        """Saves a constant schedule as a plain number, and any other without its unused keys."""
        if self.constant:
            return self.start
        unused = {key for key in ("warmup", "points", "function") if not getattr(self, key)}
        if self.schedule in _KEY_OF_SHAPE:
            unused |= {"schedule", *_UNUSED_ENDS}
        return {key: value for key, value in handler(self).items() if key not in unused}

    @property
    def constant(self) -> bool:
        """Whether the value never changes."""
        return self.start == self.end and not self.warmup and self.schedule not in _KEY_OF_SHAPE

    def at(self, env_steps: int, updates: int = 0) -> float:
        """Returns the value at that point of the run."""
        count = updates if self.unit == "updates" else env_steps
        if self.points:
            value = _interpolated(self.points, count)
        elif self.function:
            value = self._called(count)
        else:
            progress = max(count - self.warmup, 0) / max(self.steps - self.warmup, 1)
            value = self.end + (self.start - self.end) * self._remaining(progress)
        return value * count / self.warmup if count < self.warmup else value

    def _remaining(self, progress: float) -> float:
        """Returns the share of the way from `start` to `end` that is left."""
        if self.schedule == "exponential":
            return math.exp(-progress)
        if self.schedule == "cosine":
            return (1 + math.cos(math.pi * min(progress, 1))) / 2
        return max(1 - progress, 0)

    def _called(self, count: int) -> float:
        value = user_code.resolve(self.function, "a schedule's function")(count)
        most = 1 if self._is_fraction else sys.float_info.max
        if not (hasattr(value, "__float__") and 0 <= float(value) <= most):
            wanted = "a number between 0 and 1" if self._is_fraction else "a finite number of at least 0"
            raise ConfigError(
                f"the schedule {user_code.name_of(self.function)} gave {value!r:.60} for {count:,}"
                f" {self.unit}; it must give {wanted}"
            )
        return float(value)


def _interpolated(points: list[list[float]], count: float) -> float:
    passed = bisect.bisect_right(points, count, key=lambda point: point[0])
    if passed in (0, len(points)):
        return points[max(passed - 1, 0)][1]
    (first, before), (last, after) = points[passed - 1 : passed + 1]
    return before + (after - before) * (count - first) / (last - first)


def at_most_one(schedule: Schedule) -> Schedule:
    """Validates a schedule whose value is a fraction."""
    if max(schedule.start, schedule.end, *(value for _, value in schedule.points or ())) > 1:
        raise ValueError("should stay between 0 and 1")
    schedule._is_fraction = bool(schedule.function)  # whose values can only be checked as they come
    return schedule


def _number_if_constant(schedule: Schedule) -> Schedule | float:
    return schedule.start if schedule.constant else schedule


def _saved(value: Schedule | float, handler: SerializerFunctionWrapHandler) -> Any:
    return handler(value) if isinstance(value, Schedule) else value


# A schedule that is a plain float while it is constant, so that users' code can compute with it.
NumberOrSchedule = Annotated[Schedule, AfterValidator(_number_if_constant), WrapSerializer(_saved)]
