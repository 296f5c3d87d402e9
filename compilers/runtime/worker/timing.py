"""A stopwatch for a shared machine.

Other work can only make a run slower, so the fastest samples tell the most. A time counts as
stable once several of them agree. Like `protocol.py`, this needs only Python 3.9.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

T = TypeVar("T")

STABLE_SPREAD = 0.02
_AGREEING_SAMPLES = 3
_SHORTEST_SAMPLE = 0.001
_SHARE_ALWAYS_SPENT = 0.2
_SPINS = "5000"
"""An idle helper of TVM's spins for some milliseconds. By default it goes on for a fifth of a
second even after its pool has ended, on the core that the next pool's helper needs."""


class Timing(NamedTuple):
    """The time of one call, in the fastest sample."""

    seconds: float
    spread: float
    """By what share the third fastest sample was slower; infinite if there were fewer."""
    samples: int


def time_calls(
    calls: Sequence[Callable[[], object]],
    seconds: float,
    clock: Callable[[], float] = time.perf_counter,
) -> list[Timing]:
    """Warm each call up, then sample them in turn, so that all meet the same disturbances.

    Each gets between a fifth of `seconds` and all of it, and at least one sample. One that is
    stable goes on while another is not, or that one alone would meet a quieter moment.
    """
    watches = [_Watch(call, clock) for call in calls]
    while not all(watch.done(seconds) for watch in watches):
        for watch in watches:
            if not watch.is_spent(seconds):
                watch.sample()
    return [watch.timing for watch in watches]


def with_threads(count: int, start_pool: Callable[[], object], work: Callable[[], T]) -> T:
    """Call `work` where TVM's runtime has `count` threads.

    TVM keeps one pool for each calling thread, so a new thread gets a pool of the new size, which
    ends with it. The caller gets a core to itself: left alone, the system often keeps it on the
    core of one of its helpers, and all gain from threads is lost.
    """

    def run() -> T:
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        if 1 < count <= len(cores):
            os.sched_setaffinity(0, cores[1:])
            start_pool()
            os.sched_setaffinity(0, cores[:1])
        return work()

    os.environ.update(
        TVM_NUM_THREADS=str(count), TVM_BIND_THREADS="0", TVM_THREAD_POOL_SPIN_COUNT=_SPINS
    )
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


class _Watch:
    def __init__(self, call: Callable[[], object], clock: Callable[[], float]) -> None:
        self._clock = clock
        self._call, self._repeats, self._spent = call, 1, 0.0
        self._samples: list[float] = []
        call()

    def sample(self) -> None:
        start = self._clock()
        for _ in range(self._repeats):
            self._call()
        elapsed = max(self._clock() - start, 1e-9)
        self._spent += elapsed
        self._samples.append(elapsed / self._repeats)
        self._repeats = math.ceil(_SHORTEST_SAMPLE / self._samples[-1])

    def is_spent(self, seconds: float) -> bool:
        return bool(self._samples) and self._spent >= seconds

    def done(self, seconds: float) -> bool:
        if not self._samples or self._spent < seconds * _SHARE_ALWAYS_SPENT:
            return False
        return self._spent >= seconds or self.timing.spread <= STABLE_SPREAD

    @property
    def timing(self) -> Timing:
        fastest = sorted(self._samples)[:_AGREEING_SAMPLES]
        spread = fastest[-1] / fastest[0] - 1 if len(fastest) == _AGREEING_SAMPLES else math.inf
        return Timing(fastest[0], spread, len(self._samples))
