"""PyTorch's random draws, split into a part that depends on no values and a part that is not random.

A program leaves the first part to PyTorch, which makes it just before each run. So the program gets the very
numbers that eager code would have got, and the generator moves on as it would have.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# These depend only on shapes and on Python's numbers. Those that end in _ fill their first argument.
PLAIN = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"),
    *("bernoulli_", "normal_", "uniform_", "exponential_", "random_", "log_normal_", "cauchy_", "geometric_"),
}


def _normal(mean: Any, std: Any, size: Any = None, **_: Any) -> Tensor:
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    if not tensors:
        return torch.empty(size).normal_(mean, std)
    if isinstance(std, Tensor) and not (std >= 0).all():
        raise RuntimeError("normal expects all elements of std >= 0.0")
    like = torch.broadcast_tensors(*tensors)[0]
    blank = torch.empty(like.shape, dtype=like.dtype)
    return blank.normal_() * std + mean if isinstance(std, Tensor) else blank.normal_(0, std) + mean  # type: ignore[no-any-return]


def _bernoulli(chances: Tensor, chance: float | None = None) -> Tensor:
    blank = torch.empty(chances.shape, dtype=chances.dtype)
    if chance is not None:
        return blank.bernoulli_(chance)
    if not ((chances >= 0) & (chances <= 1)).all():
        raise RuntimeError("a probability must lie between 0 and 1")
    return (blank.uniform_() < chances).to(chances.dtype)


def _multinomial(weights: Tensor, count: int, replacement: bool = False) -> Any:
    if replacement and count > 1:
        return NotImplemented
    if not (((weights >= 0) & (weights < torch.inf)).all() & (weights.sum(-1) > 0).all()):
        raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0, or adds up to 0")
    races = weights / torch.empty_like(weights).exponential_()
    return races.argmax(-1, keepdim=True) if count == 1 else races.topk(count).indices


# Each of these draws as PyTorch's kernel of that name does.
COMPOSED: dict[str, Callable[..., Any]] = {
    "normal": _normal,
    "bernoulli": _bernoulli,
    "multinomial": _multinomial,
}
