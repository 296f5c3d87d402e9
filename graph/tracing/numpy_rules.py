"""NumPy's functions, as terms.

A rule takes the example result and then NumPy's own arguments, with terms for the arrays. It has
only the arguments that it honours, so a call with any other is refused.
"""

from __future__ import annotations

import functools
import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from relay_gym.graph.operators.shaping import with_dim
from relay_gym.graph.tracing import formulas, indexing, scalars, shapes
from relay_gym.graph.tracing.errors import Untranslatable
from relay_gym.graph.tracing.formulas import ELEMENTWISE, PREDICATES, matmul, reduce
from relay_gym.graph.tracing.nesting import mapped
from relay_gym.graph.tracing.rules import Rule
from relay_gym.graph.tracing.shapes import reshape, transpose
from relay_gym.graph.tracing.terms import Term, as_term, call, cast, constant

_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_SCATTERS = {"add": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}


def known(argument: Any) -> Any:
    """An argument that decides a shape, with arrays for its terms."""

    def data(item: Any) -> Any:
        if isinstance(item, Term) and item.data is None:
            raise Untranslatable("an argument that must be fixed depends on the inputs")
        return item.data if isinstance(item, Term) else item

    return mapped(data, argument)


def _like(out: Any, x: Any) -> Term:
    """An operand in the result's dtype."""
    return as_term(_tensor(x), out.dtype.name)


def _tensor(x: Any) -> Term:
    return x if isinstance(x, Term) else constant(known(x))


def _key(key: Any) -> list[Any]:
    def item(part: Any) -> Any:
        if isinstance(part, list | tuple | range | bool | np.bool_):
            return _tensor(part)
        return int(part) if isinstance(part, np.integer) else part

    return [item(part) for part in (key if isinstance(key, tuple) else [key])]


def _elementwise(formula: Rule) -> Rule:
    return lambda out, *xs, dtype=None: formula(*(_like(out, x) for x in xs))


def _predicate(formula: Rule) -> Rule:
    def rule(out: Any, *xs: Any) -> Any:
        xs = tuple(x if type(x) in (int, float) else _tensor(x) for x in xs)
        dtype = np.result_type(*(getattr(x, "dtype", x) for x in xs))
        if dtype.kind in "iu" and any(type(x) is int for x in xs):
            dtype = np.dtype("int64")  # The number need not fit the array's dtype.
        return formula(*(as_term(x, dtype.name) for x in xs))

    return rule


def _reduction(op: str, default: int | None = None) -> Rule:
    def rule(
        out: Any, a: Term, axis: Any = default, dtype: Any = None, *, keepdims: Any = 0
    ) -> Any:
        return reduce(op, _like(out, a), axis, keepdims)

    return rule


def _variance(
    out: Any, a: Term, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False
) -> Any:
    return formulas.variance(_like(out, a), axis, ddof, keepdims)


def _norm(out: Any, x: Term, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord not in (None, "fro") and len(formulas.axes_of(x, axis)) > 1:
        raise Untranslatable(f"it is the matrix norm {ord!r}")
    return formulas.norm(_like(out, x), 2 if ord in (None, "fro") else ord, axis, keepdims)


def _position(op: str) -> Rule:
    return lambda out, a, axis=None, *, keepdims=False: formulas.position_of(op, a, axis, out.shape)


def _scan(op: str, default: int | None = None) -> Rule:
    def rule(out: Any, a: Term, axis: int | None = default, dtype: Any = None) -> Term:
        return formulas.scan(op, reshape(_like(out, a), out.shape), axis or 0)

    return rule


def _sorted(which: int) -> Rule:
    def rule(
        out: Any, a: Term, axis: int | None = -1, kind: Any = None, stable: Any = None
    ) -> Term:
        return formulas.sort(reshape(a, out.shape), axis or 0)[which]

    return rule


def _searchsorted(out: Any, a: Any, v: Any, side: str = "left") -> Term:
    return formulas.search_sorted(_tensor(a), _tensor(v), side == "right")


def _scatter_at(reduction: str) -> Rule:
    return lambda out, a, key, b: indexing.set_item(a, _key(key), _like(out, b), reduction)


def _reshaped(out: Any, a: Term, *shape: Any, order: str = "C", **others: Any) -> Term:
    known(others)
    if order != "C" or any(isinstance(item, str) and item != "C" for item in shape):
        raise Untranslatable("only the order 'C' is supported")
    return reshape(a, out.shape)


def _rearranged(function: Rule) -> Rule:
    """A function that only picks elements shows which when it runs on their positions."""

    def rule(out: Any, a: Term, *args: Any, **kwargs: Any) -> Any:
        positions = function(indexing.numbered(a.shape), *known(args), **known(kwargs))
        return mapped(lambda part: indexing.gather(a, np.asarray(part)), positions)

    return rule


def _split(outs: Any, ary: Term, indices_or_sections: Any, axis: int = 0) -> Any:
    sizes = [part.shape[axis] for part in outs]
    if all(sizes) and sum(sizes) == ary.shape[axis]:
        return shapes.split(ary, sizes, axis)
    raise Untranslatable("the parts overlap, or one is empty")


def _concatenate(out: Any, arrays: Any, axis: int | None = 0, *, dtype: Any = None) -> Term:
    """Also stacks: a part of lower rank gets the result's other dimensions."""
    axis = axis or 0
    others = out.size // out.shape[axis]
    parts = _parts(arrays)
    parts = [reshape(p, with_dim(out.shape, axis, p.size // others)) for p in parts if p.size]
    return shapes.concatenate(parts, axis, out.dtype.name)


def _parts(arrays: Any) -> list[Term]:
    """An array stands for its rows."""
    if isinstance(arrays, Term):
        return [indexing.get_item(arrays, [row]) for row in range(arrays.shape[0])]
    return [_tensor(part) for part in arrays]


def _stack(out: Any, arrays: Any, axis: int = 0, *, dtype: Any = None) -> Term:
    return shapes.stack([_like(out, x) for x in _parts(arrays)], axis)


def _take(out: Any, a: Term, indices: Any, axis: int | None = None) -> Term:
    a, axis = reshape(a, [a.size]) if axis is None else a, axis or 0
    return shapes.take(a, shapes.from_front(_tensor(indices), a.shape[axis]), axis)


def _repeat(out: Any, a: Term, repeats: Any, axis: int | None = None) -> Any:
    if axis is None or not a.rank or np.ndim(known(repeats)):
        return _rearranged(np.repeat)(out, a, repeats, axis)
    return call("repeat", a, repeats=int(known(repeats)), axis=axis % a.rank)


def _take_along_axis(out: Any, arr: Term, indices: Term, axis: int | None = -1) -> Term:
    if axis is None:
        return _take(out, arr, indices)
    index = shapes.broadcast_to(shapes.from_front(indices, arr.shape[axis]), out.shape)
    whole = shapes.broadcast_to(arr, with_dim(out.shape, axis, arr.shape[axis]))
    return indexing.gather_along(whole, index, axis)


def _pad(
    out: Any, array: Term, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0
) -> Any:
    if mode in ("edge", "reflect", "symmetric", "wrap"):
        return _rearranged(np.pad)(out, array, pad_width, mode)
    if mode != "constant" or np.ndim(known(constant_values)) or isinstance(pad_width, dict):
        raise Untranslatable("it pads with computed values, or with several")
    widths = np.broadcast_to(known(pad_width), (array.rank, 2)).tolist()
    return shapes.pad(array, widths, fill=constant_values)


def _clip(
    out: Any, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Term:
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    return formulas.clip(_like(out, a), low, high)


def _round(out: Any, a: Term, decimals: int = 0) -> Any:
    if not decimals or (decimals > 0 and not a.is_float):
        return ELEMENTWISE["rint"](a)
    return scalars.round_to_decimals(a if a.is_float else cast(a, "float64"), decimals)


def _diff(out: Any, a: Term, n: int = 1, axis: int = -1) -> Term:
    for _ in range(n):
        a = shapes.narrow(a, axis, slice(1, None)) - shapes.narrow(a, axis, slice(-1))
    return a


def _where(out: Any, condition: Any, *branches: Any) -> Term:
    if not branches:
        raise Untranslatable("the shape of its result depends on the data")
    return scalars.where(_tensor(condition), _like(out, branches[0]), _like(out, branches[1]))


def _tensordot(out: Any, a: Any, b: Any, axes: Any = 2) -> Term:
    a, b = _like(out, a), _like(out, b)
    pair = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    left, right = list(range(a.rank)), list(range(a.rank, a.rank + b.rank))
    for first, second in zip(*map(np.atleast_1d, pair), strict=True):
        right[second] = left[first]
    kept = [label for label in left + right if (label in left) != (label in right)]
    return _contract([(a, left), (b, right)], kept)


def _dot(out: Any, a: Any, b: Any) -> Term:
    a, b = _tensor(a), _tensor(b)
    return _tensordot(out, a, b, (-1, -min(b.rank, 2)) if a.rank and b.rank else 0)


def _einsum(out: Any, subscripts: Any, *operands: Any, optimize: Any = False) -> Term:
    if not isinstance(subscripts, str):
        raise Untranslatable("the subscripts must be a string")
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in string.ascii_letters if given.count(c) == 1))

    def labels(text: str, rank: int) -> list[Any]:
        before, _, after = text.partition("...")
        return [*before, *range(len(before + after) - rank, 0), *after]

    terms = [_like(out, x) for x in operands]
    factors = [(x, labels(text, x.rank)) for x, text in zip(terms, given.split(","), strict=True)]
    return _contract(factors, labels(wanted, out.ndim))


def _contract(factors: Sequence[tuple[Term, list[Any]]], wanted: list[Any]) -> Term:
    """The product of tensors with labelled axes, summed over the labels that are not wanted."""
    if any(len(set(labels)) < len(labels) for _, labels in factors):
        raise Untranslatable("an operand repeats a subscript")
    sizes: dict[Any, int] = {}
    for x, labels in factors:
        sizes |= {k: max(dim, sizes.get(k, 1)) for k, dim in zip(labels, x.shape, strict=True)}

    def grouped(x: Term, labels: list[Any], *groups: list[Any]) -> Term:
        kept = [label for group in groups for label in group]
        x = shapes.broadcast_to(x, [sizes[label] for label in labels])
        x = reduce("sum", x, [i for i, label in enumerate(labels) if label not in kept], False)
        x = transpose(x, map([label for label in labels if label in kept].index, kept))
        return reshape(x, [math.prod(sizes[label] for label in group) for group in groups])

    (a, left), *rest = factors
    for index, (b, right) in enumerate(rest, 1):
        later = {*wanted, *(label for _, labels in rest[index:] for label in labels)}
        batch = [label for label in left if label in right and label in later]
        inner = [label for label in left if label in right and label not in later]
        rows = [label for label in left if label not in right and label in later]
        columns = [label for label in right if label not in left and label in later]
        lead = [batch] if batch else []
        a = matmul(grouped(a, left, *lead, rows, inner), grouped(b, right, *lead, inner, columns))
        left = batch + rows + columns
        a = reshape(a, [sizes[label] for label in left])
    return grouped(a, left, *([label] for label in wanted))


def _filled(out: Any, a: Any, *args: Any, **kwargs: Any) -> Term:
    known((args, kwargs))
    return constant(out)


_REARRANGING: list[Rule] = [
    *(np.delete, np.diagonal, np.flip, np.fliplr, np.flipud, np.moveaxis, np.roll),
    *(np.rollaxis, np.rot90, np.lib.stride_tricks.sliding_window_view),
]

RULES: dict[str, Rule] = {
    **{name: _elementwise(formula) for name, formula in ELEMENTWISE.items()},
    **{name: _predicate(formula) for name, formula in PREDICATES.items()},
    **{op: _reduction(op) for op in ("sum", "mean", "prod", "max", "min", "any", "all")},
    **{f"{ufunc}.reduce": _reduction(op, 0) for ufunc, op in _REDUCTIONS.items()},
    **{f"{ufunc}.accumulate": _scan(ufunc, 0) for ufunc in _REDUCTIONS},
    **{f"{ufunc}.at": _scatter_at(reduction) for ufunc, reduction in _SCATTERS.items()},
    **{function.__name__: _rearranged(function) for function in _REARRANGING},
    **dict.fromkeys(["reshape", "ravel", "flatten", "squeeze", "expand_dims"], _reshaped),
    **dict.fromkeys(["atleast_1d", "atleast_2d", "atleast_3d"], lambda out, a: _reshaped(out, a)),
    **dict.fromkeys(["zeros_like", "ones_like", "full_like", "empty_like"], _filled),
    **dict.fromkeys(["astype", "copy"], lambda out, a, *_, **__: _like(out, a)),
    **dict.fromkeys(["split", "array_split"], _split),
    **dict.fromkeys(["round", "around"], _round),
    "amax": _reduction("max"),
    "amin": _reduction("min"),
    "append": lambda out, arr, values, axis=None: _concatenate(out, [arr, values], axis),
    "argmax": _position("max"),
    "argmin": _position("min"),
    "argsort": _sorted(1),
    "broadcast_to": lambda out, array, shape: shapes.broadcast_to(array, out.shape),
    "clip": _clip,
    "column_stack": lambda out, tup: _concatenate(out, tup, 1),
    "concatenate": _concatenate,
    "cumprod": _scan("multiply"),
    "cumsum": _scan("add"),
    "diff": _diff,
    "divmod": lambda outs, *xs: [RULES[f](outs[0], *xs) for f in ("floor_divide", "remainder")],
    "dot": _dot,
    "dstack": lambda out, tup: _concatenate(out, tup, 2),
    "einsum": _einsum,
    "getitem": lambda out, a, key: indexing.get_item(a, _key(key)),
    "hsplit": lambda outs, ary, cuts: _split(outs, ary, known(cuts), min(ary.rank - 1, 1)),
    "hstack": lambda out, tup: _concatenate(out, tup, min(out.ndim - 1, 1)),
    "inner": lambda out, a, b: _tensordot(out, a, b, (-1, -1)),
    "matmul": _elementwise(matmul),
    "matrix_transpose": lambda out, x: shapes.swap_axes(x),
    "norm": _norm,
    "outer": lambda out, a, b: reshape(_tensordot(out, a, b, 0), out.shape),
    "pad": _pad,
    "repeat": _repeat,
    "searchsorted": _searchsorted,
    "setitem": lambda out, a, key, new: indexing.set_item(a, _key(key), _like(out, new)),
    "sort": _sorted(0),
    "stack": _stack,
    "std": functools.wraps(_variance)(lambda *a, **k: scalars.sqrt(_variance(*a, **k))),
    "swapaxes": lambda out, a, axis1, axis2: shapes.swap_axes(a, axis1, axis2),
    "take": _take,
    "take_along_axis": _take_along_axis,
    "tensordot": _tensordot,
    "tile": lambda out, A, reps: shapes.tile(A, np.atleast_1d(known(reps)).tolist()),
    "transpose": lambda out, a, axes=None: transpose(a, known(axes) or range(a.rank)[::-1]),
    "tril": lambda out, m, k=0: shapes.triangle(shapes.broadcast_to(m, out.shape), k, upper=False),
    "triu": lambda out, m, k=0: shapes.triangle(shapes.broadcast_to(m, out.shape), k, upper=True),
    "var": _variance,
    "vsplit": _split,
    "vstack": lambda out, tup: _concatenate(out, tup, 0),
    "where": _where,
}
