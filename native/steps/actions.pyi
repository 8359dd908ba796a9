# The types of actions.pyx, which has the docstrings.

from typing import Any

from numpy.typing import NDArray

def scale(
    middle: NDArray[Any], half_width: NDArray[Any], out: NDArray[Any], chosen: NDArray[Any]
) -> None: ...
def take_leaf(
    first: int, low: NDArray[Any], high: NDArray[Any] | None, out: NDArray[Any], chosen: NDArray[Any]
) -> None: ...
def new_leaf(
    first: int,
    low: NDArray[Any],
    high: NDArray[Any] | None,
    shape: tuple[int, ...],
    dtype: Any,
    chosen: NDArray[Any],
) -> NDArray[Any]: ...
