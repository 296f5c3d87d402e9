"""How many threads a program gets, in a worker and in a library, in any TVM."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import tvm

from relay_gym.compilers.runtime.worker.timing import with_threads

T = TypeVar("T")

_ON_LOADING = """#include <stdlib.h>
__attribute__((constructor)) static void set_threads(void) { setenv("TVM_NUM_THREADS", "%d", 0); }
"""
"""Left alone, TVM takes half of the machine's cores, whatever share of them the process has."""


def pool_size(wanted: int) -> int:
    """How many of that many threads TVM would use, unless it is forced."""
    return int(with_threads(wanted, tvm.runtime.num_threads, tvm.runtime.num_threads))


def on_threads(count: int, work: Callable[[], T]) -> T:
    """Call `work` where TVM has exactly `count` threads, even if that is more than it would use."""

    def forced() -> T:
        tvm.get_global_func("runtime.config_threadpool")(1, count)
        return work()

    return with_threads(count, tvm.runtime.num_threads, forced)


def exported(program: Any, threads: int) -> bytes:
    """A shared library that takes these threads, unless the user has set `TVM_NUM_THREADS`."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "threads.c"), Path(folder, "library.so")
        source.write_text(_ON_LOADING % threads)
        program.export_library(str(library), addons=[str(source)] * (threads > 1))
        return library.read_bytes()
