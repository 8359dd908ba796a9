"""Every message of a run. The handshake and reports that all actors share are in `runtime.messages`.

    replay  --Grant-->  collector  --Infer-->  inference
            <-Fragment-            <-Outputs--
    replay  <--Ready--  learner  --Evaluate-->  evaluator
            ---Batch->           <--Scored----
            <-Trained-

Messages name slots of shared memory and never carry bulk data. Sending a slot's number hands the
slot over. Weights take no message: the learner publishes them on a board before it says `Trained`.
Lists have an entry for each policy, in the plan's order.
"""

from typing import ClassVar

from actors.runtime.messages import Message


class Grant(Message, frozen=True):
    """Step one group of environments `ticks` times, and write the fragment to `slot`."""

    group: int
    slot: int
    ticks: int
    env_steps: int  # of the run so far


class Fragment(Message, frozen=True):
    """Answers the group's oldest grant. Its segments continue those of `sequence` - 1."""

    group: int
    slot: int
    sequence: int
    rows: list[int]
    env_steps: int


class Infer(Message, frozen=True):
    """The observations of `seat` are in shared memory. If `last`, do not wait for more from it."""

    express: ClassVar[bool] = True
    seat: int
    last: bool


class Outputs(Message, frozen=True):
    express: ClassVar[bool] = True
    seat: int
    versions: list[int]


class Ready(Message, frozen=True):
    """These weights are published, and every batch slot is free."""

    versions: list[int]


class Batch(Message, frozen=True):
    policy: int
    slot: int
    rows: int
    batches: int
    env_steps: int


class Trained(Message, frozen=True):
    """The slot is free again, and holds the new priorities if the algorithm has any."""

    policy: int
    slot: int


class Snapshot(Message, frozen=True):
    """Learner to replay: I have saved a checkpoint; save yours."""


class Evaluate(Message, frozen=True):
    """Score the weights on the candidate boards."""


class Scored(Message, frozen=True):
    mean_return: float
    mean_length: float
    solved: bool  # `stop.mean_return` was reached, and again on fresh episodes


class Evaluated(Message, frozen=True):
    """Learner to commander, once a score that is the best so far has been saved."""

    env_steps: int
    score: Scored
    best: bool


class Spent(Message, frozen=True):
    """To the commander: the budget of env steps or updates is used up."""


class Conclude(Message, frozen=True):
    """Commander to learner: train no more, and have the last weights scored."""


class Concluded(Message, frozen=True):
    pass


MESSAGES = (
    Grant, Fragment, Infer, Outputs, Ready, Batch, Trained, Snapshot,
    Evaluate, Scored, Evaluated, Spent, Conclude, Concluded,
)  # fmt: skip
