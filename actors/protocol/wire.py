"""Defines the packets that pass between the gateway on a head and the relay on an attached host.

A packet is one ZeroMQ frame: the version in two bytes, then a msgpack array of its tag and its fields.
Decoding checks every type and bound that can be known without the run's plan, and `remote.head` checks
the rest. docs/design/protocol.md describes the exchange.

A packet's tag is the name of its class, unless it gives a `tag`. Tags and the order of fields must never
change, so that hosts and heads of different releases understand each other.
"""

import functools
import operator
import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

VERSION = 1
MOST_COLLECTORS = 1024  # on one host
MOST_NOTICES = 4  # in one beat
MOST_TEXT = 10_000  # characters, in one notice or reason
HEADER_BYTES = 1 << 18  # what a frame may hold besides arrays
_PREFIX = VERSION.to_bytes(2)
_METRIC_PATTERN = r"\A(collector|user)/[^\x00-\x1f]{1,100}\Z"
_NAMED_BY_USERS = ("user/", "collector/info/")  # the prefixes of metrics whose names come from users' code
_MOST_METRICS = 256  # in one beat
_LARGEST_AMOUNT = 1e300

Whole = Annotated[int, Meta(ge=0, le=2**62)]
Amount = Annotated[float, Meta(ge=-_LARGEST_AMOUNT, le=_LARGEST_AMOUNT)]  # so neither infinite nor NaN
Name = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.-]{1,64}\Z")]
Metric = Annotated[str, Meta(pattern=_METRIC_PATTERN)]
Text = Annotated[str, Meta(max_length=MOST_TEXT)]
_WeightedMean = tuple[Amount, Annotated[float, Meta(ge=1e-9, le=1e15)]]  # a mean, and its weight
_PER_POLICY = Meta(max_length=1024)  # marks a list that has an entry for each policy, in the plan's order


class WireError(ValueError):
    """A peer sent something that the protocol does not allow."""


class VersionError(WireError):
    """A peer speaks another version of the protocol."""

    def __init__(self, version: int) -> None:
        super().__init__(f"it speaks version {version} of the protocol, and this side version {VERSION}")


class Packet(msgspec.Struct, tag=True, array_like=True, frozen=True, forbid_unknown_fields=True):
    """The base of everything that a head and a host send each other."""


class Block(msgspec.Struct, array_like=True, frozen=True):
    """The arrays in a packet: `rows` rows of some columns, which take `size` bytes."""

    rows: Whole
    size: Whole
    data: bytes  # if it is shorter than `size`, it is an LZ4 block


class CollectorState(msgspec.Struct, array_like=True, frozen=True):
    """The state of one of a host's collectors, in a `Beat`."""

    name: Name
    pid: Whole | None
    state: Literal["starting", "restarting", "running", "waiting", "stopped"]
    restarts: Whole
    busy: Annotated[float, Meta(ge=0, le=1)]  # the share of its time


# Joining.


class RequestOffer(Packet, tag="Knock", frozen=True):
    """A host asks the head what the run is."""


class Offer(Packet, frozen=True):
    """The head answers a host's `RequestOffer` with all that the host needs to make the same plan."""

    launch: Name  # new at each start of the head
    config: dict[str, Any]  # with every `auto` decided
    spaces: dict[str, list[dict[str, Any]]]  # by agent
    source: str | None  # a digest of the environment's code
    layout: str  # a digest of the shapes of everything that will travel
    stream: list[Whole]  # of seeds, which no other host gets


class Join(Packet, frozen=True):
    """A host tells the head that its collectors are ready, and asks to be admitted."""

    launch: Name  # from the `Offer`
    id: Name  # of this attach process; it replaces any earlier connection with the same
    host: Name
    collectors: Annotated[int, Meta(ge=1, le=MOST_COLLECTORS)]
    env_steps: Whole  # that its collectors have sent so far
    same_source: bool  # its environment's code has the digest that was offered


class Admit(Packet, frozen=True):
    """The head accepts a host's `Join`."""


class OpenChannel(Packet, tag="Sit", frozen=True):
    """A host tells the head that a group of environments is ready for grants."""

    ticket: Whole  # names the group in later packets, until `CloseChannel`


# Working.


class Weights(Packet, frozen=True):
    """The head sends a host one version of a versioned buffer, before the grant that needs it."""

    buffer: Whole  # its index in `collector_buffers`
    version: Whole
    data: bytes  # its `collector_parts` end to end, or all of it


class Work(Packet, frozen=True):
    """The head sends a host a `Grant` for one of its groups. The fields after `ticket` are the grant's."""

    ticket: Whole
    slot: Whole
    ticks: Whole
    env_steps: Whole
    collector: Whole
    collectors: Whole
    updates: Whole


class Steps(Packet, frozen=True):
    """A host sends the head the `Fragment` for a group's oldest grant, with its rows."""

    ticket: Whole
    sequence: Whole
    env_steps: Whole
    agent_steps: Whole
    blocks: Annotated[list[Block], _PER_POLICY]


class Ask(Packet, frozen=True):
    """A host sends the head a group's `Infer`, with its observations."""

    ticket: Whole
    blocks: Annotated[list[Block], _PER_POLICY]


class Answer(Packet, frozen=True):
    """The head answers a host's `Ask` with the networks' outputs, and the versions of their weights."""

    ticket: Whole
    versions: Annotated[list[Whole], _PER_POLICY]
    blocks: Annotated[list[Block], _PER_POLICY]


class Beat(Packet, frozen=True):
    """The head and a host tell each other, every second, that they are still there.

    A host's also says how its collectors are, and carries its notices for the user. The head's has only
    `noticed`.
    """

    members: Annotated[list[CollectorState], Meta(max_length=MOST_COLLECTORS)] = []
    metrics: Annotated[dict[Metric, _WeightedMean], Meta(max_length=_MOST_METRICS)] = {}
    notices: Annotated[list[Text], Meta(max_length=MOST_NOTICES)] = []
    noticed: Whole = 0  # how many of the host's notices came before these, or have been shown by the head


# Leaving.


class CloseChannel(Packet, tag="Stand", frozen=True):
    """A host tells the head that a group has gone, because its collector has died."""

    ticket: Whole


class Leave(Packet, frozen=True):
    """A host tells the head that it is going."""


class Dismiss(Packet, frozen=True):
    """The head tells a host that the connection is over, and what to do next.

    The host is to `rejoin` with the same collectors, to `replan` from a new `Offer`, or to stay away
    because the run has `ended` or the host is `refused`.
    """

    why: Literal["rejoin", "replan", "ended", "refused"]
    text: Text = ""  # the reason, for the user


def sendable_metrics(metrics: dict[str, tuple[float, float]]) -> dict[str, tuple[float, float]]:
    """Returns those of the weighted means that a `Beat` may carry.

    If they are too many, those that users' code has named are the first to be left out.
    """
    names = [
        name
        for name, (mean, _) in metrics.items()
        if re.match(_METRIC_PATTERN, name) and abs(mean) <= _LARGEST_AMOUNT
    ]
    names.sort(key=lambda name: name.startswith(_NAMED_BY_USERS))
    return {name: metrics[name] for name in names[:_MOST_METRICS]}


def encode(packet: Packet) -> bytes:
    """Returns the frame that carries a packet."""
    return _PREFIX + msgspec.msgpack.encode(packet)


class Decoder:
    """Decodes the frames that come from one side, and accepts only the given kinds of packet."""

    def __init__(self, *kinds: type[Packet]) -> None:
        self._decoder: Any = msgspec.msgpack.Decoder(functools.reduce(operator.or_, kinds))

    def decode(self, frame: bytes | memoryview) -> Packet:
        """Returns the packet in a frame.

        Raises:
            VersionError: The frame is of another version of the protocol.
            WireError: It is not a well-formed packet of one of this decoder's kinds.
        """
        if len(frame) >= len(_PREFIX) and frame[: len(_PREFIX)] != _PREFIX:
            raise VersionError(int.from_bytes(frame[: len(_PREFIX)]))
        try:
            packet: Packet = self._decoder.decode(memoryview(frame)[len(_PREFIX) :])
        except (msgspec.MsgspecError, ValueError, RecursionError) as error:
            raise WireError(f"a message is malformed: {error!s:.200}") from None
        return packet


FROM_HOST = Decoder(RequestOffer, Join, OpenChannel, CloseChannel, Steps, Ask, Beat, Leave)
FROM_HEAD = Decoder(Offer, Admit, Dismiss, Weights, Work, Answer, Beat)
