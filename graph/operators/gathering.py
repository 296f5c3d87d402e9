"""Operators that read or write at indices that must be in range. A negative one counts back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from relay_gym.graph.choices import Call, Choice, Choices, Scope, among
from relay_gym.graph.ir import DTYPES, FLOATS, INTEGERS, NUMBERS, Array, TensorType, Value
from relay_gym.graph.operators import index_choices
from relay_gym.graph.operators.attributes import Int, Text
from relay_gym.graph.operators.elementwise import broadcast
from relay_gym.graph.operators.indexing import updated
from relay_gym.graph.operators.numerics import EXACT, Numerics, Site, everywhere
from relay_gym.graph.operators.registry import (
    at_least,
    declare,
    normal_axis,
    require,
    same_type,
    support,
)
from relay_gym.graph.operators.shaping import with_dim

Indices = list[tuple[Array, int]]
"""Arrays of indices, each with the size of its axis."""


def _require_integers(*indices: Value) -> None:
    support(all(value.dtype in INTEGERS for value in indices), "the indices must be integers")


def _wrapped(indices: Indices) -> tuple[Array, ...]:
    """An index out of range is undefined; the reference wraps it."""
    return tuple(index.astype(np.int64) % dim for index, dim in indices)


def _strays(indices: Callable[..., Indices]) -> Callable[[Site], bool]:
    """For `Numerics.hazard`: whether an index is uncertain or out of range."""

    def hazard(site: Site) -> bool:
        pairs = zip(site.node.inputs[1:], site.radii[1:], strict=True)
        return any(value.dtype in INTEGERS and radius.any() for value, radius in pairs) or any(
            index.min() < 0 or index.max() >= dim
            for index, dim in indices(*site.operands, **site.node.attrs)
        )

    return hazard


def _reading(indices: Callable[..., Indices]) -> Numerics:
    return Numerics(exact=True, hazard=_strays(indices), indices=[1])


def _infer_gather(x: Value, indices: Value, axis: int) -> TensorType:
    require(indices.dtype.startswith("int"), "the indices must be signed integers")
    axis = normal_axis(axis, len(x.shape))
    require(len(indices.shape) == len(x.shape), "the indices must have the rank of the data")
    fits = with_dim(indices.shape, axis, x.shape[axis]) == x.shape
    require(fits, "the indices may differ from the data only along the axis")
    return TensorType(indices.shape, x.dtype)


def _gather_indices(x: Array, indices: Array, axis: int) -> Indices:
    return [(indices, x.shape[axis])]


declare(
    "gather",
    lambda x, at, axis: np.take_along_axis(x, _wrapped(_gather_indices(x, at, axis))[0], axis),
    attrs={"axis": Int(0)},
    infer=_infer_gather,
    choices=index_choices.choose_gather,
    operands=2,
    ranks=at_least(1),
    mixes_dtypes=True,
    numerics=_reading(_gather_indices),
    printed=["axis"],
)


def _infer_gather_nd(x: Value, indices: Value, batch_dims: int = 0, **_: Any) -> TensorType:
    _require_integers(indices)
    require(indices.shape, "the indices cannot be a scalar")
    end = batch_dims + indices.shape[0]
    support(end <= len(x.shape), "the indices have more coordinates than the data has axes")
    support(indices.shape[1 : 1 + batch_dims] == x.shape[:batch_dims], "the batch axes differ")
    return TensorType(indices.shape[1:] + x.shape[end:], x.dtype)


def _coordinates(x: Array, indices: Array, *_: Array, batch_dims: int = 0, **attrs: Any) -> Indices:
    """As in Relay, the first axis of the indices holds the coordinates."""
    batches = np.indices(indices.shape[1:], sparse=True)[:batch_dims]
    return list(zip([*batches, *indices], x.shape, strict=False))


declare(
    "gather_nd",
    lambda x, indices, **attrs: x[_wrapped(_coordinates(x, indices, **attrs))],
    attrs={"batch_dims": Int(0, least=0, bound="rank"), "index_rank": Int(None, least=1)},
    infer=_infer_gather_nd,
    choices=index_choices.choose_gather_nd,
    operands=2,
    ranks=at_least(1),
    generated_for=lambda rank, dtype: rank >= 2,
    mixes_dtypes=True,
    numerics=_reading(_coordinates),
)


def _infer_scatter_nd(x: Value, indices: Value, updates: Value, mode: str) -> TensorType:
    wanted = _infer_gather_nd(x, indices)
    support(updates.type == wanted, f"the updates must have the type {wanted}")
    return same_type(x)


declare(
    "scatter_nd",
    lambda x, indices, updates, mode: updated(x, _wrapped(_coordinates(x, indices)), updates, mode),
    attrs={"mode": Text("update", index_choices.REDUCTIONS)},
    infer=_infer_scatter_nd,
    choices=index_choices.choose_scatter_nd,
    operands=3,
    dtypes=NUMBERS,
    ranks=at_least(1),
    generated_for=lambda rank, dtype: rank >= 2,
    mixes_dtypes=True,
    numerics=Numerics(
        terms=lambda node: node.inputs[1].size,
        overflowing=True,
        hazard=_strays(_coordinates),
        indices=[1],
    ),
    relay_attrs="relay.attrs.ScatterNDAttrs",
)


def _infer_adv_index(x: Value, *indices: Value) -> TensorType:
    _require_integers(*indices)
    require(0 < len(indices) <= len(x.shape), "it takes one to as many indices as there are axes")
    shape = functools.reduce(broadcast, [index.shape for index in indices])
    return TensorType(shape + x.shape[len(indices) :], x.dtype)


def _leading(x: Array, *indices: Array) -> Indices:
    return list(zip(indices, x.shape, strict=False))


declare(
    "adv_index",
    lambda x, *indices: x[_wrapped(_leading(x, *indices))],
    infer=_infer_adv_index,
    choices=index_choices.choose_adv_index,
    operands=None,
    ranks=at_least(1),
    mixes_dtypes=True,
    numerics=Numerics(exact=True, hazard=_strays(_leading)),
)


def _infer_reverse_sequence(x: Value, lengths: Value, seq_axis: int, batch_axis: int) -> TensorType:
    _require_integers(lengths)
    along, batch = (normal_axis(axis, len(x.shape)) for axis in (seq_axis, batch_axis))
    support(along != batch, "seq_axis and batch_axis must differ")
    require(lengths.shape == (x.shape[batch],), "there must be one length for each sequence")
    return same_type(x)


def _reverse_sequence(x: Array, lengths: Array, seq_axis: int, batch_axis: int) -> Array:
    grid = np.indices(x.shape, sparse=True)
    at: Array = grid[seq_axis]
    ends = lengths.astype(np.int64).clip(0, x.shape[seq_axis])[grid[batch_axis]]
    return np.take_along_axis(x, np.where(at < ends, ends - 1 - at, at), seq_axis)


declare(
    "reverse_sequence",
    _reverse_sequence,
    attrs={"seq_axis": Int(1), "batch_axis": Int(0)},
    infer=_infer_reverse_sequence,
    choices=index_choices.choose_reverse_sequence,
    operands=2,
    ranks=at_least(2),
    mixes_dtypes=True,
    numerics=_reading(lambda x, lengths, seq_axis, **_: [(lengths, x.shape[seq_axis] + 1)]),
)


def _infer_slice_scatter(
    x: Value, part: Value, start: int, end: int, step: int, axis: int
) -> TensorType:
    axis = normal_axis(axis, len(x.shape))
    require(start < end <= x.shape[axis], "the slice must hold an element and end within the data")
    shape = with_dim(x.shape, axis, len(range(start, end, step)))
    require(part.shape == shape, f"the second operand must have the shape {shape}")
    return same_type(x)


def _slice_scatter(x: Array, part: Array, start: int, end: int, step: int, axis: int) -> Array:
    result = x.copy()
    result.swapaxes(0, axis)[start:end:step] = part.swapaxes(0, axis)
    return result


def _choose_slice_scatter(scope: Scope, x: Value) -> Choices[Call]:
    axis = yield Choice("axis", range(len(x.shape)))
    start = yield among("begin", range(x.shape[axis]))
    end = yield among("end", range(start + 1, x.shape[axis] + 1))
    step = yield Choice("stride", range(1, scope.bounds.stride + 1))
    part = yield from scope.weight(with_dim(x.shape, axis, len(range(start, end, step))), x.dtype)
    return [x, part], {"start": start, "end": end, "step": step, "axis": axis}


declare(
    "slice_scatter",
    _slice_scatter,
    attrs={
        "start": Int(least=0),
        "end": Int(least=1),
        "step": Int(1, least=1, bound="stride"),
        "axis": Int(0),
    },
    infer=_infer_slice_scatter,
    choices=_choose_slice_scatter,
    operands=2,
    ranks=at_least(1),
    numerics=EXACT,
)


def _infer_one_hot(
    x: Value, on: Value, off: Value, depth: int, axis: int, dtype: str
) -> TensorType:
    support(on.shape == off.shape == (), "the values for on and off must be scalars")
    support(on.dtype == off.dtype == dtype, f"the values for on and off must be {dtype}")
    axis = normal_axis(axis, len(x.shape) + 1)
    return TensorType((*x.shape[:axis], depth, *x.shape[axis:]), dtype)


def _one_hot(x: Array, on: Array, off: Array, depth: int, axis: int, dtype: str) -> Array:
    """An index out of range, or a negative one, turns nothing on."""
    return np.moveaxis(np.where(x[..., None] == np.arange(depth), on, off), -1, axis)


def _choose_one_hot(scope: Scope, x: Value) -> Choices[Call]:
    dtype = yield Choice("dtype", [*(d for d in FLOATS if d in scope.bounds.dtypes), "int32"])
    depth = yield scope.dim(x.size)
    axis = yield Choice("axis", range(-1, len(x.shape)))
    on, off = (scope.constant(np.array(number, dtype)) for number in (1, 0))
    return [x, on, off], {"depth": depth, "axis": axis, "dtype": dtype}


declare(
    "one_hot",
    _one_hot,
    attrs={"depth": Int(least=1), "axis": Int(-1, least=-1), "dtype": Text("float32", DTYPES)},
    infer=_infer_one_hot,
    choices=_choose_one_hot,
    operands=3,
    dtypes=INTEGERS,
    generated_for=lambda rank, dtype: dtype in ("int32", "int64"),
    adds_axis=True,
    mixes_dtypes=True,
    numerics=Numerics(exact=True, spread=everywhere, trouble=lambda site: site.radii[0].any()),
    printed=["dtype"],
)
