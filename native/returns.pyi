from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float32]
_Marks: TypeAlias = NDArray[np.int8]

def gae(reward: _Floats, value: _Floats, mark: _Marks, gamma: float, lam: float) -> _Floats: ...
def td_lambda(reward: _Floats, value: _Floats, mark: _Marks, gamma: float, lam: float) -> _Floats: ...
def monte_carlo(reward: _Floats, mark: _Marks, gamma: float, value: _Floats | None = None) -> _Floats: ...
def n_step(reward: _Floats, value: _Floats, mark: _Marks, gamma: float, n: int) -> _Floats: ...
def vtrace(
    reward: _Floats,
    value: _Floats,
    log_ratio: _Floats,
    mark: _Marks,
    gamma: float,
    lam: float = 1,
    rho_max: float = 1,
    c_max: float = 1,
) -> tuple[_Floats, _Floats]: ...
