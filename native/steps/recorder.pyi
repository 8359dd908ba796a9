# The types of recorder.pyx, which has the docstrings.

from collections.abc import Collection, Mapping
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

MOVED: Final[str]

class Recorder:
    def __init__(
        self,
        observation: dict[str, NDArray[Any]],
        final: dict[str, NDArray[Any]],
        choice: dict[str, NDArray[Any]],
        reward: NDArray[np.float32],
        end: NDArray[np.int8],
        acting: NDArray[np.bool_],
        capacity: int,
        stacked: Collection[str] = (),
    ) -> None: ...
    @property
    def capacity(self) -> int: ...
    @property
    def rows(self) -> int: ...
    @property
    def steps(self) -> int: ...
    @property
    def full(self) -> bool: ...
    def record(self, version: int) -> bool: ...
    def flush(self, out: Mapping[str, NDArray[Any]], hold: int = 0) -> int: ...

def running_returns(
    reward: NDArray[np.float32],
    mark: NDArray[np.int8],
    lane: NDArray[np.int64],
    gamma: float,
    carried: NDArray[np.float64],
    out: NDArray[np.float32],
) -> None: ...
