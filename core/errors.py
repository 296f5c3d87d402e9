"""The errors that a user can cause, and the one way to refuse an unknown name."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


class Error(Exception):
    """The base of every error that a user can cause. Its message names the cause."""


class UsageError(Error, ValueError):
    """An argument or a setting that cannot be used."""


class TypeCheckError(Error, ValueError):
    """An operator was given operands or attributes that its type rule refuses."""


class UnsupportedOperation(TypeCheckError):
    """An operation that a type rule does not cover, although Relay may give it a type."""


class TooLarge(UsageError):
    """A program that would take more memory or time than a stated limit allows."""


class FormatError(Error, ValueError):
    """A file or a text that is not what its reader expects."""


class StorageError(Error, OSError):
    """A file that cannot be read or written."""


class BudgetSpent(Error):
    """A call of TVM would pass the budget that `score --max-calls` gives an episode."""


class Notice(UserWarning):
    """Something was assumed on the user's behalf."""


def unknown(what: str, name: object, valid: Iterable[str]) -> UsageError:
    """The error for a name that is not among `valid`: it lists them and suggests the nearest."""
    names = list(valid)
    message = f"unknown {what} {name!r}."
    if nearest := difflib.get_close_matches(str(name), names, n=1):
        message += f" Did you mean {nearest[0]!r}?"
    return UsageError(f"{message} Valid: {', '.join(names)}")


def look_up(what: str, name: str, table: Mapping[str, T]) -> T:
    """`table[name]`, or an error that lists the valid names."""
    try:
        return table[name]
    except (KeyError, TypeError):
        raise unknown(what, name, table) from None


def whole_number(what: str, value: object, least: int, most: int | None = None) -> int:
    """`value` as an int, or an error if it is not a whole number within the limits."""
    if not isinstance(value, bool) and hasattr(value, "__index__"):
        number: int = value.__index__()
        if number >= least and (most is None or number <= most):
            return number
    limits = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise UsageError(f"{what} must be a whole number {limits}, not {value!r}")
