"""ATen's arithmetic, reductions, shapes and indexing, as terms.

A rule takes the type of the example's result (a list, if there are several) and then ATen's
arguments, with terms for the tensors. It is found under `name.overload`, or else under `name`.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from relay_gym.graph.ir import TensorType
from relay_gym.graph.tracing import formulas, indexing, scalars, shapes
from relay_gym.graph.tracing.errors import Untranslatable
from relay_gym.graph.tracing.formulas import ELEMENTWISE, PREDICATES, matmul, reduce
from relay_gym.graph.tracing.rules import Rule
from relay_gym.graph.tracing.scalars import in_float32, where
from relay_gym.graph.tracing.shapes import broadcast_to, narrow, reshape
from relay_gym.graph.tracing.terms import Term, as_term, call, cast, constant

_SPELLINGS = {
    **formulas.INVERSES,
    "absolute": "abs",
    "arctanh": "atanh",
    "equal": "eq",
    "expit": "sigmoid",
    "greater": "gt",
    "greater_equal": "ge",
    "invert": "bitwise_not",
    "left_shift": "bitwise_left_shift",
    "less": "lt",
    "less_equal": "le",
    "multiply": "mul",
    "negative": "neg",
    "not_equal": "ne",
    "power": "pow",
    "right_shift": "bitwise_right_shift",
    "rint": "round",
}
"""ATen's names for NumPy's, where they differ."""

_DIVISIONS = {None: "divide", "floor": "floor_divide", "trunc": "trunc_divide"}
_SCATTERS = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}


def elementwise(formula: Rule) -> Rule:
    return lambda out, *xs: formula(*(as_term(x, out.dtype) for x in xs))


def _predicate(formula: Rule) -> Rule:
    def stand_in(x: Any) -> Any:
        if not isinstance(x, Term):
            return x
        return torch.empty((1,) * min(x.rank, 1), dtype=getattr(torch, x.dtype))

    def rule(out: TensorType, *xs: Any) -> Any:
        dtype = torch.result_type(stand_in(xs[0]), stand_in(xs[-1]))
        return formula(*(as_term(x, str(dtype).removeprefix("torch.")) for x in xs))

    return rule


def _scaled(x: Any, factor: Any, dtype: str) -> Any:
    return as_term(x, dtype) if factor == 1 else as_term(x, dtype) * factor


def _sum_of(op: str) -> Rule:
    def rule(out: TensorType, a: Any, b: Any, alpha: Any = 1) -> Term:
        return ELEMENTWISE[op](as_term(a, out.dtype), _scaled(b, alpha, out.dtype))

    return rule


def _divide(out: TensorType, a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    return elementwise(ELEMENTWISE[_DIVISIONS[rounding_mode]])(out, a, b)


def _sign(out: TensorType, x: Term) -> Any:
    """PyTorch's sign of NaN is 0."""
    return where(x.equals(x), call("sign", x), 0) if x.is_float else call("sign", x)


def _add_product(out: TensorType, x: Term, a: Term, b: Term, beta: Any = 1, alpha: Any = 1) -> Any:
    if b.rank == 2 and a.rank == 2 and alpha == beta == 1:
        return formulas.dense(a, shapes.swap_axes(b), x)
    product = _scaled(matmul(a, b), alpha, out.dtype)
    return product if beta == 0 else product + _scaled(x, beta, out.dtype)


def _reduction(op: str) -> Rule:
    def rule(out: TensorType, x: Term, dim: Any = None, keepdim: bool = False) -> Term:
        return reduce(op, cast(x, out.dtype), None if dim == [] else dim, keepdim)

    return rule


def _position(op: str) -> Rule:
    return lambda out, x, dim, keepdim: formulas.position_of(op, x, dim, out.shape)


def _extreme_and_position(op: str) -> Rule:
    return lambda outs, x, dim, keepdim: [
        reduce(op, x, dim, keepdim),
        formulas.position_of(op, x, dim, outs[1].shape),
    ]


def _variance(out: Any, x: Term, dim: Any, correction: Any = None, keepdim: bool = False) -> Any:
    return formulas.variance(x, dim or None, 1 if correction is None else correction, keepdim)


def _deviation(out: Any, x: Term, *args: Any, **kwargs: Any) -> Term:
    return in_float32(lambda x: scalars.sqrt(_variance(out, x, *args, **kwargs)))(x)


def _logsumexp(out: TensorType, x: Term, dim: Any, keepdim: bool) -> Term:
    x = cast(x, out.dtype)
    top = reduce("max", x, dim or None)
    top = where(abs(top) < math.inf, top, 0)
    return reshape(scalars.log(reduce("sum", scalars.exp(x - top), dim or None)) + top, out.shape)


def _scan(op: str) -> Rule:
    return lambda out, x, dim: formulas.scan(op, cast(x, out.dtype), dim)


def _sort(outs: Any, x: Term, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    return formulas.sort(x, dim, not descending)


def _search(
    out: Any, edges: Term, x: Any, right: bool = False, side: Any = None, out_int32: bool = False
) -> Term:
    x = x if isinstance(x, Term) else constant(x)
    return formulas.search_sorted(edges, x, right or side == "right")


def _reshaped(out: TensorType, x: Term, *_: Any) -> Term:
    return reshape(x, out.shape)


def _split(outs: list[TensorType], x: Term, sizes: Any, dim: int) -> list[Term]:
    return shapes.split(x, [out.shape[dim] for out in outs], dim)


def _unbind(outs: list[TensorType], x: Term, dim: int) -> list[Term]:
    return [reshape(part, outs[0].shape) for part in shapes.split(x, [1] * len(outs), dim)]


def _flip(out: TensorType, x: Term, dims: list[int]) -> Term:
    return functools.reduce(lambda x, dim: call("reverse", x, axis=dim), dims, x)


def _along_axis(rule: Rule) -> Rule:
    """PyTorch lets a scalar stand for a vector of one element."""

    def vector(x: Any) -> Any:
        return reshape(x, (1,)) if isinstance(x, Term) and not x.rank else x

    @functools.wraps(rule)
    def on_vectors(out: TensorType, *args: Any, **kwargs: Any) -> Term:
        return reshape(rule(out, *map(vector, args), **kwargs), out.shape)

    return on_vectors


def _key(indices: list[Term | None]) -> list[Any]:
    return [
        slice(None) if index is None else cast(index, "bool") if index.dtype == "uint8" else index
        for index in indices
    ]


def _index_put(out: TensorType, x: Term, indices: Any, new: Term, accumulate: bool) -> Term:
    return indexing.set_item(x, _key(indices), new, "add" if accumulate else "update")


def _scatter(out: TensorType, x: Term, dim: int, index: Term, new: Any, how: str) -> Term:
    if isinstance(new, Term) and index.size:
        new = indexing.get_item(new, [slice(size) for size in index.shape])
    return indexing.scatter_along(x, index, new, dim, how)


def _scatter_reduce(
    out: TensorType, x: Term, dim: int, index: Term, new: Term, how: str, include_self: bool = True
) -> Any:
    if not include_self:
        x = _scatter(out, x, dim, index, formulas.identity(how, x.dtype), "update")
    if how != "mean":
        return _scatter(out, x, dim, index, new, _SCATTERS[how])
    counts = _scatter(
        out, broadcast_to(constant(include_self, x.dtype), x.shape), dim, index, 1, "add"
    )
    divide = ELEMENTWISE["divide" if x.is_float else "floor_divide"]
    return divide(_scatter(out, x, dim, index, new, "add"), counts.at_least(1))


def _pad(mode: str) -> Rule:
    def rule(out: TensorType, x: Term, widths: list[int], fill: Any = 0) -> Term:
        return shapes.pad(x, list(zip(widths[::2], widths[1::2], strict=True))[::-1], mode, fill)

    return rule


def _one_hot(out: TensorType, x: Term, classes: int) -> Any:
    if classes < 0:
        raise Untranslatable("without num_classes, the shape of its result depends on the data")
    on, off = constant(1, out.dtype), constant(0, out.dtype)
    return call("one_hot", shapes.within(x, classes), on, off, depth=classes, dtype=out.dtype)


def _reinterpret(out: TensorType, x: Term, dtype: Any) -> Term:
    if out.dtype != x.dtype:
        raise Untranslatable(f"it reads the bits of {x.dtype} as {out.dtype}")
    return x


_ALONG_AXIS: dict[str, Rule] = {
    "flip": _flip,
    "gather": lambda out, x, dim, index, sparse_grad=False: indexing.gather_along(x, index, dim),
    "index_select": lambda out, x, dim, index: shapes.take(x, index, dim),
    "scatter.src": functools.partial(_scatter, how="update"),
    "scatter.value": functools.partial(_scatter, how="update"),
    "scatter_add": functools.partial(_scatter, how="add"),
    "scatter_reduce": _scatter_reduce,
}
_RESHAPES = "view _unsafe_view _reshape_alias squeeze unsqueeze"
_COPIES = "alias clone detach _to_copy lift_fresh_copy"

RULES: dict[str, Rule] = {
    **{
        _SPELLINGS.get(name, name): elementwise(formula)
        for name, formula in ELEMENTWISE.items()
        if name not in ("divide", "subtract")
    },
    **{_SPELLINGS.get(name, name): _predicate(formula) for name, formula in PREDICATES.items()},
    **{name: _along_axis(rule) for name, rule in _ALONG_AXIS.items()},
    **{op: _reduction(op) for op in ("sum", "mean", "prod", "any", "all")},
    **dict.fromkeys(["amax", "max.default"], _reduction("max")),
    **dict.fromkeys(["amin", "min.default"], _reduction("min")),
    **dict.fromkeys(_RESHAPES.split(), _reshaped),
    **dict.fromkeys(_COPIES.split(), lambda out, x, *_: x),
    **dict.fromkeys(["matmul", "mm", "bmm", "mv", "dot"], elementwise(matmul)),
    **dict.fromkeys(["addmm", "addmv", "baddbmm"], _add_product),
    **dict.fromkeys(["split.Tensor", "unsafe_split", "split_with_sizes"], _split),
    **dict.fromkeys(["index", "_unsafe_index"], lambda out, x, at: indexing.get_item(x, _key(at))),
    **{f"reflection_pad{n}d": _pad("reflect") for n in (1, 2, 3)},
    **{f"replication_pad{n}d": _pad("edge") for n in (1, 2, 3)},
    **dict.fromkeys(["sign", "sgn"], _sign),
    "__lshift__": elementwise(ELEMENTWISE["left_shift"]),
    "__rshift__": elementwise(ELEMENTWISE["right_shift"]),
    "add": _sum_of("add"),
    "argmax": _position("max"),
    "argmin": _position("min"),
    "bucketize": lambda out, x, edges, **how: _search(out, edges, x, **how),
    "cat": lambda out, parts, dim: shapes.concatenate(parts, dim, out.dtype),
    "clamp": lambda out, x, low, high: formulas.clip(cast(x, out.dtype), low, high),
    "clamp_max": elementwise(ELEMENTWISE["minimum"]),
    "clamp_min": elementwise(ELEMENTWISE["maximum"]),
    "constant_pad_nd": _pad("constant"),
    "copy": lambda out, x, source, *_: broadcast_to(source, out.shape),
    "cumprod": _scan("multiply"),
    "cumsum": _scan("add"),
    "div": _divide,
    "embedding": lambda out, table, index, *_: shapes.take(table, index, 0),
    "expand": lambda out, x, size, implicit=False: broadcast_to(x, out.shape),
    "fill": lambda out, x, value: broadcast_to(as_term(value, out.dtype), out.shape),
    "index_put": _index_put,
    "linalg_vector_norm": lambda out, x, *how: formulas.norm(cast(x, out.dtype), *how),
    "logsumexp": _logsumexp,
    "masked_fill": lambda out, x, mask, value: where(mask, value, x, out.dtype),
    "max.dim": _extreme_and_position("max"),
    "min.dim": _extreme_and_position("min"),
    "one_hot": _one_hot,
    "permute": lambda out, x, dims: shapes.transpose(x, dims),
    "repeat": lambda out, x, times: shapes.tile(x, times),
    "round.decimals": lambda out, x, decimals: in_float32(scalars.round_to_decimals)(x, decimals),
    "rsqrt": elementwise(functools.partial(call, "rsqrt")),
    "rsub": lambda out, a, b, alpha=1: _sum_of("subtract")(out, b, a, alpha),
    "searchsorted": _search,
    "select": lambda out, x, dim, at: reshape(narrow(x, dim, slice(at, at + 1 or None)), out.shape),
    "slice": lambda out, x, dim, *part: narrow(x, dim, slice(*part)),
    "sort": _sort,
    "stack": lambda out, parts, dim: shapes.stack([cast(x, out.dtype) for x in parts], dim),
    "std.correction": _deviation,
    "sub": _sum_of("subtract"),
    "t": lambda out, x: shapes.swap_axes(x, 0, -1),
    "topk": lambda outs, x, k, dim, largest, ordered: formulas.top(x, k, dim, largest),
    "transpose": lambda out, x, first, second: shapes.swap_axes(x, first, second),
    "tril": lambda out, x, diagonal: shapes.triangle(x, diagonal, upper=False),
    "triu": lambda out, x, diagonal: shapes.triangle(x, diagonal, upper=True),
    "unbind": _unbind,
    "var.correction": _variance,
    "view.dtype": _reinterpret,
    "where.self": lambda out, condition, a, b: where(condition, a, b, out.dtype),
    "zero": lambda out, x: broadcast_to(constant(0, out.dtype), out.shape),
}
