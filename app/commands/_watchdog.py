"""A process that ends its parent, if SIGTERM or a second Ctrl-C has not.

Python runs a signal handler only between two steps of its main thread, so a long call into a
library delays it. But it writes each signal's number at once to a pipe, which is our input. That
closes when the parent ends.
"""

import os
import select
import signal
import time

ECHO_SECONDS = 0.1
"""A launcher such as `timeout` may pass one signal on twice."""

_STEPS = ((3.0, signal.SIGINT), (1.5, signal.SIGKILL))
"""The seconds to wait, and what to send then."""


def _is_told_to_stop() -> bool:
    first = None
    while number := os.read(0, 1):
        if number[0] == signal.SIGTERM:
            return True
        if number[0] == signal.SIGINT:
            first = first or time.monotonic()
            if time.monotonic() > first + ECHO_SECONDS:
                return True
    return False


def _ends_within(seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while select.select([0], [], [], max(deadline - time.monotonic(), 0))[0]:
        if not os.read(0, 64):
            return True
    return False


def main(parent: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A scheduler sends it to a job's every process.
    if _is_told_to_stop():
        for seconds, number in _STEPS:
            if _ends_within(seconds) or os.getppid() != parent:
                return
            os.kill(parent, number)


if __name__ == "__main__":
    main(os.getppid())
