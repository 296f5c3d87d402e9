"""The user's own builds of TVM, each named by the Python that has it."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator

from relay_gym.compilers.runtime.tasks import ToolchainError
from relay_gym.core.errors import look_up
from relay_gym.core.storage import PathLike

SETTINGS = {"relax": "RELAY_GYM_RELAX_PYTHON", "relay": "RELAY_GYM_RELAY_PYTHON"}


def chosen_python(backend: str) -> str | None:
    """The Python that the back end's environment variable names, if it is set."""
    chosen = os.environ.get(SETTINGS[backend])
    return _program(chosen, SETTINGS[backend]) if chosen else None


@contextlib.contextmanager
def use_python(python: PathLike | None, backend: str = "relax") -> Iterator[None]:
    """Let all threads use the TVM of another Python for a back end. None changes nothing."""
    if python is None:
        yield
        return
    setting = look_up("back end with builds", backend, SETTINGS)
    before, os.environ[setting] = os.environ.get(setting), _program(python, "the Python")
    try:
        yield
    finally:
        del os.environ[setting]
        os.environ.update({} if before is None else {setting: before})


def _program(name: PathLike, what: str) -> str:
    """A link is not resolved, since that would leave its virtual environment."""
    path = os.path.expanduser(name)
    if found := shutil.which(path) or shutil.which(os.path.join(path, "bin", "python")):
        return os.path.abspath(found)
    raise ToolchainError(f"{what} is {os.fspath(name)!r}, which is not a program that can be run")
