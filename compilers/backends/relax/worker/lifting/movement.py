"""The lifting rules for operators that gather, scatter, repeat and move blocks."""

from __future__ import annotations

import functools
import itertools
import math
import string
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tvm import tirx

from relay_gym.compilers.backends.relax.worker.lifting.writer import Rule, Writer, twin
from relay_gym.compilers.runtime.worker.protocol import Unsupported
from relay_gym.graph.ir import Value

Axes = Sequence[int]


def _coordinates_first(to: Writer, indices: Value) -> Value:
    """Relax has the coordinates in the last axis, and Relay in the first."""
    last = len(indices.shape) - 1
    return to("transpose", indices, axes=[last, *range(last)]) if last else indices


def _gather_nd(to: Writer, x: Value, indices: Value, batch_dims: int) -> Value:
    return to("gather_nd", x, _coordinates_first(to, indices), batch_dims=batch_dims)


def _scatter_nd(to: Writer, x: Value, indices: Value, updates: Value, reduction: str) -> Value:
    return to("scatter_nd", x, _coordinates_first(to, indices), updates, mode=reduction)


def _index_put(to: Writer, x: Value, indices: list[Value], new: Value, accumulate: bool) -> Value:
    shape = np.broadcast_shapes(*(index.shape for index in indices))
    places = to("stack", *(to.broadcast(index, shape) for index in indices))
    new = to.broadcast(new, shape + x.shape[len(indices) :])
    return to("scatter_nd", x, places, new, mode="add" if accumulate else "update")


def _slice_scatter(to: Writer, x: Value, part: Value, *bounds: int, axis: int) -> Value:
    start, end, step = bounds
    return to("slice_scatter", x, part, start=start, end=end, step=step, axis=axis)


def _one_hot(to: Writer, indices: Value, on: float, off: float, **attrs: Any) -> Value:
    values = [to.constant(number, to.dtype) for number in (on, off)]
    return to("one_hot", indices, *values, dtype=to.dtype, **attrs)


def _repeat(to: Writer, x: Value, repeats: int, axis: int | None) -> Value:
    x = to.reshape(x, [x.size]) if axis is None else x
    return to("repeat", x, repeats=repeats, axis=axis or 0)


def _flip(to: Writer, x: Value, axis: int | None) -> Value:
    for each in range(len(x.shape)) if axis is None else [axis]:
        x = to("reverse", x, axis=each)
    return x


def _meshgrid(to: Writer, vectors: list[Value], indexing: str | None) -> list[Value]:
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    shape = [vectors[axis].size for axis in axes]
    return [
        to.broadcast(to.reshape(vector, [-1, *[1] * (len(axes) - 1 - axis)]), shape)
        for vector, axis in zip(vectors, axes, strict=True)
    ]


def _pixel_shuffle(to: Writer, x: Value, upscale_factor: int) -> Value:
    images = to.reshape(x, [math.prod(x.shape[:-3]), *x.shape[-3:]])
    y = to("nn.depth_to_space", images, block_size=upscale_factor, mode="CRD")
    return to.reshape(y, x.shape[:-3] + y.shape[1:])


def _layout_transform(to: Writer, x: Value, index_map: Any, pad_value: Any) -> Value:
    """Find the two layouts between which the map moves the elements."""
    shape = [int(size) for size in index_map.map_shape(x.shape)]
    source, target = [""] * len(x.shape), [""] * len(shape)
    for letter, (old, new) in zip(string.ascii_uppercase, _groups(index_map), strict=False):
        orders = itertools.product(itertools.permutations(old), itertools.permutations(new))
        fits = functools.partial(_regroups, index_map, x.shape, shape)
        if not ({len(old), len(new)} <= {1, 2} and (found := next(filter(fits, orders), ()))):
            continue
        for layout, sizes, axes in zip((source, target), (x.shape, shape), found, strict=True):
            layout[axes[0]] = letter
            for block in axes[1:]:
                layout[block] = f"{sizes[block]}{letter.lower()}"
    if any(
        not name and size > 1
        for name, size in zip(source + target, [*x.shape, *shape], strict=True)
    ):
        raise Unsupported(f"a graph cannot hold a layout_transform by {index_map}")
    x = to.reshape(x, itertools.compress(x.shape, source))  # An axis of size 1 may be in no group.
    y = to("layout_transform", x, src_layout="".join(source), dst_layout="".join(target))
    return to.reshape(y, shape)


def _groups(index_map: Any) -> Iterator[tuple[Axes, Axes]]:
    """Old axes, with the new ones that are made from them alone."""
    position = {variable: axis for axis, variable in enumerate(index_map.initial_indices)}
    reads = [
        {position[variable] for variable in tirx.analysis.undefined_vars(index)}
        for index in index_map.final_indices
    ]
    waiting = set(position.values())
    while waiting:
        old = {min(waiting)}
        old = old.union(*(axes for axes in reads if axes & old))
        waiting -= old
        yield sorted(old), [axis for axis, axes in enumerate(reads) if axes & old]


def _regroups(index_map: Any, before: Axes, after: Axes, order: tuple[Axes, Axes]) -> bool:
    """Whether the map keeps the order of elements, with the old and new axes in these orders."""
    old, new = order
    old_sizes, new_sizes = [before[axis] for axis in old], [after[axis] for axis in new]
    if math.prod(old_sizes) != math.prod(new_sizes):
        return False
    for source, wanted in zip(np.ndindex(*old_sizes), np.ndindex(*new_sizes), strict=True):
        at = dict(zip(old, source, strict=True))
        moved = index_map.map_indices([at.get(axis, 0) for axis in range(len(before))])
        if tuple(int(moved[axis]) for axis in new) != wanted:
            return False
    return True


MOVEMENT_RULES: dict[str, Rule] = {
    **{name: twin(name) for name in ("reverse_sequence", "scatter_elements", "take")},
    "flip": _flip,
    "gather_elements": twin("gather"),
    "gather_nd": _gather_nd,
    "index_put": _index_put,
    "index_tensor": lambda to, x, indices: to("adv_index", x, *indices),
    "layout_transform": _layout_transform,
    "meshgrid": _meshgrid,
    "one_hot": _one_hot,
    "repeat": _repeat,
    "scatter_nd": _scatter_nd,
    "slice_scatter": _slice_scatter,
    "stack": lambda to, parts, axis: to("stack", *parts, axis=axis or 0),
    "tile": twin("tile", repeats="reps"),
    "nn.pixel_shuffle": _pixel_shuffle,
}
