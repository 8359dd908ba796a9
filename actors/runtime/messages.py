"""Defines addresses, typed messages and their encoding, and the messages that supervision itself needs."""

import functools
import operator
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import msgspec

from repertory.actors.runtime.output.text import encodable


class Address(NamedTuple):
    """An address names one incarnation of one actor.

    A restart gives the actor a new address, so nothing that was meant for its predecessor reaches it.

    Attributes:
        name: The actor's role, with a number if there are several: `learner`, `collector-3`.
        incarnation: How many times the actor has been started before.
    """

    name: str
    incarnation: int

    @property
    def role(self) -> str:
        """The name without its number: `collector` for `collector-3`."""
        return self.name.partition("-")[0]

    @property
    def number(self) -> int:
        """The number in the name, or 0 if it has none."""
        return int(self.name.partition("-")[2] or 0)


SUPERVISOR = Address("supervisor", 0)


class Message(msgspec.Struct, tag=True, array_like=True, frozen=True):
    """This is the base of everything that one actor sends to another.

    Attributes:
        express: Whether this type is on the way from one step to the next, and so is worth a faster path.
    """

    express: ClassVar[bool] = False


class Hello(Message, frozen=True):
    """A worker tells the supervisor that it is ready, and the roles of the actors that it must hear of."""

    watches: tuple[str, ...]


class Joined(Message, frozen=True):
    """The supervisor tells a worker that an actor with a role that it watches is ready."""

    peer: Address


class Left(Message, frozen=True):
    """The supervisor tells a worker that a peer has gone.

    The peer has been killed and reaped, so the memory that it shared may be reused.
    """

    peer: Address


class Report(Message, frozen=True):
    """A worker tells the supervisor what it has done since its last report.

    Attributes:
        seconds: The time since the last report.
        cpu: The processor seconds that the worker's whole process used in that time.
        spent: The seconds for which the worker was busy, by activity.
        waiting_on: The worker's `Actor.waiting_on`.
        metrics: For each name, a mean and its weight.
    """

    seconds: float
    cpu: float
    spent: dict[str, float]
    waiting_on: str | None
    metrics: dict[str, tuple[float, float]]


class Means:
    """Accumulates weighted means by name, in the form that a `Report` carries."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[float, float]] = {}

    def add(self, name: str, value: float, weight: float = 1) -> None:
        """Adds one value to the mean of that name."""
        total, weights = self._sums.get(name, (0, 0))
        self._sums[name] = total + value * weight, weights + weight

    def update(self, metrics: Mapping[str, tuple[float, float]]) -> None:
        """Merges in what another `Means` has given from `take`."""
        for name, (mean, weight) in metrics.items():
            self.add(name, mean, weight)

    def take(self) -> dict[str, tuple[float, float]]:
        """Returns each name's mean and weight since the last call, and starts afresh."""
        sums, self._sums = self._sums, {}
        items = list(sums.items())  # A copy, since another thread may be in the middle of `add`.
        return {name: (float(total / weights), float(weights)) for name, (total, weights) in items}


class Fault(Message, frozen=True):
    """A worker tells the supervisor that one of its parts, such as an environment, failed and is rebuilt.

    This counts against the worker's restart budget.

    Attributes:
        cause: What went wrong, for the user.
        processes: How many of the processes that the worker's parts had started were there at the failure.
    """

    cause: str
    processes: int = 0


class Notice(Message, frozen=True):
    """A worker tells the supervisor something that the user should know."""

    text: str


class Poll(Message, frozen=True):
    """The supervisor tells a worker to report at once, and then to send this message back."""


class Stop(Message, frozen=True):
    """The supervisor tells a worker to finish, report for the last time, and stop."""


_SUPERVISION_MESSAGES = (Hello, Joined, Left, Report, Fault, Notice, Poll, Stop)


def _with_encodable_text(value: Any) -> Any:
    """Returns a copy of a message, or of a part of one, in which every string is valid Unicode."""
    if isinstance(value, msgspec.Struct):
        fields = _with_encodable_text(msgspec.structs.astuple(value))
        return type(value)(*fields)
    if isinstance(value, dict):
        return dict(_with_encodable_text(list(value.items())))
    if isinstance(value, list | tuple):
        return [_with_encodable_text(item) for item in value]
    if isinstance(value, str):
        return encodable(value)
    return value


class Codec:
    """Turns a message and its sender into one msgpack frame, and back.

    A frame is `[sender, [type name, fields...]]`. It decodes only if it holds one of the given `types` or
    one of this module's messages, with fields of the right types.
    """

    def __init__(self, types: Iterable[type[Message]]) -> None:
        any_message = functools.reduce(operator.or_, (*types, *_SUPERVISION_MESSAGES))
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder = msgspec.msgpack.Decoder(tuple[Address, any_message])  # type: ignore[valid-type]

    def encode(self, sender: Address, message: Message) -> bytes:
        """Returns the frame for a message. Text that is not valid Unicode is escaped."""
        try:
            return self._encoder.encode((sender, message))
        except UnicodeEncodeError:
            return self._encoder.encode((sender, _with_encodable_text(message)))

    def decode(self, frame: bytes) -> tuple[Address, Message]:
        """Returns the sender and the message in a frame."""
        return self._decoder.decode(frame)
