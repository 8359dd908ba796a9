"""Defines the messages of a channel, by which one group of environments takes part in a run.

    replay  --Grant-->  collector  --Infer-->  inference
            <-Fragment-            <-Outputs--

A channel is some slots of shared memory, and the grants that are its credits. Its messages name a slot, and
sending one hands that slot over. Between hosts the very same messages pass, each with the contents of the
slot that it names.

A message gives its channel by a *ticket*: the channel's number, plus a multiple of the number of channels
that is new for each holder. So one that was meant for an earlier holder is known for what it is. Only
inference, which keeps nothing between requests, is given the plain number.
"""

from typing import Annotated, ClassVar

from repertory.actors.protocol.crossing import PER_POLICY, Crossing, Whole


class ChannelMessage(Crossing, frozen=True):
    """The base of the messages about one channel."""

    channel: Whole


class ChannelOpened(ChannelMessage, frozen=True):
    """A group of environments is ready for grants."""

    up: ClassVar[bool] = True
    role: ClassVar[str] = "replay"
    collector: Whole  # the number of its collector, at the sender


class ChannelClosed(ChannelMessage, frozen=True):
    """A group has gone, and will answer no more grants."""

    up: ClassVar[bool] = True
    role: ClassVar[str] = "replay"


class Grant(ChannelMessage, frozen=True):
    """Replay tells a collector to step one group `ticks` times, and to write the fragment to `slot`."""

    express: ClassVar[bool] = True
    down: ClassVar[bool] = True
    role: ClassVar[str] = "replay"
    slot: Whole
    ticks: Whole
    env_steps: Whole  # of the run so far, like `updates`
    collector: Whole  # its place among the `collectors` that are there now
    collectors: Whole
    updates: Whole


class Fragment(ChannelMessage, frozen=True):
    """A collector tells replay that `slot` holds the steps for the group's oldest grant."""

    express: ClassVar[bool] = True
    up: ClassVar[bool] = True
    slot: Whole
    sequence: Whole  # its segments continue those of the group's fragment `sequence` - 1
    rows: Annotated[list[Whole], PER_POLICY]
    env_steps: Whole  # in this fragment, like `agent_steps`
    agent_steps: Whole


class Infer(ChannelMessage, frozen=True):
    """A collector asks inference to run the networks on the observations in a channel's inference slot."""

    express: ClassVar[bool] = True
    up: ClassVar[bool] = True
    last: bool  # if so, the next batch is not to wait for this channel


class Outputs(ChannelMessage, frozen=True):
    """Inference tells a collector that the networks' outputs are in the channel's inference slot."""

    express: ClassVar[bool] = True
    down: ClassVar[bool] = True
    versions: Annotated[list[Whole], PER_POLICY]  # of the weights that gave them
