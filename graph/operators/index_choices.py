"""The choices of operators whose indices must be in range. Those are always new constants."""

from __future__ import annotations

import math

import numpy as np

from relay_gym.graph.choices import Call, Choice, Choices, Scope, among, axis_of
from relay_gym.graph.ir import Array, Shape, Value
from relay_gym.graph.operators.shaping import with_dim

REDUCTIONS = ("update", "add", "mul", "min", "max")
_INDEX_TYPE = Choice("dtype", ("int32", "int64"))


def _scattered(x: Value, shape: Shape, limit: int) -> Array:
    """Numbers below `limit` in no order, with repeats. They depend on the place of `x`."""
    return ((np.arange(math.prod(shape)) + x.id + 1) * 2654435761 >> 13).reshape(shape) % limit


def _distinct(x: Value, shape: Shape, axis: int, limit: int) -> Array:
    """Numbers below `limit` that differ along the axis."""
    steps = np.indices(shape, sparse=True)[axis]
    return np.asarray((_scattered(x, with_dim(shape, axis, 1), limit) - steps) % limit)


def _constant(scope: Scope, indices: Array) -> Choices[Value]:
    return scope.constant(np.array(indices, (yield _INDEX_TYPE)))


def choose_gather(scope: Scope, x: Value) -> Choices[Call]:
    axis = yield axis_of(x)
    dim = x.shape[axis]
    shape = with_dim(x.shape, axis % len(x.shape), (yield scope.dim(x.size // dim)))
    return [x, (yield from _constant(scope, _scattered(x, shape, dim)))], {"axis": axis}


def choose_scatter_elements(scope: Scope, x: Value) -> Choices[Call]:
    """Two updates of one element would race, unless a reduction joins them."""
    written, reduction = (yield axis_of(x)), (yield Choice("mode", REDUCTIONS))
    axis, dim = written % len(x.shape), x.shape[written]
    shape = with_dim(x.shape, axis, (yield among("dim", range(1, dim + 1))))
    data = _distinct(x, shape, axis, dim) if reduction == "update" else _scattered(x, shape, dim)
    operands = [x, (yield from _constant(scope, data)), (yield from scope.weight(shape, x.dtype))]
    return operands, {"axis": written, "reduction": reduction}


def _points(x: Value, dims: Shape, shape: Shape) -> Array:
    """Coordinates within `dims`, along a new first axis."""
    return np.stack(np.unravel_index(_scattered(x, shape, math.prod(dims)), dims))


def choose_gather_nd(scope: Scope, x: Value) -> Choices[Call]:
    rank = len(x.shape)
    batch = yield Choice("axis", range(min(2, rank, max(scope.bounds.rank - 1, 1))))
    depth = yield Choice("rank", range(1, rank - batch + 1))
    dims = x.shape[batch : batch + depth]
    others = max(x.size // math.prod(dims), math.prod(x.shape[:batch]) * depth)
    if others > scope.bounds.size:  # The indices alone would be too many.
        dims, others = dims[:1], x.size // dims[0]
    shape = (*x.shape[:batch], (yield scope.dim(others)))
    return [x, (yield from _constant(scope, _points(x, dims, shape)))], {"batch_dims": batch}


def choose_scatter_nd(scope: Scope, x: Value) -> Choices[Call]:
    mode = yield Choice("mode", REDUCTIONS)
    depth = yield Choice("rank", range(1, min(len(x.shape), scope.bounds.size) + 1))
    dims, places = x.shape[:depth], math.prod(x.shape[:depth])
    most = min(places, scope.bounds.dim, scope.bounds.size // depth)
    shape = ((yield among("dim", range(1, most + 1))),)
    flat = _distinct(x, shape, 0, places) if mode == "update" else _scattered(x, shape, places)
    indices = yield from _constant(scope, np.stack(np.unravel_index(flat, dims)))
    updates = yield from scope.weight(shape + x.shape[depth:], x.dtype)
    return [x, indices, updates], {"mode": mode}


def choose_adv_index(scope: Scope, x: Value) -> Choices[Call]:
    dims = x.shape[: (yield Choice("rank", range(1, min(len(x.shape), 3) + 1)))]
    points = _points(x, dims, ((yield scope.dim(x.size // math.prod(dims))),))
    return [x, *map(scope.constant, points.astype((yield _INDEX_TYPE)))], {}


def choose_reverse_sequence(scope: Scope, x: Value) -> Choices[Call]:
    axes = range(len(x.shape))
    along = yield Choice("axis", axes)
    batch = yield Choice("axis", [axis for axis in axes if axis != along])
    lengths = yield from _constant(scope, _scattered(x, (x.shape[batch],), x.shape[along]) + 1)
    return [x, lengths], {"seq_axis": along, "batch_axis": batch}
