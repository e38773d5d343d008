"""What Linux's control groups allow this process: how containers and schedulers share out a machine.

Each file has one name in version 2 of them and another in version 1.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

MEMBERSHIPS = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


def core_quota() -> float:
    """In cores' worth of time, which threads on more cores only use up sooner."""
    pairs = (_words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for group in _groups("cpu"))
    return min((int(p[0]) / int(p[1]) for p in pairs if p and p[0].isdecimal()), default=math.inf)


def memory_left() -> float:
    """In bytes. Cached files count as free, since they give way."""
    left = math.inf
    for group in _groups("memory"):
        limit, words = _words(group, "memory.max", "memory.limit_in_bytes"), _words(group, "memory.stat")
        if limit and limit[0].isdecimal():
            used = dict(zip(words[::2], words[1::2]))
            left = min(left, int(limit[0]) - int(used.get("anon", used.get("total_rss", 0))))
    return max(0, left)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it, whose limits hold too."""
    for line in _words(MEMBERSHIPS.parent, MEMBERSHIPS.name):
        controllers, _, group = line.partition(":")[2].partition(":")
        if group and (not controllers or controller in controllers.split(",")):
            own = PurePosixPath(group.lstrip("/"))
            yield from (MOUNT / controllers / each for each in (own, *own.parents))


def _words(folder: Path, *names: str) -> list[str]:
    """Of those of these files that can be read."""
    words = []
    for name in names:
        with contextlib.suppress(OSError):
            words += (folder / name).read_text().split()
    return words
