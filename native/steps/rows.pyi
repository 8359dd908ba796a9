# The types of rows.pyx, which has the docstrings.

from typing import Any

import numpy as np
from numpy.typing import NDArray

def gather(source: NDArray[Any], indices: NDArray[np.int64], out: NDArray[Any]) -> None: ...
def scatter(
    source: NDArray[Any], indices: NDArray[np.int64], out: NDArray[Any], rows: NDArray[np.int64] | None = None
) -> None: ...
def fence() -> None: ...
