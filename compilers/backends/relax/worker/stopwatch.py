"""One run of a program that may be cut off, and so compiles only the kernels that it reaches."""

from __future__ import annotations

import functools
import signal
from collections.abc import Callable
from time import thread_time
from typing import Any

import tvm

from relay_gym.compilers.backends.relax.worker.kernel_cache import Compiled
from relay_gym.compilers.runtime.worker.protocol import stage


class Stopwatch:
    """After `patience` seconds, unless that is 0, it ends the process: no kernel can be stopped."""

    def __init__(self, patience: float) -> None:
        self._patience, self._compiling = patience, 0.0

    def defer(self, kernel: Compiled) -> None:
        """Let the virtual machine find a kernel that is compiled at its first call."""
        load = functools.cache(functools.partial(self._load, kernel))
        tvm.register_global_func(kernel.symbol, lambda *tensors: load()(*tensors), override=True)

    def timed(self, main: Callable[..., Any], *tensors: Any) -> tuple[Any, float]:
        """The outputs, and the seconds that they took of this thread."""
        start = thread_time()
        signal.setitimer(signal.ITIMER_VIRTUAL, self._patience)
        try:
            return main(*tensors), thread_time() - start - self._compiling
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    def _load(self, kernel: Compiled) -> Any:
        (left, _), start = signal.setitimer(signal.ITIMER_VIRTUAL, 0), thread_time()
        stage("compile")
        function = kernel.load()[kernel.symbol]
        stage("run")
        self._compiling += thread_time() - start
        signal.setitimer(signal.ITIMER_VIRTUAL, left)
        return function
