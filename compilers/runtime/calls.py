"""Counting the calls of TVM, and holding them to a budget."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Iterator

from relay_gym.core.errors import BudgetSpent


@dataclasses.dataclass(eq=False)
class Calls:
    limit: int | None = None
    count: int = 0


_open: list[Calls] = []
_lock = threading.Lock()


@contextlib.contextmanager
def counted_calls(limit: int | None = None) -> Iterator[Calls]:
    """Count the calls of all threads. One that would pass `limit` raises `BudgetSpent`."""
    _open.append(calls := Calls(limit))
    try:
        yield calls
    finally:
        _open.remove(calls)


def calls_left() -> int | None:
    """What the tightest budget still allows, or None if there is no budget."""
    return min((each.limit - each.count for each in _open if each.limit is not None), default=None)


def spend() -> None:
    """Pay for one call. An answer that an earlier episode left in a cache is paid for too."""
    with _lock:
        if (left := calls_left()) is not None and left <= 0:
            raise BudgetSpent("the episode's budget of TVM calls is spent")
        for each in _open:
            each.count += 1
