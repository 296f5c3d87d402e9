"""Why a program cannot be traced, said at the user's own line."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Iterator

from relay_gym.core.errors import Error, TypeCheckError

BRANCH = "bool(), as in `if`, `while`, `and` and `or`,"

_LIBRARIES = ("relay_gym.graph.", "torch.", "numpy.", "contextlib.")


class TraceError(Error):
    """A program that no graph can stand for. The message begins with the user's file and line."""

    def __init__(self, reason: str, place: str | None = None) -> None:
        self.reason, self.place = reason, _users_line() if place is None else place
        super().__init__(self.place + reason)

    def __reduce__(self) -> tuple[type[TraceError], tuple[str, str]]:
        return type(self), (self.reason, self.place)


class OperandError(TraceError, ValueError, RuntimeError):
    """An operator failed on the examples. NumPy would raise one base class, and PyTorch another."""


class Untranslatable(Exception):
    """Raised by a rule, which does not know under what name it was called."""


def unsupported(operator: str, why: object = "") -> TraceError:
    return TraceError(f"the operator {operator} cannot be traced{f': {why}' if str(why) else ''}")


def data_dependent(use: str, hint: str = "Use `where` to choose between values.") -> TraceError:
    return TraceError(
        f"{use} reads a value that depends on the inputs. A graph has no data-dependent control "
        f"flow, and would freeze the example's value. {hint}"
    )


def mixed(what: str) -> TraceError:
    return TraceError(f"the NumPy and PyTorch back ends cannot be mixed in one trace: {what}")


@contextlib.contextmanager
def running(operator: str) -> Iterator[None]:
    """Around an operator's run on the examples."""
    try:
        yield
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        if isinstance(error, TraceError):
            raise
        raise OperandError(f"{operator} fails on the examples: {error}") from None


@contextlib.contextmanager
def translating(operator: str) -> Iterator[None]:
    """Around an operator's translation."""
    try:
        yield
    except (Untranslatable, TypeCheckError) as why:
        raise unsupported(operator, why) from None


def _users_line() -> str:
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not f"{frame.f_globals.get('__name__')}.".startswith(_LIBRARIES):
            return f"{frame.f_code.co_filename}:{line}: "
    return ""
