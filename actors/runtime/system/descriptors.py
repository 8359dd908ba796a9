"""Room for a run's file descriptors, in a process that may be the caller's and is left as it was found."""

import contextlib
import errno
import os
import resource
import sys
import threading
from collections.abc import Iterator

_lock = threading.Lock()
_wishes: list[int] = []  # of the runs that are going on in this process
_undo = contextlib.ExitStack()  # when the last of them ends


def limits() -> tuple[int, int]:
    """Soft and hard."""
    soft, hard = (sys.maxsize if n < 0 else n for n in resource.getrlimit(resource.RLIMIT_NOFILE))
    return soft, hard


def set_soft_limit(count: int) -> None:
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (count, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


def held() -> int:
    try:
        return len(os.listdir("/dev/fd")) - 1  # noqa: PTH208
    except OSError as error:
        return limits()[0] if error.errno == errno.EMFILE else 0


def _plug_standard_streams() -> None:
    """Or a socket would take the number of a closed one, and be printed to."""
    for number in range(3):
        try:
            os.fstat(number)
        except OSError:
            plug = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(plug, True)
            _undo.callback(os.close, plug)


@contextlib.contextmanager
def room(count: int) -> Iterator[None]:
    """Raises the soft limit, as far as the hard one allows, so that `count` more can be opened."""
    with _lock:
        _wishes.append(count)
        soft, hard = limits()
        if (wanted := min(held() + sum(_wishes), hard)) > soft:
            set_soft_limit(wanted)
            _undo.callback(set_soft_limit, soft)
        _plug_standard_streams()
    try:
        yield
    finally:
        with _lock:
            _wishes.remove(count)
            if not _wishes:
                _undo.close()
