"""Episodes in forks of this process, whose calls of TVM all go to this process's pool.

Agents think in Python, so threads would only take turns, and would inflate each other's seconds.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import cloudpickle
from threadpoolctl import threadpool_limits

from relay_gym.compilers.runtime.pool import Pool, current_pool, use_pool
from relay_gym.compilers.runtime.tasks import Outcome, Task
from relay_gym.core.errors import Error, UsageError

T = TypeVar("T")
U = TypeVar("U")


def in_processes(function: Callable[[T], U], items: Sequence[T], count: int) -> Iterator[U]:
    """`function` of each item, as the results come. Process i takes every `count`-th from i."""
    torch = sys.modules.get("torch")
    cannot_fork = multiprocessing.current_process().daemon or (
        torch and torch.cuda.is_initialized()
    )
    if (count := min(count, len(items))) <= 1 or cannot_fork:
        yield from map(function, items)
        return
    results: queue.Queue[Any] = queue.Queue()
    with contextlib.ExitStack() as stack:
        ends: list[Connection] = []
        for number in range(count):
            ours, theirs = multiprocessing.Pipe()
            ends.append(ours)
            arguments = function, items[number::count], theirs, ends
            child = multiprocessing.get_context("fork").Process(target=_work, args=arguments)
            child.start()
            stack.callback(child.join)
            stack.callback(child.kill)
            theirs.close()
        for number, end in enumerate(ends):
            serving = end, len(items[number::count]), current_pool(), results
            threading.Thread(target=_serve, args=serving, daemon=True).start()
        for _ in items:
            if isinstance(result := results.get(), BaseException):
                raise result
            yield result


def _serve(end: Connection, expected: int, pool: Pool, results: queue.Queue[Any]) -> None:
    """Run a child's tasks, and pass on its results."""
    try:
        with end:
            while expected:
                if isinstance(message := end.recv(), Task):
                    end.send(pool.run(message))
                else:
                    results.put(message)
                    expected -= 1
    except Error as error:
        results.put(error)
    except (EOFError, OSError):
        results.put(UsageError("a process that played episodes has died: try --workers 1"))
    except Exception as error:
        results.put(error)


def _work(
    function: Callable[[T], Any], items: Sequence[T], end: Connection, others: list[Connection]
) -> None:
    for other in others:  # So that the parent's death closes the pipe, which ends this process.
        other.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ["OMP_NUM_THREADS"] = "1"  # A library's own threads do not survive a fork.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    with threadpool_limits(1), use_pool(_ParentsPool(end)), contextlib.suppress(EOFError, OSError):
        for item in items:
            try:
                result = function(item)
            except Error as error:
                result = error
            sys.stdout.flush()
            end.send(result)


class _ParentsPool:
    size = 1

    def __init__(self, end: Connection) -> None:
        self._end, self._lock = end, threading.Lock()

    def run(self, task: Task) -> Outcome:
        with self._lock:
            self._end.send_bytes(cloudpickle.dumps(task))
            outcome: Outcome = self._end.recv()
        return outcome

    def close(self) -> None:
        pass
