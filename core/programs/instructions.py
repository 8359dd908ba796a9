"""An instruction is one call of a kernel. The kernels and their operands are described in native/machine."""

import math
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from repertory.core.programs.program import View


class Finish(int, Enum):
    """What a product does to each sum before it stores it."""

    PLAIN = 0
    RECTIFIED = 1
    GATED = 2


class Kind(NamedTuple):
    """How a kernel uses its axes and its operands.

    Attributes:
        fixed: The number of last axes that have a meaning of their own. The others may run in any order.
        written: The numbers of the operands that it writes.
        accumulates: Whether it also needs what those held before.
    """

    fixed: int = 0
    written: tuple[int, ...] = (0,)
    accumulates: bool = False


PRODUCT = "matmul"  # Its last axes are k, m and n. The encoding chooses a kernel for it.
ELEMENTWISE = Kind()
_ALONG_AN_AXIS = ("sum", "squares", "product", "largest", "smallest", "locate", "scan", "order", "arange")
_KINDS = {
    **dict.fromkeys(_ALONG_AN_AXIS, Kind(fixed=1)),
    PRODUCT: Kind(fixed=3),
    "expect": Kind(written=()),
    "take": Kind(),
    "put": Kind(written=(2,), accumulates=True),
    "put_add": Kind(written=(2,), accumulates=True),
    "layer_norm": Kind(fixed=1, written=(0, 1, 2)),
    "layer_norm_slope": Kind(fixed=1),
    "layer_norm_weight_slope": Kind(fixed=2),
    "adam": Kind(fixed=1, written=(0, 1, 2), accumulates=True),
}
INDEXED = ("take", "put", "put_add")  # Their settings are an index's limit, and the elements of its step.


@dataclass(frozen=True, slots=True)
class Instruction:
    """A kernel with its operands, which all have one shape.

    Attributes:
        kernel: The kernel's name.
        dtype: What it computes in: float32, float64 or int64.
        operands: Its operands. Along an axis where its stride is 0, an input is repeated and an output
            reduced.
        settings: The numbers that the kernel takes besides.
        origin: The name of the PyTorch operation that it is part of.
        sparse: The numbers of the operands that are likely to be largely zeros.
    """

    kernel: str
    dtype: str
    operands: tuple[View, ...]
    settings: tuple[float, ...] = ()
    origin: str = ""
    sparse: tuple[int, ...] = ()

    @property
    def kind(self) -> Kind:
        return _KINDS.get(self.kernel, ELEMENTWISE)

    @property
    def elementwise(self) -> bool:
        return self.kernel not in _KINDS

    @property
    def shape(self) -> tuple[int, ...]:
        return self.operands[0].shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def writes(self) -> list[View]:
        return [self.operands[index] for index in self.kind.written]

    @property
    def reads(self) -> list[View]:
        kind = self.kind
        return [
            view for index, view in enumerate(self.operands) if kind.accumulates or index not in kind.written
        ]

    def on(self, operands: "tuple[View, ...] | list[View]") -> "Instruction":
        """Returns the same instruction on other operands."""
        return Instruction(self.kernel, self.dtype, tuple(operands), self.settings, self.origin)
