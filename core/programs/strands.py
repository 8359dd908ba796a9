"""Finds stretches of a program that fall into two independent strands, which two threads can run at once.

A policy and a separate critic are such strands, from their first layers to their gradients. Two threads that
take one each wait for each other once, and share no results. If they cut every instruction in two instead,
they would do both at each instruction, which for a small network costs most of what it saves.
"""

import collections
from typing import NamedTuple

from repertory.core.programs.encoding import Loops, encode, shared_nanoseconds
from repertory.core.programs.instructions import PRODUCT, Instruction
from repertory.core.programs.program import Buffer

_LEAST_NANOSECONDS = 20_000  # of the shorter strand
_MOST_THREADS = 64
_BEFORE, _AFTER = -1, -2  # in place of a chain's number, for an instruction that is in none


class Fork(NamedTuple):
    """Two strands, which are the instructions from `start` to `middle`, and from there to `end`.

    With more than `most_threads`, it is quicker to run them in order and to cut each instruction.
    """

    start: int
    middle: int
    end: int
    most_threads: int

    def moved(self, by: int) -> "Fork":
        return Fork(self.start + by, self.middle + by, self.end + by, self.most_threads)


def with_forks(
    buffers: list[Buffer], instructions: list[Instruction]
) -> tuple[list[Instruction], list[Fork]]:
    """Returns the instructions in an order that has the same effect, and the forks in that order."""
    ordered: list[Instruction] = []
    forks: list[Fork] = []
    while True:
        before, chains, after = _chains(buffers, instructions)
        first, second, most_threads = _two_strands(chains)
        if most_threads < 2:
            return ordered + instructions, forks
        start = len(ordered) + len(before)
        ordered += before + first + second
        forks.append(Fork(start, start + len(first), len(ordered), most_threads))
        instructions = after


def _chains(
    buffers: list[Buffer], instructions: list[Instruction]
) -> tuple[list[Instruction], list[list[Instruction]], list[Instruction]]:
    """Sorts instructions into those that follow no product, independent chains, and those that join chains.

    A chain starts at a product, and takes in all that must follow it and no other chain.
    """
    groups: dict[int, list[Instruction]] = collections.defaultdict(list)
    # By buffer, the groups that have written it, and those that have touched it at all.
    writers: dict[int, set[int]] = collections.defaultdict(set)
    users: dict[int, set[int]] = collections.defaultdict(set)
    branching: set[int] = set()  # the groups that check which branch Python took
    for position, instruction in enumerate(instructions):
        followed = {group for view in instruction.reads for group in writers[view.buffer]}
        followed |= {group for view in instruction.writes for group in users[view.buffer]}
        if not all(buffers[view.buffer].temporary for view in instruction.writes):
            followed |= branching  # The other branch may not make this write.
        followed.discard(_BEFORE)
        if followed:
            group = followed.pop() if len(followed) == 1 else _AFTER
        else:
            group = position if instruction.kernel == PRODUCT else _BEFORE
        groups[group].append(instruction)
        if instruction.kernel == "expect":
            branching.add(group)
        for view in instruction.operands:
            users[view.buffer].add(group)
        for view in instruction.writes:
            writers[view.buffer].add(group)
    before, after = groups.pop(_BEFORE, []), groups.pop(_AFTER, [])
    return before, list(groups.values()), after


def _two_strands(chains: list[list[Instruction]]) -> tuple[list[Instruction], list[Instruction], int]:
    """Deals the chains out evenly. Returns the strands, and the most threads for which they are worth it."""
    if len(chains) < 2:
        return [], [], 0
    strands: tuple[list[Instruction], list[Instruction]] = ([], [])
    times = [0.0, 0.0]
    loops: list[Loops] = []
    timed = []
    for chain in chains:
        encoded = [encode(instruction) for instruction in chain]
        loops += encoded
        timed.append((sum(each.nanoseconds for each in encoded), chain))
    for nanoseconds, chain in sorted(timed, key=lambda pair: -pair[0]):
        shorter = times.index(min(times))
        strands[shorter].extend(chain)
        times[shorter] += nanoseconds
    threads = 1
    while min(times) >= _LEAST_NANOSECONDS and threads < _MOST_THREADS:
        if sum(shared_nanoseconds(each, threads + 1) for each in loops) < max(times):
            break
        threads += 1
    return *strands, threads
