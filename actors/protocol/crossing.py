"""Defines the base of the messages that may pass between hosts, and the bounds on their fields.

Such a message is declared once. Between the actors of one host it travels like any other, and between hosts
it is framed by `wire`, whose decoder checks each of these bounds.
"""

from typing import Annotated, ClassVar

from msgspec import Meta

from repertory.actors.runtime.messages import Message

MOST_TEXT = 10_000  # characters, in one notice or reason
LARGEST_AMOUNT = 1e300

Whole = Annotated[int, Meta(ge=0, le=2**62)]
Amount = Annotated[float, Meta(ge=-LARGEST_AMOUNT, le=LARGEST_AMOUNT)]  # so neither infinite nor NaN
Name = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.-]{1,64}\Z")]
Text = Annotated[str, Meta(max_length=MOST_TEXT)]
PER_POLICY = Meta(max_length=1024)  # marks a list that has an entry for each policy, in the plan's order


class Crossing(Message, frozen=True):
    """A message that may pass between a head and an attached host.

    Attributes:
        up: Whether a host may send it to the head.
        down: Whether the head may send it to a host.
        role: Between the head and a shard, the role of the actor that gets it at the other end.
    """

    up: ClassVar[bool] = False
    down: ClassVar[bool] = False
    role: ClassVar[str | None] = None
