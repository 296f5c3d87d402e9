"""NumPy's general products: `matmul` and `einsum`."""

from __future__ import annotations

import collections
import math
import re
import string

import numpy as np

from relay_gym.core.errors import TypeCheckError
from relay_gym.graph.choices import Call, Choice, Choices, Scope, among, flag
from relay_gym.graph.ir import NUMBERS, Array, Node, Shape, TensorType, Value
from relay_gym.graph.operators.attributes import Text
from relay_gym.graph.operators.elementwise import broadcast, floats_only
from relay_gym.graph.operators.linear import OUT_DTYPE, multiplied, product_dtype, widened
from relay_gym.graph.operators.numerics import Effort, Numerics
from relay_gym.graph.operators.registry import at_least, declare, require


def _product_shape(a: Shape, b: Shape) -> Shape:
    require(a and b, "a scalar has no matrix product")
    inner = b[-2:][0]
    require(a[-1] == inner, f"the inner dimensions {a[-1]} and {inner} differ")
    return (*broadcast(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:])


def _choose_matmul(scope: Scope, x: Value) -> Choices[Call]:
    """The main operand may stand on either side, so any result can be a right operand."""
    step = -1 if (yield flag("swap")) else 1
    inner = x.shape[-1] if step == 1 else x.shape[-2:][0]

    def fits(shape: Shape) -> bool:
        if not shape or inner != (shape[-2:][0] if step == 1 else shape[-1]):
            return False
        try:
            return math.prod(_product_shape(*(x.shape, shape)[::step])) <= scope.bounds.size
        except TypeCheckError:
            return False

    def new_shape() -> Choices[Shape]:
        rank = yield Choice("rank", range(1, min(max(len(x.shape), 2), scope.bounds.rank) + 1))
        if rank == 1:
            return (inner,)
        batch = []
        for dim in x.shape[-rank:-2]:
            batch.append((yield Choice("dim", sorted({1, dim}))))
        units = yield scope.dim(max(x.size // inner, math.prod(batch) * inner), "units")
        return (*batch, *(inner, units)[::step])

    return [x, (yield from scope.operand(x.dtype, fits, new_shape))][::step], {}


declare(
    "matmul",
    lambda a, b, out_dtype: multiplied(np.matmul, a, b),
    attrs={"out_dtype": OUT_DTYPE},
    infer=lambda a, b, out_dtype: TensorType(
        _product_shape(a.shape, b.shape), product_dtype(a, b, out_dtype)
    ),
    choices=_choose_matmul,
    effort=lambda node: Effort(steps=node.outputs[0].size * node.inputs[0].shape[-1]),
    operands=2,
    dtypes=NUMBERS,
    ranks=at_least(1),
    generated_for=floats_only,
    numerics=Numerics(terms=lambda node: node.inputs[0].shape[-1], product=True, overflowing=True),
)

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


def _labels(term: str, hidden: int) -> list[str]:
    """A label for each axis. Those of an ellipsis are numbered from its end."""
    before, dots, after = term.partition("...")
    return [*before, *(str(axis) for axis in range(-hidden, 0) if dots), *after]


def einsum_labels(
    shapes: list[Shape], equation: str
) -> tuple[list[list[str]], list[str], dict[str, int]]:
    """The labels of each operand and of the result, and the size of each label."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms, most_hidden = left.split(","), 0
    require(all(map(_TERM.fullmatch, [*terms, right])), f"{equation!r:.80} is no equation")
    require(len(terms) == len(shapes), "the equation needs a term for each operand")
    sizes: dict[str, int] = {}
    given = []
    for term, shape in zip(terms, shapes, strict=True):
        hidden = len(shape) - len(term.replace(".", ""))
        labels, most_hidden = _labels(term, hidden), max(most_hidden, hidden)
        require(len(labels) == len(shape), f"the term {term!r:.80} does not fit the shape {shape}")
        given.append(labels)
        own = dict(zip(labels, shape, strict=True))
        require(tuple(map(own.get, labels)) == shape, "a diagonal needs axes of one size")
        sizes |= {key: broadcast((sizes.get(key, 1),), (dim,))[0] for key, dim in own.items()}
    if not arrow:
        counts = collections.Counter(filter(str.isalpha, left))
        right = "..." + "".join(sorted(key for key in counts if counts[key] == 1))
    result = _labels(right, most_hidden)
    require("..." in right or not most_hidden, "the result needs an ellipsis")
    require(len(set(result) & set(sizes)) == len(result), "a result's label is new or repeated")
    return given, result, sizes


def _infer_einsum(*operands: Value, equation: str) -> TensorType:
    _, result, sizes = einsum_labels([value.shape for value in operands], equation)
    return TensorType(tuple(sizes[label] for label in result), operands[0].dtype)


def _einsum_terms(node: Node) -> int:
    *_, sizes = einsum_labels([value.shape for value in node.inputs], node.attrs["equation"])
    return math.prod(sizes.values()) // node.outputs[0].size


def _einsum(*operands: Array, equation: str) -> Array:
    is_large = sum(x.size for x in operands) > 1 << 16  # Then it pays to plan matrix products.
    return np.asarray(np.einsum(equation, *map(widened, operands), optimize=is_large))


def _choose_einsum(scope: Scope, x: Value) -> Choices[Call]:
    rank = len(x.shape)
    axis = yield Choice("axis", range(rank))
    dim, term = x.shape[axis], string.ascii_lowercase[:rank]
    label, rest = term[axis], term.replace(term[axis], "")
    twins = [term[other] for other in range(rank) if other != axis and x.shape[other] == dim]
    forms = ["sum", "transpose", "dot", "vector", *["matrix"] * (scope.bounds.rank > 1)]
    form = yield Choice("mode", forms + ["diagonal"] * bool(twins))
    if form == "sum":
        return [x], {"equation": f"{term}->{rest}"}
    if form == "transpose":
        return [x], {"equation": f"{term[: axis + 1]}...->...{term[axis::-1]}"}
    if form == "diagonal":
        return [x], {"equation": f"{term.replace(label, twins[0])}->{rest}"}
    if form == "matrix":
        most = min(scope.bounds.dim, scope.bounds.size // max(x.size // dim, dim))
        shape: Shape = ((yield among("units", range(1, most + 1))), dim)
        equation = f"{term},z{label}->{term.replace(label, 'z')}"
    elif form == "dot":
        shape, equation = x.shape, f"{term},{term}->{rest}"
    else:
        shape, equation = (dim,), f"{term},{label}"
    return [x, (yield from scope.weight(shape, x.dtype))], {"equation": equation}


declare(
    "einsum",
    _einsum,
    attrs={"equation": Text("")},
    infer=_infer_einsum,
    choices=_choose_einsum,
    effort=lambda node: Effort(steps=node.outputs[0].size * _einsum_terms(node) * len(node.inputs)),
    operands=None,
    dtypes=NUMBERS,
    generated_for=lambda rank, dtype: rank >= 1 and floats_only(rank, dtype),
    numerics=Numerics(terms=_einsum_terms, overflowing=True),
)
