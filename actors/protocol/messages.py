"""Defines the messages about scores, checkpoints, budgets and hosts, and lists all the messages of a run.

Those that carry a run's steps are in `channel` and `training`, those that join hosts are in `link`, and those
of supervision are in `runtime.messages`.

Messages name slots of shared memory and never carry bulk data. Weights take no message: the learner publishes
them in a versioned buffer before it says `Trained`. A list that is marked [policy] has an entry for each
policy, in the plan's order.
"""

import functools
import operator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import msgspec

from repertory.actors.protocol import channel, link, training
from repertory.actors.protocol.crossing import Crossing
from repertory.actors.runtime.messages import Message

# Scores.


class Evaluate(Message, frozen=True):
    """The learner asks the evaluator to score the weights in the candidate buffers."""

    mixture: list[tuple[int, float]]  # slots of the pool and their shares, to be scored instead if given
    bar: float | None  # the score of `best` on the common episodes; None if that has yet to be played
    stage: int = 0  # of the curriculum, in which to play
    video: str | None = None  # the name of a video to record, in the run's `videos`


class Scored(Message, frozen=True):
    """The evaluator answers the learner's `Evaluate` with the score, and whether it makes a new `best`."""

    score: float  # by `evaluator.metric`, on fresh episodes, like `measures`
    measures: dict[str, float]
    solved: bool  # the stage's or the run's `mean_return` was reached, and again on fresh episodes
    best: bool  # it is solved, or did no worse than `best` on the common episodes
    bar: float | None  # for the next `Evaluate`, once the winner is `best`
    baselines: dict[str, float] = msgspec.field(default_factory=dict)  # their scores in the same stage
    video: str | None = None  # the name of the video, if one was recorded


class Evaluated(Message, frozen=True):
    """The learner passes a score on to the supervisor. If it is the best so far, it is saved first."""

    env_steps: int  # of the run, when the weights were offered
    score: Scored
    best: bool  # the weights have been saved as `best`
    stage: int = 0  # of the curriculum, in which they were scored


class PlayOff(Message, frozen=True):
    """The learner asks the evaluator to compare the last weights with `best` on more episodes.

    It is sent at the end of a run, if those weights lost on the common episodes.
    """

    mixture: list[tuple[int, float]]  # as in their `Evaluate`


class PlayedOff(Message, frozen=True):
    """The evaluator answers the learner's `PlayOff` with whether the last weights won."""

    won: bool


# The league.


class Rank(Message, frozen=True):
    """The learner asks the evaluator to play the snapshot in `slot` of the pool against those in `others`."""

    slot: int
    others: list[int]


class Ranked(Message, frozen=True):
    """The evaluator answers the learner's `Rank` with the snapshot's results against each of the others."""

    payoff: list[float]  # half the mean margin of return
    wins: list[float]  # the share of games won, a draw counting half


class Standings(Message, frozen=True):
    """The learner tells the supervisor who is in the league, and how they fare against each other."""

    league: dict[str, Any]  # from `League.standings`


# Checkpoints.


class SaveCheckpoint(Message, frozen=True):
    """The supervisor tells the learner to save a checkpoint now."""

    silently: bool = False  # so without `Written`, which would call back the callback that asks


class Written(Message, frozen=True):
    """The learner tells the supervisor of each checkpoint that it has written."""

    name: str  # in the run's `checkpoints`
    env_steps: int


class CheckpointSaved(Message, frozen=True):
    """The learner answers the supervisor's `SaveCheckpoint` or `LoadWeights`, once the write has ended."""

    error: str | None  # why it failed, if it did


class SaveReplay(Message, frozen=True):
    """The learner tells replay that it is saving a checkpoint, so that replay may save its tables too."""


class Rescued(Message, frozen=True):
    """The learner tells the supervisor that the final checkpoint had to be saved in a new run directory."""

    cause: str  # why the run's own would not take it
    run_dir: bytes  # the new one


# Changing a live run. Settings change through a versioned buffer, as `LiveConfig` explains.


class StageEnded(Message, frozen=True):
    """Replay tells the supervisor that the run has taken the env steps that end a stage of the curriculum."""

    stage: int


class LoadWeights(Message, frozen=True):
    """The supervisor tells the learner to take other weights, and then to save."""

    weights: dict[str, bytes]  # by policy, a safetensors file of those that are to be replaced
    silently: bool = False  # as in `SaveCheckpoint`


# Budgets, and the end of a run.


class SetBudget(Message, frozen=True):
    """The supervisor of a `repertory.Run` tells replay and the learner to go up to these counts and pause."""

    number: int  # counts the budgets, so that a late `Paused` is not taken for this one's
    env_steps: float  # for replay
    updates: float  # for the learner


class Paused(Message, frozen=True):
    """Replay or the learner tells the supervisor that it has reached the count that a `SetBudget` gave."""

    number: int  # of that budget


class BudgetReached(Message, frozen=True):
    """Replay or the learner tells the supervisor that the run's env steps or updates are used up.

    The learner also sends it when a hook asks to stop.
    """


class Conclude(Message, frozen=True):
    """The supervisor tells the learner to train no more, and to have the last weights scored."""


class Concluded(Message, frozen=True):
    """The learner answers the supervisor's `Conclude`, once nothing is left to score. The run may stop."""


# Attached hosts, on the head.


class HostReport(msgspec.Struct, frozen=True):
    """One attached host's entry in `Hosts`."""

    host: str
    collectors: int
    env_steps: int
    env_steps_per_second: float
    bytes_per_second: int  # received from it
    shard: bool  # It has a table and a learner of its own.
    lag: float  # the recent mean age of its steps, in versions of the weights
    members: list[link.ActorState]  # its actors


class Hosts(Message, frozen=True):
    """The gateway tells the supervisor, every second, which hosts are attached and how they are doing."""

    hosts: list[HostReport]


def _declared_in(*modules: ModuleType) -> tuple[type[Message], ...]:
    found = (each for module in modules for each in vars(module).values() if isinstance(each, type))
    return tuple(dict.fromkeys(each for each in found if issubclass(each, Message)))


_ELSEWHERE = _declared_in(channel, link, training)
CROSSING = tuple(kind for kind in _ELSEWHERE if issubclass(kind, Crossing) and (kind.up or kind.down))
if TYPE_CHECKING:
    _AnyCrossing = Crossing
else:
    _AnyCrossing = functools.reduce(operator.or_, CROSSING)


class Routed(Message, frozen=True):
    """A message to or from a shard, on its way between the gateway and the head's replay or learner."""

    shard: int  # Each link to a shard has a number that is never used again.
    message: _AnyCrossing


# On an attached host.


class HostState(Message, frozen=True):
    """A host's supervisor tells its relay who the host is, and how its actors are doing.

    The first one lets the relay join the run. The relay passes the `beat` of each later one to the head.
    """

    id: str  # as in `Join`, like `same_source`
    same_source: bool
    beat: link.Beat


_HERE = (kind for kind in Message.__subclasses__() if kind.__module__ == __name__)
_LOCAL = (kind for kind in _ELSEWHERE if kind is not Message and not issubclass(kind, Crossing))
MESSAGES: tuple[type[Message], ...] = (*CROSSING, *_LOCAL, *_HERE)
