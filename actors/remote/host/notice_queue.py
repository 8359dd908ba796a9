"""Keeps a host's notices until they have reached the head, whichever process between the two dies."""

import collections
import itertools

from repertory.actors.protocol.crossing import MOST_TEXT
from repertory.actors.protocol.link import MOST_NOTICES, Beat

_MOST_KEPT = 256  # If more gather while the head is away, the oldest are dropped.


class NoticeQueue:
    """The notices that the head has yet to show to the user.

    Notices are numbered from 0. The oldest go with every beat, until the head says that it has shown them.
    """

    def __init__(self) -> None:
        self._texts: collections.deque[str] = collections.deque(maxlen=_MOST_KEPT)
        self._added = 0

    @property
    def first(self) -> int:
        """The number of the oldest notice in the queue."""
        return self._added - len(self._texts)

    def add(self, text: str) -> None:
        """Adds a notice, or its end if it is too long for the protocol."""
        self._texts.append(text[-MOST_TEXT:])
        self._added += 1

    def oldest(self, skipping: int = 0) -> list[str]:
        """Returns as many of the oldest notices as one beat can carry, after `skipping` some."""
        return list(itertools.islice(self._texts, skipping, skipping + MOST_NOTICES))

    def beats(self) -> list[Beat]:
        """Returns beats that carry the whole queue, for a host that is about to stop."""
        starts = range(0, len(self._texts), MOST_NOTICES)
        return [Beat(notices=self.oldest(start), noticed=self.first + start) for start in starts]

    def acknowledge(self, count: int) -> None:
        """Drops the notices that the head has shown, which are those numbered below `count`."""
        while self._texts and self.first < count:
            self._texts.popleft()
