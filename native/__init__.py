"""Cython kernels on plain NumPy arrays.

Each kernel checks dtypes, shapes and indices at the door, then runs unchecked without the GIL.
Arrays must be C-contiguous and are never converted. An object belongs to one thread at a time.

Steps travel as *rows*. A row holds an observation, and its mark says what followed: `STEP` (an
action and a reward, leading to the next row), or the way that its segment ended.
"""

from typing import Final

STEP: Final = 0
TERMINATED: Final = 1
TRUNCATED: Final = 2
CUT: Final = 3
LOST: Final = 4  # never a row's mark: an environment failed, so its last action has no outcome

FORBIDDEN: Final = -1e30  # the logit or Q-value of an action that a mask rules out
