"""Arithmetic that both back ends share, composed from the graph's operators."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from relay_gym.graph.ir import Shape
from relay_gym.graph.tracing import scalars
from relay_gym.graph.tracing.errors import Untranslatable
from relay_gym.graph.tracing.scalars import Formula, in_float32, sigmoid, xor
from relay_gym.graph.tracing.shapes import (
    broadcast_to,
    concatenate,
    narrow,
    reshape,
    swap_axes,
)
from relay_gym.graph.tracing.terms import Term, apply, built_in, call, cast, constant


def clip(x: Term, low: Any, high: Any) -> Term:
    if all(isinstance(limit, int | float) for limit in (low, high)) and low <= high:
        return call("clip", x, a_min=low, a_max=high)
    x = x if low is None else x.at_least(low)
    return x if high is None else x.at_most(high)


def power(x: Term, exponent: Term) -> Any:
    number = scalars.number_in(exponent)
    if number in (1, 2, 3, 4):
        return functools.reduce(Term.__mul__, [x] * int(number))
    if number in (0.5, -0.5):
        return call("sqrt" if number == 0.5 else "rsqrt", x)
    return call("power", x, exponent)


def _rounding(formula: Formula) -> Formula:
    return lambda x: formula(x) if x.is_float else x


def _or_logical(op: str, logical: str) -> Formula:
    return lambda *xs: call(logical if xs[0].dtype == "bool" else op, *xs)


def _widened(op: str) -> Formula:
    """TVM has it for no float16."""
    return in_float32(functools.partial(call, op))


def _test(op: str) -> Formula:
    return lambda x: call(op, x if x.is_float else cast(x, "float64"))


def _comparison(op: str) -> Formula:
    return lambda *pair: call(op, *(cast(x, "int32") if x.dtype == "bool" else x for x in pair))


def _on_truth(formula: Formula) -> Formula:
    return lambda *operands: formula(*(cast(x, "bool") for x in operands))


_SAME_NAME = """
    cos divide erf exp left_shift log log10 log2 negative right_shift sign sin sqrt square subtract
    tan tanh
"""
INVERSES = {f"arc{name}": f"a{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tan2")}
"""NumPy's name for each, and that of graphs and of PyTorch."""
_SCANS = {"add": "cumsum", "multiply": "cumprod"}
_COMPARISONS = "equal not_equal less less_equal greater greater_equal"

ELEMENTWISE: dict[str, Formula] = {
    **{op: functools.partial(call, op) for op in _SAME_NAME.split()},
    **{op: _rounding(functools.partial(call, op)) for op in ("ceil", "floor", "trunc")},
    **{name: _widened(op) for name, op in INVERSES.items()},
    **{
        f"bitwise_{op}": _or_logical(f"bitwise_{op}", f"logical_{op}")
        for op in ("and", "or", "xor")
    },
    "absolute": abs,
    "add": _or_logical("add", "logical_or"),
    "arctanh": scalars.arctanh,
    "cosh": _widened("cosh"),
    "deg2rad": lambda x: x * (math.pi / 180),
    "erfc": scalars.erfc,
    "exp2": lambda x: call("power", constant(2, x.dtype), x),
    "expit": sigmoid,
    "expm1": scalars.expm1,
    "fabs": abs,
    "floor_divide": scalars.floor_divide,
    "fmod": scalars.fmod,
    "hypot": scalars.hypot,
    "invert": _or_logical("bitwise_not", "logical_not"),
    "log1p": scalars.log1p,
    "logaddexp": scalars.logaddexp,
    "maximum": _or_logical("maximum", "logical_or"),
    "minimum": _or_logical("minimum", "logical_and"),
    "multiply": _or_logical("multiply", "logical_and"),
    "positive": lambda x: x,
    "power": power,
    "rad2deg": lambda x: x * (180 / math.pi),
    "reciprocal": lambda x: 1 / x,
    "remainder": scalars.remainder,
    "rint": _rounding(scalars.round_to_even),
    "sinh": _widened("sinh"),
    "trunc_divide": lambda a, b: scalars.trunc(a / b) if a.is_float else a / b,
}
"""By the name of NumPy's or SciPy's ufunc. The operands have the result's dtype."""

PREDICATES: dict[str, Formula] = {
    **{op: _comparison(op) for op in _COMPARISONS.split()},
    **{op: _test(op) for op in ("isfinite", "isinf", "isnan")},
    "logical_and": _on_truth(operator.and_),
    "logical_not": _on_truth(operator.invert),
    "logical_or": _on_truth(operator.or_),
    "logical_xor": _on_truth(xor),
}
"""The operands have one dtype, and the result is boolean."""


def axes_of(x: Term, axis: Any) -> Shape:
    """The axes that one axis, several, or None for all stand for."""
    if axis is None or not x.rank:
        return tuple(range(x.rank))
    return tuple(sorted(int(one) % x.rank for one in np.atleast_1d(axis)))


def reduce(op: str, x: Term, axis: Any, keepdims: bool = True) -> Term:
    """`op` is sum, mean, max, min, prod, any or all."""
    axes = axes_of(x, axis)
    if op in ("any", "all") or x.dtype == "bool":
        op, x = "all" if op in ("all", "min", "prod") else "any", cast(x, "bool")
    return call(op, x, axis=axes, keepdims=bool(keepdims)) if axes else x


def identity(how: str, dtype: str) -> Any:
    """What changes no sum, prod, amax or amin."""
    if how not in ("amax", "amin"):
        return int(how == "prod")
    if dtype.startswith("float"):
        return -np.inf if how == "amax" else np.inf
    return np.iinfo(dtype).min if how == "amax" else np.iinfo(dtype).max


@in_float32
def variance(x: Term, axis: Any, correction: float, keepdims: bool = True) -> Any:
    centred = x - reduce("mean", x, axis)
    count = math.prod(x.shape[one] for one in axes_of(x, axis))
    return reduce("sum", centred * centred, axis, keepdims) / max(count - correction, 0)


@in_float32
def norm(x: Term, order: float, axis: Any, keepdims: bool) -> Any:
    if math.isinf(order):
        return reduce("max" if order > 0 else "min", abs(x), axis, keepdims)
    if order == 0:
        return reduce("sum", cast(x.differs(0), x.dtype), axis, keepdims)
    powers = power(x if order == 2 else abs(x), constant(order, x.dtype))
    return power(reduce("sum", powers, axis, keepdims), constant(1 / order, x.dtype))


def position_of(op: str, x: Term, axis: int | None, shape: Shape) -> Term:
    """The index of the first maximum or minimum, or of the first NaN if there is one.

    TVM's search passes over a NaN, and finds -1 in a row of the lowest numbers.
    """
    x = _sortable(x)
    if x.is_float:
        nan = call("isnan", x)
        x = scalars.where(reduce("any", nan, axis), nan if op == "max" else ~nan, x, x.dtype)
    return reshape(call(f"arg{op}", x, axis=axis if x.size > 1 else None).at_least(0), shape)


def _sortable(x: Term) -> Term:
    """With an axis, and in a dtype that TVM sorts."""
    x = reshape(x, x.shape or (1,))
    return x if x.is_float or x.dtype in ("int32", "uint64") else cast(x, "int64")


def sort(x: Term, axis: int, ascending: bool = True) -> list[Term]:
    """The sorted numbers, and where each came from. Equal ones keep their order."""
    attrs = {"axis": axis, "is_ascend": ascending}
    both = (
        call("sort", _sortable(x), **attrs),
        call("argsort", _sortable(x), dtype="int64", **attrs),
    )
    return [reshape(each, x.shape) for each in both]


def top(x: Term, k: int, axis: int, largest: bool) -> list[Term]:
    attrs = {"k": k, "axis": axis, "is_ascend": not largest, "dtype": "int64"}
    both = apply(built_in("topk"), _sortable(x), **attrs)
    return both if x.rank else [reshape(each, ()) for each in both]


def search_sorted(edges: Term, x: Term, right: bool) -> Term:
    dtype = np.result_type(edges.dtype, x.dtype).name
    operands = cast(edges, dtype), reshape(cast(x, dtype), x.shape or (1,))
    return reshape(call("searchsorted", *operands, right=right, dtype="int64"), x.shape)


def scan(op: str, x: Term, axis: int) -> Term:
    """The running results of add, multiply, maximum or minimum."""
    if x.rank and x.dtype != "bool" and op in _SCANS:
        return in_float32(functools.partial(call, _SCANS[op], axis=axis))(x)
    for power_of_two in range((x.shape[axis] - 1).bit_length() if x.rank else 0):
        step = 1 << power_of_two
        tail = ELEMENTWISE[op](narrow(x, axis, slice(step, None)), narrow(x, axis, slice(-step)))
        x = concatenate([narrow(x, axis, slice(step)), tail], axis, x.dtype)
    return x


def dense(x: Term, weight: Term, bias: Term | None = None) -> Term:
    """`x @ weight.T + bias`. It works on matrices, since Relay builds no other rank for x86."""
    units = weight.shape[:-1]
    rows, weight = (reshape(t, (math.prod(t.shape[:-1]), t.shape[-1])) for t in (x, weight))
    if earlier := weight.made_by("transpose"):
        result = call("nn.matmul", rows, earlier.operands[0])
    else:
        result = call("nn.dense", rows, weight)
    if bias is not None and bias.shape == result.shape[1:]:
        result, bias = call("nn.bias_add", result, bias, axis=1), None
    result = reshape(result, x.shape[:-1] + units)
    return result if bias is None else call("add", result, bias)


def matmul(a: Term, b: Term) -> Term:
    """`a @ b`, for any ranks."""
    if a.dtype == "bool":
        raise Untranslatable("it multiplies boolean matrices")
    if b.rank <= 2:
        return dense(a, swap_axes(b) if b.rank == 2 else b)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    pair = (reshape(a, (1, a.size)) if a.rank == 1 else a), swap_axes(b)
    left, right = (
        reshape(broadcast_to(x, batch + x.shape[-2:]), (math.prod(batch), *x.shape[-2:]))
        for x in pair
    )
    result = call("nn.batch_matmul", left, right, transpose_b=True)
    return reshape(result, (*batch, *a.shape[-2:-1], b.shape[-1]))
