"""Instructions in their final form: simplified, with their memory planned and their loops arranged."""

from repertory.core.data.columns import Array
from repertory.core.programs.encoding import Loops, encode
from repertory.core.programs.instructions import INDEXED, Instruction
from repertory.core.programs.memory import plan_memory
from repertory.core.programs.program import View
from repertory.core.programs.simplify import simplify
from repertory.core.programs.strands import Fork, with_forks
from repertory.core.programs.values import Builder, Value

ARENA = 0  # the number of the arena's slot


class Schedule:
    """Instructions as the machine takes them. Each executable that shares them has an arena of its own.

    Attributes:
        main: The instructions of one run.
        steady: How many of them, at the start, need not run again while the weights stay the same.
        forks: The strands among them, which two threads may run at once.
        once: Those that compute constants, before the first run.
        restoring: Those that take back a run whose check failed.
        loops: Each of the main instructions, with how its loops are arranged.
        nanoseconds: An estimate of one run's time on one thread.
        arena_size: The bytes of the arena.
        constants: What the arena starts with, by the byte where it goes.
        slots: The number of each slot that is bound by name.
        carried: The memory that the program carries along, by the number of its slot.
    """

    def __init__(self, builder: Builder) -> None:
        self._buffers = buffers = builder.buffers
        once, steady, main = simplify(buffers, builder.instructions)
        main, forks = with_forks(buffers, main)
        saving, restoring = _backups(builder, main, forks)
        self.forks = [fork.moved(len(steady) + len(saving)) for fork in forks]
        main = saving + steady + main
        self.steady = 0 if saving else len(steady)
        self._places, self.arena_size = plan_memory(buffers, once + steady + restoring, main, self.forks)
        self.constants = {
            start: data
            for number, start in self._places.items()
            if (data := buffers[number].data) is not None
        }

        self._slot_of = dict.fromkeys(self._places, ARENA)  # by the number of the buffer
        self.slots: dict[str, int] = {}
        self.carried: dict[int, Array] = {}
        for number in dict.fromkeys(view.buffer for each in once + main for view in each.operands):
            _, name, _, data, _ = buffers[number]
            unused = 1 + len(self.carried) + len(self.slots)
            if name is not None:
                self._slot_of[number] = self.slots.setdefault(name, unused)
            elif data is not None and number not in self._places:
                self._slot_of[number] = unused
                self.carried[unused] = data

        self.loops = [(instruction, encode(instruction)) for instruction in main]
        self.nanoseconds = sum(loops.nanoseconds for _, loops in self.loops)
        self.main = [self._encoded(*pair) for pair in self.loops]
        self.once, self.restoring = (
            [self._encoded(each, encode(each)) for each in part] for part in (once, restoring)
        )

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


def _backups(
    builder: Builder, main: list[Instruction], forks: list[Fork]
) -> tuple[list[Instruction], list[Instruction]]:
    """Returns the instructions that save, and that restore, what a run updates before its last check.

    After a failed check the same call is made in PyTorch, which must find things as they were.
    """
    checks = [
        position for position, instruction in enumerate(main) if instruction.kernel in ("expect", *INDEXED)
    ]
    last = max(checks, default=-1)
    # While one strand makes a check, the other may run to its end.
    before = main[: next((fork.end for fork in forks if fork.start <= last < fork.end), max(last, 0))]
    read = {view.buffer for instruction in before for view in instruction.reads}
    updated = {view.buffer for instruction in before for view in instruction.writes if view.buffer in read}
    pairs = []
    for number in sorted(updated):
        if not builder.buffers[number].temporary:
            whole = Value(builder, View(number, "uint8", (builder.buffers[number].nbytes,), (1,)))
            pairs.append((builder.empty(whole.shape, "uint8").view, whole.view))
    saving = [Instruction("copy", "float32", pair, origin="backup") for pair in pairs]
    return saving, [instruction.on(instruction.operands[::-1]) for instruction in saving]
