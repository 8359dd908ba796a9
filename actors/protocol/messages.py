"""Defines the messages that the actors of one host send each other.

    replay  --Grant-->  collector  --Infer-->  inference
            <-Fragment-            <-Outputs--
    replay  <--Ready--  learner  --Evaluate-->  evaluator
            ---Batch->           <--Scored----
            <-Trained-

Messages name slots of shared memory and never carry bulk data. Sending a slot's number hands the slot
over. Weights take no message: the learner publishes them in a versioned buffer before it says `Trained`.
A list that is marked [policy] has an entry for each policy, in the plan's order.

On the head, the gateway takes a collector's part. On an attached host, the relay takes the parts of
replay and inference. What passes between those two is in `wire`. The handshake and the reports that all
actors share are in `runtime.messages`.
"""

from typing import Any, ClassVar

import msgspec

from repertory.actors.protocol.wire import Beat, CollectorState
from repertory.actors.runtime.messages import Message

# Collecting.


class Grant(Message, frozen=True):
    """Replay tells a collector to step one group `ticks` times, and to write the fragment to `slot`."""

    express: ClassVar[bool] = True
    group: int
    slot: int
    ticks: int
    env_steps: int  # of the run so far, like `updates`
    collector: int  # its place among the `collectors` that are there now
    collectors: int
    updates: int


class Fragment(Message, frozen=True):
    """A collector tells replay that `slot` holds the steps for the group's oldest grant."""

    express: ClassVar[bool] = True
    group: int
    slot: int
    sequence: int  # its segments continue those of the group's fragment `sequence` - 1
    rows: list[int]  # [policy]
    env_steps: int  # in this fragment, like `agent_steps`
    agent_steps: int


class ChannelOpened(Message, frozen=True):
    """The gateway tells replay that it has one more group, whose fragments will come through `channel`."""

    group: int
    channel: int


class ChannelClosed(Message, frozen=True):
    """The gateway tells replay that one of its groups has gone, and will answer no more grants."""

    group: int


class Infer(Message, frozen=True):
    """A collector asks inference to run the networks on the observations in a channel's inference slot."""

    express: ClassVar[bool] = True
    channel: int
    last: bool  # if so, the next batch is not to wait for this channel


class Outputs(Message, frozen=True):
    """Inference tells a collector that the networks' outputs are in the channel's inference slot."""

    express: ClassVar[bool] = True
    channel: int
    versions: list[int]  # [policy], of the weights that gave them


# Training.


class Ready(Message, frozen=True):
    """The learner tells replay that its weights are published, and that every batch slot is free."""

    versions: list[int]  # [policy], of those weights


class Batch(Message, frozen=True):
    """Replay tells the learner to train a policy on the first `rows` rows of one of its batch slots."""

    express: ClassVar[bool] = True
    policy: int  # its index in the plan
    slot: int
    rows: int
    batches: int  # that those rows make up, since one message may carry several
    env_steps: int  # of the run so far


class Advance(Message, frozen=True):
    """The first learner tells each replica that it is taking the next step on this batch."""

    batch: Batch


class Trained(Message, frozen=True):
    """The learner tells replay that a slot is free again, and holds any new priorities of its batch."""

    express: ClassVar[bool] = True
    policy: int
    slot: int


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


class Changed(Message, frozen=True):
    """The first learner tells each replica how the config has changed, so that all change at one update."""

    changes: dict[str, Any]


class LoadWeights(Message, frozen=True):
    """The supervisor tells the learner to take other weights and then save. It tells its replicas too."""

    weights: dict[str, bytes]  # by policy, a safetensors file of those that are to be replaced
    silently: bool = False  # as in `SaveCheckpoint`


class Reloaded(Message, frozen=True):
    """The learner tells replay that it has published weights which it loaded, as one more version."""

    policy: int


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
    lag: float  # the recent mean age of its steps, in versions of the weights
    members: list[CollectorState]  # its collectors


class Hosts(Message, frozen=True):
    """The gateway tells the supervisor, every second, which hosts are attached and how they are doing."""

    hosts: list[HostReport]


# On an attached host, between its own supervisor and its relay.


class HostState(Message, frozen=True):
    """A host's supervisor tells its relay who the host is, and how its collectors are doing.

    The first one lets the relay join the run. The relay passes the `beat` of each later one to the head.
    """

    id: str  # as in `wire.Join`, like `same_source`
    same_source: bool
    beat: Beat


class Linked(Message, frozen=True):
    """A relay tells its supervisor that the head has admitted the host."""


class NoticesShown(Message, frozen=True):
    """A relay tells its supervisor how many of the host's notices the head has shown."""

    count: int


class Unlinked(Message, frozen=True):
    """A relay tells its supervisor that its connection to the head is over."""

    why: str  # as in `wire.Dismiss`, like `text`
    text: str


MESSAGES = tuple(kind for kind in Message.__subclasses__() if kind.__module__ == __name__)
