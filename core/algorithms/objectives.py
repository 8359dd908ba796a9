"""What an algorithm with several losses declares: each loss, what it trains, and how the target follows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from repertory.core.errors import ConfigError
from repertory.core.settings.schedule import Schedule


@dataclass(frozen=True)
class Objective:
    """One loss, and the parts of the model that it trains. An algorithm lists them in its `objectives`.

    All the objectives that are due in an update are computed at the same weights, in their order. A loss may
    use any part of the model, and its gradient passes through them all, but it changes only its own.

    Args:
        loss: A function of the model and a batch, like `Algorithm.loss`. It returns the scalar to minimise,
            or a dict that has this under `loss`. Later objectives find the dict's other entries in their
            batch, detached. Its scalars become metrics, and its `priority` goes to replay.
        trains: The names of the heads, constants and modules that it trains, or of `encoder` and `memory`.
            Whatever no objective names belongs to the first.
        lr: Its learning rate, as a number or a setting such as `settings.lr`, which is the default.
        every: It is due in one of every so many updates, starting with the first. With `None` it never is.
        optimizer: Its optimizer, in any form that `policy.optimizer` takes. That setting is the default.
    """

    loss: Callable[[Any, Any], Any]
    trains: str | Sequence[str]
    lr: Schedule | float | None = None
    every: int | None = 1
    optimizer: Any = None

    def __post_init__(self) -> None:
        if self.every is not None and self.every < 1:
            raise ConfigError(
                f"an objective's `every` must be at least 1, not {self.every}", "policy.algorithm"
            )


@dataclass(frozen=True)
class TargetUpdate:
    """How the target network follows the model. An algorithm sets its `target_update` to one.

    Args:
        share: The share of the way that it moves: 1 for a copy, or a small number for a moving average.
        every: The number of updates from one move to the next.
    """

    share: float = 1
    every: int = 1


def declared(algorithm: Any) -> Mapping[str, Objective]:
    """Returns an algorithm's `objectives`, unless a subclass uses that name for something else."""
    found = algorithm.objectives
    usable = isinstance(found, Mapping) and all(isinstance(each, Objective) for each in found.values())
    return found if usable else {}


def parameter_groups(objectives: Mapping[str, Objective]) -> dict[str, tuple[str, ...]]:
    """Returns the parts that each objective trains.

    Raises:
        ConfigError: Two objectives name the same part.
    """
    groups = {
        name: (each.trains,) if isinstance(each.trains, str) else tuple(each.trains)
        for name, each in objectives.items()
    }
    parts = [part for names in groups.values() for part in names]
    if twice := next((part for part in parts if parts.count(part) > 1), None):
        raise ConfigError(f"two objectives train {twice!r}; add their losses up in one", "policy.algorithm")
    return groups


def total_loss(objectives: Mapping[str, Objective], model: Any, batch: Any) -> dict[str, Any]:
    """Computes the objectives that are due.

    Returns their sum as `loss`, with their metrics and any `priority`.
    """
    from repertory.core.models.custom import map_leaves

    losses, results = [], {}
    for name, objective in objectives.items():
        if name not in batch["groups"]:
            continue
        with model.training_only(name):
            returned = objective.loss(model, batch)
        entries = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
        if getattr(entries.get("loss"), "ndim", None) != 0:
            raise ConfigError(
                f"the objective {name!r} must return a scalar tensor, or a dict with one under 'loss'"
            )
        losses.append(entries.pop("loss"))
        entries = {
            key: value if isinstance(value, int | float) else map_leaves(lambda leaf: leaf.detach(), value)
            for key, value in entries.items()
        }
        batch = batch | entries
        results[f"{name}_loss"] = losses[-1].detach()
        results |= {
            key: value
            for key, value in entries.items()
            if key == "priority" or isinstance(value, int | float) or getattr(value, "ndim", None) == 0
        }
    return {"loss": sum(losses[1:], losses[0]), **results}
