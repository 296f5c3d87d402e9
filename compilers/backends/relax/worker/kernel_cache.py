"""Compiled kernels on disk, each under the hash of its TIR, its target and TVM's build.

An entry is an object file and a library that ends in the checksum of both. One that fails its
checksum is compiled again.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm.support import cc

from relay_gym.compilers.runtime.cache import evict
from relay_gym.compilers.runtime.worker import build
from relay_gym.compilers.runtime.worker.protocol import Unsupported
from relay_gym.core.storage import cache_dir, storage_errors, write_file

_FOLDER = "kernels-v1"
_CHECKSUM_BYTES = 32


class Files(NamedTuple):
    """A shared library to run, and an object file to export."""

    library: bytes
    object_file: bytes
    is_new: bool


class Compiled:
    """One function. It is compiled when its files are first needed, unless the cache has them."""

    def __init__(
        self,
        function: Any,
        target: Any,
        symbol: str | None = None,
        compiler: Callable[[Any, Any], Any] = tvm.tirx.build,
    ) -> None:
        function = _for_any_address(function)
        identity = (tvm_ffi.structural_hash(function), str(target), symbol, build.identity())
        name = hashlib.sha256(repr(identity).encode()).hexdigest()[:24]
        self._entry = cache_dir() / _FOLDER / name[:2] / name
        self.symbol = symbol or f"kernel_{name}"
        function = function.with_attr("global_symbol", self.symbol)
        self._compile = functools.partial(compiler, function, target)
        self._files: Files | None = None

    def files(self) -> Files:
        self._files = self._files or _read(self._entry) or _write(self._entry, self._compile)
        return self._files

    def load(self) -> Any:
        return _load(self.files().library)


def _for_any_address(function: Any) -> Any:
    """TVM takes NumPy's arrays as they lie, yet assumes, unchecked, that they start at 64 bytes."""
    loose = {
        old: tvm.tirx.decl_buffer(
            old.shape,
            old.dtype,
            old.name,
            strides=old.strides,
            elem_offset=old.elem_offset,
            data_alignment=1,
            layout=old.layout,
        )
        for old in function.params
        if isinstance(old.ty, tvm.tirx.BufferType) and old.data_alignment > 1
    }
    swap = (tvm.ir.Var, lambda variable: loose.get(variable, variable))
    return tvm_ffi.structural_map(function, swap) if loose else function


@contextlib.contextmanager
def cached_folding() -> Iterator[None]:
    """Let `FoldConstant`, which compiles each operator that it folds, use the cache too."""

    def compile_and_load(function: Any, target: Any) -> Any:
        return Compiled(function, target, function.attrs["global_symbol"]).load()

    tvm.register_global_func("tirx.build", compile_and_load, override=True)
    try:
        yield
    finally:
        tvm.register_global_func("tirx.build", tvm.tirx.build, override=True)


def _write(entry: Path, compile_: Callable[[], Any]) -> Files:
    if cc.get_cc() is None:
        raise Unsupported("kernels are linked by a C compiler, and neither gcc nor clang was found")
    with tempfile.TemporaryDirectory() as folder:
        compile_().write_to_file(f"{folder}/kernel.o")
        cc.create_shared(f"{folder}/kernel.so", [f"{folder}/kernel.o"])
        library, object_file = (Path(folder, n).read_bytes() for n in ("kernel.so", "kernel.o"))
    write_file(entry.with_suffix(".o"), object_file)
    write_file(entry.with_suffix(".so"), library + _checksum(entry, library, object_file))
    evict(entry.parent)
    return Files(library, object_file, True)


def _read(entry: Path) -> Files | None:
    paths = entry.with_suffix(".so"), entry.with_suffix(".o")
    try:
        signed, object_file = (path.read_bytes() for path in paths)
    except OSError:
        return None
    library = signed[:-_CHECKSUM_BYTES]
    if signed[-_CHECKSUM_BYTES:] != _checksum(entry, library, object_file):
        return None
    with contextlib.suppress(OSError):
        for path in paths:
            os.utime(path)
    return Files(library, object_file, False)


def _checksum(entry: Path, library: bytes, object_file: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + library + object_file).digest()


@functools.lru_cache(maxsize=256)
def _load(library: bytes) -> Any:
    """From a copy that has no name afterwards, since damage to a mapped file kills the worker."""
    folder = cache_dir() / _FOLDER
    with (
        storage_errors("write to", folder),
        tempfile.NamedTemporaryFile(dir=folder, suffix=".so") as copy,
    ):
        copy.write(library)
        copy.flush()
        return tvm.runtime.load_module(copy.name)
