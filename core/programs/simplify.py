"""Rewrites instructions into fewer that have the same effect."""

import bisect
import collections
import dataclasses
from typing import Any

from repertory.core.programs.instructions import PRODUCT, Finish, Instruction
from repertory.core.programs.program import WEIGHTS, Buffer, View

# A product with so few rows is mostly spent on reading a small matrix of weights against its layout.
_FEW_ROWS = 16
_SMALL_WEIGHTS = 8192


def simplify(
    buffers: list[Buffer], instructions: list[Instruction]
) -> tuple[list[Instruction], list[Instruction], list[Instruction]]:
    """Returns the instructions that need to run only once, only when the weights have changed, and always."""
    for rewrite in (
        _without_unused,
        _with_turned_weights,
        _without_repeats,
        _without_unused,
        _with_fused_products,
        _without_last_copies,
        _with_sparse_operands,
    ):
        instructions = rewrite(_Uses(buffers, instructions))
    uses = _Uses(buffers, instructions)
    fixed = {number for number, buffer in enumerate(buffers) if buffer.constant}
    once, instructions = _split_off(uses, instructions, fixed)
    fixed |= {number for number in range(len(buffers)) if uses.is_steady_weight(number)}
    return once, *_split_off(uses, instructions, fixed)


class _Uses:
    """Instructions, with the positions of those that read and write each buffer."""

    def __init__(self, buffers: list[Buffer], instructions: list[Instruction]) -> None:
        self.buffers = buffers
        self.instructions = instructions
        self.readers: dict[int, list[int]] = collections.defaultdict(list)
        self.writers: dict[int, list[int]] = collections.defaultdict(list)
        for position, instruction in enumerate(instructions):
            for view in instruction.reads:
                self.readers[view.buffer].append(position)
            for view in instruction.writes:
                self.writers[view.buffer].append(position)

    def is_defined_by(self, view: View) -> bool:
        """Returns whether a view is the whole of a temporary that is written only once."""
        buffer = self.buffers[view.buffer]
        return buffer.temporary and len(self.writers[view.buffer]) == 1 and view.fills(buffer)

    def is_steady_weight(self, buffer: int) -> bool:
        return self.buffers[buffer].slot == WEIGHTS and not self.writers[buffer]

    def written_between(self, buffer: int, after: int, before: float) -> bool:
        return any(after < position < before for position in self.writers[buffer])


def _without_unused(uses: _Uses) -> list[Instruction]:
    """Drops the instructions whose results nothing reads."""
    needed = {number for number, buffer in enumerate(uses.buffers) if not buffer.temporary}
    kept = []
    for instruction in reversed(uses.instructions):
        if not instruction.writes or any(view.buffer in needed for view in instruction.writes):
            needed.update(view.buffer for view in instruction.reads)
            kept.append(instruction)
    return kept[::-1]


def _with_turned_weights(uses: _Uses) -> list[Instruction]:
    """Gives products of few rows a transposed copy of their weights, which lasts until those change."""
    kept = []
    for instruction in uses.instructions:
        if instruction.kernel == PRODUCT and len(instruction.shape) == 3:
            k, m, n = instruction.shape
            result, left, right, *others = instruction.operands
            small = m <= _FEW_ROWS <= n and k * n <= _SMALL_WEIGHTS
            if small and uses.is_steady_weight(right.buffer) and right.strides[2] != 1:
                turned = View(len(uses.buffers), right.dtype, (k, n), (n, 1))
                uses.buffers.append(Buffer(4 * k * n))
                source = right._replace(shape=(k, n), strides=right.strides[::2])
                kept.append(
                    Instruction("copy", instruction.dtype, (turned, source), origin=instruction.origin)
                )
                right = turned._replace(shape=(k, m, n), strides=(n, 0, 1))
                instruction = instruction.on([result, left, right, *others])
        kept.append(instruction)
    return kept


def _without_repeats(uses: _Uses) -> list[Instruction]:
    """Drops the instructions whose results exist already: plain copies, and work that was done before."""
    moved: dict[int, tuple[int, int]] = {}  # the buffer and the offset that stand in for a dropped result
    done: dict[Any, Instruction] = {}
    kept = []
    for position, original in enumerate(uses.instructions):
        instruction = original.on([_relocated(view, moved) for view in original.operands])
        results = instruction.writes
        if instruction.kind.accumulates or not all(map(uses.is_defined_by, results)):
            kept.append(instruction)
            continue
        if _is_plain_copy(instruction):
            result, source = instruction.operands
            if not uses.written_between(source.buffer, position, float("inf")):
                moved[result.buffer] = (source.buffer, source.offset)
                continue
        inputs = [(view, bisect.bisect(uses.writers[view.buffer], position)) for view in instruction.reads]
        key = (
            instruction.kernel,
            instruction.dtype,
            instruction.settings,
            *inputs,
            *(view[1:] for view in results),
        )
        earlier = done.setdefault(key, instruction)
        if earlier is instruction:
            kept.append(instruction)
        else:
            moved |= {
                ours.buffer: (theirs.buffer, 0) for ours, theirs in zip(results, earlier.writes, strict=True)
            }
    return kept


def _relocated(view: View, moved: dict[int, tuple[int, int]]) -> View:
    if view.buffer not in moved:
        return view
    buffer, offset = moved[view.buffer]
    return view._replace(buffer=buffer, offset=view.offset + offset)


def _is_plain_copy(instruction: Instruction) -> bool:
    """Returns whether an instruction copies values without changing their dtype or their layout."""
    if instruction.kernel != "copy":
        return False
    result, source = instruction.operands
    return result.dtype == source.dtype and result.lies_like(source)


def _carried_over(operand: View, read: View, written: View) -> View | None:
    """Moves an operand of an elementwise instruction to the instruction that computed one of its inputs.

    Args:
        operand: The operand to move.
        read: That input, as the elementwise instruction reads it.
        written: The same elements, as the earlier instruction writes them.

    Returns:
        The operand in the earlier instruction's shape, or `None` if it has no view of that shape.
    """
    if operand.lies_like(read):
        return operand._replace(shape=written.shape, strides=written.strides)
    by_axis = dict(zip(zip(read.shape, read.strides, strict=True), operand.strides, strict=True))
    if sorted(read.axes) != sorted(written.axes):
        return None
    strides = [
        by_axis[axis] if axis in written.axes else 0
        for axis in zip(written.shape, written.strides, strict=True)
    ]
    return operand._replace(shape=written.shape, strides=tuple(strides))


def _is_read_whole(view: View, uses: _Uses) -> bool:
    """Returns whether a view reads each element of a temporary exactly once."""
    buffer = uses.buffers[view.buffer]
    repeats = any(size > 1 and not stride for size, stride in zip(view.shape, view.strides, strict=True))
    return buffer.temporary and view.fills(buffer) and not repeats


def _with_fused_products(uses: _Uses) -> list[Instruction]:
    """Lets a product do the addition, the ReLU or the ReLU's slope that follows it."""
    rewritten: list[Instruction | None] = list(uses.instructions)
    for position, follower in enumerate(uses.instructions):
        if follower.kernel not in ("add", "relu", "relu_slope") or not uses.is_defined_by(
            follower.operands[0]
        ):
            continue
        if any(view.dtype != "float32" for view in follower.operands):
            continue
        candidates = follower.operands[1:] if follower.kernel == "add" else follower.operands[1:2]
        for read in sorted(candidates, key=lambda view: uses.writers[view.buffer], reverse=True):
            if (
                not (uses.is_defined_by(read) and _is_read_whole(read, uses))
                or len(uses.readers[read.buffer]) > 1
            ):
                continue
            (source,) = uses.writers[read.buffer]
            product = rewritten[source]
            if product is None or product.kernel != PRODUCT:
                continue
            if any(uses.written_between(view.buffer, source, position) for view in product.reads):
                continue
            if fused := _fused(product, follower, read):
                rewritten[source], rewritten[position] = None, fused
                break
    return [instruction for instruction in rewritten if instruction]


def _fused(product: Instruction, follower: Instruction, read: View) -> Instruction | None:
    written, left, right, addend, gate = product.operands
    has_addend, finish = product.settings
    if finish != Finish.PLAIN or (has_addend and follower.kernel == "add"):
        return None
    if not follower.operands[0].lies_like(read):
        return None
    result = written._replace(buffer=follower.operands[0].buffer)
    if follower.kernel == "relu":
        finish = Finish.RECTIFIED
    else:
        (other,) = (view for view in follower.operands[1:] if view is not read)
        if (carried := _carried_over(other, read, written)) is None:
            return None
        if follower.kernel == "add":
            addend, has_addend = carried, True
        else:
            gate, finish = carried, Finish.GATED
    return Instruction(
        PRODUCT, product.dtype, (result, left, right, addend, gate), (has_addend, finish), product.origin
    )


def _without_last_copies(uses: _Uses) -> list[Instruction]:
    """Lets a result that is only copied somewhere be written there in the first place."""
    rewritten: list[Instruction | None] = list(uses.instructions)
    for position, copy in enumerate(uses.instructions):
        if copy.kernel != "copy" or rewritten[position] is not copy:
            continue
        destination, read = copy.operands
        if destination.dtype != read.dtype or not (uses.is_defined_by(read) and _is_read_whole(read, uses)):
            continue
        (source,) = uses.writers[read.buffer]
        producer = rewritten[source]
        if producer is None or uses.readers[read.buffer] != [position] or len(producer.writes) > 1:
            continue
        result = _carried_over(destination, read, producer.writes[0])
        if result is None or producer.kind.accumulates:
            continue
        # Only an elementwise kernel is as fast, or works at all, in another layout.
        if not (destination.lies_like(read) or producer.elementwise):
            continue
        touches = uses.readers[destination.buffer] + uses.writers[destination.buffer]
        overlaps = [view for view in producer.reads if view.buffer == destination.buffer]
        in_place = producer.elementwise and all(view == result for view in overlaps)
        if any(source < touch < position for touch in touches) or (overlaps and not in_place):
            continue
        rewritten[source], rewritten[position] = producer.on((result, *producer.operands[1:])), None
        uses.writers[destination.buffer] = sorted({source, *uses.writers[destination.buffer]} - {position})
    return [instruction for instruction in rewritten if instruction]


def _with_sparse_operands(uses: _Uses) -> list[Instruction]:
    """Tells each product which of its matrices came through a ReLU or its slope, and so hold many zeros."""
    sparse: set[int] = set()
    marked = []
    for instruction in uses.instructions:
        kernel = instruction.kernel
        found = tuple(number for number, view in enumerate(instruction.operands) if view.buffer in sparse)
        marked.append(dataclasses.replace(instruction, sparse=found) if kernel == PRODUCT else instruction)
        if (
            kernel in ("relu", "relu_slope")
            or (kernel == PRODUCT and instruction.settings[1] != Finish.PLAIN)
            or (kernel == "copy" and 1 in found)
        ):
            sparse.add(instruction.operands[0].buffer)
    return marked


def _split_off(
    uses: _Uses, instructions: list[Instruction], fixed: set[int]
) -> tuple[list[Instruction], list[Instruction]]:
    """Separates the instructions that read only `fixed` buffers from the others, and adds their results."""
    settled: list[Instruction] = []
    always: list[Instruction] = []
    for instruction in instructions:
        results = instruction.writes
        if (
            results
            and all(map(uses.is_defined_by, results))
            and all(view.buffer in fixed for view in instruction.reads)
        ):
            fixed.update(view.buffer for view in results)
            settled.append(instruction)
        else:
            always.append(instruction)
    return settled, always
