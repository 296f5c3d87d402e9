"""Compiled kernels on disk, each under the hash of its TIR, its target and TVM's version."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm.support import cc

from relay_gym.compilers.runtime.cache import evict
from relay_gym.compilers.runtime.worker.protocol import Unsupported
from relay_gym.core.storage import cache_dir, write_file

_FOLDER = "kernels-v1"


class Compiled(NamedTuple):
    """One function, as a shared library to run and as an object file to export."""

    symbol: str
    library: Path
    is_new: bool

    @property
    def object_file(self) -> Path:
        return self.library.with_suffix(".o")

    def load(self) -> Any:
        return _load(self.library)


def compile_kernel(function: Any, target: Any, symbol: str | None = None) -> Compiled:
    """Compile `function`, unless the cache has it."""
    identity = (tvm_ffi.structural_hash(function), str(target), symbol, tvm.__version__)
    name = hashlib.sha256(repr(identity).encode()).hexdigest()[:24]
    shard = cache_dir() / _FOLDER / name[:2]
    found = Compiled(symbol or f"kernel_{name}", shard / f"{name}.so", False)
    if found.library.exists() and found.object_file.exists():
        with contextlib.suppress(OSError):
            os.utime(found.library)
            os.utime(found.object_file)
        return found
    if cc.get_cc() is None:
        raise Unsupported("kernels are linked by a C compiler, and neither gcc nor clang was found")
    module = tvm.tirx.build(function.with_attr("global_symbol", found.symbol), target)
    with tempfile.TemporaryDirectory() as folder:
        object_file, library = Path(folder, "kernel.o"), Path(folder, "kernel.so")
        module.write_to_file(str(object_file))
        cc.create_shared(str(library), [str(object_file)])
        write_file(found.object_file, object_file.read_bytes())
        write_file(found.library, library.read_bytes())
    evict(shard)
    return found._replace(is_new=True)


@contextlib.contextmanager
def cached_folding() -> Iterator[None]:
    """Let `FoldConstant`, which compiles each operator that it folds, use the cache too."""

    def build(function: Any, target: Any) -> Any:
        return compile_kernel(function, target, function.attrs["global_symbol"]).load()

    tvm.register_global_func("tirx.build", build, override=True)
    try:
        yield
    finally:
        tvm.register_global_func("tirx.build", tvm.tirx.build, override=True)


@functools.lru_cache(maxsize=256)
def _load(library: Path) -> Any:
    return tvm.runtime.load_module(str(library))
