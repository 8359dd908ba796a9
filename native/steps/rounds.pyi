# The types of rounds.pyx, which has the docstrings.

import numpy as np
from numpy.typing import NDArray

def join(
    marks: NDArray[np.int8], lanes: NDArray[np.int64], tails: NDArray[np.int64], first: int
) -> NDArray[np.int64]: ...
def lay_out(
    marks: NDArray[np.int8], joints: NDArray[np.int64], waiting: NDArray[np.bool_], first: int, steps: int
) -> tuple[NDArray[np.int64], NDArray[np.int8]]: ...
