"""Passes immutable versions of some bytes from one writer to any number of readers, without a lock."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from repertory.native.steps.rows import fence

WHOLE = (slice(None),)  # the parts of a version that are all of it
_SLOTS = 3
_HEADER_BYTES = 64
_NO_VERSION = -1


class VersionedBuffer:
    """A versioned buffer holds the newest version of some bytes, such as weights, in shared memory.

    The writer fills slots in rotation, and stamps each one once it is whole. A reader copies the newest
    slot, and keeps the copy only if the stamp has not changed meanwhile. So neither side waits, and either
    may be killed at any point.
    """

    def __init__(self, memory: NDArray[np.uint8]) -> None:
        # The header holds the index of the newest slot, and then each slot's stamp. A stamp is the version
        # plus 1, or 0 for a slot without a whole version, so zeroed memory is an empty buffer.
        self._header = memory[:_HEADER_BYTES].view(np.int64).data
        self._slots = memory[_HEADER_BYTES:].reshape(_SLOTS, -1)

    @staticmethod
    def nbytes(size: int) -> int:
        """Returns how much memory a buffer needs for versions of `size` bytes."""
        return _HEADER_BYTES + _SLOTS * size

    @property
    def version(self) -> int:
        """The highest version in the buffer, or -1 if nothing has been published."""
        return max(self._header[1 : 1 + _SLOTS]) - 1

    def publish(self, version: int, data: NDArray[np.uint8]) -> None:
        """Makes `data` the newest version. A version number must never be used for two different contents."""
        slot = (self._header[0] + 1) % _SLOTS
        # The fences make other cores see these four writes in this order.
        self._header[1 + slot] = 0
        fence()
        self._slots[slot] = data
        fence()
        self._header[1 + slot] = version + 1
        fence()
        self._header[0] = slot

    def read(self, into: NDArray[np.uint8], held: int = _NO_VERSION, parts: Sequence[slice] = WHOLE) -> int:
        """Copies the newest version, and returns its number.

        Args:
            into: Where to copy it.
            held: The version that `into` already holds. If that is the newest, nothing is copied.
            parts: The bytes to copy. The rest of `into` is left as it is.

        Raises:
            LookupError: Nothing has been published.
        """
        while True:
            slot = self._header[0]
            if self._header[1 + slot] - 1 == held and held != _NO_VERSION:
                return held
            fence()
            version: int = self._header[1 + slot] - 1
            if version == _NO_VERSION:
                if slot == self._header[0] and not any(self._header[1:]):
                    raise LookupError("nothing has been published")
                continue  # The writer has come round to this slot again.
            fence()
            for part in parts:
                into[part] = self._slots[slot, part]
            fence()
            if self._header[1 + slot] - 1 == version:
                return version
            held = _NO_VERSION  # `into` now holds a torn copy.
