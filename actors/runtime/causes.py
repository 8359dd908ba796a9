"""What a user is shown of a failure. The actor's log has the whole traceback."""

import re
import sysconfig
import traceback
from pathlib import Path

from actors.runtime.text import clipped

_PACKAGES = ("actors", "core", "native")
_ROOT = Path(__file__).parents[2]
# A kernel's frame has the path that it was compiled at.
_OURS = (*(f"{_ROOT / package}/" for package in _PACKAGES), "native/", "<stringsource>", "View.MemoryView")
_PYTHONS = (f"{sysconfig.get_path('stdlib')}/", "<frozen ")
# As a traceback and faulthandler both write it, with any lines of source.
_FRAME = re.compile(r'(?m)^  File "(.*)", line .*\n?((?:    .*\n)*)')
_NO_FRAMES = re.compile(r"(?m)^Traceback \(most recent call last\):\n(?!  )")


def cause_of(error: BaseException) -> str:
    """An error of one of our own classes speaks for itself, besides the user's error that it may wrap."""
    if not _is_ours(error):
        return clipped(users_part(_traceback(error)))
    wrapped = "" if error.__cause__ is None or _is_ours(error.__cause__) else _traceback(error.__cause__)
    return clipped(f"{error}\n{without_our_frames(wrapped)}" if _names_users_code(wrapped) else str(error))


def users_part(stacks: str) -> str:
    """Our frames stay only where they are all that there is to explain a failure that nobody foresaw."""
    frames = _FRAME.findall(stacks)
    foreseen = bool(frames) and frames[-1][0].startswith(_OURS) and frames[-1][1].split()[:1] == ["raise"]
    return without_our_frames(stacks) if foreseen or _names_users_code(stacks) else stacks


def without_our_frames(stacks: str) -> str:
    return _NO_FRAMES.sub("", _FRAME.sub(lambda frame: "" if frame[1].startswith(_OURS) else frame[0], stacks))


def _traceback(error: BaseException) -> str:
    return "".join(traceback.format_exception(error)).rstrip()


def _is_ours(error: BaseException) -> bool:
    return any(kind.__module__.partition(".")[0] in _PACKAGES for kind in type(error).__mro__)


def _names_users_code(stacks: str) -> bool:
    """A package that is not Python's own may well be the user's environment."""
    files = (file for file, _ in _FRAME.findall(stacks) if not file.startswith(_OURS))
    return any("-packages/" in file or not file.startswith(_PYTHONS) for file in files)
