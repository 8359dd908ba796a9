"""A PyTorch function that runs as a program whenever one is known to do the same, and otherwise as it is."""

import dataclasses
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from repertory.core.data.columns import Array, Columns
from repertory.core.programs.executable import Executable
from repertory.core.programs.lowering import lower
from repertory.core.programs.program import Call, Program, UntraceableError, View
from repertory.core.programs.scaling import ScalableProgram
from repertory.core.programs.schedule import Schedule
from repertory.native.machine.guards import Guard, first_broken
from repertory.native.machine.runner import Crew, Routine, RowCall, run

if TYPE_CHECKING:
    from repertory.core.tracing.trace import Trace

COLUMN = "column:"  # what the name of a column's slot starts with
RESULT = "result:"  # what sets the name of a column that is only written apart from the others
_MOST_VERSIONS = 4  # programs for one signature, such as one for each side of a branch
_MOST_SIGNATURES = 256
# A trace costs as much as many calls. So after this many that were of little use, each waits longer.
_FREE_TRACES = 9
_FREE_SIGNATURES = 32  # whose first traces are not counted
_USEFUL_RUNS = 50
_FAILURE = 3  # the number of traces that one without any program counts for
_CALL_NANOSECONDS = 2e6  # Runs are made together for up to so long.


class Host(Protocol):
    """The owner of the memory that a traced function computes on."""

    arrays: dict[str, Array]
    """The array of each slot, other than the columns."""

    def tensors(self) -> Iterable[tuple[Any, str, int]]:
        """Returns the tensors that lie in those arrays, each with its slot and the byte where it starts."""

    def roots(self) -> Iterable[Any]:
        """Returns the objects that calls start from."""


@dataclass
class Runtime:
    """What the traced functions of one trainer or network share.

    Attributes:
        crew: The threads that share large instructions.
        timed: Whether each instruction's time is measured.
        notify: Is told, once for each reason, when a function has to run in PyTorch.
        executables: Everything that has been run, if `timed`.
    """

    crew: Crew | None = None
    timed: bool = False
    notify: Callable[[str], None] = lambda text: None
    executables: list[Executable] = field(default_factory=list)

    def prepared(self, executable: Executable) -> Executable:
        if self.timed:
            self.executables.append(executable)
        return executable


@dataclass
class _Version:
    """A program that is ready to run, and the conditions on which it stands for the function."""

    executable: Executable
    returned: Any
    columns: tuple[tuple[int, str, Any, tuple[int, ...]], ...]  # as `Routine.bind_rows` wants them
    most_runs: int
    trace: "Trace | None" = None  # Only a program that came ready-made has none.
    guards: list[Guard] = field(default_factory=list)
    confirmed: bool = True  # whether a second trace has given the same program
    shortcut: RowCall | None = None


class TracedFunction:
    """Runs `function(signature, tensors)`, which writes its results into tensors and returns plain data.

    A call is traced by making it in PyTorch, so the function's code never runs more often than it is called.

    Args:
        name: What to call the function in messages.
        function: It is given a hashable signature, and a tensor for some rows of each column.
        host: The owner of the other memory that it reads and writes.
        runtime: How to run programs.
        ready_made: Returns a program for a signature that was traced elsewhere, if there is one.
        guards: What must hold for such a program to be used.
    """

    def __init__(
        self,
        name: str,
        function: Callable[[Any, dict[str, Any]], Any],
        host: Host,
        runtime: Runtime,
        ready_made: Callable[[Any], ScalableProgram | None] = lambda signature: None,
        guards: Sequence[Guard] = (),
    ) -> None:
        self.name = name
        self._function = function
        self._host = host
        self._runtime = runtime
        self._ready_made = ready_made
        self._ready_made_guards = list(guards)
        self._versions: dict[Hashable, list[_Version]] = {}
        self._wasted = 0  # traces that have not yet paid for themselves
        self._runs = 0  # since the last trace
        self._eager_calls_left = 0
        self._reason = "a value that keeps changing"
        self._told: set[str] = set()

    def forget(self) -> None:
        """Drops every program, since those that came ready-made may no longer be right."""
        self._versions.clear()

    def __call__(
        self,
        signature: Hashable,
        columns: Columns,
        start: int,
        rows: int,
        runs: int = 1,
        then: Callable[[Any], tuple[Routine, ...]] = lambda returned: (),
    ) -> tuple[int, Any]:
        """Calls the function on `rows` rows from `start`, and as far as it can on the rows that follow.

        Args:
            signature: Whatever besides the columns and Python's state decides what the function does.
            columns: C-contiguous arrays.
            start: The first row.
            rows: The number of rows in one call.
            runs: The most calls to make.
            then: Given what the function returns, returns the routines to run after each call.

        Returns:
            The number of calls that were made, which is at least 1, and what they returned.
        """
        key = (signature, rows)
        versions = self._versions.get(key)
        if versions is None:
            versions = self._first_versions(signature, columns, rows)
        for version in versions:
            if version.confirmed and first_broken(version.guards) is None:
                done = self._run(
                    version, columns, start, rows, min(runs, version.most_runs), then(version.returned)
                )
                if done:
                    self._runs += done
                    return done, version.returned
        returned = self._without_program(
            signature, {name: column[start : start + rows] for name, column in columns.items()}, versions
        )
        run(then(returned), 1, self._runtime.crew, self._runtime.timed)
        return 1, returned

    def shortcut(self, signature: Hashable, rows: int) -> RowCall | None:
        """Returns a quicker way to make one call, if it has a program that draws and undoes nothing.

        The shortcut is given the columns other than the results, and returns those.
        """
        version = next((each for each in self._versions.get((signature, rows), ()) if each.confirmed), None)
        if not version or version.executable.schedule.restoring or (version.trace and version.trace.draws):
            return None
        if not version.shortcut:
            inputs = [column for column in version.columns if not column[1].startswith(RESULT)]
            results = [
                (slot, name.removeprefix(RESULT), *row)
                for slot, name, *row in version.columns
                if name.startswith(RESULT)
            ]
            routine, runtime = version.executable.routine, self._runtime
            version.shortcut = RowCall(
                routine,
                version.guards,
                rows,
                inputs,
                results,
                runtime.crew,
                runtime.timed,
                version.executable.schedule.steady,
            )
        return version.shortcut

    def _first_versions(self, signature: Hashable, columns: Columns, rows: int) -> list[_Version]:
        if len(self._versions) == _MOST_SIGNATURES:
            del self._versions[next(iter(self._versions))]
        versions = self._versions[signature, rows] = []
        if program := self._ready_made(signature):
            versions.append(self._version(program.schedule(rows), program.returned, columns))
            versions[0].guards = self._ready_made_guards
        return versions

    def _version(self, schedule: Schedule, returned: Any, columns: Columns) -> _Version:
        executable = self._runtime.prepared(Executable(schedule))
        executable.bind(self._host.arrays)
        wanted = tuple(
            (schedule.slots[COLUMN + name], name, column.dtype, column.shape[1:])
            for name, column in columns.items()
            if COLUMN + name in schedule.slots
        )
        return _Version(
            executable,
            returned,
            wanted,
            max(int(_CALL_NANOSECONDS / (schedule.nanoseconds + 1)), 1),
        )

    def _run(
        self,
        version: _Version,
        columns: Columns,
        start: int,
        rows: int,
        runs: int,
        after: tuple[Routine, ...],
    ) -> int:
        """Runs a program. Returns how many runs it completed before a check failed, which leaves no trace."""
        executable = version.executable
        if not executable.routine.bind_rows(version.columns, columns, start, rows):
            return 0
        random_state = None
        if version.trace and version.trace.draws:
            random_state = sys.modules["torch"].get_rng_state()
            for draw in version.trace.draws:
                draw()
        done = run((executable.routine, *after), runs, self._runtime.crew, self._runtime.timed)
        if done < runs:
            unfinished = {COLUMN + name: column[start + done * rows :] for name, column in columns.items()}
            executable.undo({**self._host.arrays, **unfinished})
            if random_state is not None:
                sys.modules["torch"].set_rng_state(random_state)
        return done

    def _without_program(self, signature: Hashable, columns: Columns, versions: list[_Version]) -> Any:
        """Makes one call in PyTorch, and unless that has lately been in vain, makes a program from it."""
        if self._eager_calls_left:
            self._eager_calls_left -= 1
            return self.in_pytorch(signature, columns)
        stale = next((version.trace for version in versions if version.trace), None)
        if stale and (change := stale.watcher.state.change()):
            self._reason = change
        trace = self.trace(signature, columns)
        for shortcut in filter(None, (version.shortcut for version in versions)):
            self._runs += shortcut.runs
            shortcut.runs = 0
        self._wasted = max(self._wasted - self._runs // _USEFUL_RUNS, 0)
        self._runs = 0
        if problem := trace.problem or self._adopt(trace, columns, versions):
            self._reason = problem
            self._wasted += _FAILURE
        if self._wasted >= _FREE_TRACES:
            self._eager_calls_left = 100 * 2 ** (self._wasted - _FREE_TRACES)
            if self._reason not in self._told:
                self._told.add(self._reason)
                self._runtime.notify(f"{self.name} runs in PyTorch for now, because of {self._reason}")
        return trace.program.returned

    def in_pytorch(self, signature: Hashable, columns: Columns) -> Any:
        """Makes one call in PyTorch, on whole columns."""
        return self._function(signature, _as_tensors(columns))

    def trace(
        self, signature: Hashable, columns: Columns, *, rehearsing: bool = False, watched: bool = True
    ) -> "Trace":
        """Makes one call in PyTorch, on whole columns, and records it. Only a `watched` call gets guards."""
        from repertory.core.tracing.trace import Trace

        tensors = _as_tensors(columns)
        slots = [*self._host.tensors(), *((tensor, COLUMN + name, 0) for name, tensor in tensors.items())]
        roots = self._host.roots() if watched else None
        return Trace(lambda: self._function(signature, tensors), roots, slots, rehearsing=rehearsing)

    def checked(self, trace: "Trace", columns: Columns) -> _Version:
        """Makes a traced call again as a program, whose results then stand in place of PyTorch's.

        Raises:
            UntraceableError: There is no such program, or it computes something else.
        """
        version = self._version(Schedule(lower(trace.program)), trace.program.returned, columns)
        most_runs = 1 if trace.draws else version.most_runs
        version = dataclasses.replace(
            version, trace=trace, guards=trace.watcher.state.guards, most_runs=most_runs
        )
        rows = len(next(iter(columns.values()), ()))
        if not trace.is_matched_by(lambda: bool(self._run(version, columns, 0, rows, 1, ()))):
            raise UntraceableError("a native result that differs from PyTorch's")
        return version

    def _adopt(self, trace: "Trace", columns: Columns, versions: list[_Version]) -> str | None:
        """Keeps a trace's program for later calls. Returns the reason if it cannot be kept.

        A program is used only once two calls have given it, in case it froze something that no guard covers.
        """
        waiting = [
            each for each in versions if each.trace and not each.confirmed and not first_broken(each.guards)
        ]
        twin = next(
            (each for each in waiting if each.trace and not difference(each.trace.program, trace.program)),
            None,
        )
        try:
            version = self.checked(trace, columns)
        except UntraceableError as error:
            return str(error)
        if twin:
            versions.remove(twin)
        else:
            version.confirmed = False
            self._wasted += bool(versions) or len(self._versions) > _FREE_SIGNATURES
            if waiting and waiting[0].trace:
                self._reason = difference(waiting[0].trace.program, trace.program) or self._reason
        versions[:] = [version, *versions[: _MOST_VERSIONS - 1]]
        return None


def difference(first: Program, second: Program) -> str | None:
    """Says where two traces of one function first differ, or returns `None` if they do not."""

    def carried(program: Program, call: Call) -> list[bytes]:
        buffers = [program.buffers[each.buffer] for each in call.args if isinstance(each, View)]
        return [
            buffer.data.tobytes() for buffer in buffers if buffer.data is not None and call.name != "draw"
        ]

    for ours, theirs in zip(first.calls, second.calls, strict=False):
        if (ours != theirs and repr(ours) != repr(theirs)) or carried(first, ours) != carried(second, theirs):
            what = (
                "a branch on a tensor's value"
                if ours.name == "expect"
                else "a Python value that changes from call to call"
            )
            return f"{what}, at {ours.where}"
    if len(first.calls) != len(second.calls) or first.returned != second.returned:
        return "work that changes from call to call"
    return None


def _as_tensors(columns: Columns) -> dict[str, Any]:
    import torch

    return {name: torch.from_numpy(column) for name, column in columns.items()}
