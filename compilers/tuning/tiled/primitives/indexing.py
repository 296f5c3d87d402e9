"""Operators that read or write where the data says: as lookups, and as scatters along one axis."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from relay_gym.compilers.tuning.tiled.primitives.movements import spread
from relay_gym.compilers.tuning.tiled.primitives.writing import Rule, Writer, spelled
from relay_gym.graph.ir import Node, Value
from relay_gym.graph.tracing.scalars import where
from relay_gym.graph.tracing.shapes import from_front, reshape
from relay_gym.graph.tracing.terms import Term, call, cast, constant


def _within(indices: Term, size: int, counts_back: bool) -> Term:
    """Whatever the data, a kernel must stay inside its table."""
    indices = cast(indices, "int32" if np.can_cast(indices.dtype, "int32") else "int64")
    indices = from_front(indices, size) if counts_back else indices
    return cast(indices.at_least(0).at_most(size - 1), "int32")


def _along_an_axis(writer: Writer, node: Node, x: Value, indices: Value, *updates: Value) -> Value:
    """A kernel's own has an axis that is not negative, and int32 indices that are in range."""
    (result,), mode = node.outputs, node.attrs.get("mode")
    x = x if node.attrs["axis"] is not None else writer.call("reshape", x, newshape=[-1])
    size = x.shape[axis := (node.attrs["axis"] or 0) % len(x.shape)]

    def safe(node: Node, at: Term) -> Term:
        at = call("floor_mod", cast(at, "int64"), constant(size)) if mode == "wrap" else at
        return _within(at, size, counts_back=node.op != "take")

    at = spelled(safe)(writer, node, indices)
    assert isinstance(at, Value)
    attrs = {**node.attrs, "axis": axis} | ({"mode": "fast"} if mode else {})
    return Writer.append(writer, node.op, [x, at, *updates], attrs, [result.type])[0]


def _as_rows(x: Term, indices: Sequence[Term]) -> tuple[Term, Term]:
    """The tensor with one axis for those that have an index each, and the places along that."""
    sizes, place = x.shape[: len(indices)], constant(0, "int32")
    for index, size in zip(indices, sizes, strict=True):
        place = place * size + _within(index, size, counts_back=True)
    return reshape(x, (math.prod(sizes), *x.shape[len(sizes) :])), place


def _coordinates(indices: Term) -> list[Term]:
    count, *shape = indices.shape
    rows = (call("strided_slice", indices, begin=[i], end=[i + 1]) for i in range(count))
    return [reshape(row, shape) for row in rows]


def _indexed(node: Node, x: Term, *indices: Term) -> Term:
    return call("take", *_as_rows(x, indices), axis=0)


def _gather_nd(node: Node, x: Term, indices: Term) -> Term:
    batches = np.indices(indices.shape[1:], sparse=True)[: node.attrs["batch_dims"]]
    return _indexed(node, x, *map(constant, batches), *_coordinates(indices))


def _scatter_nd(node: Node, x: Term, indices: Term, updates: Term) -> Term:
    rows, place = _as_rows(x, _coordinates(indices))
    shape = place.size, *rows.shape[1:]
    place = spread(reshape(place, (place.size, *[1] * (rows.rank - 1))), shape)
    how = node.attrs["mode"]
    rows = call("scatter_elements", rows, place, reshape(updates, shape), axis=0, reduction=how)
    return reshape(rows, x.shape)


def _reverse_sequence(node: Node, x: Term, lengths: Term) -> Term:
    axis, grid = node.attrs["seq_axis"] % x.rank, np.indices(x.shape, "int32", sparse=True)
    ends = _within(lengths, x.shape[axis] + 1, counts_back=False)
    at, ends = constant(grid[axis]), reshape(ends, grid[node.attrs["batch_axis"]].shape)
    return call("gather", x, spread(where(at < ends, ends - 1 - at, at), x.shape), axis=axis)


RULES: dict[str, Rule] = {
    **dict.fromkeys(["gather", "scatter_elements", "take"], _along_an_axis),
    "adv_index": spelled(_indexed),
    "gather_nd": spelled(_gather_nd),
    "reverse_sequence": spelled(_reverse_sequence),
    "scatter_nd": spelled(_scatter_nd),
}
