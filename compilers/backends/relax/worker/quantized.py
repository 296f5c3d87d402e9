"""The lowerings of quantised operators. Relax has only the two conversions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tvm.relax import op

from relay_gym.compilers.backends.relax.worker.spatial import SPATIAL_LOWERINGS
from relay_gym.graph.ir import Node

Expr = Any


def _requantize(node: Node, x: Expr, scale: Expr, zero: Expr, *encoding: Expr) -> Expr:
    real = op.dequantize(x, scale, zero, node.attrs["axis"])
    return op.quantize(real, *encoding, out_dtype=node.outputs[0].dtype)


def _add(node: Node, a: Expr, b: Expr, *encodings: Expr) -> Expr:
    left = op.dequantize(a, *encodings[:2], node.attrs["lhs_axis"])
    right = op.dequantize(b, *encodings[2:4], node.attrs["rhs_axis"])
    return op.quantize(left + right, *encodings[4:], out_dtype=node.outputs[0].dtype)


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
    "qnn.quantize": lambda node, *operands: op.quantize(*operands, **node.attrs),
    "qnn.requantize": _requantize,
}
