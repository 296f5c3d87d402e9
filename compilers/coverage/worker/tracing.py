"""Run a task while the sites that it reaches are marked in a file.

The file has a byte for each site. The owner reads it afterwards, so the marks outlive a crash.
"""

from __future__ import annotations

import contextlib
import ctypes
import dis
import functools
import importlib
import inspect
import json
import mmap
import os
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tvm

WANTED, REACHED = 0, 2
_PYTHON_PARTS = ("relax/transform", "relax/backend", "relay/transform", "relay/op", "topi")


def survey() -> tuple[list[str], dict[str, list[int]]]:
    """TVM's loaded libraries, and by file the lines in the functions of its Python passes."""
    mapped = {line.split(None, 5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    names = ("libtvm.so", "libtvm_compiler.so", "libtvm_runtime.so", "libtvm_runtime_extra.so")
    root, lines = Path(tvm.__file__).parent, {}
    for part in _PYTHON_PARTS:
        for path in sorted((root / part).rglob("*.py")):
            if "testing" not in (name := path.relative_to(root)).parts:
                module = compile(path.read_bytes(), path, "exec")
                lines[name.as_posix()] = sorted(set(_lines_of_functions(module)))
    return sorted(path for path in mapped if Path(path).name in names), lines


def _lines_of_functions(code: types.CodeType) -> Iterator[int]:
    """The rest runs only at import."""
    if code.co_flags & inspect.CO_OPTIMIZED:
        yield from (n for _, n in dis.findlinestarts(code) if n and n != code.co_firstlineno)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _lines_of_functions(constant)


def traced(folder: str, marks: str, function: str, arguments: Mapping[str, Any]) -> Any:
    """Call `function`, written "module:name". `folder` holds the table of sites."""
    module, name = function.split(":")
    task = getattr(importlib.import_module(module), name)
    with (
        open(marks, "r+b") as file,
        mmap.mmap(file.fileno(), 0) as sites,
        _tracer(folder).watching(sites),
    ):
        return task(**arguments)


class _Tracer:
    def __init__(self, folder: Path) -> None:
        table = json.loads((folder / "sites.json").read_text("utf-8"))
        self._blocks = np.load(folder / "blocks.npy", mmap_mode="r")
        self._traps = ctypes.CDLL(str(folder / "traps.so"), use_errno=True)
        self._traps.add_library.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_size_t] * 2
        first = 0
        for library, count in table["libraries"]:
            handle = ctypes.CDLL(library, os.RTLD_NOLOAD)._handle
            base = ctypes.c_void_p.from_address(handle)  # A handle is a `link_map`.
            if self._traps.add_library(base, self._blocks[first:].ctypes.data, count, first):
                raise OSError(f"cannot patch {library}: {os.strerror(ctypes.get_errno())}")
            first += count
        self._lines: dict[str, dict[int, int]] = {}
        for name, lines in table["lines"].items():
            path = os.path.join(os.path.dirname(tvm.__file__), name)
            self._lines[path] = {line: site for site, line in enumerate(lines, first)}
            first += len(lines)

    @contextlib.contextmanager
    def watching(self, sites: mmap.mmap) -> Iterator[None]:
        lines = self._lines

        def on_call(frame: types.FrameType, event: str, argument: object) -> Any:
            return on_line if frame.f_code.co_filename in lines else None

        def on_line(frame: types.FrameType, event: str, argument: object) -> Any:
            site = lines[frame.f_code.co_filename].get(frame.f_lineno)
            if site is not None and sites[site] == WANTED:
                sites[site] = REACHED
            return on_line

        self._traps.watch(ctypes.byref(ctypes.c_char.from_buffer(sites)))
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(None)
            self._traps.watch(None)


@functools.cache
def _tracer(folder: str) -> _Tracer:
    return _Tracer(Path(folder))
