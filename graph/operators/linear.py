"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from relay_gym.graph.choices import Call, Choice, Choices, Scope, flag
from relay_gym.graph.ir import DTYPES, FLOATS, NUMBERS, Array, Node, Shape, TensorType, Value
from relay_gym.graph.operators.attributes import Flag, Int, Text
from relay_gym.graph.operators.elementwise import broadcast, floats_only
from relay_gym.graph.operators.numerics import Effort, Numerics
from relay_gym.graph.operators.registry import at_least, declare, exactly, require, support

OUT_DTYPE = Text("", ("", *DTYPES))
_NUMERICS = Numerics(
    product=True,
    terms=lambda node: node.inputs[0].shape[-2 if node.attrs.get("transpose_a") else -1],
)


def _effort(node: Node) -> Effort:
    return Effort(steps=node.outputs[0].size * _NUMERICS.terms(node))


def widened(x: Array) -> Array:
    """Products of small integers are summed in 64 bits, and cut to the result's type after."""
    return x if x.dtype.kind == "f" else x.astype("int64")


def multiplied(product: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """NumPy multiplies only floats quickly, so they stand in for integers while that is exact."""
    if "f" not in (a.dtype.kind, b.dtype.kind):
        x, y = a.astype(float), b.astype(float)
        if min(a.size, b.size) * np.abs(x).max() * np.abs(y).max() < 2**53:
            return np.asarray(product(x, y), "int64")
    return product(widened(a), widened(b))


def product_dtype(a: Value, b: Value, out_dtype: str) -> str:
    """In a type rule: the dtype to which both factors are converted, and which the result has."""
    dtypes = a.dtype, b.dtype, out_dtype or a.dtype
    support("bool" not in dtypes, "a product of booleans is not supported")
    cuts = dtypes[2] not in FLOATS and (a.dtype in FLOATS or b.dtype in FLOATS)
    support(not cuts, "a product of floats with an integer result is not supported")
    return dtypes[2]


def _swapped(shape: Shape, swap: bool) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2]) if swap else shape


def _infer_product(
    a: Value,
    b: Value,
    out_dtype: str,
    transpose_a: bool = False,
    transpose_b: bool = True,
    **_: Any,
) -> TensorType:
    """The defaults are those of `nn.dense`, which has neither attribute."""
    left, right = _swapped(a.shape, transpose_a), _swapped(b.shape, transpose_b)
    require(left[-1] == right[-2], f"the inner dimensions {left[-1]} and {right[-2]} differ")
    return TensorType(
        (*broadcast(left[:-2], right[:-2]), *left[-2:-1], right[-1]), product_dtype(a, b, out_dtype)
    )


def _product(
    a: Array, b: Array, transpose_a: bool = False, transpose_b: bool = True, **_: Any
) -> Array:
    return multiplied(np.matmul, a.mT if transpose_a else a, b.mT if transpose_b else b)


def _choose_right(
    scope: Scope, left: Shape, dtype: str, swap: bool, batch: Shape
) -> Choices[Value]:
    """A right operand of shape (*batch, inner, any), or its transpose if `swap`."""
    inner, rows = left[-1], math.prod(left[:-1])

    def fits(shape: Shape) -> bool:
        if len(shape) != len(batch) + 2:
            return False
        *leading, first, last = _swapped(shape, swap)
        return tuple(leading) == batch and first == inner and rows * last <= scope.bounds.size

    def new_shape() -> Choices[Shape]:
        units = yield scope.dim(max(rows, inner * (batch[0] if batch else 1)), "units")
        return _swapped((*batch, inner, units), swap)

    return scope.operand(dtype, fits, new_shape)


def _choose_dense(scope: Scope, x: Value) -> Choices[Call]:
    return [x, (yield from _choose_right(scope, x.shape, x.dtype, True, ()))], {}


def _choose_matmul(scope: Scope, x: Value) -> Choices[Call]:
    swap_a, swap_b = (yield flag("transpose_a")), (yield flag("transpose_b"))
    batch = ((yield Choice("dim", sorted({1, x.shape[0]}))),) if len(x.shape) == 3 else ()
    right = yield from _choose_right(scope, _swapped(x.shape, swap_a), x.dtype, swap_b, batch)
    return [x, right], {"transpose_a": swap_a, "transpose_b": swap_b}


def _declare_product(name: str, right_rank: int, **details: Any) -> None:
    def infer(a: Value, b: Value, **attrs: Any) -> TensorType:
        require(len(b.shape) == right_rank, f"the second operand must have rank {right_rank}")
        return _infer_product(a, b, **attrs)

    usual = {"operands": 2, "dtypes": NUMBERS, "generated_for": floats_only, "mixes_dtypes": True}
    declare(name, _product, infer=infer, numerics=_NUMERICS, effort=_effort, **(usual | details))


_UNITS = {"units": Int(None, least=1), "out_dtype": OUT_DTYPE}
_TRANSPOSES = {"transpose_a": Flag(False), "transpose_b": Flag(False)}

_declare_product(
    "nn.dense",
    2,
    attrs=_UNITS,
    implied=lambda a, b, **_: {"units": b.shape[0]},
    choices=_choose_dense,
    ranks=at_least(1),
    generated_for=lambda rank, dtype: rank >= 2 and floats_only(rank, dtype),
    configurations=48,
)
_declare_product(
    "nn.matmul",
    2,
    attrs=_UNITS | _TRANSPOSES,
    implied=lambda a, b, transpose_b, **_: {"units": b.shape[0 if transpose_b else 1]},
    choices=_choose_matmul,
    ranks=at_least(2),
    any_rank_in_relay=True,
    generated_for=lambda rank, dtype: rank == 2 and floats_only(rank, dtype),
    configurations=256,
)
_declare_product(
    "nn.batch_matmul",
    3,
    attrs={"out_dtype": OUT_DTYPE} | _TRANSPOSES,
    choices=_choose_matmul,
    ranks=exactly(3),
)
