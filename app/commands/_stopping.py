"""How every command stops.

The first Ctrl-C or SIGTERM raises `KeyboardInterrupt`, or only asks within `gentle_stop`. After
SIGTERM or a second Ctrl-C, a watchdog sees to it that the command ends within five seconds.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import typer

from relay_gym.commands._watchdog import ECHO_SECONDS

INTERRUPTED = 130
"""The exit status."""

_NOTICE = b"\nStopping with the best so far. Ctrl-C again gives that up.\n"
_signalled: list[float] = []
_is_gentle = False


@contextlib.contextmanager
def obeying_signals() -> Iterator[None]:
    """For the whole life of the process. SIGINT works in a background job too."""
    _start_watchdog()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _on_signal)
    try:
        yield
    except (KeyboardInterrupt, SystemExit) as ending:
        if _signalled:
            _exit_now(getattr(ending, "code", INTERRUPTED))
        raise


@contextlib.contextmanager
def gentle_stop() -> Iterator[Callable[[], bool]]:
    """Yields whether to stop, for a command that has a best result so far.

    A block that was asked to stop ends the command with the status of an interrupt.
    """
    global _is_gentle
    _is_gentle = True
    try:
        yield lambda: bool(_signalled)
    finally:
        _is_gentle = False
    if _signalled:
        raise typer.Exit(INTERRUPTED)


@functools.cache
def _start_watchdog() -> None:
    reader, writer = os.pipe()
    watchdog = [sys.executable, "-I", "-S", str(Path(__file__).with_name("_watchdog.py"))]
    subprocess.Popen(watchdog, stdin=reader, stdout=subprocess.DEVNULL, start_new_session=True)
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


def _on_signal(*_: object) -> None:
    _signalled.append(time.monotonic())
    if len(_signalled) > 1 and _signalled[-1] < _signalled[0] + ECHO_SECONDS:
        return
    if len(_signalled) > 1 or not _is_gentle:
        raise KeyboardInterrupt
    with contextlib.suppress(OSError):
        os.write(2, _NOTICE)  # The signal may have come in the middle of a `print`.


def _exit_now(status: int | None) -> None:
    """Python's own exit would wait for every thread, and so for their jobs in TVM."""
    try:
        atexit._run_exitfuncs()
        sys.stdout.flush()
    finally:
        os._exit(status or 0)
