"""The kinds of attribute: what each accepts, and what it offers when types are ignored."""

from __future__ import annotations

import enum
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from relay_gym.core.errors import UnsupportedOperation
from relay_gym.graph.choices import Bounds, Choice, Choices, among, flag


class _Default(enum.Enum):
    """A member of an enum keeps its identity when it is pickled."""

    REQUIRED = enum.auto()


REQUIRED: Any = _Default.REQUIRED
"""The default of an attribute that must be given."""


@dataclass(frozen=True)
class Attribute:
    """`None` stands for the default, as it does in Relay text."""

    default: Any = REQUIRED

    def convert(self, value: Any) -> Any:
        """The value in its one hashable form. Raises `ValueError` with what was expected.

        For a value of the right kind that is an `UnsupportedOperation`: Relay checks only kinds.
        """
        raise NotImplementedError

    def choose_blindly(self, name: str, bounds: Bounds) -> Choices[Any]:
        """Choose a well-formed value with no regard for the operands."""
        return (yield Choice(name, [self.default]))


@dataclass(frozen=True)
class Flag(Attribute):
    def convert(self, value: Any) -> bool:
        if not isinstance(value, int | np.bool_) or value not in (0, 1):
            raise ValueError("True or False")
        return bool(value)

    def choose_blindly(self, name: str, bounds: Bounds) -> Choices[Any]:
        return (yield flag(name))


@dataclass(frozen=True)
class Real(Attribute):
    def convert(self, value: Any) -> float:
        if not isinstance(value, numbers.Real) or math.isnan(value):
            raise ValueError("a number")
        return float(value)

    def choose_blindly(self, name: str, bounds: Bounds) -> Choices[Any]:
        return (yield Choice(name, (1.0, 2.0) if self.default is REQUIRED else [self.default]))


@dataclass(frozen=True)
class Text(Attribute):
    """One of `options`, or any text if there are none."""

    options: Sequence[str] = ()

    def convert(self, value: Any) -> str:
        value = "" if value == "void" else value  # Relay's two spellings of "no dtype"
        if not isinstance(value, str) or (self.options and value not in self.options):
            refusal = UnsupportedOperation if isinstance(value, str) else ValueError
            raise refusal(" or ".join(map(repr, self.options)) or "text")
        return value

    def choose_blindly(self, name: str, bounds: Bounds) -> Choices[Any]:
        return (
            yield Choice(
                name, [self.default] if self.default == "" else self.options or [self.default]
            )
        )


@dataclass(frozen=True)
class Int(Attribute):
    """A whole number; with no `least` it is an axis or an index. `bound` names its bound."""

    least: int | None = None
    bound: str = "dim"

    def convert(self, value: Any) -> Any:
        if type(value) is not int and not isinstance(value, np.integer):
            raise ValueError("a whole number")
        if self.least is not None and value < self.least:
            raise UnsupportedOperation(f"at least {self.least}")
        if not -(1 << 63) <= value < 1 << 63:
            raise ValueError("within 64 bits")
        return int(value)

    def choose_blindly(self, name: str, bounds: Bounds) -> Choices[Any]:
        if self.default is None and self.least == 1:  # It follows from the operands.
            return None
        return (yield self._domain(name, bounds))

    def _domain(self, name: str, bounds: Bounds) -> Choice:
        if self.least is None:
            return among(name, range(-bounds.rank, bounds.rank))
        return among(name, range(self.least, getattr(bounds, self.bound) + 1))


@dataclass(frozen=True)
class Ints(Int):
    """A list of whole numbers. Where `length` is set, a single number is repeated."""

    length: int | None = None

    def convert(self, value: Any) -> Any:
        items = value if isinstance(value, tuple | list | range) else [value]
        converted = tuple([Int.convert(self, item) for item in items])
        return converted if self.length in (None, len(items)) else self._extend(converted)

    def choose_blindly(self, name: str, bounds: Bounds) -> Choices[Any]:
        if self.default is None and self.least == 1:
            return None
        items = []
        for _ in range(self.length or (yield Choice("rank", range(1, bounds.rank + 1)))):
            items.append((yield self._domain(name, bounds)))
        return tuple(items)

    def _extend(self, items: tuple[int, ...]) -> tuple[int, ...]:
        if len(items) != 1 or self.length is None:
            raise UnsupportedOperation(f"{self.length} whole numbers")
        return items * self.length


@dataclass(frozen=True)
class Padding(Ints):
    """All the leading pads and then all the trailing ones. One list may serve for both."""

    least: int | None = 0
    bound: str = "padding"

    def _extend(self, items: tuple[int, ...]) -> tuple[int, ...]:
        return items * 2 if 2 * len(items) == self.length else super()._extend(items)


@dataclass(frozen=True)
class Pairs(Attribute):
    """A list of [before, after] pairs."""

    def convert(self, value: Any) -> tuple[tuple[int, int], ...]:
        if not isinstance(value, tuple | list):
            raise ValueError("a list of pairs")
        return tuple(_PAIR.convert(pair) for pair in value)

    def choose_blindly(self, name: str, bounds: Bounds) -> Choices[Any]:
        pairs = []
        for _ in range((yield Choice("rank", range(1, bounds.rank + 1)))):
            pairs.append((yield from Padding(length=2).choose_blindly(name, bounds)))
        return tuple(pairs)


@dataclass(frozen=True)
class IntOrInts(Ints):
    """A number or a list, which mean different things."""

    def convert(self, value: Any) -> Any:
        is_list = isinstance(value, tuple | list)
        return super().convert(value) if is_list else Int.convert(self, value)


@dataclass(frozen=True)
class Reals(Attribute):
    def convert(self, value: Any) -> tuple[float, ...]:
        if not isinstance(value, tuple | list):
            raise ValueError("a list of numbers")
        return tuple(map(Real().convert, value))


_PAIR = Ints(length=2)
