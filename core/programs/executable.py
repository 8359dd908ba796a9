"""Instructions made ready to run: simplified, given their memory, and handed to the machine."""

import collections
from collections.abc import Iterable, Mapping

from repertory.core.data.columns import Array, aligned_zeros
from repertory.core.programs.encoding import Loops, encode
from repertory.core.programs.instructions import INDEXED, Instruction
from repertory.core.programs.memory import plan_memory
from repertory.core.programs.program import View
from repertory.core.programs.simplify import simplify
from repertory.core.programs.values import Builder, Value
from repertory.native.machine.runner import Routine, run

_ARENA = 0  # the number of the arena's slot


class Executable:
    """A builder's instructions, on an arena of their own. Bind its slots, and pass `routine` to `run`.

    Attributes:
        routine: The instructions of one run.
        slots: The routine's number for each slot that is used, by the slot's name.
        loops: How each of those instructions is run, beside the instruction.
        nanoseconds: An estimate of one run's time on one thread.
    """

    def __init__(self, builder: Builder) -> None:
        self._buffers = buffers = builder.buffers
        once, main = simplify(buffers, builder.instructions)
        saving, restoring = _backups(builder, main)
        main = saving + main
        self._places, size = plan_memory(buffers, once + restoring, main)

        arena = aligned_zeros(size)
        for number, start in self._places.items():
            if (data := buffers[number].data) is not None:
                arena[start : start + len(data)] = data
        self._arrays = {_ARENA: arena}  # what is bound for good, by the number of its slot
        self._slot_of = dict.fromkeys(self._places, _ARENA)  # by the number of the buffer
        self.slots: dict[str, int] = {}
        for number in dict.fromkeys(view.buffer for instruction in main for view in instruction.operands):
            _, name, _, data, _ = buffers[number]
            unused = len(self._arrays) + len(self.slots)
            if name is not None:
                self._slot_of[number] = self.slots.setdefault(name, unused)
            elif data is not None and number not in self._places:
                self._slot_of[number] = unused
                self._arrays[unused] = data

        self.loops = [(instruction, encode(instruction)) for instruction in main]
        self.nanoseconds = sum(loops.nanoseconds for _, loops in self.loops)
        self.routine = self._routine(self.loops)
        self._restoring = self._routine([(instruction, encode(instruction)) for instruction in restoring])
        run((self._routine([(instruction, encode(instruction)) for instruction in once]),))

    def _routine(self, loops: list[tuple[Instruction, Loops]]) -> Routine:
        routine = Routine([self._encoded(*pair) for pair in loops], len(self._arrays) + len(self.slots))
        for slot, array in self._arrays.items():
            routine.bind(slot, array)
        return routine

    def _encoded(self, instruction: Instruction, loops: Loops) -> tuple[object, ...]:
        operands = []
        for position, index in enumerate(loops.order):
            view = instruction.operands[index]
            start = self._places.get(view.buffer, self._buffers[view.buffer].start)
            reach = 0
            if instruction.kernel in INDEXED and index == 2:
                limit, step = instruction.settings
                reach = max(int(limit) - 1, 0) * int(step)
            strides = [axis.strides[position] for axis in loops.axes]
            written = index in instruction.kind.written
            operands.append(
                (self._slot_of[view.buffer], view.dtype, start + view.offset, strides, reach, written)
            )
        shape = [axis.size for axis in loops.axes]
        return (
            loops.kernel,
            instruction.dtype,
            shape,
            operands,
            instruction.settings,
            loops.split,
            loops.parts,
        )

    def bind(self, arrays: Mapping[str, Array]) -> None:
        """Binds the slots that have these names, if they are used, to whole arrays."""
        for name in arrays.keys() & self.slots.keys():
            self.routine.bind(self.slots[name], arrays[name])

    def undo(self, arrays: Mapping[str, Array]) -> None:
        """Puts back what a run changed before one of its checks failed. `arrays` has all that it was bound to."""
        for name, slot in self.slots.items():
            self._restoring.bind(slot, arrays[name])
        run((self._restoring,))


def timings(executables: Iterable[Executable]) -> dict[str, tuple[int, float]]:
    """Returns the number of instructions of each operation, and the seconds that timed runs spent in them."""
    counts: collections.Counter[str] = collections.Counter()
    seconds: dict[str, float] = collections.defaultdict(float)
    for executable in executables:
        for (instruction, loops), spent in zip(
            executable.loops, executable.routine.seconds.tolist(), strict=True
        ):
            name = (
                f"{instruction.origin} ({loops.kernel})"
                if instruction.origin != loops.kernel
                else loops.kernel
            )
            counts[name] += spent > 0
            seconds[name] += spent
    return {name: (counts[name], seconds[name]) for name in counts}


def _backups(builder: Builder, main: list[Instruction]) -> tuple[list[Instruction], list[Instruction]]:
    """Returns the instructions that save, and those that restore, whatever a run updates before its last check.

    After a failed check the same call is made in PyTorch, which must find things as they were.
    """
    checks = [
        position for position, instruction in enumerate(main) if instruction.kernel in ("expect", *INDEXED)
    ]
    before = main[: max(checks, default=0)]
    read = {view.buffer for instruction in before for view in instruction.reads}
    updated = {view.buffer for instruction in before for view in instruction.writes if view.buffer in read}
    pairs = []
    for number in sorted(updated):
        if not builder.buffers[number].temporary:
            whole = Value(builder, View(number, "uint8", (builder.buffers[number].nbytes,), (1,)))
            pairs.append((builder.empty(whole.shape, "uint8").view, whole.view))
    saving = [Instruction("copy", "float32", pair, origin="backup") for pair in pairs]
    return saving, [instruction.on(instruction.operands[::-1]) for instruction in saving]
