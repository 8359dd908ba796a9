from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float32]
_Uniforms: TypeAlias = NDArray[np.float64]

def epsilon_greedy(q: _Floats, epsilon: float, uniforms: _Uniforms, action: NDArray[np.int64]) -> None: ...
def categorical(
    logits: _Floats, uniforms: _Uniforms, action: NDArray[np.int64], log_prob: _Floats
) -> None: ...
def gaussian(
    mean: _Floats, log_std: _Floats, normals: _Floats, action: _Floats, log_prob: _Floats
) -> None: ...
