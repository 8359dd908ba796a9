"""The public interface of a batch of environments that read and write a collector's own arrays."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from repertory.core.data.columns import Array


@dataclass(eq=False)
class BatchArrays:
    """The arrays that a `BatchEnv` reads and writes in place. They are C-contiguous, and never move.

    Below, a shape that starts with *lanes* starts with `[num_envs]`, or with `[num_envs, agents]` if the
    environment has `agent_names`.
    """

    observation: Any
    """What each agent sees, `[lanes, ...]` in its space's dtype. A Dict or a Tuple has an array for each
    leaf, in dicts and tuples. After an episode's last step it must hold that episode's last observation."""
    action: Any
    """The actions for `step` to read, laid out like `observation`. They are within their space."""
    reward: Array
    """The step's rewards, float64 `[lanes]`. They are 0 when `step` is called."""
    terminated: Array
    """Whether the step ended an agent's episode for good, bool `[lanes]`. False when `step` is called."""
    truncated: Array
    """Whether a limit cut it off, bool `[lanes]`. False when `step` is called."""
    resetting: Array
    """The environments in which `reset` must begin an episode, bool `[num_envs]`."""
    acting: Array
    """The agents whose action counts at the next step, bool `[lanes]`. An episode begins with all of them,
    and each leaves when it ends. Change it to let agents take turns, or join late."""
    action_mask: Any
    """If the environment is `masked`, the choices that each agent may make next, bool `[lanes, choices]`."""
    state: Any
    """If the environment has a `state_size`, its global state, float32 `[num_envs, state_size]`."""
    info: Mapping[str, Array]
    """For each of `info_names`, float64 `[num_envs]`. It is read when an episode ends."""

    def __setattr__(self, name: str, value: Any) -> None:
        # `arrays.reward += 1` assigns the very array that is there.
        if vars(self).get(name, value) is not value or name not in self.__annotations__:
            raise AttributeError(
                f"arrays.{name} cannot be set; write into an array, as in arrays.reward[:] = 1"
            )
        vars(self).setdefault(name, _fixed(value))


class _FixedDict(dict[Any, Any]):
    """A dict of arrays that cannot be replaced, since nothing would read the new one."""

    def __setitem__(self, key: Any, value: Any) -> None:
        if key not in self or self[key] is not value:
            raise TypeError(f"the array under {key!r} cannot be set; write into it, as in [{key!r}][:] = 1")


def _fixed(tree: Any) -> Any:
    """Returns nested dicts and tuples of arrays, with dicts that refuse another array."""
    if isinstance(tree, dict):
        return _FixedDict({key: _fixed(part) for key, part in tree.items()})
    return tuple(map(_fixed, tree)) if isinstance(tree, tuple) else tree


class BatchEnv:
    """Many copies of an environment that step together, and write their results in place.

    A subclass sets the attributes and has `seed`. It also has `reset` and `step`, or, if those are compiled,
    `bind`. An episode is over when no agent is left acting. Repertory then keeps its last observations and
    calls `reset`, so `step` must not reset anything itself.
    """

    num_envs: int
    """The number of copies. A constructor or factory that has an argument of this name is given it."""
    observation_space: Any
    """The Gymnasium space of what one agent sees."""
    action_space: Any
    """The Gymnasium space of one agent's action."""
    agent_names: Sequence[str] = ()
    """The agents of each copy, if it has several. They all have the same spaces."""
    info_names: Sequence[str] = ()
    """The numbers that it reports at an episode's end, which become the measures `info/<name>`."""
    masked: bool = False
    """Whether it writes `action_mask`."""
    state_size: int = 0
    """The numbers in its global `state`, if it writes one for a centralised critic."""

    def seed(self, seeds: Array) -> None:
        """Seeds the copies. It is called before the first `reset`, and may be again before one of them all.

        Args:
            seeds: A seed for each copy, as int64 `[num_envs]`.
        """
        raise NotImplementedError

    def reset(self, arrays: BatchArrays) -> None:
        """Begins an episode in each copy that `arrays.resetting` flags, and writes its first observations.

        Args:
            arrays: The arrays to work on. The other copies' observations must stay as they are.
        """
        raise NotImplementedError

    def step(self, arrays: BatchArrays) -> None:
        """Steps every copy by `arrays.action`, and writes the observations, the rewards and the endings.

        Args:
            arrays: The arrays to work on.
        """
        raise NotImplementedError

    def bind(self, arrays: BatchArrays) -> tuple[Callable[[], object], Callable[[], object]]:
        """Returns the reset and the step, as functions without arguments. By default they call the methods.

        Return compiled functions, with their arguments fixed by `functools.partial`, and no Python runs in a
        step. It is called once, before `seed`.

        Args:
            arrays: The arrays for them to work on.
        """
        return functools.partial(self.reset, arrays), functools.partial(self.step, arrays)

    def close(self) -> None:
        """Frees whatever the copies hold. By default it does nothing."""
