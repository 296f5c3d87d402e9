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


def _picking(indices: Callable[[Node, Array], Array]) -> Callable[[Node, Term], Term]:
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
    "broadcast_to_like": lambda node, x, like: spread(x, like.shape),
    "full": _filled,
    "full_like": lambda node, like, number: _filled(node, number),
    "layout_transform": _layout_transform,
    "one_hot": _one_hot,
    "ones_like": lambda node, like: _filled(node, 1),
    "repeat": _picking(lambda node, places: places.repeat(node.attrs["repeats"])),
    "reshape_like": lambda node, x, like: reshape(x, like.shape),
    "reverse": _picking(lambda node, places: places[::-1]),
    "stack": _stack,
    "strided_slice": _slice,
    "tile": _tile,
    "trilu": _triangle,
    "zeros_like": lambda node, like: _filled(node, 0),
    "nn.pad": _pad,
}
RULES: dict[str, Rule] = {op: spelled(function) for op, function in _SPELLED.items()}
RULES |= {"split": _split}
