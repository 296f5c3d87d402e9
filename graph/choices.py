"""Small choices with finite domains, from which operations are put together.

An operator describes its choices as a Python generator: it yields a `Choice` and is sent the
option that was taken. Every option that it offers can be completed to a well-typed operation.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, TypeVar

import numpy as np

from relay_gym.core.errors import UsageError, unknown, whole_number
from relay_gym.graph.ir import DTYPES, FLOATS, Array, Shape, Value

T = TypeVar("T")

MAX_OPTIONS = 32
"""An attribute offers at most this many options; a larger domain is thinned evenly."""


class Choice(NamedTuple):
    """A question and its allowed answers, of which there is at least one."""

    name: str
    options: Sequence[Any]


Choices = Generator[Choice, Any, T]
Call = tuple[Sequence[Value], dict[str, Any]]
"""The operands and attributes of one operation."""


class New(enum.Enum):
    """The options for an operand that does not exist yet."""

    PARAMETER = "parameter"
    CONSTANT = "constant"


@dataclass(frozen=True)
class Bounds:
    """The limits on generated graphs. Type rules ignore them."""

    rank: int = 5
    dim: int = 4
    """The largest dimension of a new input, and of a weight's free dimensions."""
    kernel: int = 3
    stride: int = 2
    padding: int = 2
    dilation: int = 2
    variadic: int = 4
    size: int = 4096
    """The most elements in any tensor."""
    dtypes: tuple[str, ...] = FLOATS
    """The element types of new inputs. Casts and comparisons lead to the others."""
    channels_last: bool = True
    """Whether NHWC and its like are offered beside NCHW."""

    def __post_init__(self) -> None:
        limits = {"rank": 8, "dim": 1024, "size": 1 << 24, "variadic": 16}
        for name in ("rank", "dim", "kernel", "stride", "padding", "dilation", "variadic", "size"):
            least = 0 if name == "padding" else 1
            whole_number(f"the bound {name}", getattr(self, name), least, limits.get(name, 11))
        dtypes = (self.dtypes,) if isinstance(self.dtypes, str) else tuple(self.dtypes)
        if not dtypes:
            raise UsageError("the bound dtypes must name at least one type")
        for dtype in dtypes:
            if dtype not in DTYPES:
                raise unknown("dtype", dtype, DTYPES)
        object.__setattr__(self, "dtypes", dtypes)

    @classmethod
    def of(cls, given: Bounds | dict[str, Any] | None) -> Bounds:
        """Bounds from a dict of the limits that differ from the defaults."""
        if isinstance(given, Bounds):
            return given
        names = [field.name for field in fields(cls)]
        if not isinstance(given, dict | None):
            raise UsageError(f"bounds must be a dict with some of {', '.join(names)}")
        for name in given or {}:
            if name not in names:
                raise unknown("bound", name, names)
        return cls(**(given or {}))


class Scope:
    """What an operator's choices draw on: the bounds, existing values, and new weights."""

    def __init__(self, bounds: Bounds, values: Sequence[Value], next_id: int) -> None:
        self.bounds = bounds
        self.values = values
        self.new_values: list[Value] = []
        self._next_id = next_id

    def operand(
        self,
        dtype: str,
        fits: Callable[[Shape], bool],
        new_shape: Callable[[], Choices[Shape]],
    ) -> Choices[Value]:
        """An existing value whose shape `fits`, or a new one whose shape is then chosen."""
        existing = [value for value in self.values if value.dtype == dtype and fits(value.shape)]
        taken: Value | New = yield Choice("operand", [*existing, *_NEW])
        if isinstance(taken, Value):
            return taken
        return self.new(taken, (yield from new_shape()), dtype)

    def weight(self, shape: Shape, dtype: str) -> Choices[Value]:
        """An existing or new value of exactly this type."""
        existing = [value for value in self.values if value.shape == shape and value.dtype == dtype]
        taken: Value | New = yield Choice("operand", [*existing, *_NEW])
        return taken if isinstance(taken, Value) else self.new(taken, shape, dtype)

    def new(self, kind: New, shape: Shape, dtype: str, positive: bool = False) -> Value:
        """A new weight. A constant's data depends only on its type and its place in the graph."""
        if kind is New.PARAMETER:
            return self._append(shape, dtype, "parameter", None)
        start, size = (self._next_id * 131) % 1021, math.prod(shape)
        data = _noise(dtype, positive, (start + size).bit_length())[start : start + size]
        return self._append(shape, dtype, "constant", data.reshape(shape))

    def constant(self, data: Array) -> Value:
        """A new constant with this data."""
        data.flags.writeable = False
        return self._append(data.shape, data.dtype.name, "constant", data)

    def input(self, ranks: Sequence[int], dtype: str) -> Choices[Value]:
        """A new input of the graph."""
        return self._append((yield from self.shape(ranks)), dtype, "input", None)

    def shape(self, ranks: Sequence[int]) -> Choices[Shape]:
        """Any shape of one of these ranks within the bounds."""
        shape: Shape = ()
        for _ in range((yield Choice("rank", ranks))):
            shape += ((yield self.dim(math.prod(shape))),)
        return shape

    def dim(self, others: int, name: str = "dim") -> Choice:
        """A free dimension of a tensor whose other dimensions hold `others` elements."""
        return among(name, range(1, min(self.bounds.dim, self.bounds.size // others) + 1))

    def _append(self, shape: Shape, dtype: str, kind: Any, data: Array | None) -> Value:
        name = "" if kind == "constant" else f"{'x' if kind == 'input' else 'w'}{self._next_id}"
        self.new_values.append(Value(self._next_id, shape, dtype, kind, name, data))
        self._next_id += 1
        return self.new_values[-1]


_NEW = tuple(New)


def among(name: str, options: Sequence[Any]) -> Choice:
    """A choice from a domain of any size. The first and last option are always kept."""
    if (count := len(options)) <= MAX_OPTIONS:
        return Choice(name, options)
    return Choice(name, [options[i * (count - 1) // (MAX_OPTIONS - 1)] for i in range(MAX_OPTIONS)])


def flag(name: str) -> Choice:
    return Choice(name, (False, True))


def axis_of(x: Value) -> Choice:
    """Any axis of `x`, counted from either end."""
    return Choice("axis", range(-len(x.shape), len(x.shape)))


def subset(name: str, items: Sequence[T], least: int = 1) -> Choices[list[T]]:
    """At least `least` of the items, in their order."""
    taken: list[T] = []
    for index, item in enumerate(items):
        if len(items) - index <= least - len(taken) or (yield flag(name)):
            taken.append(item)
    return taken


@functools.cache
def divisors(number: int) -> tuple[int, ...]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return tuple(sorted({*small, *(number // d for d in small)}))


class Table:
    """A list of allowed rows, from which one is chosen a column at a time."""

    def __init__(self, names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        groups: dict[Any, list[Sequence[Any]]] = {}
        for first, *rest in rows:
            groups.setdefault(first, []).append(rest)
        self._choice = among(names[0], list(groups))
        self._rest = {key: Table(names[1:], rest) for key, rest in groups.items() if names[1:]}

    def choose(self) -> Choices[list[Any]]:
        row: list[Any] = []
        table: Table | None = self
        while table is not None:
            row.append((yield table._choice))
            table = table._rest.get(row[-1])
        return row


def sample_data(rng: np.random.Generator, shape: Shape, dtype: str, positive: bool) -> Array:
    """Tame data: floats of size 0.25 to 1.5, integers from 0 or 1 to 3, or random booleans."""
    if dtype == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype not in FLOATS:
        return np.asarray(rng.integers(int(positive), 4, shape), dtype)
    unit = rng.uniform(0 if positive else -1, 1, shape)
    return np.asarray(1.25 * unit + np.copysign(0.25, unit), dtype)


@functools.cache
def _noise(dtype: str, positive: bool, log_size: int) -> Array:
    data = sample_data(np.random.default_rng(0), (1 << log_size,), dtype, positive)
    data.flags.writeable = False
    return data
