"""Ctrl-C for a command that has a best result so far."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator

import typer

_NOTICE = b"\nStopping with the best so far. Ctrl-C again gives that up.\n"
_ECHO_SECONDS = 0.5
"""A launcher such as `timeout` may pass one signal on twice."""


@contextlib.contextmanager
def gentle_stop() -> Iterator[Callable[[], bool]]:
    """Yields whether to stop. The first Ctrl-C or SIGTERM asks for that, and the next one raises.

    A block that was asked to stop ends the command with the status of an interrupt.
    """
    asked: list[float] = []

    def ask(*_: object) -> None:
        asked.append(time.monotonic())
        if asked[-1] > asked[0] + _ECHO_SECONDS:
            raise KeyboardInterrupt
        if len(asked) == 1:
            with contextlib.suppress(OSError):
                os.write(2, _NOTICE)  # The signal may have come in the middle of a `print`.

    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, ask))
        yield lambda: bool(asked)
    if asked:
        raise typer.Exit(130)
