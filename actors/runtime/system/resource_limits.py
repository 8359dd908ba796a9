"""Finds the cores and memory that this process may really use.

In a container or a batch job that is less than the machine has. Linux sets such limits through control
groups (cgroups), of which there are two versions with different files. Both are read.
"""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import NamedTuple

import psutil

# A line of /proc/self/cgroup gives a hierarchy's controllers, and this process's cgroup in that hierarchy.
_CGROUP_LINE = re.compile(r"(?m)^\d+:([^:\n]*):(/.*)$")
# A line of /proc/self/mountinfo gives the cgroup at the top, the mount point, the type and the options.
_MOUNT_LINE = re.compile(r"(?m)^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S+ (\S+)")
_OCTAL_ESCAPE = re.compile(r"\\([0-7]{3})")
_STAT_LINE = re.compile(r"(?m)^(\w+) (\d+)$")


@dataclass(frozen=True)
class Machine:
    """This is as much of a machine as a run may use.

    Attributes:
        cores: The number of whole cores, which is at least 1.
        memory: The bytes that are available now.
    """

    cores: int
    memory: int

    @classmethod
    def detect(cls, root: Path = Path("/")) -> "Machine":
        """Measures this machine. `root` is the folder that holds `proc` and `sys`."""
        cores: float = _schedulable_cores()
        memory: float = psutil.virtual_memory().available
        for cgroup in set(_cgroup_folders(root)):
            cores = min(cores, _cores_allowed(cgroup))
            memory = min(memory, _memory_left(cgroup))
        return cls(cores=max(math.floor(cores), 1), memory=max(int(memory), 0))

    def within(self, cpus: float | None) -> "Machine":
        """Returns this machine with no more cores than a scheduler has reserved, if one has."""
        return self if cpus is None else Machine(min(self.cores, max(math.floor(cpus), 1)), self.memory)


def _schedulable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class _Mount(NamedTuple):
    """A mount shows the cgroup `top`, and those below it, as the folder `point`."""

    top: str
    point: str


def _cgroup_folders(root: Path) -> Iterator[Path]:
    """Yields the folders of this process's cgroups and of their ancestors, any of which may set a limit."""
    mountinfo = _read_text(root / "proc/self/mountinfo")
    for controllers, name in _CGROUP_LINE.findall(_read_text(root / "proc/self/cgroup")):
        if controllers and {"cpu", "memory"}.isdisjoint(controllers.split(",")):
            continue
        cgroup = PurePath(name)
        for mount in _mounts(mountinfo, controllers):
            # A container is often shown only its own part of the tree.
            top = mount.top if cgroup.is_relative_to(mount.top) else "/"
            below_top = cgroup.relative_to(top)
            if ".." in below_top.parts:  # The process has been moved out of all that it can see.
                continue
            for level in (below_top, *below_top.parents):
                yield root / mount.point.lstrip("/") / level


def _mounts(mountinfo: str, controllers: str) -> list[_Mount]:
    """Returns the mounts of the hierarchy with those `controllers`, which are empty for version 2.

    If `mountinfo` lists none, the usual places are returned.
    """
    names = controllers.split(",")
    mounts = []
    for top, point, kind, options in _MOUNT_LINE.findall(mountinfo):
        has_controllers = set(names) <= set(options.split(","))
        matches = has_controllers if controllers else kind == "cgroup2"
        if matches:
            mounts.append(_Mount(top=_unescape(top), point=_unescape(point)))
    if mounts:
        return mounts
    usual_folders = [controllers, ",".join(reversed(names)), *names]
    return [_Mount(top="/", point=f"/sys/fs/cgroup/{folder}") for folder in usual_folders]


def _unescape(path: str) -> str:
    """Decodes the octal escapes that stand for spaces and the like in mountinfo."""
    return _OCTAL_ESCAPE.sub(lambda escape: chr(int(escape[1], 8)), path)


def _cores_allowed(cgroup: Path) -> float:
    """Returns the cores that a cgroup's quota of processor time amounts to, or infinity if it has none."""
    # Version 2 has both numbers in one file, and version 1 has a file for each.
    quota = _read_number(cgroup / "cpu.max") or _read_number(cgroup / "cpu.cfs_quota_us")
    period = _read_number(cgroup / "cpu.max", position=1) or _read_number(cgroup / "cpu.cfs_period_us")
    if quota and period:
        return quota / period
    return math.inf


def _memory_left(cgroup: Path) -> float:
    """Returns how many more bytes a cgroup may use, or infinity if it has no limit."""
    stat = {name: int(count) for name, count in _STAT_LINE.findall(_read_text(cgroup / "memory.stat"))}
    limits = [
        _read_number(cgroup / "memory.max"),
        _read_number(cgroup / "memory.high"),  # Above this, a cgroup is throttled.
        _read_number(cgroup / "memory.limit_in_bytes"),
        stat.get("hierarchical_memory_limit"),  # In version 1, this covers ancestors that are out of view.
    ]
    lowest_limit = min((limit for limit in limits if limit is not None), default=math.inf)

    used = _read_number(cgroup / "memory.current") or _read_number(cgroup / "memory.usage_in_bytes") or 0
    # File pages count as used, but are given up on demand. In version 1, only the totals include children.
    cache = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
    return lowest_limit - max(used - cache, 0)


def _read_text(path: Path) -> str:
    """Returns a file's text, which is empty if it cannot be read."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _read_number(path: Path, position: int = 0) -> int | None:
    """Returns one of a file's words as a number, or None if it is missing or means no limit (`max`, -1)."""
    words = _read_text(path).split()
    if position < len(words) and words[position].isdigit():
        return int(words[position])
    return None
