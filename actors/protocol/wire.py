"""Frames the messages that pass between the gateway on a head and the relay on an attached host.

A frame is the version in two bytes, and then a msgpack array of a message and the blocks of the slot that it
names. Decoding checks every type and bound that can be known without the run's plan, and `remote.head`
checks the rest. docs/design/protocol.md describes the exchange.

Any change to a message that crosses needs a new `VERSION`, so that a head and a host that differ say so.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import msgspec

from repertory.actors.protocol.crossing import PER_POLICY, Crossing, Whole
from repertory.actors.protocol.messages import CROSSING

VERSION = 2
HEADER_BYTES = 1 << 18  # what a frame may hold besides arrays
_PREFIX = VERSION.to_bytes(2)


class WireError(ValueError):
    """A peer sent something that the protocol does not allow."""


class VersionError(WireError):
    """A peer speaks another version of the protocol."""

    def __init__(self, version: int) -> None:
        super().__init__(f"it speaks version {version} of the protocol, and this side version {VERSION}")


class Block(msgspec.Struct, array_like=True, frozen=True):
    """One policy's arrays in a frame: `rows` rows of some columns, which take `size` bytes."""

    rows: Whole
    size: Whole
    data: bytes  # if it is shorter than `size`, it is an LZ4 block


def encode(message: Crossing, blocks: Sequence[Block] = ()) -> bytes:
    """Returns the frame that carries a message."""
    return _PREFIX + msgspec.msgpack.encode((message, blocks))


class Decoder:
    """Decodes the frames that come from one side, and accepts only the given kinds of message."""

    def __init__(self, kinds: Iterable[type[Crossing]]) -> None:
        message: Any = functools.reduce(operator.or_, kinds)
        self._decoder = msgspec.msgpack.Decoder(tuple[message, Annotated[list[Block], PER_POLICY]])

    def decode(self, frame: bytes | memoryview) -> tuple[Crossing, list[Block]]:
        """Returns the message and the blocks in a frame.

        Raises:
            VersionError: The frame is of another version of the protocol.
            WireError: It is not a well-formed message of one of this decoder's kinds.
        """
        if len(frame) >= len(_PREFIX) and frame[: len(_PREFIX)] != _PREFIX:
            raise VersionError(int.from_bytes(frame[: len(_PREFIX)]))
        try:
            return self._decoder.decode(memoryview(frame)[len(_PREFIX) :])
        except (msgspec.MsgspecError, ValueError, RecursionError) as error:
            raise WireError(f"a message is malformed: {error!s:.200}") from None


FROM_HOST = Decoder(kind for kind in CROSSING if kind.up)
FROM_HEAD = Decoder(kind for kind in CROSSING if kind.down)
