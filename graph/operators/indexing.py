"""Operators that slice, pad, gather and scatter."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from relay_gym.graph.choices import Call, Choice, Choices, Scope, among, axis_of, flag, subset
from relay_gym.graph.ir import FLOATS, INTEGERS, NUMBERS, Array, Node, Shape, TensorType, Value
from relay_gym.graph.operators.attributes import Int, Ints, Pairs, Text
from relay_gym.graph.operators.elementwise import numbers_only
from relay_gym.graph.operators.index_choices import choose_scatter_elements
from relay_gym.graph.operators.numerics import EXACT, UNIT, Numerics, Site
from relay_gym.graph.operators.registry import (
    at_least,
    declare,
    normal_axes,
    normal_axis,
    require,
    same_type,
    support,
    support_axis,
)


def slice_ranges(
    shape: Shape,
    begin: Shape,
    end: Shape,
    strides: Shape | None,
    slice_mode: str,
    axes: Shape | None,
) -> list[range]:
    """The indices that `strided_slice` takes along each axis."""
    if axes is None:
        axes = tuple(range(max(len(begin), len(end), len(strides or ()))))
    else:
        require(len(begin) == len(end) == len(axes), "begin and end need an entry for each axis")
    ranges = [range(dim) for dim in shape]
    for index, axis in enumerate(normal_axes(axes, len(shape))):
        start, stop, step = (
            v[index] if index < len(v) else None for v in (begin, end, strides or ())
        )
        require(step != 0, "a stride cannot be 0")
        if slice_mode == "size":
            stop, step = None if stop is None or stop < 0 else (start or 0) + stop, 1
        ranges[axis] = ranges[axis][start:stop:step]
    return ranges


def _strided_slice(x: Array, **attrs: Any) -> Array:
    ranges = slice_ranges(x.shape, **attrs)
    return x[tuple(slice(r.start, None if r.stop < 0 else r.stop, r.step) for r in ranges)]


def _choose_strided_slice(scope: Scope, x: Value) -> Choices[Call]:
    most = scope.bounds.stride
    axes = yield from subset("sliced", range(len(x.shape)))
    begins, ends, strides = [], [], []
    for axis in axes:
        dim = x.shape[axis]
        stride = yield Choice("stride", [*range(1, most + 1), *range(-most, 0)])
        begin = yield among("begin", range(-dim, dim))
        first = begin % dim
        # Going backwards, only an index below -dim ends after the first element.
        stops = range(first + 1, dim + 1) if stride > 0 else range(-dim - 1, first - dim)
        ends.append((yield among("end", stops)))
        begins.append(begin)
        strides.append(stride)
    return [x], {"begin": begins, "end": ends, "strides": strides, "axes": axes}


declare(
    "strided_slice",
    _strided_slice,
    attrs={
        "begin": Ints(),
        "end": Ints(),
        "strides": Ints(None),
        "slice_mode": Text("end", ("end", "size")),
        "axes": Ints(None, least=0),
    },
    infer=lambda x, **attrs: TensorType(tuple(map(len, slice_ranges(x.shape, **attrs))), x.dtype),
    implied=lambda x, begin, strides, **_: {} if strides else {"strides": (1,) * len(begin)},
    choices=_choose_strided_slice,
    numerics=EXACT,
    ranks=at_least(1),
)

PadWidth = tuple[tuple[int, int], ...]


def _infer_pad(x: Value, fill: Value, pad_width: PadWidth, pad_mode: str) -> TensorType:
    support(fill.shape == (), "the pad value must be a scalar")
    require(len(pad_width) == len(x.shape), "pad_width needs a pair for each axis")
    for dim, pair in zip(x.shape, pad_width, strict=True):
        support(dim + sum(min(width, 0) for width in pair) > 0, "the padding crops everything")
        support(pad_mode == "constant" or min(pair) >= 0, "only constant padding may be negative")
    return TensorType(tuple(d + sum(p) for d, p in zip(x.shape, pad_width, strict=True)), x.dtype)


def _pad(x: Array, fill: Array, pad_width: PadWidth, pad_mode: Any) -> Array:
    kept = x[
        tuple(slice(max(-before, 0), after if after < 0 else None) for before, after in pad_width)
    ]
    options: Any = {"constant_values": fill} if pad_mode == "constant" else {}
    return np.asarray(np.pad(kept, np.maximum(pad_width, 0), pad_mode, **options))


def _choose_pad(scope: Scope, x: Value) -> Choices[Call]:
    mode = yield Choice("pad_mode", ("constant", "edge", "reflect"))
    shape, pad_width = list(x.shape), []
    for axis, dim in enumerate(x.shape):
        most = min(scope.bounds.padding, dim - 1) if mode == "reflect" else scope.bounds.padding
        room = scope.bounds.size // (math.prod(shape) // dim) - dim
        before = yield Choice("padding", range(min(most, room) + 1))
        after = yield Choice("padding", range(min(most, room - before) + 1))
        shape[axis] += before + after
        pad_width.append((before, after))
    fill = (yield Choice("pad_value", (0, 1))) if mode == "constant" else 0
    return [x, scope.constant(np.array(fill, x.dtype))], {"pad_width": pad_width, "pad_mode": mode}


def single_precision_fill(node: Node) -> float:
    """For `Numerics.unit`: TVM keeps the number with which it fills in 32 bits."""
    return UNIT["float32"] if node.outputs[0].dtype == "float64" else 0.0


declare(
    "nn.pad",
    _pad,
    attrs={"pad_width": Pairs(), "pad_mode": Text("constant", ("constant", "edge", "reflect"))},
    infer=_infer_pad,
    choices=_choose_pad,
    operands=2,
    ranks=at_least(1),
    generated_for=numbers_only,
    mixes_dtypes=True,
    configurations=512,
    numerics=Numerics(unit=single_precision_fill),
)


def require_indices(indices: Value) -> None:
    """In a type rule. To Relay, booleans are unsigned integers."""
    refuse = support if indices.dtype == "bool" else require
    refuse(indices.dtype in INTEGERS, "the indices must be integers")


def _infer_take(
    x: Value, indices: Value, batch_dims: int, axis: int | None, mode: str
) -> TensorType:
    require_indices(indices)
    support(batch_dims == 0, "batch_dims other than 0 is not supported")
    if axis is None:
        return TensorType(indices.shape, x.dtype)
    support(axis != len(x.shape), f"axis {axis} is out of range for rank {axis}")
    axis = normal_axis(axis, len(x.shape))
    return TensorType((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)


def _take(x: Array, indices: Array, batch_dims: int, axis: int | None, mode: str) -> Array:
    """An index out of range is undefined in the mode "fast"; the reference clips it."""
    if mode == "wrap":  # NumPy's own wrapping takes time in proportion to the index.
        indices = indices.astype(np.int64) % (x.size if axis is None else x.shape[axis])
    return np.take(x, indices.astype(np.int64), axis, mode="clip")


def _choose_take(scope: Scope, x: Value) -> Choices[Call]:
    axis = yield axis_of(x)
    others, most_rank = x.size // x.shape[axis], scope.bounds.rank - len(x.shape) + 1

    def fits(shape: Shape) -> bool:
        return len(shape) <= most_rank and others * math.prod(shape) <= scope.bounds.size

    def new_shape() -> Choices[Shape]:
        return () if (yield flag("scalar")) else ((yield scope.dim(others)),)

    indices = yield from scope.operand((yield Choice("dtype", ("int32", "int64"))), fits, new_shape)
    return [x, indices], {"axis": axis, "mode": (yield Choice("mode", ("clip", "wrap")))}


def _out_of_range(site: Site, from_end: bool) -> bool:
    """Whether an index along the axis is uncertain, or out of range where nothing checks that."""
    x, indices, axis = *site.operands[:2], site.node.attrs["axis"]
    size = x.size if axis is None else x.shape[axis]
    inside = -size * from_end <= indices.min() <= indices.max() < size
    return bool(
        site.radii[1].any() or (site.node.attrs.get("mode", "fast") == "fast" and not inside)
    )


declare(
    "take",
    _take,
    attrs={
        "batch_dims": Int(0),
        "axis": Int(None),
        "mode": Text("clip", ("clip", "wrap", "fast")),
    },
    infer=_infer_take,
    choices=_choose_take,
    numerics=Numerics(exact=True, indices=[1], hazard=lambda site: _out_of_range(site, False)),
    operands=2,
    ranks=at_least(1),
    mixes_dtypes=True,
)

_SCATTER: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


def _infer_scatter(
    x: Value, indices: Value, updates: Value, axis: int, reduction: str
) -> TensorType:
    rank = len(x.shape)
    support_axis(axis, rank)
    require_indices(indices)
    support(reduction != "mean" or x.dtype in FLOATS, "the mean of integers is not supported")
    support(updates.type == (indices.shape, x.dtype), "there must be one update for each index")
    support(len(indices.shape) == rank, "the indices must have the rank of the data")
    for index, (dim, limit) in enumerate(zip(indices.shape, x.shape, strict=True)):
        support(index == axis % rank or dim <= limit, "the indices are larger than the data")
    return same_type(x)


def _scatter(x: Array, indices: Array, updates: Array, axis: int, reduction: str) -> Array:
    where: list[Array] = list(np.indices(indices.shape, sparse=True))
    where[axis] = indices.astype("int64") % x.shape[axis]
    if reduction != "mean":
        return updated(x, tuple(where), updates, reduction)
    result, along = x.copy(), where[axis]
    for turn in range(indices.shape[axis]):  # Each update is averaged with what stands there.
        where[axis] = along.take([turn], axis)
        result[tuple(where)] = (result[tuple(where)] + updates.take([turn], axis)) / 2
    return result


def updated(x: Array, where: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    """A copy of `x`, with the updates written or reduced into `x[where]`."""
    result = x.copy()
    if reduction == "update":
        result[where] = updates
    else:
        _SCATTER[reduction].at(result, where, updates)
    return result


declare(
    "scatter_elements",
    _scatter,
    attrs={"axis": Int(0), "reduction": Text("update", ("update", *_SCATTER, "mean"))},
    infer=_infer_scatter,
    numerics=Numerics(
        terms=lambda node: min(node.inputs[0].size, 256),
        indices=[1],
        hazard=lambda site: _out_of_range(site, True),
    ),
    relay_attrs="relay.attrs.ScatterElementsAttrs",
    choices=choose_scatter_elements,
    operands=3,
    dtypes=NUMBERS,
    ranks=at_least(1),
    mixes_dtypes=True,
)
