"""The cache of converted files, keyed by their content and mapped into memory.

An entry holds its arrays one after another, then a JSON table of them, then the table's length.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import mmap
import os
import re
import stat
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from relay_gym.benchmarks.tpugraphs.convert import convert
from relay_gym.benchmarks.tpugraphs.measurements import Measurements
from relay_gym.benchmarks.tpugraphs.npz import NpzFile
from relay_gym.core.errors import StorageError, UsageError
from relay_gym.core.storage import (
    PathLike,
    absolute,
    atomic_writer,
    cache_dir,
    storage_errors,
    write_file,
)

VERSION = 1

_ALIGNMENT = 64
_LENGTH_BYTES = 8
_LARGE_BYTES = 1 << 20


def read(path: PathLike) -> Measurements:
    """A layout or tile file. The first read of its content checks it and fills the cache."""
    path = absolute(path)
    folder = cache_dir() / f"tpugraphs-v{VERSION}"
    with storage_errors("read", path):
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise UsageError(f"{path} is not a file")
        digest = _digest(path, status, folder)
    entry = folder / digest
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # Absent, or damaged.
        return _open(entry, path)
    with storage_errors("read", path), path.open("rb") as file:
        npz = NpzFile(path, file)
        with atomic_writer(entry) as out:
            _write(npz, out)
    with storage_errors("read", entry):
        return _open(entry, path)


def _digest(path: Path, status: os.stat_result, folder: Path) -> str:
    """The hash of the content. That of a large file is noted, and holds until the file changes."""
    edition = (path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    note = folder / "hashes" / hashlib.sha256(ascii(edition).encode()).hexdigest()[:32]
    with contextlib.suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{32}", digest := note.read_text()):
            return digest
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
    if status.st_size >= _LARGE_BYTES:
        with contextlib.suppress(StorageError):
            write_file(note, digest)
    return digest


def _write(npz: NpzFile, out: BinaryIO) -> None:
    kind, dtype, shape, arrays = convert(npz, out)
    places = {"_codes": (0, dtype.str, shape)}
    for name, array in arrays.items():
        out.write(bytes(-out.tell() % _ALIGNMENT))
        places[name] = (out.tell(), array.dtype.str, array.shape)
        out.write(array.tobytes())
    table = json.dumps({"version": VERSION, "kind": kind, "arrays": places}).encode()
    out.write(table + len(table).to_bytes(_LENGTH_BYTES, "little"))


def _open(entry: Path, path: Path) -> Measurements:
    with entry.open("rb") as file:
        # A map holds its file open, and there are thousands of small tile files.
        small = os.fstat(file.fileno()).st_size < _LARGE_BYTES
        data: Any = file.read() if small else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    length = int.from_bytes(data[-_LENGTH_BYTES:], "little")
    if length > _LARGE_BYTES:
        raise ValueError("no table")
    table = json.loads(data[-_LENGTH_BYTES - length : -_LENGTH_BYTES])
    arrays = {
        name: np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape)
        for name, (offset, dtype, shape) in table["arrays"].items()
    }
    return Measurements(path, table["kind"], _read=read, **arrays)
