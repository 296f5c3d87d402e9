"""The lifting rules for convolution, pooling and resizing."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from relay_gym.compilers.backends.relax.worker.lifting.writer import Rule, Writer
from relay_gym.graph.ir import Value
from relay_gym.graph.operators.pooling import spatial_axes
from relay_gym.graph.operators.resizing import source_coordinates
from relay_gym.graph.operators.windows import permutation


def _relaid(to: Writer, x: Value, layout: str, out_layout: str) -> Value:
    return x if out_layout == layout else to("transpose", x, axes=permutation(layout, out_layout))


def _convolution(op: str, to: Writer, x: Value, weight: Value, **attrs: Any) -> Value:
    if attrs["out_layout"] == attrs["data_layout"]:
        del attrs["out_layout"]
    return to(op, x, weight, **attrs)


def _pool(op: str, to: Writer, x: Value, out_layout: str, **attrs: Any) -> Value:
    """In ceil mode Relax drops a last window that starts after the data, and Relay keeps it."""
    if "max" in op:
        del attrs["count_include_pad"]
    y, axes = to(op, x, **attrs), spatial_axes(attrs["layout"], len(attrs["pool_size"]))
    for axis, stride, before in zip(axes, attrs["strides"], attrs["padding"], strict=False):
        last = y.shape[axis] - 1
        if attrs["ceil_mode"] and last * stride >= x.shape[axis] + before:
            y = to("strided_slice", y, begin=[0], end=[last], axes=[axis])
    return _relaid(to, y, attrs["layout"], out_layout)


def _adaptive_pool(op: str, to: Writer, x: Value, out_layout: str, **attrs: Any) -> Value:
    return _relaid(to, to(op, x, **attrs), attrs["layout"], out_layout)


def _resize(to: Writer, x: Value, size: list[int], **attrs: Any) -> Value:
    """Relax's "round" sends a tie to the even side, which no resize of Relay's does."""
    if (attrs["method"], attrs["rounding_method"]) != ("nearest_neighbor", "round"):
        return to(f"image.resize{len(size)}d", x, size=size, **attrs)
    for axis, new in zip(spatial_axes(attrs["layout"], len(size)), size, strict=True):
        old = x.shape[axis]
        indices = np.rint(source_coordinates(attrs["coordinate_transformation_mode"], old, new))
        x = to("take", x, to.constant(indices, "int64"), axis=axis)
    return to.cast(x, attrs["out_dtype"])


_OF_EACH_RANK: dict[str, Rule] = {
    "nn.conv{}d": _convolution,
    "nn.conv{}d_transpose": _convolution,
    "nn.avg_pool{}d": _pool,
    "nn.max_pool{}d": _pool,
    "nn.adaptive_avg_pool{}d": _adaptive_pool,
}
SPATIAL_RULES: dict[str, Rule] = {"image.resize2d": _resize, "image.resize3d": _resize} | {
    pattern.format(rank): functools.partial(rule, pattern.format(rank))
    for rank in (1, 2, 3)
    for pattern, rule in _OF_EACH_RANK.items()
}
