"""Operators that move elements: as views where strides can do that, and else as lookups."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relay_gym.compilers.tuning.tiled.primitives.writing import Rule, Writer, spelled
from relay_gym.graph.ir import Array, Node, Value
from relay_gym.graph.operators import blocking
from relay_gym.graph.operators.indexing import slice_ranges
from relay_gym.graph.tracing.scalars import where
from relay_gym.graph.tracing.shapes import reshape
from relay_gym.graph.tracing.terms import Term, call, cast, constant, unfolded


def spread(x: Term, shape: Sequence[int]) -> Term:
    return x if x.shape == tuple(shape) else unfolded("broadcast_to", x, shape=shape)[0]


def picked(x: Term, axis: int, indices: Array) -> Term:
    """Known indices along an axis. Those that repeat each element need no lookup."""
    repeats, (before, after) = len(indices) // x.shape[axis], (x.shape[:axis], x.shape[axis + 1 :])
    if not np.array_equal(indices, np.arange(x.shape[axis]).repeat(repeats)):
        return call("take", x, constant(indices, "int32"), axis=axis, mode="fast")
    rows = math.prod(before) * x.shape[axis]
    x = spread(reshape(x, (rows, 1, math.prod(after))), (rows, repeats, math.prod(after)))
    return reshape(x, (*before, len(indices), *after))


def _within(indices: Term, size: int, counts_back: bool) -> Term:
    """Whatever the data, a kernel must not read outside its table."""
    indices = cast(
        indices,
        "int32" if indices.dtype in ("int8", "uint8", "int16", "uint16", "int32") else "int64",
    )
    indices = where(indices < 0, indices + size, indices) if counts_back else indices
    return cast(indices.at_least(0).at_most(size - 1), "int32")


def _look_up(writer: Writer, node: Node, x: Value, indices: Value) -> Value:
    """A kernel's own has an axis that is not negative, and int32 indices that are in range."""
    (result,), mode = node.outputs, node.attrs.get("mode")
    x = x if node.attrs["axis"] is not None else writer.call("reshape", x, newshape=[-1])
    size = x.shape[axis := (node.attrs["axis"] or 0) % len(x.shape)]

    def safe(node: Node, at: Term) -> Term:
        at = call("floor_mod", cast(at, "int64"), constant(size)) if mode == "wrap" else at
        return _within(at, size, counts_back=node.op == "gather")

    at = spelled(safe)(writer, node, indices)
    assert isinstance(at, Value)
    attrs = {**node.attrs, "axis": axis} | ({"mode": "fast"} if mode else {})
    return Writer.append(writer, node.op, [x, at], attrs, [result.type])[0]


def _indexed(node: Node, x: Term, *indices: Term) -> Term:
    """With an index for each of the first axes."""
    sizes, place = x.shape[: len(indices)], constant(0, "int32")
    for index, size in zip(indices, sizes, strict=True):
        place = place * size + _within(index, size, counts_back=True)
    return call("take", reshape(x, (math.prod(sizes), *x.shape[len(sizes) :])), place, axis=0)


def _gather_nd(node: Node, x: Term, indices: Term) -> Term:
    count, *shape = indices.shape
    batches = np.indices(shape, sparse=True)[: node.attrs["batch_dims"]]
    rows = (call("strided_slice", indices, begin=[i], end=[i + 1]) for i in range(count))
    return _indexed(node, x, *map(constant, batches), *(reshape(row, shape) for row in rows))


def _slice(node: Node, x: Term) -> Term | None:
    ranges = slice_ranges(x.shape, **node.attrs)
    if all(taken.step > 0 for taken in ranges):
        return None
    for axis, taken in enumerate(ranges):
        x = picked(x, axis, np.array(taken))
    return x


def _split(writer: Writer, node: Node, x: Value) -> list[Value] | None:
    axis = node.attrs["axis"] % len(x.shape)
    ends = [0, *itertools.accumulate(part.shape[axis] for part in node.outputs)]
    slices = ({"begin": [a], "end": [b], "axes": [axis]} for a, b in itertools.pairwise(ends))
    return [writer.call("strided_slice", x, **each) for each in slices]


def _pad(node: Node, x: Term, number: Term) -> Term | None:
    """A kernel's own adds a number of the tensor's type around it."""
    widths, mode = np.array(node.attrs["pad_width"]), node.attrs["pad_mode"]
    if mode != "constant" or not widths.any():
        for axis, pair in enumerate(widths):
            x = picked(x, axis, np.pad(np.arange(x.shape[axis]), pair, mode))
        return x
    if widths.min() >= 0 and number.dtype == x.dtype:
        return None
    begin, end = (-widths[:, 0]).clip(0), x.shape + widths[:, 1].clip(max=0)
    x = call("strided_slice", x, begin=begin.tolist(), end=end.tolist())
    return call("nn.pad", x, cast(number, x.dtype), pad_width=widths.clip(0).tolist())


def _tile(node: Node, x: Term) -> Term:
    shape = node.outputs[0].shape
    for old, new, axis in zip(x.shape[::-1] + (1,) * len(shape), shape[::-1], itertools.count(1)):
        after = old * math.prod(shape[len(shape) - axis + 1 :])
        x = spread(reshape(x, (x.size // after, 1, after)), (x.size // after, new // old, after))
    return reshape(x, shape)


def _along(indices: Callable[[Node, Array], Array]) -> Callable[[Node, Term], Term]:
    def function(node: Node, x: Term) -> Term:
        axis = node.attrs["axis"] % x.rank
        return picked(x, axis, indices(node, np.arange(x.shape[axis])))

    return function


def _stack(node: Node, *parts: Term) -> Term:
    axis = node.attrs["axis"] % (parts[0].rank + 1)
    return call("concatenate", *(call("expand_dims", x, axis=axis) for x in parts), axis=axis)


def _shuffled(node: Node, x: Term) -> Term:
    view, order, result = getattr(blocking, node.op.removeprefix("nn."))(x.shape, **node.attrs)
    return reshape(call("transpose", reshape(x, view), axes=order), result)


def _layout_transform(node: Node, x: Term) -> Term:
    before, shape, after = blocking.layout_moves(x.shape, **node.attrs)
    return call("transpose", reshape(call("transpose", x, axes=before), shape), axes=after)


def _triangle(node: Node, x: Term, diagonal: Term) -> Term:
    rows, columns = (constant(each, "int64") for each in np.indices(x.shape[-2:], sparse=True))
    above = reshape(cast(diagonal, "int64"), ()) + rows
    return where(columns >= above if node.attrs["upper"] else columns <= above, x, 0)


def _one_hot(node: Node, x: Term, on: Term, off: Term) -> Term:
    axis = node.attrs["axis"] % (x.rank + 1)
    places = np.arange(node.attrs["depth"]).reshape(-1, *[1] * (x.rank - axis))
    return where(call("expand_dims", cast(x, "int64"), axis=axis).equals(constant(places)), on, off)


def _filled(node: Node, number: Term | int) -> Term:
    (result,) = node.outputs
    return spread(
        cast(number, result.dtype) if isinstance(number, Term) else constant(number, result.dtype),
        result.shape,
    )


_SPELLED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["nn.depth_to_space", "nn.space_to_depth"], _shuffled),
    "adv_index": _indexed,
    "broadcast_to_like": lambda node, x, like: spread(x, like.shape),
    "full": _filled,
    "full_like": lambda node, like, number: _filled(node, number),
    "gather_nd": _gather_nd,
    "layout_transform": _layout_transform,
    "one_hot": _one_hot,
    "ones_like": lambda node, like: _filled(node, 1),
    "repeat": _along(lambda node, places: places.repeat(node.attrs["repeats"])),
    "reshape_like": lambda node, x, like: reshape(x, like.shape),
    "reverse": _along(lambda node, places: places[::-1]),
    "stack": _stack,
    "strided_slice": _slice,
    "tile": _tile,
    "trilu": _triangle,
    "zeros_like": lambda node, like: _filled(node, 0),
    "nn.pad": _pad,
}
RULES: dict[str, Rule] = {op: spelled(function) for op, function in _SPELLED.items()}
RULES |= {"gather": _look_up, "split": _split, "take": _look_up}
