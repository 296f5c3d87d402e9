"""Operators that rearrange, join and split tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from relay_gym.core.errors import TypeCheckError
from relay_gym.graph.choices import (
    Call,
    Choice,
    Choices,
    Scope,
    among,
    axis_of,
    divisors,
    flag,
    subset,
)
from relay_gym.graph.ir import Shape, TensorType, Value
from relay_gym.graph.operators.attributes import Flag, Int, IntOrInts, Ints, Text
from relay_gym.graph.operators.elementwise import broadcasts_to
from relay_gym.graph.operators.numerics import EXACT
from relay_gym.graph.operators.registry import (
    MAX_RANK,
    at_least,
    declare,
    normal_axes,
    normal_axis,
    require,
    support,
)


def with_dim(shape: Shape, axis: int, dim: int) -> Shape:
    """`shape` with one dimension replaced."""
    axis %= len(shape)
    return (*shape[:axis], dim, *shape[axis + 1 :])


def _reshaping(name: str, new_shape: Any, **details: Any) -> None:
    """Declare an operator that keeps the order of the elements, from its rule for the shape."""
    declare(
        name,
        lambda x, **attrs: x.reshape(new_shape(x.shape, **attrs)),
        infer=lambda x, **attrs: TensorType(new_shape(x.shape, **attrs), x.dtype),
        numerics=EXACT,
        **details,
    )


def decode_newshape(shape: Sequence[Any], codes: Sequence[int], allowzero: bool) -> Iterator[int]:
    """0 copies a dimension, -2 copies the rest, -3 merges two, and -4 splits one in two."""
    source, pending = iter(shape), iter(codes)
    for code in pending:
        if code == -2:
            yield from source
        elif code == -3:
            yield next(source, 0) * next(source, 0)
        elif code == -4:
            whole, first, second = next(source, 0), next(pending, 0), next(pending, 0)
            require(max(first, second) > 0, "-4 in newshape needs two sizes after it")
            yield whole // second if first == -1 else first
            yield whole // first if second == -1 else second
        else:
            copied = next(source, 0)
            yield copied if code == 0 and not allowzero else code


def _reshaped(shape: Shape, newshape: Shape, allowzero: bool) -> Shape:
    dims = list(decode_newshape(shape, newshape, allowzero))
    known = [dim for dim in dims if dim != -1]
    if len(dims) == len(known) + 1 and all(dim > 0 for dim in known):
        dims[dims.index(-1)] = math.prod(shape) // math.prod(known)
    if any(dim < 1 for dim in dims) or math.prod(dims) != math.prod(shape):
        raise TypeCheckError(f"newshape {list(newshape)} does not hold {math.prod(shape)} elements")
    return tuple(dims)


def _choose_reshape(scope: Scope, x: Value) -> Choices[Call]:
    rest, dims = x.size, []
    for _ in range((yield Choice("rank", range(1, scope.bounds.rank + 1))) - 1):
        dims.append((yield among("dim", divisors(rest))))
        rest //= dims[-1]
    return [x], {"newshape": (*dims, (yield Choice("dim", (rest, -1))))}


_reshaping(
    "reshape",
    _reshaped,
    attrs={"newshape": Ints(least=-4), "allowzero": Flag(False)},
    choices=_choose_reshape,
    configurations=9216,
)


def _expanded(shape: Shape, axis: int, num_newaxis: int) -> Shape:
    support(num_newaxis <= MAX_RANK, f"num_newaxis is at most {MAX_RANK}")
    axis = normal_axis(axis, len(shape) + 1)
    return (*shape[:axis], *[1] * num_newaxis, *shape[axis:])


def _choose_expand_dims(scope: Scope, x: Value) -> Choices[Call]:
    rank = len(x.shape)
    axis = yield Choice("axis", range(-rank - 1, rank + 1))
    count = yield Choice("num_newaxis", range(scope.bounds.rank - rank + 1))
    return [x], {"axis": axis, "num_newaxis": count}


_reshaping(
    "expand_dims",
    _expanded,
    attrs={"axis": Int(), "num_newaxis": Int(1, least=0)},
    choices=_choose_expand_dims,
)


def _squeezed(shape: Shape, axis: Shape | None) -> Shape:
    ones = [index for index, dim in enumerate(shape) if dim == 1]
    dropped = ones if axis is None else normal_axes(axis, len(shape))
    require(set(dropped) <= set(ones), "only a dimension of 1 can be squeezed")
    return tuple(dim for index, dim in enumerate(shape) if index not in dropped)


def _choose_squeeze(scope: Scope, x: Value) -> Choices[Call]:
    ones = [axis for axis, dim in enumerate(x.shape) if dim == 1]
    return [x], {"axis": (yield from subset("squeezed", ones, least=0)) or None}


_reshaping("squeeze", _squeezed, attrs={"axis": Ints(None)}, choices=_choose_squeeze)
_reshaping(
    "nn.batch_flatten",
    lambda shape: (shape[0], math.prod(shape[1:])),
    ranks=at_least(1),
    generated_for=lambda rank, dtype: rank >= 2,
)


def _infer_transpose(x: Value, axes: Shape | None) -> TensorType:
    rank = len(x.shape)
    order = range(rank)[::-1] if axes is None else normal_axes(axes, rank)
    require(len(order) == rank, "axes must name every axis")
    return TensorType(tuple([x.shape[axis] for axis in order]), x.dtype)


def _choose_transpose(scope: Scope, x: Value) -> Choices[Call]:
    left, axes = list(range(len(x.shape))), []
    while left:
        axes.append((yield Choice("axis", tuple(left))))
        left.remove(axes[-1])
    return [x], {"axes": axes}


declare(
    "transpose",
    lambda x, axes: x.transpose(axes),
    attrs={"axes": Ints(None)},
    infer=_infer_transpose,
    numerics=EXACT,
    choices=_choose_transpose,
    generated_for=lambda rank, dtype: rank >= 1,
)


def _infer_concatenate(*parts: Value, axis: int) -> TensorType:
    shape = parts[0].shape
    axis = normal_axis(axis, len(shape))
    for part in parts:
        require(_joins(part.shape, shape, axis), "the operands may differ only along the axis")
    return TensorType(with_dim(shape, axis, sum(p.shape[axis] for p in parts)), parts[0].dtype)


def _joins(a: Shape, b: Shape, axis: int) -> bool:
    return len(a) == len(b) and a[:axis] == b[:axis] and a[axis + 1 :] == b[axis + 1 :]


def _choose_concatenate(scope: Scope, x: Value) -> Choices[Call]:
    written = yield axis_of(x)
    axis, parts = written % len(x.shape), [x]
    room = scope.bounds.size // (x.size // x.shape[axis]) - x.shape[axis]

    def fits(shape: Shape) -> bool:
        return _joins(shape, x.shape, axis) and shape[axis] <= room

    def new_shape() -> Choices[Shape]:
        dim = yield among("dim", range(1, min(room, scope.bounds.dim) + 1))
        return with_dim(x.shape, axis, dim)

    while room and len(parts) < scope.bounds.variadic and (len(parts) < 2 or (yield flag("more"))):
        parts.append((yield from scope.operand(x.dtype, fits, new_shape)))
        room -= parts[-1].shape[axis]
    return parts, {"axis": written}


declare(
    "concatenate",
    lambda *parts, axis: np.concatenate(parts, axis),
    attrs={"axis": Int(0)},
    infer=_infer_concatenate,
    numerics=EXACT,
    choices=_choose_concatenate,
    operands=None,
    ranks=at_least(1),
    configurations=2048,
)

MAX_SECTIONS = 4096


def _infer_split(x: Value, indices_or_sections: int | Shape, axis: int) -> list[TensorType]:
    axis = normal_axis(axis, len(x.shape))
    dim = x.shape[axis]
    if isinstance(indices_or_sections, int):
        support(indices_or_sections <= MAX_SECTIONS, f"at most {MAX_SECTIONS} sections")
        require(dim % indices_or_sections == 0, f"the sections must divide {dim}")
        dims = [dim // indices_or_sections] * indices_or_sections
    else:
        dims = [end - start for start, end in itertools.pairwise((0, *indices_or_sections, dim))]
        require(min(dims) > 0, f"the indices must rise and stay below {dim}")
    return [TensorType(with_dim(x.shape, axis, part), x.dtype) for part in dims]


def _choose_split(scope: Scope, x: Value) -> Choices[Call]:
    axis = yield axis_of(x)
    dim, most = x.shape[axis], scope.bounds.variadic
    if (yield flag("equal")):
        sections = yield Choice("sections", [n for n in divisors(dim) if n <= most])
        return [x], {"axis": axis, "indices_or_sections": sections}
    cuts = [0]
    while cuts[-1] + 1 < dim and len(cuts) < most and (len(cuts) < 2 or (yield flag("more"))):
        cuts.append((yield among("index", range(cuts[-1] + 1, dim))))
    return [x], {"axis": axis, "indices_or_sections": cuts[1:] or 1}


declare(
    "split",
    lambda x, indices_or_sections, axis: np.split(x, indices_or_sections, axis),
    attrs={"indices_or_sections": IntOrInts(least=1), "axis": Int(0)},
    infer=_infer_split,
    numerics=EXACT,
    choices=_choose_split,
    ranks=at_least(1),
    returns_tuple=True,
)


def infer_broadcast_to(x: Value, shape: Shape, dtype: str = "") -> TensorType:
    support(broadcasts_to(x.shape, shape), f"it does not broadcast to {shape}")
    return TensorType(shape, x.dtype)


def choose_wider(scope: Scope, x: Value) -> Choices[Shape]:
    """A shape to which `x` broadcasts, with at most one more axis."""
    grows = len(x.shape) < scope.bounds.rank and (not x.shape or (yield flag("more")))
    shape = [1] * grows + list(x.shape)
    for axis, dim in enumerate(shape):
        if dim == 1:
            shape[axis] = yield scope.dim(math.prod(shape))
    return tuple(shape)


def _choose_broadcast_to(scope: Scope, x: Value) -> Choices[Call]:
    return [x], {"shape": (yield from choose_wider(scope, x))}


declare(
    "broadcast_to",
    lambda x, shape, dtype: np.broadcast_to(x, shape),
    attrs={"shape": Ints(least=1), "dtype": Text("")},
    infer=infer_broadcast_to,
    numerics=EXACT,
    choices=_choose_broadcast_to,
)
