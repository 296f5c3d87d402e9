"""Writing TIR statement by statement. What is known at compile time stays a Python number."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tvm import tirx

from relay_gym.compilers.kernels.panels import Columns
from relay_gym.compilers.kernels.views import Digits, View

Expr = Any
"""A TIR expression, or an int."""

LINE = 16
"""Elements in a cache line."""

_MOST_ON_STACK = 8192
_LONGEST_SHUFFLED_STRIDE = 4


class Code:
    def __init__(self) -> None:
        self._blocks: list[list[Any]] = [[]]

    def add(self, statement: Any) -> None:
        self._blocks[-1].append(statement)

    def body(self) -> Any:
        """The statements of the innermost open block, which this closes."""
        statements = self._blocks.pop() or [tirx.Evaluate(0)]
        return tirx.SeqStmt(statements) if len(statements) > 1 else statements[0]

    def let(self, value: Expr, name: str = "v") -> Expr:
        """A variable that holds `value`."""
        if isinstance(value, int | tirx.Var):
            return value
        self.add(tirx.Bind(variable := tirx.Var(name, value.ty), value))
        return variable

    def opaque(self, value: Expr) -> Expr:
        """Like `let`, by way of a place on the stack, which LLVM removes again.

        TVM's analyser writes out the value of every variable. For a chain of steps that each use
        the last one twice, that would take exponential time.
        """
        if isinstance(value, tirx.Var) or is_number(value):
            return value
        self.store(place := self.buffer("step", 1, *kind_of(value)), 0, value)
        return self.let(read(place, 0))

    def hidden(self, count: int) -> Expr:
        """A number that LLVM does not know."""
        return self.let(converted(fenced(tirx.const(count, "float32")), "int32"))

    def buffer(self, name: str, size: int, lanes: int = 1, dtype: str = "float32") -> Any:
        """Memory for the rest of the block. Only what is on the stack can stay in registers."""
        buffer = tirx.decl_buffer((size,), vector_type(dtype, lanes), name, layout=None)
        on_stack = size * lanes <= _MOST_ON_STACK
        if on_stack and lanes == 1 and size > LINE:  # TVM aligns it only as far as its type.
            lines = self.buffer(name, math.ceil(size / LINE), LINE, dtype)
            self.add(tirx.DeclBuffer(buffer, data=lines.data))
            return buffer
        marks = {"disable_lower_builtin": tirx.const(on_stack, "bool")}
        self.add(tirx.AllocBuffer(buffer, annotations=marks))
        return buffer

    def store(self, buffer: Any, index: Expr, value: Expr) -> None:
        self.add(tirx.BufferStore(buffer, value, [index]))

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """A function of its own, for which LLVM has all registers free."""
        self._blocks.append([])
        yield
        body = self.body()
        self.add(tirx.AttrStmt(0, "compute_scope", "apart", body))
        self.let(tirx.const(0, "int32"))  # Or TVM leaves a wrong debug location, and fails.

    @contextlib.contextmanager
    def loop(self, name: str, start: Expr, stop: Expr, parallel: bool = False) -> Iterator[Expr]:
        extent = stop - start
        if isinstance(extent, int) and extent == 1:
            yield start
            return
        self._blocks.append([])
        yield self.let((variable := tirx.Var(name, "int32")) + start, name)
        kind = tirx.ForKind.PARALLEL if parallel else tirx.ForKind.SERIAL
        loop = tirx.For(variable, 0, extent, kind, self.body())
        self.add(loop)

    @contextlib.contextmanager
    def loops(self, extents: Sequence[Expr], shared: int = 0) -> Iterator[list[Expr]]:
        """Nested loops. The threads share out the first `shared` of them."""
        with contextlib.ExitStack() as nest:
            tasks = math.prod(extents[:shared])
            task, indices = nest.enter_context(self.loop("task", 0, tasks, True)), []
            for extent in extents[:shared]:
                tasks //= extent
                indices.append(self.let(modulo(divide(task, tasks), extent), "i"))
            yield indices + [nest.enter_context(self.loop("i", 0, n)) for n in extents[shared:]]

    @contextlib.contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        self._blocks.append([])
        yield
        statement = tirx.IfThenElse(condition, self.body(), None)
        self.add(statement)

    @contextlib.contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other branch of the `when` just before."""
        first = self._blocks[-1].pop()
        self._blocks.append([])
        yield
        statement = tirx.IfThenElse(first.condition, first.then_case, self.body())
        self.add(statement)


class Tensor(NamedTuple):
    """A buffer seen through a view. Vectors lie along the last axis."""

    buffer: Any
    view: View
    line: int = 0
    """As in `Columns`."""

    def at(self, *indices: Expr) -> Tensor:
        """What is left when the first axes are fixed."""
        offset = sum(map(place, self.view.axes, indices), self.view.offset)
        return self._replace(view=View(self.view.axes[len(indices) :], offset))

    def bound(self, code: Code) -> Tensor:
        """With its offset computed once."""
        return self._replace(view=self.view._replace(offset=code.let(self.view.offset, "base")))

    def moved(self, by: Expr) -> Tensor:
        return self._replace(view=self.view._replace(offset=self.view.offset + by))

    def load(self, column: Expr, lanes: int) -> Expr:
        if self.view.axes[0] in ((), ((self.view.shape[0], 0),)):
            return splat(read(self.buffer, self.view.offset), lanes)
        indices, stride = self.indices(column, lanes), self.view.innermost(0)[1]
        if not (isinstance(indices, tirx.Ramp) and 1 < stride <= _LONGEST_SHUFFLED_STRIDE <= lanes):
            return read(self.buffer, indices)
        # Whole vectors that reach from the first element to the last, and no further.
        starts = [i * lanes for i in range(stride - 1)] + [(lanes - 1) * (stride - 1)]
        vectors = [read(self.buffer, ramp(indices.base + start, lanes)) for start in starts]
        wanted = (i * stride for i in range(lanes))
        picks = [at if at < lanes * (stride - 1) else at + stride - 1 for at in wanted]
        return tirx.Shuffle(vectors, picks)

    def store(self, code: Code, column: Expr, lanes: int, value: Expr) -> None:
        code.store(self.buffer, self.indices(column, lanes), value)

    def indices(self, column: Expr, lanes: int) -> Expr:
        (digits,), (extent, stride) = self.view.axes, self.view.innermost(0)
        if len(digits) > 1 and extent % (self.line or lanes):
            return self.view.offset + place(digits, ramp(column, lanes))
        return ramp(self.view.offset + place(digits, column), lanes, stride if digits else 0)


def place(digits: Digits, index: Expr) -> Expr:
    """How far into its buffer an index along one axis leads."""
    total = 0
    for extent, stride in reversed(digits[1:]):
        total, index = total + modulo(index, extent) * stride, divide(index, extent)
    return total + index * digits[0][1] if digits else 0


def column_starts(code: Code, columns: Columns, tile: Expr) -> list[Expr]:
    """Where each vector of a tile starts, as in `Columns.indices`."""
    return [code.let(column_start(columns, tile, v), "column") for v in range(columns.vectors)]


def column_start(columns: Columns, tile: Expr, vector: Expr = 0) -> Expr:
    first = tile * columns.vectors
    if columns.all_vectors % columns.vectors:
        first = least(first, columns.all_vectors - columns.vectors)
    number, line, lanes = first + vector, columns.line or columns.extent, columns.lanes
    if line == columns.extent:
        return least(number * lanes, line - lanes) if line % lanes else number * lanes
    count = math.ceil(line / lanes)
    return divide(number, count) * line + least(modulo(number, count) * lanes, line - lanes)


def read(buffer: Any, index: Expr) -> Expr:
    return tirx.BufferLoad(buffer, [index])


def ramp(start: Expr, lanes: int, stride: int = 1) -> Expr:
    return tirx.Ramp(start, stride, lanes) if lanes > 1 else start


def splat(value: Expr, lanes: int, dtype: str = "float32") -> Expr:
    """`dtype` is that of a Python number."""
    if isinstance(value, float | int):
        value = tirx.const(float(value) if dtype[0] == "f" else int(value), vector_type(dtype, 1))
    return tirx.Broadcast(value, lanes) if lanes > 1 else value


def vector_type(dtype: str, lanes: int) -> str:
    """A truth is a byte that is 0 or 1, as in memory."""
    return dtype.replace("bool", "uint8") + f"x{lanes}" * (lanes > 1)


def kind_of(value: Expr) -> tuple[int, str]:
    """Its lanes, and the type of each."""
    return value.ty.dtype.lanes, str(value.ty.dtype).partition("x")[0]


def converted(value: Expr, dtype: str) -> Expr:
    lanes, old = kind_of(value)
    return value if old == dtype else tirx.Cast(vector_type(dtype, lanes), value)


def fenced(value: Expr) -> Expr:
    """The same floats, which LLVM takes as they are."""
    return tirx.call_llvm_pure_intrin(str(value.ty.dtype), "llvm.arithmetic.fence", value)


def is_number(value: Expr) -> bool:
    """Whether it is a constant, alone or in every lane."""
    value = value.value if isinstance(value, tirx.Broadcast) else value
    return isinstance(value, tirx.FloatImm | tirx.IntImm)


def across(code: Code, combine: Callable[..., Expr], vector: Expr, lanes: int) -> Expr:
    """Combine the lanes of a vector, half with half."""
    while lanes > 1:
        vector, lanes = code.let(vector), lanes // 2
        vector = combine(*(tirx.Shuffle([vector], list(range(i, i + lanes))) for i in (0, lanes)))
    return vector


def divide(a: Expr, b: int) -> Expr:
    """Of numbers that are not negative, which spares the machine a correction."""
    return a // b if isinstance(a, int) else tirx.truncdiv(a, b)


def modulo(a: Expr, b: int) -> Expr:
    return a % b if isinstance(a, int) else 0 if b == 1 else tirx.truncmod(a, b)


def least(a: Expr, b: Expr) -> Expr:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.min(a, b)


def most(a: Expr, b: Expr) -> Expr:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.max(a, b)
