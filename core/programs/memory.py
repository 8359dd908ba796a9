"""Gives every temporary and constant a place in one arena, and reuses places that are still in cache."""

from repertory.core.data.columns import CACHE_LINE
from repertory.core.programs.instructions import PRODUCT, Instruction
from repertory.core.programs.program import Buffer
from repertory.core.programs.strands import Fork


def plan_memory(
    buffers: list[Buffer], lasting: list[Instruction], main: list[Instruction], forks: list[Fork]
) -> tuple[dict[int, int], int]:
    """Returns the byte at which each buffer starts in the arena, by its number, and the size of the arena.

    Args:
        buffers: All buffers. Those in slots, and those that are memory of their own, get no place.
        lasting: Instructions that run apart from the main ones. Their buffers keep their places to
            themselves.
        main: The instructions of one run.
        forks: Its strands, which must share no place that either writes.
    """
    arena = _Arena()
    places: dict[int, int] = {}
    apart = [view.buffer for instruction in lasting for view in instruction.operands]
    constants = [
        view.buffer for instruction in main for view in instruction.operands if buffers[view.buffer].constant
    ]
    for number in dict.fromkeys(apart + constants):
        if buffers[number].temporary or buffers[number].constant:
            places[number] = arena.take(buffers[number].nbytes)

    last_use = {
        view.buffer: position for position, instruction in enumerate(main) for view in instruction.operands
    }
    passing = {number for number in last_use if buffers[number].temporary and number not in places}
    for start, middle, end, _ in forks:
        # Either strand may be the last to read what both of them do, so that keeps its place.
        both = _touched(main[start:middle]) & _touched(main[middle:end])
        last_use |= {number: len(main) for number in both if last_use[number] < end}
    held: list[int] = []  # the blocks that a first strand has freed, which the second must leave alone
    for position, instruction in enumerate(main):
        for fork in forks:
            if position == fork.end:
                arena.release(held)
            if position == fork.middle:
                held = arena.withhold({places.get(each) for each in _touched(main[fork.start : position])})
        numbers = [
            number
            for number in dict.fromkeys(view.buffer for view in instruction.operands)
            if number in passing
        ]
        ending = [number for number in numbers if last_use[number] == position]
        for number in numbers:
            if number in places:
                continue
            donor = next(
                (
                    other
                    for other in ending
                    if other in places and _can_overwrite(instruction, number, other, buffers)
                ),
                None,
            )
            if donor is None:
                places[number] = arena.take(buffers[number].nbytes)
            else:
                places[number] = places[donor]
                ending.remove(donor)
        for number in ending:
            arena.give_back(places[number])
    return places, arena.size


def _touched(instructions: list[Instruction]) -> set[int]:
    return {view.buffer for instruction in instructions for view in instruction.operands}


def _can_overwrite(instruction: Instruction, result: int, donor: int, buffers: list[Buffer]) -> bool:
    """Returns whether an instruction may write the buffer `result` over its input `donor`."""
    written = instruction.operands[0]
    if written.buffer != result or buffers[result].nbytes != buffers[donor].nbytes:
        return False
    uses = [index for index, view in enumerate(instruction.operands) if view.buffer == donor]
    allowed = instruction.elementwise or (instruction.kernel == PRODUCT and uses == [3])  # 3 is the addend.
    return allowed and all(instruction.operands[index][1:] == written[1:] for index in uses)


class _Arena:
    """Hands out blocks. Of the free ones that are large enough it takes the smallest, and then the newest."""

    def __init__(self) -> None:
        self.size = 0
        self._sizes: dict[int, int] = {}  # of each block, by its start
        self._free: list[int] = []

    def take(self, nbytes: int) -> int:
        # With an odd number of lines, blocks of one size do not all start in the same set of the cache.
        size = (-(-nbytes // CACHE_LINE) | 1) * CACHE_LINE
        fitting = [start for start in reversed(self._free) if size <= self._sizes[start] <= 4 * size]
        if fitting:
            start = min(fitting, key=self._sizes.__getitem__)
            self._free.remove(start)
            return start
        start = self.size
        self._sizes[start] = size
        self.size += size
        return start

    def give_back(self, start: int) -> None:
        self._free.append(start)

    def withhold(self, starts: set[int | None]) -> list[int]:
        """Hands out none of these blocks until they are released. Returns those of them that were free."""
        held = [start for start in self._free if start in starts]
        self._free = [start for start in self._free if start not in starts]
        return held

    def release(self, held: list[int]) -> None:
        self._free[:0] = held
