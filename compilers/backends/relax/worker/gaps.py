"""The gaps that Relax declares only in its log."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from logging.handlers import BufferingHandler

from relay_gym.compilers.runtime.worker.protocol import Unsupported


@contextlib.contextmanager
def declared_gaps() -> Iterator[None]:
    """`LegalizeOps` logs why it leaves an operation alone, and the code generator then fails."""
    root, log = logging.getLogger(), BufferingHandler(1 << 20)
    level = root.level
    root.addHandler(log)
    root.setLevel(logging.INFO)
    try:
        yield
    except Exception as error:
        reasons = [text for record in log.buffer if "legalized" in (text := record.getMessage())]
        if reasons and "CodeGenVM cannot emit" in str(error):
            raise Unsupported(reasons[-1]) from error
        raise
    finally:
        root.setLevel(level)
        root.removeHandler(log)
