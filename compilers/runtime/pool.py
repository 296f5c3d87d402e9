"""The pool of workers that all environments, forks and threads of a process share."""

from __future__ import annotations

import atexit
import contextlib
import os
import platform
import re
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from relay_gym.compilers.runtime import cgroups, memory
from relay_gym.compilers.runtime.processes import (
    ForkServer,
    MachineShort,
    WaitCutShort,
    Worker,
    WorkerLost,
)
from relay_gym.compilers.runtime.tasks import Outcome, Task, Toolchain, ToolchainError, Verdict
from relay_gym.core.errors import whole_number

TASKS_PER_WORKER = 200
"""A worker is then replaced, since TVM never frees some of what it compiles."""

_ATTEMPTS = 4
_SHARE_LEFT_BEHIND = 0.25
"""A worker that holds more than this share of a task's memory limit is replaced too."""
_TOO_LARGE = Outcome(
    Verdict.UNSUPPORTED, message="the machine has too little free memory for it", killed=True
)


class Pool(Protocol):
    """Runs tasks somewhere. To keep it busy, call `run` from `size` threads."""

    @property
    def size(self) -> int: ...

    def run(self, task: Task) -> Outcome:
        """Block until the task has ended. An abort, a hang or a kill becomes a verdict."""

    def close(self) -> None:
        """End all workers."""


class LocalPool:
    """Up to `size` workers at a time on this machine, started when first needed.

    When the machine runs short of memory, the large tasks of all pools on it start again, each
    with the machine to itself.
    """

    def __init__(self, size: int | None = None) -> None:
        self.size = usable_cores() if size is None else whole_number("workers", size, 1)
        self._slots = threading.Semaphore(self.size)
        self._lock = threading.Lock()
        self._servers: dict[tuple[str | None, str], ForkServer] = {}
        self._idle: dict[ForkServer, list[Worker]] = defaultdict(list)
        self._workers: set[Worker] = set()

    def run(self, task: Task) -> Outcome:
        with self._slots:
            failures = 0
            while failures < _ATTEMPTS:
                try:
                    return self._run(task)
                except MachineShort:
                    if task.exclusive and task.fresh:
                        return _TOO_LARGE
                    task = replace(task, exclusive=True, fresh=True)
                except WaitCutShort:
                    failures = 0
                except WorkerLost as error:
                    failures, cause = failures + 1, str(error)
        raise ToolchainError(f"the {task.backend.name} back end cannot start a worker: {cause}")

    def start(self, backend: Toolchain) -> ForkServer:
        """Have TVM imported in the background, if it is not already."""
        key = backend.interpreter(), backend.tasks
        with self._lock:
            if (server := self._servers.get(key)) and not server.alive:
                self._workers.difference_update(self._idle.pop(self._servers.pop(key), ()))
            if key not in self._servers:
                self._servers[key] = ForkServer(*key)
            return self._servers[key]

    @property
    def pids(self) -> list[int]:
        """The process ids of the workers, busy or idle."""
        with self._lock:
            return [worker.pid for worker in self._workers]

    def close(self) -> None:
        """End all workers. The pool starts new ones if it is used again."""
        with self._lock:
            for server in self._servers.values():
                server.close()
            self._servers.clear()
            self._idle.clear()
            self._workers.clear()

    def _run(self, task: Task) -> Outcome:
        server = self.start(task.backend)
        with self._lock:
            idle = self._idle[server]
            reused = idle.pop() if idle and not task.fresh else None
        worker, keep = reused or Worker(server), False
        try:
            with self._lock:
                self._workers.add(worker)
            outcome = worker.run(task)
            keep = outcome.verdict is Verdict.OK and not task.fresh and not _is_worn(worker, task)
        finally:
            with self._lock:
                if keep:
                    self._idle[server].append(worker)
                else:
                    self._workers.discard(worker)
            if not keep:
                worker.close()
        if reused and memory.RAN_OUT.search(outcome.message + outcome.log):
            return self._run(replace(task, fresh=True))  # It did not have all of its limit.
        return outcome


def _is_worn(worker: Worker, task: Task) -> bool:
    return (
        worker.tasks_run >= TASKS_PER_WORKER
        or worker.growth > _SHARE_LEFT_BEHIND * task.limits.megabytes * 2**20
        or worker.crowds_the_machine()
    )


def usable_cores() -> int:
    """Those that this process may run on, or fewer if a container's quota of time allows fewer."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *cgroups.cores()])


def cpu_name() -> str:
    """The processor, for records of measurements. A virtual machine's name often says little."""
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"(.+?)\s*: (.*)", info.read_text())) if info.exists() else {}
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    return (
        f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"
    )


_pools: list[Pool] = [LocalPool()]


def current_pool() -> Pool:
    """The pool of this process: a `LocalPool`, unless `use_pool` has set another."""
    return _pools[-1]


@contextlib.contextmanager
def use_pool(pool: Pool) -> Iterator[Pool]:
    """Send the tasks of all threads to `pool`, and close it at the end."""
    _pools.append(pool)
    try:
        yield pool
    finally:
        _pools.remove(pool)
        pool.close()


def _start_afresh() -> None:
    """A forked child must not talk to its parent's workers."""
    _pools[:] = [LocalPool()]


os.register_at_fork(after_in_child=_start_afresh)
atexit.register(lambda: _pools[0].close())
