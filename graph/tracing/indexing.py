"""Reading and writing by index, as gathers and scatters, or as slices where those will do."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from relay_gym.graph.ir import Array, Shape
from relay_gym.graph.operators.shaping import with_dim
from relay_gym.graph.tracing.errors import Untranslatable
from relay_gym.graph.tracing.shapes import (
    broadcast_to,
    concatenate,
    from_front,
    narrow,
    reshape,
    take,
    transpose,
    within,
)
from relay_gym.graph.tracing.terms import Term, as_term, call, cast, constant


def numbered(shape: Shape) -> Array:
    """The position of each element."""
    return np.arange(math.prod(shape)).reshape(shape)


def get_item(x: Term, key: Sequence[Any]) -> Term:
    """`x[key]` by NumPy's rules. `key` holds ints, slices, None, `...` and terms."""
    key = [part for item in key for part in _without_mask(item)]
    advanced = any(isinstance(item, Term) for item in key)
    places = [i for i, item in enumerate(key) if isinstance(item, Term | int)]
    if ... not in key:
        key.append(...)
    gap = key.index(...)
    named = sum(item is not None for item in key) - 1
    key[gap : gap + 1] = [slice(None)] * (x.rank - named)
    shape: list[int] = []
    indices: dict[int, Term] = {}
    axes = iter(range(x.rank))
    for item in key:
        if item is None:
            shape.append(1)
            continue
        axis = next(axes)
        if isinstance(item, slice):
            x = narrow(x, axis, item)
        elif advanced:
            indices[len(shape)] = item if isinstance(item, Term) else constant(item)
        else:
            x = narrow(x, axis, slice(item, item + 1 or None))
            continue
        shape.append(x.shape[axis])
    x = reshape(x, shape)
    if not advanced:
        return x
    return _take_together(x, indices, in_place=places[-1] - places[0] == len(places) - 1)


def _without_mask(item: Any) -> list[Any]:
    if not isinstance(item, Term) or item.dtype != "bool":
        return [item]
    if item.data is None or not item.rank:
        raise Untranslatable("with a boolean mask, the shape depends on the data. Use `where`")
    return [constant(index) for index in item.data.nonzero()]


def _take_together(x: Term, indices: dict[int, Term], in_place: bool) -> Term:
    """Index several axes at once. The indices' axes take their place, or else go in front."""
    others = [axis for axis in range(x.rank) if axis not in indices]
    at = min(indices) if in_place else 0
    (first, flat), *rest = [(a, from_front(index, x.shape[a])) for a, index in indices.items()]
    size = x.shape[first]
    for axis, index in rest:
        flat = cast(flat, "int64") * x.shape[axis] + within(index, x.shape[axis])
        size *= x.shape[axis]
    dims = [x.shape[axis] for axis in others]
    x = transpose(x, [*others[:at], *indices, *others[at:]])
    return take(reshape(x, [*dims[:at], size, *dims[at:]]), flat, at)


def set_item(x: Term, key: Sequence[Any], new: Any, reduction: str = "update") -> Term:
    """`x` after `x[key] = new`, or after combining the two by `reduction`."""
    new = as_term(new, x.dtype)
    tensors = [item for item in key if isinstance(item, Term)]
    if any(item.size == 0 for item in [new, *tensors]):
        return x
    if len(key) == len(tensors) == 1:
        (index,) = tensors
        if index.dtype == "bool" and new.size == 1 and reduction == "update":
            mask = reshape(index, index.shape + (1,) * (x.rank - index.rank))
            return call("where", mask, reshape(new, ()), x)
        if index.dtype != "bool" and index.rank == 1:
            rows = reshape(from_front(index, x.shape[0]), index.shape + (1,) * (x.rank - 1))
            shape = index.shape + x.shape[1:]
            return scatter_along(x, broadcast_to(rows, shape), new, 0, reduction)
    if any(t.dtype == "bool" and t.data is not None and not t.data.any() for t in tensors):
        return x
    positions = get_item(constant(numbered(x.shape)), key)
    new = broadcast_to(new, positions.shape)
    if positions.data is not None and reduction == "update":
        return scatter(x, positions.data, new)
    return _scatter_flat(x, positions, new, reduction)


def gather_along(x: Term, index: Term, axis: int) -> Term:
    """Each index, from the front, chooses along one axis at its own place on the others."""
    x = get_item(x, [*map(slice, with_dim(index.shape, axis, x.shape[axis]))])
    return call("gather", x, index, axis=axis % x.rank)


def scatter_along(x: Term, index: Term, new: Any, axis: int, reduction: str = "update") -> Term:
    """The inverse of `gather_along`."""
    if index.size == 0:
        return x
    dtype = "int32" if x.dtype == "bool" else x.dtype
    operands = cast(x, dtype), index, broadcast_to(as_term(new, dtype), index.shape)
    result = call("scatter_elements", *operands, axis=axis % x.rank, reduction=reduction)
    return cast(result, x.dtype)


def gather(x: Term, positions: Array) -> Term:
    """The elements of `x` at positions that are known now."""
    order = _slowest_first(positions)
    if (box := _box(x.shape, positions.transpose(order))) is not None:
        dims = [positions.shape[axis] for axis in order]
        return transpose(reshape(get_item(x, box), dims), np.argsort(order))
    if positions.ndim == x.rank and (indices := _by_axis(x.shape, positions)):
        for axis, index in enumerate(indices):
            if not np.array_equal(index, range(x.shape[axis])):
                x = take(x, constant(index), axis)
        return x
    return take(reshape(x, [x.size]), constant(positions), 0)


def scatter(x: Term, positions: Array, new: Term) -> Term:
    """`x` with `new` at positions that are known now."""
    order = _slowest_first(positions)
    if (box := _box(x.shape, positions.transpose(order))) is None:
        return _scatter_flat(x, constant(positions), new, "update")
    new = reshape(transpose(new, order), [part.stop - part.start for part in box])
    for axis in reversed(range(x.rank)):
        rows = get_item(x, box[:axis])
        before, after = slice(box[axis].start), slice(box[axis].stop, None)
        parts = narrow(rows, axis, before), new, narrow(rows, axis, after)
        new = concatenate(parts, axis, x.dtype)
    return new


def _scatter_flat(x: Term, positions: Term, new: Term, reduction: str) -> Term:
    flat, positions, new = (reshape(term, [term.size]) for term in (x, positions, new))
    return reshape(scatter_along(flat, positions, new, 0, reduction), x.shape)


def _slowest_first(positions: Array) -> list[int]:
    """The axes by the distance between neighbours. An axis of size 1 stays where it is."""
    long = [axis for axis, dim in enumerate(positions.shape) if dim > 1]
    by_step = iter(sorted(long, key=lambda axis: -positions.take(1, axis).flat[0]))
    return [next(by_step) if axis in long else axis for axis in range(positions.ndim)]


def _box(shape: Shape, positions: Array) -> list[slice] | None:
    """The slices that hold exactly these positions, in this order."""
    first, last = (np.unravel_index(positions.flat[end], shape) for end in (0, -1))
    box = [slice(int(start), int(stop) + 1) for start, stop in zip(first, last, strict=True)]
    return box if np.array_equal(numbered(shape)[*box].ravel(), positions.ravel()) else None


def _by_axis(shape: Shape, positions: Array) -> list[Array] | None:
    """An index for each axis, if the axes are rearranged each on its own."""
    indices = []
    for axis in range(len(shape)):
        edge = np.moveaxis(positions, axis, -1)[(0,) * (len(shape) - 1)]
        indices.append(np.unravel_index(edge, shape)[axis])
    return indices if np.array_equal(numbered(shape)[np.ix_(*indices)], positions) else None
