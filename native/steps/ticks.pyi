# The types of ticks.pyx, which has the docstrings.

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from numpy.typing import NDArray

_Calls: TypeAlias = list[Callable[[], object]]

class Feed:
    left: int
    def __init__(self, inputs: Iterable[NDArray[Any]]) -> None: ...
    def fill(self, blocks: Iterable[NDArray[Any]], ticks: int) -> None: ...
    def __call__(self) -> None: ...

def all_zero(values: NDArray[Any]) -> bool: ...
def take_ticks(
    prepare: _Calls,
    choose: _Calls,
    act: _Calls,
    step: Callable[[], int],
    stepped: _Calls,
    record: _Calls,
    most: int,
    seconds: float,
) -> tuple[int, int, float, bool]: ...
