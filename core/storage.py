"""Files: atomic writes, text as people save it, versioned JSON and the cache folder."""

from __future__ import annotations

import codecs
import contextlib
import json
import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs

from relay_gym.core.errors import FormatError, StorageError

PathLike = str | os.PathLike[str]
CACHE_ADVICE = "RELAY_GYM_CACHE chooses another cache folder"


def absolute(path: PathLike) -> Path:
    """With `~` expanded, and links left as they are."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def cache_dir() -> Path:
    """The folder for all that can be made again: `RELAY_GYM_CACHE`, or the user's cache."""
    chosen = os.environ.get("RELAY_GYM_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("relay-gym")


@contextlib.contextmanager
def storage_errors(verb: str, path: PathLike) -> Iterator[None]:
    """Turn an `OSError` into "cannot VERB PATH: cause"."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        advice = f". {CACHE_ADVICE}" if Path(path).is_relative_to(cache_dir()) else ""
        raise StorageError(f"cannot {verb} {path}: {error.strerror or error}{advice}") from None


def partial_path(target: Path, token: str) -> Path:
    """Where `atomic_writer` keeps a file until it is whole."""
    return target.parent / f".{target.name[:100]}.{token}.partial"


@contextlib.contextmanager
def atomic_writer(path: PathLike) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` only once it is whole. Missing folders are made."""
    target = Path(path)
    partial = partial_path(target, secrets.token_hex(4))
    with storage_errors("write", target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()


def write_file(path: PathLike, content: str | bytes) -> None:
    """Write `content` atomically; text is UTF-8."""
    with atomic_writer(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def read_text(path: PathLike, max_bytes: int = 256 << 20) -> str:
    """A text file with plain newlines, whatever its byte-order mark and line ends.

    Text that is not Unicode is read as Windows-1252.
    """
    from bs4 import UnicodeDammit  # It is slow to import, and many commands read no text.

    with storage_errors("read", path), open(path, "rb") as file:
        data = b"" if os.fstat(file.fileno()).st_size > max_bytes else file.read(max_bytes + 1)
        if max(len(data), os.fstat(file.fileno()).st_size) > max_bytes:
            raise FormatError(f"{path} is larger than the limit of {max_bytes >> 20} MB")
    if data in (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return ""  # The decoder would log that it has failed.
    text = UnicodeDammit(data, user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup or ""
    if "\0" in text:
        raise FormatError(f"{path} is not a text file")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise FormatError(f"{path} is not valid JSON: {error}") from None


def write_record(path: PathLike, kind: str, version: int, fields: Mapping[str, Any]) -> None:
    """Write one JSON object that names its format and the format's version."""
    write_file(path, json.dumps({"format": kind, "version": version, **fields}, indent=2) + "\n")


def read_record(
    path: PathLike,
    kind: str,
    version: int,
    migrations: Mapping[int, Callable[[dict[str, Any]], dict[str, Any]]] | None = None,
) -> dict[str, Any]:
    """The fields that `write_record` wrote, if this release knows their format and version.

    `migrations` turn the fields of an earlier version into those of the next.
    """
    record = read_json(path)
    if not isinstance(record, dict) or record.pop("format", None) != kind:
        raise FormatError(f"{path} is not a {kind} file")
    found = record.pop("version", None)
    for older, migrate in sorted((migrations or {}).items()):
        if found == older:
            record, found = migrate(record), older + 1
    if found != version:
        raise FormatError(
            f"{path} has {kind} version {found!r}, and this relay-gym reads version {version}"
        )
    return dict(record)
