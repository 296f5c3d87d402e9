"""Max and average pooling: by window, adaptive and global."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from relay_gym.graph.choices import Call, Choices, Scope, among, flag
from relay_gym.graph.ir import FLOATS, NUMBERS, Array, Node, Shape, TensorType, Value
from relay_gym.graph.operators.attributes import Flag, Ints, Text
from relay_gym.graph.operators.elementwise import floats_only
from relay_gym.graph.operators.numerics import Effort, Numerics, shrinkage
from relay_gym.graph.operators.registry import declare, exactly, support
from relay_gym.graph.operators.windows import (
    Window,
    attrs_of,
    choose_windows,
    layout_choice,
    relaid,
    spatial,
    window_attrs,
    windows,
)


def spatial_axes(layout: str, n: int) -> list[int]:
    return [layout.index(letter) for letter in spatial(n)]


def resized(x: Value, layout: str, n: int, sizes: Any, out_layout: str = "") -> TensorType:
    """In a type rule: `x` with the spatial dimensions that `sizes` makes of the old ones."""
    usual = ("NC" if "N" in layout else "C") + spatial(n)
    support(out_layout in ("", layout), "out_layout must equal layout")
    shape = relaid(x.shape, layout, usual)
    return TensorType(relaid((*shape[:-n], *sizes(shape[-n:])), usual, layout), x.dtype)


def _infer_pool(
    x: Value, pool_size: Shape, layout: str, out_layout: str, ceil_mode: bool, **attrs: Any
) -> TensorType:
    moves = windows(pool_size, **attrs)

    def sizes(dims: Shape) -> list[int]:
        return [window.count(dim, ceil_mode) for window, dim in zip(moves, dims, strict=True)]

    return resized(x, layout, len(pool_size), sizes, out_layout)


def trimmed_windows(
    shape: Shape, pool_size: Shape, layout: str, **attrs: Any
) -> list[tuple[int, Window]]:
    """Each spatial axis with its window, without the taps that lie beyond the padding.

    In ceil mode a window may be far larger than its image.
    """
    found = []
    for axis, w in zip(spatial_axes(layout, len(pool_size)), windows(pool_size, **attrs)):  # noqa: B905
        most = math.ceil((w.before + shape[axis] + w.after - 1) / w.dilation) + 1
        found.append((axis, w._replace(kernel=min(w.kernel, most))))
    return found


def _taps(node: Node) -> int:
    return math.prod(w.kernel for _, w in trimmed_windows(node.inputs[0].shape, **node.attrs))


def _tap_indices(window: Window, dim: int, ceil_mode: bool) -> Array:
    """Where each tap of each place falls along the axis; padding lies outside 0 to `dim`."""
    starts = np.arange(window.count(dim, ceil_mode)) * window.stride - window.before
    return starts[:, None] + np.arange(window.kernel) * window.dilation


def _pool(
    x: Array, dtype: str, ceil_mode: bool, count_include_pad: bool | None = None, **attrs: Any
) -> Array:
    """Pools an axis at a time. Only an average has `count_include_pad`.

    A window that meets no data gives the type's lowest value, or an average of 0.
    """
    lowest = np.finfo(dtype).min if dtype in FLOATS else np.iinfo(dtype).min
    for axis, window in trimmed_windows(x.shape, **attrs):
        dim = x.shape[axis]
        indices = _tap_indices(window, dim, ceil_mode).T
        real = (indices >= 0) & (indices < dim)
        met = x.take(indices.clip(0, dim - 1), axis)
        met[*[slice(None)] * axis, ~real] = lowest if count_include_pad is None else 0
        if count_include_pad is None:
            x = met.max(axis)
        else:
            counts = (indices < dim + window.after if count_include_pad else real).sum(0)
            x = met.sum(axis) / np.maximum(counts, 1).reshape(-1, *[1] * (x.ndim - 1 - axis))
    return x


def _pool_effort(node: Node) -> Effort:
    """TVM pads the data, and the reference gathers all taps along one axis."""
    x = node.inputs[0]
    size = padded = scratch = x.size
    for axis, window in trimmed_windows(x.shape, **node.attrs):
        dim = x.shape[axis]
        size = size // dim * node.outputs[0].shape[axis]
        padded = padded // dim * (dim + window.before + window.after)
        scratch = max(scratch, padded, size * window.kernel)
    return Effort(scratch, size * _taps(node))


def resizing_effort(node: Node, taps: int = 1) -> Effort:
    """The reference changes one axis at a time, and may grow one before it shrinks the next."""
    x, result = node.inputs[0], node.outputs[0]
    size, scratch = x.size, 0
    for letter in "DHW":
        if (axis := node.attrs["layout"].find(letter)) >= 0:
            size = size // x.shape[axis] * result.shape[axis]
            scratch = max(scratch, size * taps)
    return Effort(scratch)


def _choose_pool(n: int, average: bool, scope: Scope, x: Value) -> Choices[Call]:
    layout = yield layout_choice(scope.bounds, n, batch="N" if len(x.shape) == n + 2 else "")
    dims = tuple(x.shape[axis] for axis in spatial_axes(layout, n))
    ceil_mode = yield flag("ceil_mode")
    kind = "ceil" if ceil_mode else "floor"
    moves, _ = yield from choose_windows(scope.bounds, kind, dims, x.size // math.prod(dims))
    attrs = {"pool_size": [w.kernel for w in moves], "layout": layout, "ceil_mode": ceil_mode}
    if average:
        attrs["count_include_pad"] = yield flag("count_include_pad")
    return [x], attrs | attrs_of(moves)


def _adaptive(
    n: int, reduce: Any, x: Array, layout: str, out_layout: str, output_size: Shape | None = None
) -> Array:
    """With no `output_size` the size is kept; global pooling passes ones."""
    for index, axis in enumerate(spatial_axes(layout, n)):
        dim = x.shape[axis]
        size = output_size[index] if output_size else dim
        spans = [range(i * dim // size, -(-(i + 1) * dim // size)) for i in range(size)]
        x = np.stack([reduce(x.take(span, axis), axis) for span in spans], axis)
    return x


def _infer_adaptive(
    n: int, x: Value, layout: str, out_layout: str, output_size: Shape | None = None
) -> TensorType:
    return resized(x, layout, n, lambda dims: output_size or dims, out_layout)


def _choose_adaptive(n: int, scope: Scope, x: Value) -> Choices[Call]:
    layout, sizes = (yield layout_choice(scope.bounds, n)), []
    for axis in spatial_axes(layout, n):
        sizes.append((yield among("output_size", range(1, x.shape[axis] + 1))))
    return [x], {"layout": layout, "output_size": sizes}


def _choose_global(scope: Scope, x: Value) -> Choices[Call]:
    return [x], {"layout": (yield layout_choice(scope.bounds, 2))}


def _declare_pools(kind: str, n: int) -> None:
    average = kind == "avg"
    layouts = {"layout": Text("NC" + spatial(n)), "out_layout": Text("")}
    shared: dict[str, Any] = {"dtypes": NUMBERS, "generated_for": floats_only}
    numerics = functools.partial(Numerics, exact=not average, rounds_integers=average)
    declare(
        f"nn.{kind}_pool{n}d",
        _pool,
        attrs={
            "pool_size": Ints(least=1, bound="kernel", length=n),
            **window_attrs(n),
            **layouts,
            "ceil_mode": Flag(False),
            **({"count_include_pad": Flag(False)} if average else {}),
        },
        infer=_infer_pool,
        choices=functools.partial(_choose_pool, n, average),
        ranks=range(3, 5) if n == 2 else exactly(n + 2),  # An image may lack the batch axis.
        reference_takes_dtype=True,
        effort=_pool_effort,
        numerics=numerics(terms=_taps),
        configurations=1024 if n == 1 else 4096 if average else 3840,
        **shared,
    )
    shared["numerics"] = numerics(terms=lambda node: 4 * shrinkage(node))  # Windows overlap.
    reference = functools.partial(_adaptive, n, np.mean if average else np.max)
    infer = functools.partial(_infer_adaptive, n)
    declare(
        f"nn.adaptive_{kind}_pool{n}d",
        reference,
        attrs={"output_size": Ints(None, least=1, length=n), **layouts},
        infer=infer,
        choices=functools.partial(_choose_adaptive, n),
        effort=resizing_effort,
        ranks=exactly(n + 2),
        **shared,
    )
    if n == 2:
        declare(
            f"nn.global_{kind}_pool2d",
            functools.partial(reference, output_size=(1, 1)),
            attrs=layouts,
            infer=functools.partial(infer, output_size=(1, 1)),
            choices=_choose_global,
            ranks=exactly(4),
            **shared,
        )


for _n in (1, 2, 3):
    _declare_pools("max", _n)
    _declare_pools("avg", _n)
