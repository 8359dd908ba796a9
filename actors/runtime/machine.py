"""What this process may really use, which in a container or a batch job is less than the machine has."""

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Machine:
    cores: int
    memory: int  # bytes available now

    @classmethod
    def detect(cls, root: Path = Path("/")) -> "Machine":
        cores: float = (
            len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        )
        memory: float = psutil.virtual_memory().available
        for group in _control_groups(root):
            quota, period = [*_words(group / "cpu.max"), None, None][:2]
            quota = quota or _number(group / "cpu.cfs_quota_us")
            period = period or _number(group / "cpu.cfs_period_us")
            if quota and period:
                cores = min(cores, quota / period)
            for limit, usage in (("max", "current"), ("limit_in_bytes", "usage_in_bytes")):
                if allowed := _number(group / f"memory.{limit}"):
                    memory = min(memory, allowed - (_number(group / f"memory.{usage}") or 0) + _cache(group))
        return cls(max(math.floor(cores), 1), int(memory))


def _control_groups(root: Path) -> Iterator[Path]:
    """This process's groups and their ancestors, any of which may set a limit. Versions 1 and 2."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            relative = Path(name.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (relative, *relative.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _words(path: Path) -> list[int | None]:
    """None stands for `max` and -1: no limit."""
    return [int(word) if word.isdigit() else None for word in _text(path).split()]


def _number(path: Path) -> int | None:
    return next(iter(_words(path)), None)


def _cache(group: Path) -> int:
    """File pages count as used, but are given up on demand."""
    rows = (line.split() for line in _text(group / "memory.stat").splitlines())
    return sum(int(row[1]) for row in rows if row[0] in ("active_file", "inactive_file"))
