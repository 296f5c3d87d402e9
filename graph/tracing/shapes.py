"""Moving elements about. Each function adds no operator that it can do without."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from relay_gym.graph.ir import Shape
from relay_gym.graph.operators.shaping import with_dim
from relay_gym.graph.tracing.terms import Term, apply, as_term, built_in, call, cast, constant


def reshape(x: Term, shape: Iterable[int]) -> Term:
    shape = tuple(shape)
    if x.shape != shape and (earlier := x.made_by("reshape")):
        x = earlier.operands[0]
    return x if x.shape == shape else call("reshape", x, newshape=shape)


def transpose(x: Term, axes: Iterable[int]) -> Term:
    order = [int(axis) % x.rank for axis in axes]
    if earlier := x.made_by("transpose"):
        first = earlier.attrs["axes"] or range(x.rank)[::-1]
        x, order = earlier.operands[0], [first[axis] % x.rank for axis in order]
    return x if order == sorted(order) else call("transpose", x, axes=order)


def swap_axes(x: Term, first: int = -1, second: int = -2) -> Term:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return transpose(x, order)


def broadcast_to(x: Term, shape: Iterable[int]) -> Term:
    shape = tuple(shape)
    if x.rank > len(shape) or x.size == np.prod(shape):
        x = reshape(x, shape if x.size == np.prod(shape) else x.shape[x.rank - len(shape) :])
    return x if x.shape == shape else call("broadcast_to", x, shape=shape)


def concatenate(parts: Iterable[Any], axis: int, dtype: str) -> Term:
    kept = [as_term(part, dtype) for part in parts if part.size]
    return kept[0] if len(kept) == 1 else call("concatenate", *kept, axis=axis % kept[0].rank)


def stack(parts: Sequence[Term], axis: int) -> Term:
    axis %= parts[0].rank + 1
    slabs = [reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts]
    return concatenate(slabs, axis, parts[0].dtype)


def tile(x: Term, times: Sequence[int]) -> Term:
    x = reshape(x, (1,) * (len(times) - x.rank) + x.shape)  # TVM cannot tile a scalar.
    return call("tile", x, reps=times) if set(times) - {1} else x


def split(x: Term, sizes: Sequence[int], axis: int) -> list[Term]:
    cuts = list(itertools.accumulate(sizes))[:-1]
    return (
        apply(built_in("split"), x, indices_or_sections=cuts, axis=axis % x.rank) if cuts else [x]
    )


def narrow(x: Term, axis: int, part: slice) -> Term:
    """`x[part]` along one axis."""
    axis %= x.rank
    kept = range(x.shape[axis])[part]
    if not kept:
        return constant(np.empty(with_dim(x.shape, axis, 0)), x.dtype)
    while found := _earlier_source(x, axis, kept):
        x, kept = found
    if kept == range(x.shape[axis]):
        return x
    if kept.step < 0:
        last = x.shape[axis] - 1
        mirrored = slice(last - kept[0], last - kept[-1] + 1, -kept.step)
        return narrow(call("reverse", x, axis=axis), axis, mirrored)
    return call(
        "strided_slice", x, begin=[kept[0]], end=[kept[-1] + 1], strides=[kept.step], axes=[axis]
    )


def _earlier_source(x: Term, axis: int, kept: range) -> tuple[Term, range] | None:
    """The same elements in an operand of the slice or the concatenation that made `x`."""

    def moved(by: int) -> range:
        return range(kept.start + by, kept.stop + by, kept.step)

    if (cut := x.made_by("strided_slice")) and cut.attrs["axes"] == (axis,):
        begin, plain = cut.attrs["begin"][0], cut.attrs["strides"] == (1,)
        return (cut.operands[0], moved(begin)) if plain and begin >= 0 else None
    if (joined := x.made_by("concatenate")) and joined.attrs["axis"] == axis:
        for part in joined.operands:
            if all(0 <= end < part.shape[axis] for end in (kept[0], kept[-1])):
                return part, kept
            kept = moved(-part.shape[axis])
    return None


def from_front(index: Term, dim: int) -> Term:
    """Indices in which -1 has become `dim - 1`."""
    index = index if index.dtype in ("int32", "int64") else cast(index, "int64")
    if index.data is not None and index.data.min() >= 0:
        return index
    return call("where", index < 0, index + dim, index)


def take(x: Term, index: Term, axis: int) -> Term:
    """With indices from the front. The mode "fast" makes a stray one an error, and clips none."""
    return call("take", x, index, axis=axis % x.rank, mode="fast" if index.varies else "clip")


def within(index: Term, dim: int) -> Term:
    """The same indices, for a use in which one that is not from 0 to `dim - 1` would not show."""
    return take(counting((dim,), 0), index, 0) if index.varies else index


def counting(shape: Shape, axis: int, dtype: str = "int64") -> Term:
    """0, 1, 2... along one axis, shaped to broadcast against `shape`."""
    dims = with_dim((1,) * len(shape), axis, shape[axis])
    return constant(np.arange(shape[axis]).reshape(dims), dtype)


def pad(x: Term, widths: Sequence[Sequence[int]], mode: str = "constant", fill: Any = 0) -> Term:
    """`widths` has a pair for each of the last axes. A negative width crops."""
    pairs = [(0, 0)] * (x.rank - len(widths)) + [(int(a), int(b)) for a, b in widths]
    for axis, (before, after) in enumerate(pairs):
        x = narrow(x, axis, slice(max(-before, 0), after if after < 0 else None))
    pairs = [(max(before, 0), max(after, 0)) for before, after in pairs]
    if not any(map(any, pairs)):
        return x
    return call("nn.pad", x, as_term(fill, x.dtype), pad_width=pairs, pad_mode=mode)


def triangle(x: Term, diagonal: int, upper: bool) -> Term:
    return call("trilu", x, constant(diagonal, "int32"), upper=upper)
