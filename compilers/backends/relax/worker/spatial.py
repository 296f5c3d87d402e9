"""The lowerings to Relax of convolution, pooling and resizing."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op

from relay_gym.compilers.runtime.worker.protocol import Unsupported
from relay_gym.graph.ir import Node, Value
from relay_gym.graph.operators.pooling import spatial_axes
from relay_gym.graph.operators.resizing import as_resize
from relay_gym.graph.operators.windows import permutation, windows

Expr = Any


def _twin(node: Node) -> Callable[..., Expr]:
    twin: Callable[..., Expr] = getattr(op.nn, node.op.removeprefix("nn."))
    return twin


def out_dtype_of(node: Node) -> str | None:
    """Relax asks for it if the factors of a product differ in dtype."""
    is_mixed = node.inputs[0].dtype != node.inputs[1].dtype
    return node.outputs[0].dtype if is_mixed or node.attrs["out_dtype"] else None


def _convolution(node: Node, x: Expr, weight: Expr) -> Expr:
    attrs = {k: v or None for k, v in node.attrs.items() if k not in ("channels", "kernel_size")}
    if np.any(np.greater_equal(node.attrs.get("output_padding", 0), node.attrs["strides"])):
        raise Unsupported("Relax takes only an output_padding that is less than the stride")
    shape, layout = node.inputs[1].shape, node.attrs["kernel_layout"]
    if node.op == "nn.conv2d" and shape[layout.index("O")] != node.attrs["channels"]:
        # Relax knows no depthwise weight of the shape (channels, multiplier, ...).
        weight = op.permute_dims(weight, permutation(layout, "OIHW"))
        weight = op.reshape(weight, (node.attrs["channels"], 1, *node.attrs["kernel_size"]))
        attrs["kernel_layout"] = "OIHW"
    return _twin(node)(x, weight, **attrs | {"out_dtype": out_dtype_of(node)})


def _with_batch(pool: Callable[..., Expr], n: int, node: Node, x: Expr) -> Expr:
    """Relax pools only with a batch axis."""
    if "N" in (layout := node.attrs["layout"]):
        return pool(node, x, layout, n)
    return op.squeeze(pool(node, op.expand_dims(x, 0), f"N{layout}", n), [0])


def _sizes(node: Node, value: Value, n: int) -> list[int]:
    return [value.shape[axis] for axis in spatial_axes(node.attrs["layout"], n)]


def _pool(node: Node, x: Expr, layout: str, n: int) -> Expr:
    """In ceil mode Relax drops a last window that starts after the data, and Relay keeps it.

    Such a pooling becomes one in floor mode with more padding. Padding that counts towards an
    average is then turned into data first, as the added padding must not count.
    """
    attrs: dict[str, Any] = node.attrs | {"layout": layout, "out_layout": None}
    moves = windows(attrs["pool_size"], **attrs)
    dims, sizes = _sizes(node, node.inputs[0], n), _sizes(node, node.outputs[0], n)
    overhangs = [
        (size - 1) * window.stride - window.before - dim
        for window, dim, size in zip(moves, dims, sizes, strict=True)
    ]
    if attrs["ceil_mode"] and max(overhangs) >= 0:
        before, after = np.reshape(attrs["padding"], (2, n))
        needed = np.maximum(after, np.add(overhangs, [window.span for window in moves]))
        if attrs.get("count_include_pad"):
            widths = np.zeros((n + 2, 2), int)
            widths[spatial_axes(layout, n)] = np.transpose([before, after])
            x, before, needed = op.nn.pad(x, widths.ravel().tolist()), 0 * before, needed - after
        padding = before.tolist() + needed.tolist()
        attrs |= {"padding": padding, "ceil_mode": False, "count_include_pad": False}
    return _twin(node)(x, **attrs)


def _adaptive_average(node: Node, x: Expr, layout: str, n: int) -> Expr:
    return getattr(op.nn, f"adaptive_avg_pool{n}d")(x, _sizes(node, node.outputs[0], n), layout)


def _adaptive_max(node: Node, x: Expr, layout: str, n: int) -> Expr:
    """Relax has none. Along each axis, gather every window's elements and take their maximum."""
    dims, sizes = _sizes(node, node.inputs[0], n), _sizes(node, node.outputs[0], n)
    if max(sizes) == 1:
        return op.max(x, spatial_axes(layout, n), keepdims=True)
    for axis, dim, size in zip(spatial_axes(layout, n), dims, sizes, strict=True):
        starts, ends = np.arange(size) * dim // size, -(-np.arange(1, size + 1) * dim // size)
        indices = np.minimum(starts[:, None] + np.arange(max(ends - starts)), ends[:, None] - 1)
        x = op.max(op.take(x, relax.const(indices, "int64"), axis), [axis + 1])
    return x


def _resize(node: Node, x: Expr) -> Expr:
    how = as_resize(node.inputs[0].shape, node.attrs)
    if how["rounding_method"] == "round":  # Relax would send a tie to the even side.
        how["rounding_method"] = "round_prefer_ceil"
    resize = op.image.resize2d if len(how["size"]) == 2 else op.image.resize3d
    return resize(x, **how, out_dtype=node.attrs.get("out_dtype") or None)


SPATIAL_LOWERINGS: dict[str, Callable[..., Expr]] = {
    "image.resize2d": _resize,
    "image.resize3d": _resize,
    "nn.upsampling": _resize,
    "nn.upsampling3d": _resize,
    "nn.global_avg_pool2d": functools.partial(_with_batch, _adaptive_average, 2),
    "nn.global_max_pool2d": functools.partial(_with_batch, _adaptive_max, 2),
}
for _n in (1, 2, 3):
    SPATIAL_LOWERINGS |= {
        f"nn.conv{_n}d": _convolution,
        f"nn.conv{_n}d_transpose": _convolution,
        f"nn.avg_pool{_n}d": functools.partial(_with_batch, _pool, _n),
        f"nn.max_pool{_n}d": functools.partial(_with_batch, _pool, _n),
        f"nn.adaptive_avg_pool{_n}d": functools.partial(_with_batch, _adaptive_average, _n),
        f"nn.adaptive_max_pool{_n}d": functools.partial(_with_batch, _adaptive_max, _n),
    }
