"""Arranges an instruction's loops for speed, and estimates how long it then takes."""

import math
from typing import NamedTuple

from repertory.core.programs.instructions import INDEXED, PRODUCT, Instruction
from repertory.core.programs.program import ITEMSIZES, UntraceableError
from repertory.native.machine.runner import MOST_AXES, vector_width

# Estimates in nanoseconds, for a core with 8 floats to a vector.
_CALL = 12
_MULTIPLY_ADD = 0.021
_VECTOR_VALUE = 0.07  # to move one value, or to compute a cheap function of it, in a vector
_SINGLE_VALUE = 0.7  # to do that by itself
_SERIES = dict.fromkeys(("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "adam"), 0.6)
_LIBRARY_CALLS = (
    "sin cos tan asin acos atan atan2 sinh cosh asinh atanh erfc lgamma digamma trigamma pow fmod order"
)
_FUNCTION = _SERIES | dict.fromkeys(_LIBRARY_CALLS.split(), 15.0)
_SPARSE_SHARE = 0.8  # of a product's time that is left when the zeros of a ReLU are skipped
_THREADS_SHARE = 6000  # Below this, handing a part to another thread costs as much as it saves.


class Axis(NamedTuple):
    """One loop: its length, and the stride of each operand."""

    size: int
    strides: tuple[int, ...]


class Loops(NamedTuple):
    """An instruction as the machine takes it.

    Attributes:
        kernel: The kernel's name.
        order: The instruction's operands by number, in the order that the kernel takes them.
        axes: The loops, innermost first.
        nanoseconds: An estimate of the time on one thread.
        split: The number of the loop that threads may share.
        parts: The most threads that are worth using.
    """

    kernel: str
    order: tuple[int, ...]
    axes: list[Axis]
    nanoseconds: float
    split: int = 0
    parts: int = 1


def encode(instruction: Instruction) -> Loops:
    """Chooses the order of an instruction's loops, and for a product its kernel."""
    strides = zip(*(view.strides for view in instruction.operands), strict=True)
    axes = [Axis(*axis) for axis in zip(instruction.shape, strides, strict=True)]
    kind = instruction.kind
    free, fixed = axes[: len(axes) - kind.fixed], axes[len(axes) - kind.fixed :][::-1]
    free = _merged(free, leader=1 if fixed and len(instruction.operands) > 1 else 0)
    if len(free) + len(fixed) > MOST_AXES:
        raise UntraceableError(f"{instruction.origin} on more than {MOST_AXES} axes")
    if instruction.kernel == PRODUCT:
        loops = _product(fixed, free, instruction.sparse)
    else:
        if not fixed and len(free) > 2 and free[0].size * free[1].size < 256:
            # The kernel handles two loops, so the second had better be a long one.
            free.insert(1, free.pop(max(range(1, len(free)), key=lambda index: free[index].size)))
        order = tuple(range(len(instruction.operands)))
        loops = Loops(instruction.kernel, order, fixed + free, _estimate(instruction, fixed + free))
    return _shared(instruction, loops)


def shared_nanoseconds(loops: Loops, threads: int) -> float:
    """Estimates an instruction's time when so many threads may share it."""
    parts = min(loops.parts, threads)
    return loops.nanoseconds / parts + (parts > 1) * _THREADS_SHARE / 2


def _merged(axes: list[Axis], leader: int) -> list[Axis]:
    """Sorts loops by the strides of the operand `leader`, and joins those that every operand runs through."""
    merged: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: axis.strides[leader] or math.inf):
        if axis.size == 1:
            continue
        if merged and axis.strides == tuple(stride * merged[-1].size for stride in merged[-1].strides):
            merged[-1] = Axis(merged[-1].size * axis.size, merged[-1].strides)
        else:
            merged.append(axis)
    return merged


def _product(fixed: list[Axis], batches: list[Axis], sparse: tuple[int, ...]) -> Loops:
    """Chooses among the kernels for a product, of the matrices as they are or transposed."""
    n, m, k = fixed
    swapped = (0, 2, 1, 3, 4)

    def swap(axis: Axis) -> Axis:
        return Axis(axis.size, tuple(axis.strides[index] for index in swapped))

    count = math.prod(axis.size for axis in batches)
    options = []
    for order, axes in (
        ((0, 1, 2, 3, 4), [n, m, k, *batches]),
        (swapped, list(map(swap, [m, n, k, *batches]))),
    ):
        outer = count * _outer_estimate(*axes[:3])
        options.append(Loops("outer_products", order, axes, outer))
        if order[1] in sparse and _skipping_pays(*axes[:3]):
            options.append(Loops("sparse_products", order, axes, _SPARSE_SHARE * outer))
        if k.strides[1:3] == (1, 1):
            options.append(Loops("dot_products", order, axes, count * _dot_estimate(*axes[:3])))
    return min(options, key=lambda loops: loops.nanoseconds)


def _skipping_pays(n: Axis, m: Axis, k: Axis) -> bool:
    """Returns whether a product is large enough to gain by looking for the zeros of its left matrix."""
    width = vector_width()
    return width >= 8 and n.strides[0] == 1 and n.size >= 8 * width and m.size >= 16 and k.size >= 32


def _outer_estimate(n: Axis, m: Axis, k: Axis) -> float:
    width = vector_width()
    padded = -(-n.size // width) * width
    adjacent = n.strides[0] == 1 and n.strides[3] <= 1 and n.strides[4] <= 1
    singly_stored = n.size % (2 * width) * (padded != n.size) if adjacent else n.size
    if n.strides[2] == 1 and padded == n.size:
        packing = 0.0
    elif k.strides[2] == 1 and n.size >= 8:
        packing = 2 * _VECTOR_VALUE
    else:
        packing = _SINGLE_VALUE
    products = padded * max(m.size, 3) * k.size * _MULTIPLY_ADD * 8 / width
    return 3 * _CALL + products + n.size * k.size * packing + singly_stored * m.size * 1.5 * _SINGLE_VALUE


def _dot_estimate(n: Axis, m: Axis, k: Axis) -> float:
    width = vector_width()
    adjacent = m.strides[0] == m.strides[3] == 1  # It then finishes four sums at once.
    each = (
        (1 if adjacent else 2) * _SINGLE_VALUE + k.size // width * 12 * _MULTIPLY_ADD + k.size % width * 0.4
    )
    return 2 * _CALL + n.size * (-(-m.size // 4) * 4) * each


def _estimate(instruction: Instruction, axes: list[Axis]) -> float:
    inner = axes[0] if axes else Axis(1, (1,))
    if instruction.kind.fixed == 1 and len(axes) > 1 and axes[1].strides[-1] == 1:
        inner = axes[1]  # A reduction then runs vectors across its results.
    vectors = inner.size >= 8 and max(inner.strides) <= 1 and instruction.kernel not in ("locate", "scan")
    words = sum(max(ITEMSIZES[view.dtype] / 4, 1) for view in instruction.operands)
    each = (_VECTOR_VALUE * words / 2 if vectors else _SINGLE_VALUE) + _FUNCTION.get(instruction.kernel, 0)
    return _CALL * math.prod(axis.size for axis in axes[2:]) + instruction.size * each


def _shared(instruction: Instruction, loops: Loops) -> Loops:
    """Finds a loop that threads can share: the outermost long one along which every result moves on."""
    kernel, written = instruction.kernel, instruction.kind.written
    # A product's m and n, and Adam's one loop, can be cut. Other loops with a meaning cannot.
    first = 0 if kernel in (PRODUCT, "adam") else instruction.kind.fixed
    candidates = [
        index
        for index, axis in enumerate(loops.axes)
        if index >= first and all(axis.strides[operand] for operand in written)
    ]
    parts = int(loops.nanoseconds // _THREADS_SHARE)
    if parts < 2 or not candidates or kernel in INDEXED[1:]:
        return loops
    longest = max(loops.axes[index].size for index in candidates)
    split = max(index for index in candidates if loops.axes[index].size >= min(longest, 64))
    return loops._replace(split=split, parts=min(parts, loops.axes[split].size))
