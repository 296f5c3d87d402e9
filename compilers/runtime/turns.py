"""The owner's side of the lock by which a task that measures time gets the machine to itself.

Each task that gets its turn touches the lock. One that stays untouched for too long is held by a
stopped or hung process, and is replaced by a new one.
"""

from __future__ import annotations

import contextlib
import os
import socket
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import platformdirs

from relay_gym.core.errors import Notice
from relay_gym.core.storage import cache_dir

SECONDS_TO_NOTICE = 15.0
SECONDS_TO_GIVE_UP = 60.0
_SECONDS_BETWEEN_LOOKS = 0.5


def lock_files() -> list[Path]:
    """The gate and the room, in a folder of the user's alone. Without one, nobody takes turns."""
    for parent in (platformdirs.user_state_path("relay-gym"), cache_dir()):
        folder = parent / f"locks-{os.getuid()}"
        with contextlib.suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if folder.lstat().st_uid == os.getuid() and os.access(folder, os.W_OK):
                return [folder / f"{socket.gethostname()}.{name}" for name in ("gate", "room")]
    return []


def wait_for_turn(files: list[Path], has_turn: Callable[[float], bool]) -> bool:
    """Wait with `has_turn(seconds)`. False if the lock was replaced, so that it waits in vain."""
    seen, since, told = None, time.monotonic(), False
    while not has_turn(_SECONDS_BETWEEN_LOOKS):
        if not files:
            continue
        try:
            status = files[-1].stat()
        except FileNotFoundError:
            return False
        if seen and seen.st_ino != status.st_ino:
            return False
        if seen and seen.st_mtime_ns != status.st_mtime_ns:
            since = time.monotonic()
        seen, waited = status, time.monotonic() - since
        if waited > SECONDS_TO_GIVE_UP:
            for path in files:
                path.unlink(missing_ok=True)
            _tell("going on with a new timing lock; times may suffer if its holder still works")
            return False
        if waited > SECONDS_TO_NOTICE and not told:
            told = True
            _tell(
                f"waiting up to {SECONDS_TO_GIVE_UP:g} s for the timing lock {files[-1]},"
                " which a slow or stopped worker holds"
            )
    return True


def _tell(message: str) -> None:
    warnings.warn(message, Notice, stacklevel=1)
