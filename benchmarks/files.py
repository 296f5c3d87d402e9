"""`file://` benchmarks: a file of Relay text or of TpuGraphs, and a folder of them as a dataset."""

from __future__ import annotations

import contextlib
import difflib
import os
from pathlib import Path
from urllib.parse import unquote

from relay_gym.benchmarks.benchmark import Benchmark, Call, Loader
from relay_gym.benchmarks.dataset import Dataset, NamedDataset
from relay_gym.core.errors import UsageError
from relay_gym.core.storage import PathLike, storage_errors


def file_benchmark(where: PathLike) -> Benchmark:
    """The benchmark for a path or a `file://` URI. The file is read on first use."""
    path = _existing(where)
    if path.is_dir():
        raise UsageError(f"{path} is a folder: that is a dataset, not one benchmark")
    return Benchmark(path.as_uri(), _loader(path))


def folder_dataset(where: PathLike) -> Dataset:
    """The `.relay` files in a folder and below it, hidden ones aside, in order of name.

    A folder without any is read as TpuGraphs files.
    """
    folder = _existing(where)
    if not folder.is_dir():
        raise UsageError(f"{folder} is a file: that is one benchmark, not a dataset")
    prefix = folder.as_uri().removesuffix("/") + "/"
    loaders = {path.as_uri().removeprefix(prefix): _loader(path) for path in relay_files(folder)}
    if loaders:
        return NamedDataset(prefix, loaders, "Files of Relay text")
    if not any(folder.rglob("*.npz")):
        raise UsageError(f"{folder} holds no .relay or .npz files")
    from relay_gym.benchmarks import tpugraphs

    return tpugraphs.folder_dataset(folder)


def relay_files(folder: Path) -> list[Path]:
    """In any letter case. Hidden files, such as the `._a.relay` of macOS, are no programs."""
    return [
        path
        for path in sorted(folder.rglob("*.[rR][eE][lL][aA][yY]"))
        if path.is_file() and not any(part[0] == "." for part in path.relative_to(folder).parts)
    ]


def local_path(where: PathLike) -> Path:
    """The absolute path for a path or a `file://` URI, whether percent-encoded or not."""
    text = os.fspath(where)
    if text.startswith("file://"):
        text = text.removeprefix("file://")
        if not os.path.exists(text) or os.path.exists(unquote(text, errors="surrogateescape")):
            text = unquote(text, errors="surrogateescape")
    return Path(os.path.abspath(os.path.expanduser(text)))


def _existing(where: PathLike) -> Path:
    path = local_path(where)
    if os.path.exists(path):
        return path
    message = f"there is no file or folder {path}."
    with contextlib.suppress(OSError, ValueError):
        for nearest in difflib.get_close_matches(path.name, os.listdir(path.parent), n=1):
            message += f" Did you mean {path.parent / nearest}?"
    raise UsageError(message)


def _loader(path: Path) -> Loader:
    with storage_errors("read", path):
        status = path.stat()
    return Call(_read, (path, (status.st_mtime_ns, status.st_size)))


def _read(path: Path, edition: object) -> object:
    """`edition` is there to keep an edited file apart from its cached content."""
    if path.suffix.lower() == ".npz":
        from relay_gym.benchmarks import tpugraphs

        return tpugraphs.read(path)
    from relay_gym.graph.text import load

    return load(path)
