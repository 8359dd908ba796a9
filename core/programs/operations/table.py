"""The table of operations, and the decorator that adds a row to it."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Operation(NamedTuple):
    """How one of PyTorch's operations is computed.

    Attributes:
        lower: Takes the operation's arguments, with a `Value` for each tensor, and returns its result or a
            tuple of them. A result is converted to PyTorch's dtype, and reshaped or broadcast to its shape.
        takes_result: Whether `lower` first takes the result as PyTorch made it, to see its shape and dtype.
    """

    lower: Callable[..., Any]
    takes_result: bool = False


OPERATIONS: dict[str, Operation] = {}


def operation(*names: str, takes_result: bool = False) -> Callable[[_Function], _Function]:
    """Enters a function under these names of `torch.ops.aten`."""

    def enter(function: _Function) -> _Function:
        OPERATIONS.update(dict.fromkeys(names, Operation(function, takes_result)))
        return function

    return enter
