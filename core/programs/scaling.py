"""One program for any number of rows, worked out from traces at a few."""

import dataclasses
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from repertory.core.programs.lowering import lower
from repertory.core.programs.program import Program, UntraceableError
from repertory.core.programs.schedule import Schedule

_MOST_SCHEDULES = 32
TRACED_ROWS = (3, 5, 11)  # Two fix each line, and the third checks it. PyTorch takes shortcuts with 1.


class _Line(NamedTuple):
    """A number that depends on the rows."""

    base: Fraction
    slope: Fraction
    kind: type

    def at(self, rows: int) -> Any:
        return self.kind(self.base + self.slope * rows)


class ScalableProgram:
    """A program whose sizes, strides and other numbers are linear in the number of rows.

    Args:
        rows: The number of rows in each trace.
        programs: The traces.

    Raises:
        UntraceableError: The traces differ in some other way.
    """

    def __init__(self, rows: Sequence[int], programs: Sequence[Program]) -> None:
        self._program = programs[0]
        self._schedules: dict[int, Schedule] = {}
        for calls in zip(*(program.calls for program in programs), strict=False):
            try:
                _fitted(rows, calls)
            except UntraceableError as error:
                raise UntraceableError(f"{error}, at {calls[0].where}") from None
        self._template = _fitted(
            rows, [(program.buffers, program.calls, program.returned) for program in programs]
        )

    @property
    def returned(self) -> Any:
        return self._program.returned

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_schedules": {}}

    def schedule(self, rows: int) -> Schedule:
        """Returns the schedule of the program for this many rows."""
        if rows not in self._schedules:
            if len(self._schedules) == _MOST_SCHEDULES:
                self._schedules.clear()
            self._schedules[rows] = Schedule(lower(self.at(rows)))
        return self._schedules[rows]

    def at(self, rows: int) -> Program:
        """Returns the program for this many rows."""
        buffers, calls, _ = _filled(self._template, rows)
        return dataclasses.replace(self._program, buffers=buffers, calls=calls)


def _fitted(rows: Sequence[int], versions: Sequence[Any]) -> Any:
    """Returns the one structure that the versions have, with a line for each number in which they differ."""
    first = versions[0]
    if all(type(version) is type(first) for version in versions):
        if isinstance(first, tuple) and len({len(version) for version in versions}) == 1:
            return _rebuilt(first, [_fitted(rows, parts) for parts in zip(*versions, strict=True)])
        if isinstance(first, np.ndarray):
            if all(np.array_equal(first, version) for version in versions):
                return first
        elif all(version == first for version in versions) or all(version != version for version in versions):
            return first
        elif type(first) in (int, float) and np.isfinite(versions).all():
            slope = (Fraction(versions[1]) - Fraction(first)) / (rows[1] - rows[0])
            line = _Line(Fraction(first) - slope * rows[0], slope, type(first))
            if all(line.at(count) == version for count, version in zip(rows, versions, strict=True)):
                return line
    raise UntraceableError("work that changes with the number of rows")


def _filled(template: Any, rows: int) -> Any:
    if isinstance(template, _Line):
        return template.at(rows)
    if isinstance(template, tuple):
        return _rebuilt(template, [_filled(part, rows) for part in template])
    return template


def _rebuilt(original: tuple[Any, ...], parts: list[Any]) -> tuple[Any, ...]:
    """Returns a tuple of the original's class, which may be a named one."""
    return tuple.__new__(type(original), parts)
