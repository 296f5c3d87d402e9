"""The memory of the machine, which all limits share.

Limits are generous and rarely reached, so they are not set aside in advance: that would leave most
cores idle. Instead, large jobs give way to each other once the machine runs short.
"""

from __future__ import annotations

import contextlib
import math
import re
import resource
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from relay_gym.compilers.runtime import cgroups
from relay_gym.core.errors import TooLarge

SMALL = 128 << 20
"""A job of fewer bytes never has to give way."""
RAN_OUT = re.compile(r"MemoryError|bad_alloc|out of memory|Cannot allocate", re.IGNORECASE)
"""How Python, C++, LLVM and the system say that a worker has reached its limit."""

_SHARE_LEFT_FREE = 0.1


class Memory(NamedTuple):
    """In bytes. Both are infinite on a system that does not tell."""

    total: float
    available: float

    @property
    def spare(self) -> float:
        """What jobs may still take. It is negative while the machine is short."""
        return self.available - _SHARE_LEFT_FREE * self.total


def machine_memory() -> Memory:
    """That of the machine, or of a container or a batch job that allows less."""
    try:
        text = Path("/proc/meminfo").read_text()
    except FileNotFoundError:
        return Memory(math.inf, math.inf)
    machine = [int(size) << 10 for size in re.findall(r"Mem(?:Total|Available): *(\d+)", text)]
    return min(map(Memory._make, [machine, *cgroups.memories()]), key=lambda each: each.spare)


def private_bytes(pid: int) -> int:
    """What a process has in memory, apart from files such as its libraries. 0 if it is unknown."""
    try:
        with open(f"/proc/{pid}/statm") as status:
            _, resident, of_files = map(int, status.read().split()[:3])
    except (OSError, ValueError):
        return 0
    return (resident - of_files) * resource.getpagesize()


_reservations: list[float] = []
_released = threading.Condition()


@contextlib.contextmanager
def reserved(size: float) -> Iterator[None]:
    """For work in this process whose bytes are known: wait until other threads leave room."""
    if size < SMALL:
        yield
        return
    with _released:
        _released.wait_for(
            lambda: not _reservations or sum(_reservations) + size <= machine_memory().spare
        )
        if size > (free := machine_memory().available):
            raise TooLarge(f"it needs about {size / 2**20:.0f} MB, and {free / 2**20:.0f} are free")
        _reservations.append(size)
    try:
        yield
    finally:
        with _released:
            _reservations.remove(size)
            _released.notify_all()
