"""`file://` benchmarks: a file of Relay text, ONNX or TpuGraphs, and a folder as a dataset."""

from __future__ import annotations

import contextlib
import difflib
import os
from pathlib import Path
from urllib.parse import unquote

from relay_gym.benchmarks.benchmark import Benchmark, Call, Loader
from relay_gym.benchmarks.dataset import Dataset, NamedDataset
from relay_gym.compilers.loading import load, program_files
from relay_gym.core.errors import UsageError
from relay_gym.core.storage import PathLike, absolute, storage_errors


def file_benchmark(where: PathLike) -> Benchmark:
    """The benchmark for a path or a `file://` URI. The file is read on first use."""
    path = _existing(where)
    if path.is_dir():
        raise UsageError(f"{path} is a folder: that is a dataset, not one benchmark")
    return Benchmark(path.as_uri(), _loader(path))


def folder_dataset(where: PathLike) -> Dataset:
    """The `.relay` and `.onnx` files in a folder and below it, hidden ones aside, in order of name.

    A folder without any is read as TpuGraphs files.
    """
    folder = _existing(where)
    if not folder.is_dir():
        raise UsageError(f"{folder} is a file: that is one benchmark, not a dataset")
    prefix = folder.as_uri().removesuffix("/") + "/"
    loaders = {path.as_uri().removeprefix(prefix): _loader(path) for path in program_files(folder)}
    if loaders:
        return NamedDataset(prefix, loaders, "Files of Relay text or ONNX")
    if not any(folder.rglob("*.npz")):
        raise UsageError(f"{folder} holds no .relay, .onnx or .npz files")
    from relay_gym.benchmarks import tpugraphs

    return tpugraphs.folder_dataset(folder)


def local_path(where: PathLike) -> Path:
    """The absolute path for a path or a `file://` URI, whether percent-encoded or not."""
    text = os.fspath(where)
    if text.startswith("file://"):
        text = text.removeprefix("file://")
        if not os.path.exists(text) or os.path.exists(unquote(text, errors="surrogateescape")):
            text = unquote(text, errors="surrogateescape")
    return absolute(text)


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
    return load(path)
