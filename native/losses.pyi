from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float32]

def dqn(
    q: _Floats,
    action: NDArray[np.int64],
    reward: _Floats,
    discount: _Floats,
    weight: _Floats,
    next_choice: _Floats,
    next_target: _Floats,
    priority: _Floats,
) -> tuple[_Floats, float, float]: ...
def ppo_categorical(
    logits: _Floats,
    action: NDArray[np.int64],
    log_prob: _Floats,
    advantage: _Floats,
    clip: float,
    entropy_bonus: float,
) -> tuple[_Floats, float, float, float, float]: ...
def ppo_gaussian(
    mean: _Floats,
    log_std: _Floats,
    action: _Floats,
    log_prob: _Floats,
    advantage: _Floats,
    clip: float,
    entropy_bonus: float,
) -> tuple[_Floats, _Floats, float, float, float, float]: ...
def value_error(
    value: _Floats, old_value: _Floats, target: _Floats, clip: float, scale: float
) -> tuple[_Floats, float]: ...
