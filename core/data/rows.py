"""The batch that a loss is given: a dict of tensors, whose entries are also its typed attributes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from torch import Tensor


class Rows(dict[str, Any]):
    """The rows of one gradient step, as tensors. `batch.reward` and `batch["reward"]` are the same.

    It has each column of the algorithm's `wants`, each column that `update` added, and each scalar that was
    passed to `Trainer.step`.

    Attributes:
        observation: The observations, with the structure and the dtypes of their space.
        action: The actions that were taken, in the form of `Algorithm.actions.field`.
        reward: float32 `[rows]`.
    """

    __slots__ = ()
    observation: Any
    action: "Tensor"
    reward: "Tensor"

    def __missing__(self, name: str) -> Any:
        raise KeyError(f"the batch has no {name!r}, only {', '.join(self)}")

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the batch has no {name!r}, only {', '.join(self)}")
        return self[name]

    def __or__(self, other: Mapping[str, Any]) -> Self:  # type: ignore[override]
        return type(self)({**self, **other})


class TransitionRows(Rows):
    """The `Rows` of `Transitions`.

    Attributes:
        next_observation: The observations that the rewards lead to.
        discount: float32 `[rows]`, the factor for their values, which is 0 after a termination.
        weight: float32 `[rows]`, the importance weights.
    """

    __slots__ = ()
    next_observation: Any
    discount: "Tensor"
    weight: "Tensor"


class SequenceRows(Rows):
    """The `Rows` of `Sequences`.

    Attributes:
        discount: float32 `[rows]`, the factor for the value of the row that the reward leads to.
        ahead: int64 `[rows]`, how many rows further on that row lies.
        weight: float32 `[rows]`, the importance weight on the steps to train on, and 0 elsewhere.
        mark: int8 `[rows]`, `repertory.native.STEP` or the way that the steps ended.
        restart: bool `[rows]`, whether a row takes its stored state.
    """

    __slots__ = ()
    discount: "Tensor"
    ahead: "Tensor"
    weight: "Tensor"
    mark: "Tensor"
    restart: "Tensor"


class RoundRows(Rows):
    """The `Rows` of `Rounds`.

    Attributes:
        mark: int8 `[rows]`, `repertory.native.STEP` or the way that a segment ended.
    """

    __slots__ = ()
    mark: "Tensor"
