"""Keeps the programs of built-in code on disk, so that a run of the default MLP need not import PyTorch.

A user's code is never cached, since nothing cheap can tell whether it still does the same.
"""

import contextlib
import functools
import hashlib
import json
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

from repertory import core
from repertory.core import files
from repertory.core.algorithms.base import Algorithm
from repertory.core.backends.interface import Programs
from repertory.native.machine.runner import vector_width

_MOST_FILES = 2000
_UNTRACED = ("algorithm", "on_episode", "explore", "gamma", "rollout_steps", "target_every", "tau")
_SOURCES = ("algorithms", "backends", "data", "models", "preparing", "programs", "replay", "tracing")


def folder() -> Path:
    """Returns the cache's folder, which can be deleted at any time."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "repertory", "programs")  # noqa: PTH111 (unlike Path's, it never raises)


def cached(algorithm: Algorithm, details: Any, make: Callable[[], Programs]) -> Programs:
    """Returns what `make` does, which may depend only on a built-in class, its spaces and `details`."""
    path = folder() / f"{_key(algorithm, details)}.pickle"
    with contextlib.suppress(Exception):  # A file that is missing or damaged is made again.
        if path.stat().st_uid == os.getuid():  # Unpickling another user's file would run their code.
            return _unpickled(path.read_bytes())
    programs = make()
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with files.replacing(path, durable=False) as file:
            pickle.dump(programs, file)
        others = list(path.parent.iterdir())
        if len(others) > _MOST_FILES:
            for old in sorted(others, key=os.path.getmtime)[: _MOST_FILES // 2]:
                old.unlink()
    return programs


@functools.lru_cache(32)  # Runs in one process then share the programs' schedules too.
def _unpickled(data: bytes) -> Programs:
    programs: Programs = pickle.loads(data)
    return programs


def traced_settings(algorithm: Algorithm) -> dict[str, Any]:
    """Returns the settings that the programs of a built-in algorithm's update could depend on."""
    # What may change in a live run is an input of the programs, or like `_UNTRACED` is no part of them.
    settings = algorithm.settings
    left_out = {*algorithm.Settings.scheduled_keys(), *algorithm.Settings.live_keys, *_UNTRACED}
    left_out |= type(settings).model_fields.keys() - algorithm.Settings.model_fields.keys()
    measures_kl = getattr(settings, "target_kl", None) is not None  # which takes one more program
    return dict(settings.model_dump(exclude=left_out), target_kl=measures_kl)


def _key(algorithm: Algorithm, details: Any) -> str:
    machine = vector_width()  # The estimates depend on it, and unlike machines may share a home folder.
    described = [_source_digest(), machine, type(algorithm).__name__, algorithm.spaces.to_json(), details]
    return hashlib.sha256(json.dumps(described, default=repr).encode()).hexdigest()[:32]


@functools.cache
def _source_digest() -> str:
    root = Path(core.__file__).parent
    digest = hashlib.sha256()
    for path in sorted(path for name in _SOURCES for path in (root / name).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
