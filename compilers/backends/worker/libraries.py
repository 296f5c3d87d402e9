"""An exported library, in the process of its user."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tvm

_SHARING_ALL_CORES = -3
"""The mode of TVM's pool in which the cores are named, and no thread is pinned to one."""
_pools = threading.local()


def _after_fork() -> None:
    """A child inherits its thread's pool without the workers, so a new thread calls for it."""
    if hasattr(_pools, "size"):
        _pools.stand_in = ThreadPoolExecutor(1)


os.register_at_fork(after_in_child=_after_fork)


class Runner:
    """Each calling thread gets a virtual machine, and TVM gives it a pool of its own."""

    def __init__(self, path: Path, threads: int) -> None:
        self._module, self._threads = tvm.runtime.load_module(str(path)), threads
        self._own = threading.local()

    def __call__(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        if stand_in := getattr(_pools, "stand_in", None):
            return tuple(stand_in.submit(self, arrays).result())
        if not hasattr(self._own, "main"):
            self._own.main = tvm.relax.VirtualMachine(self._module, tvm.cpu())["main"]
        if self._threads not in (1, getattr(_pools, "size", 0)):
            cores = list(map(str, sorted(os.sched_getaffinity(0))))
            configure = tvm.get_global_func("runtime.config_threadpool")
            configure(_SHARING_ALL_CORES, self._threads, cores)
            _pools.size = self._threads
        return tuple(each.numpy() for each in self._own.main(*map(tvm.runtime.tensor, arrays)))
