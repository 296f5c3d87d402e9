"""Terms: the typed expressions that rules take apart and put together.

Axes count from the end, as broadcasting aligns them, and reductions keep their axes. So an operator
means the same on an operand of any rank, and a rule can move it without changing it.
"""

from __future__ import annotations

import functools
import hashlib
import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from relay_gym.core.errors import TypeCheckError
from relay_gym.graph.ir import Array, Attrs, Node, Shape, Value
from relay_gym.graph.operators import get_operator
from relay_gym.graph.rules.costs import node_cost

LARGEST = 1 << 26
"""No rule makes a tensor of more elements out of smaller ones."""
REDUCTIONS = ("sum", "mean", "max", "min")
ALONG_ONE_AXIS = ("take", "concatenate", "nn.softmax", "nn.log_softmax", "nn.layer_norm")
AGGREGATE = "aggregate"
"""The sum of the rows that have the same index: a `scatter_elements` that adds to zeros."""


class Mismatch(TypeCheckError):
    """A term cannot be made, so the rule that wanted it does not apply."""


class Type(NamedTuple):
    shape: Shape
    dtype: str
    other: Shape
    """The shape when the program's unknown sizes have other values. Terms must fit both."""


class Op(NamedTuple):
    """An operator with its attributes. Calling it makes a term, or a pattern of patterns."""

    name: str
    attrs: tuple[tuple[str, Any], ...] = ()
    axes: Shape = ()
    """Those along which it works. It treats all positions along the others alike."""
    closed: int | None = None
    """For an operation that rules must leave as it is: which of its results this is."""

    def __call__(self, *src: Any) -> Any:
        return src[0].applied(self, src)

    def attr(self, name: str) -> Any:
        return dict(self.attrs)[name]

    def changed(self, **attrs: Any) -> Op:
        return self._replace(attrs=tuple((dict(self.attrs) | attrs).items()))

    def relay_attrs(self, rank: int) -> dict[str, Any]:
        """The attributes as a graph has them, for a first operand of this rank."""
        attrs, axes = dict(self.attrs), [rank + axis for axis in self.axes]
        if min(axes, default=0) < 0:
            raise Mismatch
        if axes and self.name in REDUCTIONS:
            return attrs | {"axis": axes, "keepdims": True}
        if axes and self.name == "strided_slice":
            return attrs | {"axes": axes}
        return attrs | {"axis": axes[0]} if axes and self.name in ALONG_ONE_AXIS else attrs


def op(name: str, **attrs: Any) -> Op:
    """An operator of the graphs, such as `op("exp")`, for either side of a rule."""
    return Op(name, tuple(get_operator(name).complete(attrs).items()))


ADD, SUBTRACT, MULTIPLY, DIVIDE, MATMUL = map(
    op, ("add", "subtract", "multiply", "divide", "matmul")
)
COMMUTATIVE = frozenset(("add", "multiply", "maximum", "minimum"))


class Arithmetic:
    """Python's operators, for terms and patterns alike."""

    __slots__ = ()

    def applied(self, op: Op, src: tuple[Any, ...]) -> Self:
        raise NotImplementedError

    def __add__(self, other: Self) -> Self:
        return self.applied(ADD, (self, other))

    def __sub__(self, other: Self) -> Self:
        return self.applied(SUBTRACT, (self, other))

    def __mul__(self, other: Self) -> Self:
        return self.applied(MULTIPLY, (self, other))

    def __truediv__(self, other: Self) -> Self:
        return self.applied(DIVIDE, (self, other))

    def __matmul__(self, other: Self) -> Self:
        return self.applied(MATMUL, (self, other))


class Term(Arithmetic):
    """An operator on other terms, or, if its `id` is not negative, the name of a program's node.

    It is `fixed` if it depends on weights alone. Only a constant has `data`, since a run may
    replace a parameter.
    """

    __slots__ = ("cost", "data", "fixed", "id", "op", "src", "type")

    def __init__(
        self,
        op: Op,
        src: tuple[Term, ...],
        type_: Type,
        fixed: bool,
        cost: int = 0,
        data: Array | None = None,
        id_: int = -1,
    ) -> None:
        self.op, self.src, self.type, self.fixed = op, src, type_, fixed
        self.cost, self.data, self.id = cost, data, id_

    def applied(self, op: Op, src: tuple[Term, ...]) -> Term:
        if op.name == "matmul" and min(src[0].rank, src[1].rank) < 2:  # A bias is one row.
            src = (src[0].ranked(2), src[1].ranked(2))
        if (typed := _typed(op, *[each.type for each in src])) is None:
            raise Mismatch
        for each in src:
            if not each.fixed:
                return Term(op, src, typed[0], False, typed[1])
        return Term(op, src, typed[0], True)

    def over(self, src: tuple[Term, ...]) -> Term:
        """The same operation on other operands of the same types."""
        return Term(self.op, src, self.type, self.fixed, self.cost, self.data)

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def dims(self) -> Shape:
        """The shape, with -1 for each size that is unknown until the program runs."""
        shape, _, other = self.type
        if shape == other:
            return shape
        return tuple(a if a == b else -1 for a, b in zip(shape, other, strict=True))

    def dim(self, axis: int) -> int:
        """A size that is known. It is 1 along an axis that only broadcasting would add."""
        if (size := self.dims[axis] if -axis <= self.rank else 1) < 0:
            raise Mismatch
        return size

    def flat(self, *axes: int) -> bool:
        """Whether it broadcasts along all these axes."""
        dims = self.dims
        return all(dims[axis] == 1 for axis in axes if -axis <= len(dims))

    def is_all(self, number: float) -> bool:
        """Whether it is a constant that holds only this number."""
        data = self.data
        return data is not None and data.flat[0] == number and bool((data == number).all())

    def like(self, data: ArrayLike) -> Term:
        """A constant of this term's dtype."""
        return constant(np.asarray(data, self.type.dtype))

    def reshape(self, *dims: int) -> Term:
        if dims == self.dims and dims.count(-1) < 2:
            return self
        return self.applied(Op("reshape", (("newshape", dims),)), (self,))

    def ranked(self, rank: int) -> Term:
        """With at least this rank, as broadcasting would give it."""
        return self if self.rank >= rank else self.reshape(*[1] * (rank - self.rank), *self.dims)

    def transpose(self, *order: int) -> Term:
        """One that moves only axes of size 1 is a reshape."""
        x = self.ranked(len(order))
        dims = x.dims
        moved = [axis for axis in order if dims[axis] != 1]
        if len(order) == x.rank and moved == sorted(moved):
            return self.reshape(*[dims[axis] for axis in order])
        return x.applied(Op("transpose", (("axes", order),)), (x,))

    @property
    def mT(self) -> Term:
        rank = max(self.rank, 2)
        return self.transpose(*range(rank - 2), rank - 1, rank - 2)

    def slice(self, axis: int, taken: range) -> Term:
        if taken == range(self.dim(axis)):
            return self
        attrs = ("begin", (taken.start,)), ("end", (taken[-1] + 1,)), ("strides", (taken.step,))
        return self.applied(Op("strided_slice", attrs, (axis,)), (self,))

    def sum(self, *axes: int) -> Term:
        return self.applied(Op("sum", (), tuple(sorted(axes))), (self,))


def concatenate(axis: int, *parts: Term) -> Term:
    return parts[0].applied(Op("concatenate", (), (axis,)), parts) if parts[1:] else parts[0]


def taken_by(slicing: Op) -> range:
    """The positions that a slice takes along its axis."""
    return range(*(value[0] for _, value in slicing.attrs))


def constant(data: Array) -> Term:
    """Equal constants have equal operators, so that a program holds each once."""
    digest = hashlib.sha256(data.tobytes()).digest()
    identity = ("type", (data.shape, data.dtype.name)), ("digest", digest)
    type_ = Type(data.shape, data.dtype.name, data.shape)
    return Term(Op("constant", identity, closed=0), (), type_, True, data=data)


@functools.lru_cache(maxsize=1 << 16)
def _typed(op: Op, *types: Type) -> tuple[Type, int] | None:
    """The type and the cost of an operation, if it is well-typed at both sizes."""
    try:
        node = other = _node(op, [Value(0, each.shape, each.dtype) for each in types])
        if any(each.shape != each.other for each in types):
            if op.name == AGGREGATE:  # A graph has its sizes as attributes.
                return None
            other = _node(op, [Value(0, each.other, each.dtype) for each in types])
    except TypeCheckError:
        return None
    result = node.outputs[0]
    if result.size > max(LARGEST, *(math.prod(each.shape) for each in types)):
        return None
    return Type(result.shape, result.dtype, other.outputs[0].shape), node_cost(node)


def _node(op: Op, operands: list[Value]) -> Node:
    attrs = op.relay_attrs(len(operands[0].shape))
    if op.name == AGGREGATE:
        shape, (axis,) = list(operands[0].shape), op.axes
        if (shape[axis],) != operands[1].shape:
            raise Mismatch
        shape[axis] = attrs["count"]
        types = [operands[0].type._replace(shape=tuple(shape))]
    else:
        attrs, types = get_operator(op.name).check(operands, attrs)
    return Node(op.name, tuple(operands), Attrs(attrs), (Value(0, *types[0]),))
