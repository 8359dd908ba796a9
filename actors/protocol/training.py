"""Defines the messages by which tables and learners train, on one host or as shards on several.

    pacer  ---Grant---->  table  ---Batch-->  learner  <--RollCall, Form, Advance--  first learner
           --DrawBatch->         <--Ready---           ----------Present--------->
           <--Holding---         <-Trained--           <---------Entries--------->

The pacer and the first learner are on the head. A *generation* numbers each group of learners that is
formed, and whatever belongs to an earlier one is ignored.
"""

from typing import Annotated, Any, ClassVar

import msgspec

from repertory.actors.protocol.crossing import PER_POLICY, Amount, Crossing, Name, Text, Whole
from repertory.actors.runtime.messages import Message

# Between a table and the learner of its own host.


class Ready(Message, frozen=True):
    """The learner tells replay that its weights are published, and that every batch slot is free."""

    versions: list[int]  # [policy], of those weights
    generation: int
    shards: list[int]  # on the head, the numbers of those that train together, starting with its own 0


class Batch(Message, frozen=True):
    """Replay tells the learner to train a policy on the first `rows` rows of one of its batch slots."""

    express: ClassVar[bool] = True
    generation: int
    policy: int  # its index in the plan
    slot: int
    rows: int
    batches: int  # that those rows make up, since one message may carry several
    env_steps: int  # of the run so far
    parts: list[int] = msgspec.field(
        default_factory=list
    )  # as in `DrawBatch`, if those rows are only this shard's part
    scales: list[float] = msgspec.field(
        default_factory=list
    )  # [batch], by which that part's importance weights were divided


class Trained(Message, frozen=True):
    """The learner tells replay that a slot is free again, and holds any new priorities of its batch."""

    express: ClassVar[bool] = True
    policy: int
    slot: int
    skipped: bool = False  # It was not trained on after all, and so has none.


class Reloaded(Message, frozen=True):
    """The learner tells replay that it has published weights which it loaded, as one more version."""

    policy: int


# Between the pacer and the tables. They also pass `ChannelOpened`, `ChannelClosed` and `Grant`.


class DrawBatch(Crossing, frozen=True):
    """The pacer tells a table to fill a batch slot, as soon as that is free, and hand it to its learner."""

    down: ClassVar[bool] = True
    role: ClassVar[str] = "replay"
    generation: Whole
    policy: Whole
    slot: Whole
    batches: Whole
    env_steps: Whole
    parts: list[Whole] = msgspec.field(
        default_factory=list
    )  # with several shards, the steps that each one draws for each batch
    place: Whole = 0  # of this shard among them
    peak: Amount = 0  # the highest priority in the others' tables


class CatchUp(Crossing, frozen=True):
    """The pacer tells a table that the head has trained on a slot, so later grants need the new weights."""

    down: ClassVar[bool] = True
    role: ClassVar[str] = "replay"
    generation: Whole
    policy: Whole
    slot: Whole


class Stored(msgspec.Struct, array_like=True, frozen=True):
    """The counts of one fragment that a shard's tables have taken."""

    channel: Whole
    slot: Whole
    env_steps: Whole
    agent_steps: Whole
    inserted: Annotated[list[tuple[Whole, Whole]], PER_POLICY]  # as `BaseTable.insert` returns them


class Holding(Crossing, frozen=True):
    """A shard's replay tells the pacer what it has stored since it last did, and what its tables hold."""

    up: ClassVar[bool] = True
    role: ClassVar[str] = "replay"
    generation: Whole
    stored: list[Stored]
    stocks: Annotated[list[tuple[Whole, Amount, Amount]], PER_POLICY]  # each a `Stock`
    draws: Annotated[list[Whole], PER_POLICY]  # how many it has obeyed in this generation
    lag: Amount  # of the steps in its last fragment


# Between the learners. A shard's first learner passes these on to the other learners of its host.


class RollCall(Crossing, frozen=True):
    """The first learner tells the others that their group is over, and asks who is there for the next."""

    down: ClassVar[bool] = True
    role: ClassVar[str] = "learner"
    generation: Whole


class Present(Crossing, frozen=True):
    """A shard's learner says that it is in no group: it is new, has been called, or has lost its group."""

    up: ClassVar[bool] = True
    role: ClassVar[str] = "learner"
    generation: Whole  # of the last call that it heard, or else 0
    host: Name
    address: Text  # the IP address at which it would listen for other learners


class Form(Crossing, frozen=True):
    """The first learner tells a shard's to connect to all the others, and then to take over its state."""

    down: ClassVar[bool] = True
    role: ClassVar[str] = "learner"
    generation: Whole
    place: Whole  # of this shard, among all the `shards`
    shards: Whole
    address: Text  # at which to listen


class Entries(Crossing, frozen=True):
    """A learner's entries in the `Rendezvous` of a group that is forming, which are passed to all others."""

    up: ClassVar[bool] = True
    down: ClassVar[bool] = True
    role: ClassVar[str] = "learner"
    generation: Whole
    entries: dict[str, bytes]


class Advance(Crossing, frozen=True):
    """The first learner tells the others that it is taking up to so many further steps on a batch."""

    down: ClassVar[bool] = True
    role: ClassVar[str] = "learner"
    batch: Batch
    steps: Whole


class Changed(Crossing, frozen=True):
    """The first learner tells the others how the config has changed, so that all change at one update."""

    down: ClassVar[bool] = True
    role: ClassVar[str] = "learner"
    changes: dict[str, Any]
