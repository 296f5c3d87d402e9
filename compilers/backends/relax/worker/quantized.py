"""The lowerings of quantised operators. Relax has only the two conversions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tvm import relax
from tvm.relax import op

from relay_gym.compilers.backends.relax.worker.spatial import SPATIAL_LOWERINGS
from relay_gym.graph.ir import Node

Expr = Any


def _quantize(node: Node, x: Expr, scale: Expr, zero: Expr, axis: int = -1) -> Expr:
    """Relax does not quantise to int32."""
    result = node.outputs[0]
    if result.dtype != "int32":
        return op.quantize(x, scale, zero, axis, result.dtype)
    along = (-1, *[1] * len(result.shape[axis:][1:])) if result.shape else ()
    steps = op.astype(op.round(x / op.reshape(scale, along)), "float64")
    shifted = steps + op.astype(op.reshape(zero, along), "float64")
    return op.astype(op.clip(shifted, -(2.0**31), 2.0**31 - 1), "int32")


def _requantize(node: Node, x: Expr, scale: Expr, zero: Expr, to: Expr, new_zero: Expr) -> Expr:
    return _quantize(node, op.dequantize(x, scale, zero, node.attrs["axis"]), to, new_zero)


def _add(node: Node, a: Expr, b: Expr, *encodings: Expr) -> Expr:
    scale, zero = encodings[4:]
    left = op.round(op.dequantize(a, *encodings[:2], node.attrs["lhs_axis"]) / scale)
    right = op.round(op.dequantize(b, *encodings[2:4], node.attrs["rhs_axis"]) / scale)
    return _quantize(node, left + right, relax.const(1, "float32"), zero)


def _centred(x: Expr, zero: Expr) -> Expr:
    return op.astype(x, "int32") - zero


def _dense(node: Node, x: Expr, w: Expr, zero: Expr, kernel_zero: Expr, *scales: Expr) -> Expr:
    return op.matmul(_centred(x, zero), op.permute_dims(_centred(w, kernel_zero)))


def _conv2d(node: Node, x: Expr, w: Expr, zero: Expr, kernel_zero: Expr, *scales: Expr) -> Expr:
    plain = node._replace(op="nn.conv2d", inputs=node.inputs[:2])
    return SPATIAL_LOWERINGS[plain.op](plain, _centred(x, zero), _centred(w, kernel_zero))


QUANTIZED_LOWERINGS: dict[str, Callable[..., Expr]] = {
    "qnn.add": _add,
    "qnn.conv2d": _conv2d,
    "qnn.dense": _dense,
    "qnn.dequantize": lambda node, *operands: op.dequantize(*operands, **node.attrs),
    "qnn.quantize": lambda node, x, scale, zero: _quantize(
        node, x, scale, zero, node.attrs["axis"]
    ),
    "qnn.requantize": _requantize,
}
