"""The rule for what a command writes: replace only its own files, or refuse before any work."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from relay_gym.core.errors import Error, StorageError, UsageError
from relay_gym.core.storage import (
    PathLike,
    cache_dir,
    partial_path,
    read_json,
    read_text,
    storage_errors,
    write_file,
)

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
        for pattern in map(Path, patterns):
            for path in folder.glob(str(pattern)):
                claim_file(path, is_ours)
            for left_by_a_kill in folder.glob(str(partial_path(pattern, "[0-9a-f]" * 8))):
                left_by_a_kill.unlink(missing_ok=True)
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


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def signed(text: str, command: str, comment: str) -> str:
    """The text with a comment, after its leading `#` lines, by which `signed_by` knows it."""
    line = f"{comment} Written by relay-gym {command}: {checksum(text.encode())}\n"
    return re.sub(r"\A(?:#.*\n)*", lambda header: header[0] + line, text)


def signed_by(command: str, comment: str) -> IsOurs:
    """For a text that is `signed`, and has not been edited since."""

    def matches(path: Path) -> bool:
        text = read_text(path)
        bare = re.sub(rf"(?m)^{comment} Written by relay-gym .*\n", "", text, count=1)
        return text == signed(bare, command, comment)

    return matches


def note(path: Path) -> None:
    """For a file whose format has no room for a mark: keep its checksum in the cache."""
    with contextlib.suppress(StorageError):
        write_file(_note_of(path), "")


def is_noted(path: Path) -> bool:
    return _note_of(path).exists()


def _note_of(path: Path) -> Path:
    return cache_dir() / "written-v1" / checksum(path.read_bytes())


def _format(path: Path) -> object:
    record = read_json(path)
    return record.get("format") if isinstance(record, dict) and "version" in record else None


def _require_writable(folder: Path, wanted: PathLike) -> None:
    if not folder.is_dir():
        raise StorageError(f"cannot write {wanted}: {folder} is not a folder")
    if not os.access(folder, os.W_OK):
        raise StorageError(f"cannot write {wanted}: Permission denied")
