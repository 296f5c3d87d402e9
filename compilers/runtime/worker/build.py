"""What tells one build of TVM from another of the same version. It needs only Python 3.9."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path


@functools.cache
def identity() -> str:
    """A hash of the places, sizes and times of change of the files that make up this TVM.

    The fork server asks first, so its workers answer for what it loaded, even after a rebuild.
    """
    digest = hashlib.sha256()
    for path in sorted({*_modules(), *_sources(), *_libraries()}):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            digest.update(repr((path, status.st_size, status.st_ctime_ns)).encode())
    return digest.hexdigest()


def _modules() -> Iterator[str]:
    for name, module in list(sys.modules.items()):
        path = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(path, str) and not name.startswith(("relay_gym.", "__m")):
            yield path


def _sources() -> Iterator[str]:
    """TVM imports some of its modules only when it needs them."""
    for root in getattr(sys.modules.get("tvm"), "__path__", ()):
        for folder, _, names in os.walk(root, followlinks=True):
            yield from (os.path.join(folder, n) for n in names if n.endswith((".py", ".dylib")))


def _libraries() -> list[str]:
    """A build from source keeps them outside the package, as it does LLVM."""
    maps = Path("/proc/self/maps")
    text = os.fsdecode(maps.read_bytes()) if maps.exists() else ""
    return re.findall(r" (/.*\.so[.\d]*)$", text, re.MULTILINE)
