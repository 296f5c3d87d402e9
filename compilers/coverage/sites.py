"""The sites of one build of TVM: the blocks of its libraries, and then its lines of Python."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import platform
import subprocess
import tempfile
import threading
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from relay_gym.compilers.backends import get_backend
from relay_gym.compilers.backends.running import run_task
from relay_gym.compilers.runtime.pool import LocalPool, current_pool
from relay_gym.compilers.runtime.tasks import LoweringError, Task, ToolchainError
from relay_gym.core.errors import FormatError, StorageError
from relay_gym.core.storage import (
    atomic_writer,
    cache_dir,
    read_record,
    storage_errors,
    write_file,
    write_record,
)
from relay_gym.graph.ir import Array

FOLDER = "coverage-v1"
TRACING = "relay_gym.compilers.coverage.worker.tracing"
_FORMAT = "relay-gym sites", 2
_TRAPS = Path(__file__).parent / "worker" / "traps.c"
_CHECKED = "blocks.npy", "steady.npy", "traps.so"
_lock = threading.Lock()


class CoverageUnavailable(ToolchainError):
    """This platform, pool or build of TVM does not allow coverage."""


class Share(NamedTuple):
    reached: int
    total: int

    @property
    def fraction(self) -> float:
        return self.reached / self.total if self.total else 0.0


@dataclasses.dataclass(frozen=True)
class Sites:
    """A site is a number below `len(sites)`. Those below `blocks` are basic blocks."""

    folder: Path
    """Where the table is cached. Its name is a hash of the build."""
    blocks: int
    files: Sequence[tuple[str, int]] = dataclasses.field(repr=False)
    """Each run of sites: its source file, and its length."""
    steady: Array = dataclasses.field(repr=False, compare=False)
    """For each block, whether equal jobs can be expected to agree on it."""

    def __len__(self) -> int:
        return sum(count for _, count in self.files)

    def traced(self, task: Task, marks: str) -> Task:
        """The same task, which marks the sites that it reaches in a file with a byte for each."""
        call = {"function": task.function, "arguments": task.arguments}
        arguments = {"folder": str(self.folder), "marks": marks, **call}
        return dataclasses.replace(task, function=f"{TRACING}:traced", arguments=arguments)


def by_file(files: Sequence[tuple[str, int]], reached: Array) -> dict[str, Share]:
    """How many of each file's sites are among `reached`. `files` is a `Sites.files`."""
    ends = np.cumsum([count for _, count in files])
    hits = np.bincount(np.searchsorted(ends, reached, "right"), minlength=len(ends))
    found, totals = Counter[str](), Counter[str]()
    for (name, count), hit in zip(files, hits.tolist(), strict=True):
        found[name] += hit
        totals[name] += count
    return {name: Share(found[name], total) for name, total in totals.items() if total}


def sites_of(backend: str = "relax") -> Sites:
    """The sites of a back end's TVM. The first call for a build takes some seconds."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise CoverageUnavailable("it needs Linux on x86-64")
    if not isinstance(current_pool(), LocalPool):
        raise CoverageUnavailable("it needs workers on this machine")
    with _lock:
        return _sites(backend, get_backend(backend).interpreter(), cache_dir())


@functools.cache
def _sites(backend: str, interpreter: str | None, cache: Path) -> Sites:
    libraries, lines = run_task(Task(get_backend(backend), f"{TRACING}:survey")).unwrap()
    digest = hashlib.sha256(repr((_FORMAT, libraries, lines)).encode() + _TRAPS.read_bytes())
    try:
        for library in libraries:
            with storage_errors("read", library), open(library, "rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        folder = cache / FOLDER / digest.hexdigest()[:24]
        try:
            return _tried(folder, backend)
        except (StorageError, FormatError, LoweringError):  # It is not there yet, or damaged.
            _write_table(folder, libraries, lines)
            return _tried(folder, backend)
    except (StorageError, LoweringError) as error:
        raise CoverageUnavailable(str(error)) from None


def _tried(folder: Path, backend: str) -> Sites:
    """The cached sites, once a worker has shown that it may patch its code."""
    table = read_record(folder / "sites.json", *_FORMAT)
    if table["checksum"] != _checksum(folder):
        raise FormatError(f"{folder} is damaged")
    lines = [(name, len(numbers)) for name, numbers in table["lines"].items()]
    blocks = sum(count for _, count in table["libraries"])
    sites = Sites(
        folder, blocks, [*map(tuple, table["files"]), *lines], np.load(folder / "steady.npy")
    )
    with storage_errors("write", "a temporary file"), tempfile.NamedTemporaryFile() as marks:
        marks.truncate(len(sites))
        outcome = run_task(sites.traced(Task(get_backend(backend), "os:getpid"), marks.name))
    if outcome.message:
        raise CoverageUnavailable(outcome.message)
    return sites


def _write_table(folder: Path, libraries: Sequence[str], lines: dict[str, list[int]]) -> None:
    from relay_gym.compilers.coverage.machine_code import basic_blocks  # It is slow to import.

    write_file(folder / "traps.so", _compiled_traps())
    found = {path: basic_blocks(Path(path)) for path in libraries}
    if not (found := {path: blocks for path, blocks in found.items() if blocks.files}):
        raise CoverageUnavailable("this build's libraries name no source file of TVM's")
    with atomic_writer(folder / "blocks.npy") as file:
        np.save(file, np.concatenate([blocks.addresses for blocks in found.values()]))
    with atomic_writer(folder / "steady.npy") as file:
        np.save(file, np.concatenate([blocks.steady for blocks in found.values()]))
    table = {
        "checksum": _checksum(folder),
        "libraries": [(path, len(blocks.addresses)) for path, blocks in found.items()],
        "files": [run for blocks in found.values() for run in blocks.files],
        "lines": lines,
    }
    write_record(folder / "sites.json", *_FORMAT, table)


def _checksum(folder: Path) -> str:
    """A wrong address would crash a worker, and that would be taken for TVM's fault."""
    with storage_errors("read", folder):
        content = b"".join((folder / name).read_bytes() for name in _CHECKED)
    return hashlib.sha256(content).hexdigest()


def _compiled_traps() -> bytes:
    try:
        with tempfile.TemporaryDirectory() as scratch:
            library = Path(scratch, "traps.so")
            command = ["cc", "-O2", "-shared", "-fPIC", "-o", str(library), str(_TRAPS)]
            subprocess.run(command, check=True, capture_output=True)
            return library.read_bytes()
    except (OSError, subprocess.CalledProcessError) as error:
        raise CoverageUnavailable(f"it needs a C compiler named cc: {error}") from None
