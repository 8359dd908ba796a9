"""Defines the messages by which a host joins a run, stays in it and leaves it."""

import re
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from repertory.actors.protocol.crossing import LARGEST_AMOUNT, Amount, Crossing, Name, Text, Whole

MOST_COLLECTORS = 1024  # on one host
MOST_NOTICES = 4  # in one beat
_MOST_MEMBERS = MOST_COLLECTORS + 65  # A shard also has its replay, and up to 64 learners.
_METRIC_PATTERN = r"\A(collector|learner|user)/[^\x00-\x1f]{1,100}\Z"
_NAMED_BY_USERS = ("user/", "collector/info/")  # the prefixes of metrics whose names come from users' code
_MOST_METRICS = 256  # in one beat

_Metric = Annotated[str, Meta(pattern=_METRIC_PATTERN)]
_WeightedMean = tuple[Amount, Annotated[float, Meta(ge=1e-9, le=1e15)]]  # a mean, and its weight


class RequestOffer(Crossing, frozen=True):
    """A host asks the head what the run is."""

    up: ClassVar[bool] = True
    shard: bool = False  # It wants to learn too.


class Offer(Crossing, frozen=True):
    """The head answers a host's `RequestOffer` with all that the host needs to make the same plan."""

    down: ClassVar[bool] = True
    launch: Name  # new at each start of the head
    config: dict[str, Any]  # with every `auto` decided
    spaces: dict[str, list[dict[str, Any]]]  # by agent
    source: str | None  # a digest of the environment's code
    layout: str  # a digest of the shapes of everything that will travel
    backends: list[str]  # [policy], what makes its updates on the head
    stream: list[Whole]  # of seeds, which no other host gets


class Join(Crossing, frozen=True):
    """A host tells the head that its actors are ready, and asks to be admitted."""

    up: ClassVar[bool] = True
    launch: Name  # from the `Offer`
    id: Name  # of this attach process; it replaces any earlier connection with the same
    host: Name
    collectors: Annotated[int, Meta(ge=1, le=MOST_COLLECTORS)]
    env_steps: Whole  # that its collectors have sent so far
    same_source: bool  # its environment's code has the digest that was offered
    shard: bool = False  # It has a table and a learner of its own.


class Admit(Crossing, frozen=True):
    """The head accepts a host's `Join`. The relay passes it on to those that wait for the link."""

    down: ClassVar[bool] = True


class Weights(Crossing, frozen=True):
    """The head sends a host a piece of one version of a versioned buffer, before the grant that needs it."""

    down: ClassVar[bool] = True
    buffer: Whole  # its index in `collector_buffers`
    version: Whole
    data: bytes  # the next of the bytes of its `collector_parts`, laid end to end
    last: bool


class ActorState(msgspec.Struct, array_like=True, frozen=True):
    """The state of one of a host's actors, in a `Beat`."""

    name: Name
    pid: Whole | None
    state: Literal["starting", "restarting", "running", "waiting", "stopped"]
    restarts: Whole
    busy: Annotated[float, Meta(ge=0, le=1)]  # the share of its time


class Beat(Crossing, frozen=True):
    """The head and a host tell each other, every second, that they are still there.

    A host's also says how its actors are, and carries its notices for the user. The head's has only
    `noticed`, for the host's supervisor.
    """

    up: ClassVar[bool] = True
    down: ClassVar[bool] = True
    members: Annotated[list[ActorState], Meta(max_length=_MOST_MEMBERS)] = msgspec.field(default_factory=list)
    metrics: Annotated[dict[_Metric, _WeightedMean], Meta(max_length=_MOST_METRICS)] = msgspec.field(
        default_factory=dict
    )
    notices: Annotated[list[Text], Meta(max_length=MOST_NOTICES)] = msgspec.field(default_factory=list)
    noticed: Whole = 0  # how many of the host's notices came before these, or have been shown by the head


class Leave(Crossing, frozen=True):
    """A host tells the head that it is going. The gateway says so of any shard that has gone."""

    up: ClassVar[bool] = True


class Dismiss(Crossing, frozen=True):
    """The head tells a host, or its relay tells its supervisor, that the link is over and what to do next.

    The host is to `rejoin` with the same collectors, to `replan` from a new `Offer`, or to stay away
    because the run has `ended` or the host is `refused`.
    """

    down: ClassVar[bool] = True
    why: Literal["rejoin", "replan", "ended", "refused"]
    text: Text = ""  # the reason, for the user


def sendable_metrics(metrics: dict[str, tuple[float, float]]) -> dict[str, tuple[float, float]]:
    """Returns those of the weighted means that a `Beat` may carry.

    If they are too many, those that users' code has named are the first to be left out.
    """
    names = [
        name
        for name, (mean, _) in metrics.items()
        if re.match(_METRIC_PATTERN, name) and abs(mean) <= LARGEST_AMOUNT
    ]
    names.sort(key=lambda name: name.startswith(_NAMED_BY_USERS))
    return {name: metrics[name] for name in names[:_MOST_METRICS]}
