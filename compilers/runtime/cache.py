"""A bounded disk cache of small JSON records, which any number of processes may share.

An entry is one file: a checksum and the record. It appears by a rename, so it needs no lock, and
one that fails its checksum counts as absent.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import secrets
import warnings
from pathlib import Path
from typing import Any

from relay_gym.core.errors import Notice
from relay_gym.core.storage import CACHE_ADVICE, cache_dir

FOLDER = "verdicts-v1"
ENTRIES_PER_SHARD = 128
"""There are 256 shards. A full one loses the entry that was used longest ago."""
MAX_ENTRY_BYTES = 8192


def load(key: str) -> Any:
    """The record stored under `key`, or None."""
    path = _path(key)
    try:
        checksum, _, content = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    if checksum != _checksum(key, content):
        return None
    with contextlib.suppress(OSError):
        path.touch()
    return json.loads(content)


def store(key: str, record: Any) -> None:
    """Keep a record unless it is too large. If the folder cannot be written, say so and go on."""
    path, content = _path(key), json.dumps(record).encode()
    if len(content) > MAX_ENTRY_BYTES:
        return
    partial = path.with_name(secrets.token_hex(8))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_checksum(key, content) + b"\n" + content)
        partial.replace(path)
    except OSError as error:
        cause = f"cannot write to {cache_dir()}: {error.strerror}"
        _tell_once(f"verdicts are not cached: {cause}. {CACHE_ADVICE}")
        with contextlib.suppress(OSError):
            partial.unlink()
    evict(path.parent)


def evict(shard: Path) -> None:
    """Remove the files of a full shard that were touched longest ago."""
    with contextlib.suppress(OSError):  # Another process may be evicting too.
        if len(entries := list(shard.iterdir())) > ENTRIES_PER_SHARD:
            for entry in sorted(entries, key=lambda e: e.stat().st_mtime_ns)[:-ENTRIES_PER_SHARD]:
                entry.unlink()


@functools.cache
def _tell_once(message: str) -> None:
    warnings.warn(message, Notice, stacklevel=1)


def _path(key: str) -> Path:
    name = hashlib.sha256(key.encode()).hexdigest()
    return cache_dir() / FOLDER / name[:2] / name[2:]


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).hexdigest().encode()
