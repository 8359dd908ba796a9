"""Tells the user of hosts that come and go, without drowning all else when there are hundreds."""

import collections
import logging
from collections.abc import Callable

log = logging.getLogger(__name__)

_MOST_AT_ONCE = 32  # items that are told one by one; after that, one more is earned at each beat


class HostNews:
    """Passes on news of hosts as far as it is few enough to read, and otherwise counts it by its kind."""

    def __init__(self, notify: Callable[[str], None]) -> None:
        self._notify = notify
        self._allowed = _MOST_AT_ONCE
        self._untold: collections.Counter[str] = collections.Counter()

    def tell(self, text: str, kind: str) -> None:
        """Tells one item. `kind` says what happened in words that can follow "5 more host(s)"."""
        if self._allowed:
            self._allowed -= 1
            self._notify(text)
        else:
            log.warning("%s", text)
            self._untold[kind] += 1

    def beat(self) -> None:
        """Sums up what has not been told. Call it every second."""
        self._allowed = min(self._allowed + 1, _MOST_AT_ONCE)
        if self._untold:
            counts = ", ".join(f"{count:,} more host(s) {kind}" for kind, count in self._untold.items())
            self._notify(f"{counts}; logs/gateway.log has each")
            self._untold.clear()
