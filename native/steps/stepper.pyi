# The types of stepper.pyx, which has the docstrings.

from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

OUTSIDE: Final[int]
STEPPING: Final[int]
RESETTING: Final[int]
ONE_REWARD: Final[str]

class Writer:
    unexpected: tuple[str, ...]
    read: Callable[[Any, Any], Any] | None
    def __init__(
        self,
        name: str,
        path: tuple[str | int, ...],
        column: NDArray[Any],
        low: NDArray[np.int64] | None = None,
        high: NDArray[np.int64] | None = None,
        from_info: bool = False,
        missing: Any = None,
    ) -> None: ...
    def write(self, observation: Any, row: int, info: Any = None) -> None: ...
    def write_rows(self, observations: Any, rows: Sequence[int]) -> None: ...
    def check(self) -> None: ...

def checked_reward(reward: Any) -> float: ...
def numbers_in(info: Any) -> dict[str, float]: ...

class Stepper:
    def __init__(
        self,
        envs: list[Any],
        observation: list[Writer],
        final: list[Writer],
        reward: NDArray[np.float32],
        end: NDArray[np.int8],
        acting: NDArray[np.bool_],
        totals: NDArray[np.float64],
        activity: NDArray[np.int64],
        finished: list[tuple[int, float, int, dict[str, float]]],
        on_error: Callable[[int, Exception], None],
    ) -> None: ...
    def reset(self, index: int, seed: int | None) -> None: ...
    def step(self, each: Callable[[Any], Sequence[Any]], chosen: NDArray[Any]) -> int: ...
