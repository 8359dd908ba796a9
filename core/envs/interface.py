"""The array interface through which collectors and the evaluator step a group of environments.

A *lane* is one agent in one environment. At each *tick*, the caller reads the observations in each policy's
`Lanes` and passes the chosen actions to `step`, which writes the outcomes into the same arrays.
"""

import contextlib
import functools
import logging
import traceback
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np

from repertory.core.data.action_layout import ActionLayout
from repertory.core.data.columns import Array
from repertory.core.data.policy_spaces import Spaces
from repertory.core.envs.finished import Episode, Finished
from repertory.core.settings.env import Call, EnvSettings
from repertory.native import LOST
from repertory.native.steps.stepper import OUTSIDE, RESETTING

log = logging.getLogger(__name__)


class EnvError(RuntimeError):
    """An environment raised, or returned something that cannot be learned from."""


class Lanes:
    """One policy's lanes after a tick. Each array has a row for each lane.

    Attributes:
        spaces: The policy's spaces.
        count: The number of lanes.
        actions: The layout of the policy's actions.
        observation: What each lane sees. It is valid where the lane is `acting`.
        final: The last observation of a lane's episode. It is valid where an episode has just ended.
        mask: The column of `observation` that holds the action mask, or None.
        reward: The reward for a lane's last action. It is valid once the lane is `acting` again or has
            an `end`.
        end: How a lane's episode ended at this tick: `TERMINATED`, `TRUNCATED`, `LOST` if its environment
            failed, or 0 if it did not end.
        acting: Whether a lane is to act at the next tick.
    """

    def __init__(self, spaces: Spaces, count: int) -> None:
        self.spaces = spaces
        self.count = count
        self.actions = ActionLayout(spaces.action)
        self.observation = spaces.blank(count)
        self.final = spaces.blank(count)
        self.mask = self.observation[spaces.mask] if spaces.mask else None
        self.reward = np.zeros(count, np.float32)
        self.end = np.zeros(count, np.int8)
        self.acting = np.zeros(count, np.bool_)


class Source(Protocol):
    """Makes and seeds the environments of a group, which knows each by an index from 0.

    Attributes:
        first: The number, on this host, of the environment with index 0.
        by_lives: Whether an Atari game's lost life ends an episode for learning. It is known once an
            environment has been made.
        settings: What it makes. A live run may replace them.
    """

    first: int
    by_lives: bool
    settings: EnvSettings

    def make(self, index: int) -> Any:
        """Makes one environment."""

    def seed(self, index: int) -> int:
        """Returns a seed for one environment, which is new at every call."""


class EnvGroup(ABC):
    """A group of environments that reset themselves, in this process or others: all that a collector needs.

    An environment that fails is closed and rebuilt, and `on_fault` is told. Without `on_fault`, or before
    any step has succeeded, a failure raises `EnvError` instead, since so early a failure would only recur.

    Attributes:
        count: The number of environments.
        lanes: Each policy's lanes.
        finished: The episodes that have ended since the caller last cleared it.
        on_fault: A function that is given the description of each failure.
        has_worked: Whether any step has succeeded.
    """

    lanes: dict[str, Lanes]

    def __init__(self, count: int) -> None:
        self.count = count
        self.finished = Finished()
        self.on_fault: Callable[[str], None] | None = None
        self.has_worked = False

    @abstractmethod
    def reset(self) -> None:
        """Starts a new episode everywhere, from fresh seeds."""

    @abstractmethod
    def step(self, chosen: Mapping[str, Array]) -> int:
        """Takes one tick, given each policy's actions for all its lanes. Returns the env steps taken."""

    def bound_step(self, chosen: Mapping[str, Array]) -> Callable[[], int]:
        """Returns a function that takes a tick with whatever these arrays then hold, as quickly as it can."""
        return functools.partial(self.step, chosen)

    @abstractmethod
    def follow(self, settings: EnvSettings, calls: Sequence[Call]) -> None:
        """Makes the calls on every environment before its next step, and builds by `settings` from now on."""

    @abstractmethod
    def rebuild(self) -> None:
        """Takes the place of a tick, and replaces every environment. The running episodes end as `LOST`."""

    @abstractmethod
    def close(self) -> None:
        """Closes all the environments."""


class Envs(EnvGroup):
    """A group of environments in this process. Each style of environment has a subclass in `adapters`.

    Args:
        source: What makes an environment again after a failure, and seeds it.
        members: The objects that are stepped: one for each environment, or one vector environment for all.
        count: The number of environments.
        activity: Where to show a watchdog that the user's code is running (see `calling`).
    """

    _unclosed: ClassVar["weakref.WeakSet[Envs]"] = weakref.WeakSet()

    def __init__(self, source: Source, members: list[Any], count: int, activity: Array) -> None:
        super().__init__(count)
        self.totals = np.zeros(count)  # the return so far of each running episode
        self._source = source
        self._members = members
        self._activity = activity
        self._unclosed.add(self)

    @classmethod
    def first_members(cls) -> list[Any]:
        """Returns the first member of each open group in this process, of which serial mode has several."""
        return [envs._members[0] for envs in cls._unclosed]

    @abstractmethod
    def rest(self, index: int) -> None:
        """Says that this environment need not be stepped until the next `reset`."""

    @abstractmethod
    def _reset(self, member: int, seed: int | None) -> None:
        """Resets one member, and writes its first observations into the lanes."""

    def running_episode(self, index: int, length: int) -> Episode:
        """Returns an environment's running episode, as if it ended here, after `length` steps."""
        return index, float(self.totals[index]), length, {}

    def attribute_of_first(self, method: str) -> Any:
        """Returns a method or other attribute of the first bare environment, or None if it has none."""
        first = self._members[0]
        bare = getattr(first, "unwrapped", first)
        return getattr(bare, method, None)

    @property
    def gymnasium_spec(self) -> Any:
        """What Gymnasium would build the first environment again from, or None."""
        return getattr(self._members[0], "spec", None) if self._source.settings.id else None

    def reset(self, seeds: Sequence[int | None] | None = None) -> None:
        """Starts a new episode everywhere, from `seeds` if they are given, and otherwise from fresh seeds.

        A member whose seed is None goes on with its own random stream.
        """
        for lanes in self.lanes.values():
            lanes.end[:] = 0
        for member in range(len(self._members)):
            try:
                self._reset(member, seeds[member] if seeds else self._source.seed(member))
            except Exception as error:
                self._recover(member, error)
        self.finished.clear()

    def follow(self, settings: EnvSettings, calls: Sequence[Call]) -> None:
        from repertory.core.envs.calls import apply  # which imports Gymnasium, as a launcher must not

        self._source.settings = settings
        for member, env in enumerate(self._members):
            with calling(self._activity, RESETTING, member):
                for call in calls:
                    apply(env, call)

    def rebuild(self) -> None:
        for member in range(len(self._members)):
            self._replace(member)
        finished = list(self.finished)
        self.reset()
        self.finished.singles += finished
        for lanes in self.lanes.values():
            lanes.end[:] = LOST

    def close(self) -> None:
        self._unclosed.discard(self)
        for member in range(len(self._members)):
            self._close(member)

    def _close(self, member: int) -> None:
        try:
            with calling(self._activity, RESETTING, member):
                env = self._members[member]
                if hasattr(env, "close"):
                    env.close()
        except Exception:
            log.exception("closing environment %d failed", self._source.first + member)

    def _recover(self, member: int, error: Exception) -> None:
        """Reports a member's failure and replaces it with a new one, or else raises `EnvError`."""
        name = f"environment {self._source.first + member}"
        if self.on_fault is None or not self.has_worked:
            raise EnvError(f"{name} failed: {type(error).__name__}: {error}") from error
        trace = "".join(traceback.format_exception(error)).rstrip()
        self.on_fault(f"{name} failed:\n{trace}")
        self._replace(member)
        self._reset(member, self._source.seed(member))

    def _replace(self, member: int) -> None:
        self._close(member)
        with calling(self._activity, RESETTING, member):
            self._members[member] = self._source.make(member)


@contextlib.contextmanager
def calling(activity: Array, what: int, index: int) -> Iterator[None]:
    """Shows a watchdog that the user's code is running, as the native `Stepper` does.

    Args:
        activity: Three int64s: how many calls have been made, what is being called, and on which environment.
        what: `STEPPING` or `RESETTING`.
        index: The environment's index in its group.
    """
    activity[:] = activity[0] + 1, what, index
    try:
        yield
    finally:
        activity[1] = OUTSIDE
