"""The rule for what a command writes: replace only its own files, or refuse before any work."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from relay_gym.core.errors import Error, StorageError, UsageError
from relay_gym.core.storage import PathLike, read_text, storage_errors

IsOurs = Callable[[Path], bool]
"""Whether the command wrote an existing file. One that it cannot read is not its own."""


def claim_file(path: PathLike, is_ours: IsOurs) -> None:
    """Refuse unless there is no such file, or the command wrote it."""
    with storage_errors("write", path):
        if not Path(path).exists():
            _require_writable(next(up for up in Path(path).absolute().parents if up.exists()), path)
            return
    with contextlib.suppress(Error, OSError):
        if Path(path).is_file() and is_ours(Path(path)):
            return
    raise UsageError(
        f"{path} would be replaced, and is not from this command: move it, or write elsewhere"
    )


@contextlib.contextmanager
def claim_folder(folder: PathLike, patterns: Iterable[str], is_ours: IsOurs) -> Iterator[None]:
    """Make a folder, keep other commands out of it, and claim the files that match `patterns`.

    Other files may lie in it. A folder that was made in vain is removed again.
    """
    folder = Path(folder)
    with contextlib.ExitStack() as stack:
        with storage_errors("write", folder):
            is_new = not folder.exists()
            folder.mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another command is writing to {folder}") from None
        except OSError:
            pass  # Some network file systems cannot lock a folder.
        _require_writable(folder, folder)
        for pattern in patterns:
            for path in folder.glob(pattern):
                claim_file(path, is_ours)
        try:
            yield
        finally:
            if is_new:
                with contextlib.suppress(OSError):
                    folder.rmdir()


def beside_record(record: Path, kind: str) -> IsOurs:
    """For a folder that `write_record` marks. Each JSON file in it must be a record too."""
    return lambda path: _format(record) == kind and (path.suffix != ".json" or bool(_format(path)))


def begins_with(pattern: bytes) -> IsOurs:
    """For a file that a regular expression knows by its first 4 kB."""

    def matches(path: Path) -> bool:
        with path.open("rb") as file:
            return re.match(pattern, file.read(4096), re.DOTALL) is not None

    return matches


def _format(path: Path) -> object:
    try:
        record = json.loads(read_text(path))
        return record["format"] if "version" in record else None
    except (ValueError, TypeError, KeyError, RecursionError):
        return None


def _require_writable(folder: Path, wanted: PathLike) -> None:
    if not folder.is_dir():
        raise StorageError(f"cannot write {wanted}: {folder} is not a folder")
    if not os.access(folder, os.W_OK):
        raise StorageError(f"cannot write {wanted}: Permission denied")
