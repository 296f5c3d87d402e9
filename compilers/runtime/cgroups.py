"""The limits that a container or a batch job sets through Linux's control groups, v1 or v2."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path

_ROOT, _OWN = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cores() -> Iterator[int]:
    """Each quota of CPU time, rounded up to whole cores."""
    for folder, is_v1 in _groups("cpu"):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_v1 else ("cpu.max",)
        with contextlib.suppress(OSError, ValueError):  # It has no limit.
            quota, period = _numbers(folder, *names)
            if quota > 0:
                yield math.ceil(quota / period)


def memories() -> Iterator[tuple[int, int]]:
    """Each limit on bytes, and how many of them are free or hold only cached files."""
    for folder, is_v1 in _groups("memory"):
        names = ("limit_in_bytes", "usage_in_bytes") if is_v1 else ("max", "current")
        with contextlib.suppress(OSError, ValueError):
            limit, used = _numbers(folder, *(f"memory.{name}" for name in names))
            line = rf"(?m)^{'total_' * is_v1}(?:in)?active_file (\d+)"
            cached = re.findall(line, (folder / "memory.stat").read_text())
            yield limit, limit - used + sum(map(int, cached))


def _groups(controller: str) -> Iterator[tuple[Path, bool]]:
    """The folder of each group that holds this process, and whether it is of version 1."""
    for line in _OWN.read_text().splitlines() if _OWN.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for each in (group, *group.parents):
                yield _ROOT / controllers / each, bool(controllers)


def _numbers(folder: Path, *names: str) -> list[int]:
    return [int(word) for name in names for word in (folder / name).read_text().split()]
