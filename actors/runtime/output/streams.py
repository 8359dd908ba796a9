"""Printing that cannot fail, and that holds up no run when nobody reads it."""

import collections
import contextlib
import os
import re
import select
import sys
import threading
import time
from typing import TextIO

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_MOMENT_SECONDS = 0.1  # that a run waits for a stream, before it goes on and lets the text follow
_PARTING_SECONDS = 5  # that a run which has ended waits for a reader to take anything more
_BACKLOG = 256  # texts; then the oldest go

_changed = threading.Condition()
_outlets: dict[tuple[int, int], "_Outlet"] = {}  # by file, which both streams may share; while it has text


def printable(text: str) -> str:
    """Control characters are shown, so that they cannot steer the terminal."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def say(text: str, file: TextIO | None = None) -> None:
    """Prints a command's answer, however long its reader takes. The text may be from users' files."""
    write(f"{printable(text)}\n", file or sys.stdout, None)


def tell(text: str, file: TextIO | None = None) -> None:
    """As `say`, for a run's news. Call `drain` at the end."""
    write(f"{printable(text)}\n", file or sys.stdout)


def write(text: str, file: TextIO | None, patience: float | None = _MOMENT_SECONDS) -> None:
    if file is None:
        return
    with contextlib.suppress(OSError, ValueError, RuntimeError):  # it is closed, or no thread can be had
        encoding = getattr(file, "encoding", None) or "utf-8"
        data = text.encode(encoding, "replace")
        standard = file in (sys.__stdout__, sys.__stderr__)
        if not standard:  # the caller's own, as in a notebook
            file.write(data.decode(encoding))
            file.flush()
            return
        if patience is None or _has_room(file.fileno(), 0):
            file.flush()  # what the caller has printed comes first
        _send(data, file.fileno(), patience)


def stalled() -> bool:
    """Whether some text is waiting for its reader."""
    return bool(_outlets)


def drain() -> None:
    """Waits for as long as readers are taking what is left."""
    with _changed:
        while _outlets:
            left = max(outlet.heard for outlet in _outlets.values()) + _PARTING_SECONDS - time.monotonic()
            if left <= 0:
                return
            _changed.wait(left)


def _has_room(descriptor: int, milliseconds: int | None) -> bool:
    poller = select.poll()
    poller.register(descriptor, select.POLLOUT)
    return bool(poller.poll(milliseconds))


def _send(data: bytes, descriptor: int, patience: float | None) -> None:
    found = os.fstat(descriptor)
    key = found.st_dev, found.st_ino
    with _changed:
        behind = key in _outlets
        if not behind:
            _outlets[key] = _Outlet(key, descriptor)
        _outlets[key].backlog.append(data)
        if patience is None or not behind:
            _changed.wait_for(lambda: key not in _outlets, patience)


class _Outlet:
    """A thread that writes a backlog, past Python's buffer, whose lock it would otherwise hold at exit."""

    def __init__(self, key: tuple[int, int], descriptor: int) -> None:
        self.backlog: collections.deque[bytes] = collections.deque(maxlen=_BACKLOG)
        self.heard = time.monotonic()  # when its reader last took something
        self._key, self._descriptor = key, descriptor
        threading.Thread(target=self._pour, name="repertory-output", daemon=True).start()

    def _pour(self) -> None:
        while True:
            with _changed:
                if not self.backlog:
                    del _outlets[self._key]
                    _changed.notify_all()
                    return
                data = self.backlog.popleft()
            with contextlib.suppress(OSError):
                while data:
                    with contextlib.suppress(BlockingIOError):
                        _has_room(self._descriptor, None)
                        data = data[os.write(self._descriptor, data[: select.PIPE_BUF]) :]
                        self.heard = time.monotonic()
