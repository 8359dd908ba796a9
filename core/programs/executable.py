"""A schedule on memory of its own, ready to run."""

import collections
from collections.abc import Iterable, Mapping, Sequence

from repertory.core.data.columns import Array, aligned_zeros
from repertory.core.programs.schedule import ARENA, Schedule
from repertory.core.programs.strands import Fork
from repertory.native.machine.runner import Routine, run


class Executable:
    """A schedule with its arena. Bind its slots, and pass `routine` to `run`."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._arena = aligned_zeros(schedule.arena_size)
        for start, data in schedule.constants.items():
            self._arena[start : start + len(data)] = data
        run((self._routine(schedule.once),))
        self.routine = self._routine(schedule.main, schedule.forks)
        self._restoring = self._routine(schedule.restoring)

    def _routine(self, instructions: list[tuple[object, ...]], forks: Sequence[Fork] = ()) -> Routine:
        routine = Routine(instructions, 1 + len(self.schedule.carried) + len(self.schedule.slots), forks)
        for slot, array in {ARENA: self._arena, **self.schedule.carried}.items():
            routine.bind(slot, array)
        return routine

    def bind(self, arrays: Mapping[str, Array]) -> None:
        """Binds the slots that have these names, if they are used, to whole arrays."""
        for name in arrays.keys() & self.schedule.slots.keys():
            self.routine.bind(self.schedule.slots[name], arrays[name])

    def undo(self, arrays: Mapping[str, Array]) -> None:
        """Puts back what a run changed before one of its checks failed.

        `arrays` has all that it was bound to.
        """
        for name, slot in self.schedule.slots.items():
            self._restoring.bind(slot, arrays[name])
        run((self._restoring,))


def timings(executables: Iterable[Executable]) -> dict[str, tuple[int, float]]:
    """Returns the number of instructions of each operation, and the seconds that timed runs spent in them."""
    counts: collections.Counter[str] = collections.Counter()
    seconds: dict[str, float] = collections.defaultdict(float)
    for executable in executables:
        for (instruction, loops), spent in zip(
            executable.schedule.loops, executable.routine.seconds.tolist(), strict=True
        ):
            name = (
                f"{instruction.origin} ({loops.kernel})"
                if instruction.origin != loops.kernel
                else loops.kernel
            )
            counts[name] += spent > 0
            seconds[name] += spent
    return {name: (counts[name], seconds[name]) for name in counts}
