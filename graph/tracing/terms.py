"""Terms: the symbolic tensors into which both back ends translate, and the graph that they make.

A term knows only how it was made. So a rule can look at its operands' origins, and whatever no
output needs never reaches the graph.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from relay_gym.core.errors import UsageError
from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.ir import DTYPES, Array, Attrs, Graph, Kind, Node, Shape, TensorType, Value
from relay_gym.graph.operators import OPERATORS, get_operator
from relay_gym.graph.reference import evaluate_node
from relay_gym.graph.tracing.errors import TraceError, Untranslatable

_serials = itertools.count()


@dataclass(eq=False, slots=True, repr=False)
class Operation:
    op: str
    operands: Sequence[Term]
    attrs: Attrs
    types: list[TensorType]
    serial: int


def _operator(op: str, reflected: bool = False) -> Callable[[Term, Term | float], Term]:
    def method(self: Term, other: Term | float) -> Term:
        pair = (self, as_term(other, self.dtype))
        return call(op, *(pair[::-1] if reflected else pair))

    return method


@dataclass(eq=False, slots=True, repr=False)
class Term:
    """A leaf, or result `index` of `operation`. A number beside a term takes the term's dtype.

    A result without an operation could not be translated. Its `name` says why, should it be used.
    """

    shape: Shape
    dtype: str
    kind: Kind = "result"
    name: str = ""
    data: Array | None = None
    varies: bool = False
    """Whether it depends on the inputs."""
    operation: Operation | None = None
    index: int = 0

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    def made_by(self, op: str) -> Operation | None:
        return self.operation if self.operation and self.operation.op == op else None

    def __neg__(self) -> Term:
        return call("negative", self)

    def __invert__(self) -> Term:
        return call("logical_not", self)

    def __abs__(self) -> Term:
        return call("abs", self)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __and__, __or__ = _operator("logical_and"), _operator("logical_or")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    equals, differs = _operator("equal"), _operator("not_equal")
    at_least, at_most = _operator("maximum"), _operator("minimum")


def leaf(kind: Kind, name: str, data: Array) -> Term:
    """An input like `data`, or a parameter or constant that holds it. Nothing is copied."""
    if data.dtype.name not in DTYPES:
        raise TraceError(f"{name or 'a value'} has the dtype {data.dtype}, which graphs lack")
    if kind == "input":
        return Term(data.shape, data.dtype.name, kind, name, varies=True)
    return Term(data.shape, data.dtype.name, kind, name, data)


def constant(data: Any, dtype: str | None = None) -> Term:
    with np.errstate(all="ignore"):
        array = np.array(data)
        return leaf("constant", "", array.astype(dtype or array.dtype, copy=False))


def cast(x: Term, dtype: str) -> Term:
    return x if x.dtype == dtype else call("cast", x, dtype=dtype)


def as_term(x: Any, dtype: str) -> Term:
    """A term or a number, as a term of this dtype."""
    return cast(x, dtype) if isinstance(x, Term) else constant(x, dtype)


def apply(op: str, *operands: Term, **given: Any) -> list[Term]:
    """All the results of an operator. On constants alone, they are constants."""
    if any(term.kind != "constant" for term in operands):
        return unfolded(op, *operands, **given)
    values = tuple([Value(0, term.shape, term.dtype) for term in operands])
    attrs, types = get_operator(op).check(values, given)
    node = Node(op, values, attrs, tuple(Value(0, *type_) for type_ in types))
    arrays = [np.asarray(term.data, float if term.is_float else None) for term in operands]
    results = zip(evaluate_node(node, arrays), types, strict=True)
    return [constant(result, type_.dtype) for result, type_ in results]


def unfolded(op: str, *operands: Term, **given: Any) -> list[Term]:
    """All the results of an operator, which the graph will compute."""
    attrs, types = get_operator(op).check([Value(0, t.shape, t.dtype) for t in operands], given)
    if any(term.size == 0 for term in operands):
        raise Untranslatable("a graph has no empty tensors")
    operation = Operation(op, operands, attrs, types, next(_serials))
    varies = any(term.varies for term in operands)
    return [
        Term(*type_, varies=varies, operation=operation, index=index)
        for index, type_ in enumerate(types)
    ]


def call(op: str, *operands: Term, **attrs: Any) -> Term:
    """The first result of a built-in operator."""
    return apply(built_in(op), *operands, **attrs)[0]


def built_in(op: str) -> str:
    """The name, unless it now stands for a user's operator, which may compute anything."""
    if not OPERATORS.is_built_in(op):
        raise UsageError(f"the built-in operator {op} is needed, and yours hides it: rename yours")
    return op


def to_graph(inputs: Sequence[Term], outputs: Sequence[Term], compact: bool = True) -> Graph:
    """The graph of all the inputs and of what the outputs need, in the order of the program.

    If it is `compact`, equal constants are one value, and none holds repeats.
    """
    assembly = _Assembly(compact)
    for term in inputs:
        assembly.value(term)
    for operation in sorted(_needed(outputs), key=lambda operation: operation.serial):
        assembly.append(operation)
    return assembly.builder.build([assembly.value(term) for term in outputs])


def _needed(outputs: Sequence[Term]) -> set[Operation]:
    found, pending = set(), list(outputs)
    while pending:
        operation = pending.pop().operation
        if operation is not None and operation not in found:
            found.add(operation)
            pending += operation.operands
    return found


class _Assembly:
    def __init__(self, compact: bool) -> None:
        self.builder, self._compact = GraphBuilder(), compact
        self._results: dict[Operation, tuple[Value, ...]] = {}
        self._leaves: dict[Term, Value] = {}
        self._constants: dict[object, Value] = {}
        self._suffixes: dict[str, Iterator[int]] = {}

    def append(self, operation: Operation) -> None:
        operands = [self.value(term) for term in operation.operands]
        results = self.builder.append(operation.op, operands, operation.attrs, operation.types)
        self._results[operation] = results

    def value(self, term: Term) -> Value:
        if term.operation is not None:
            return self._results[term.operation][term.index]
        if term not in self._leaves:
            self._leaves[term] = self._leaf(term)
        return self._leaves[term]

    def _leaf(self, term: Term) -> Value:
        if term.kind == "result":
            raise TraceError(term.name, place="")
        if term.size == 0:
            raise TraceError(f"{term.name or 'an output'} is empty: a graph has no empty tensors")
        if term.data is None:
            return self.builder.input(self._unique(term.name), term.shape, term.dtype)
        if term.kind == "parameter":
            name = self._unique(term.name)
            return self.builder.parameter(name, term.shape, term.dtype, term.data)
        if not self._compact:
            return self.builder.constant(term.data)
        core = _without_repeats(term.data)
        key = (term.shape, core.shape, term.dtype, core.tobytes())
        if key not in self._constants:
            value = self.builder.constant(core)
            if core.shape != term.shape:
                value = self.builder.call("broadcast_to", value, shape=term.shape)
            self._constants[key] = value
        return self._constants[key]

    def _unique(self, wanted: str) -> str:
        name = stem = re.sub(r"[^\w.]", "_", wanted)
        while name in self._suffixes:
            name = f"{stem}_{next(self._suffixes[stem])}"
        self._suffixes[name] = itertools.count(1)
        return name


def _without_repeats(data: Array) -> Array:
    """The least that broadcasts to `data`, so that a block of zeros stays small in Relay text."""
    for axis in range(data.ndim if data.size > 16 else 0):
        first = data.take([0], axis)
        data = first if (data == first).all() else data
    return data
