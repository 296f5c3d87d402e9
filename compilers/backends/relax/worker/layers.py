"""The lowerings of activations, general products, attention and norms by squares."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax, tirx
from tvm.relax import op

from relay_gym.graph.ir import Node

Expr = Any


def _number(node: Node, number: float) -> Expr:
    return relax.const(np.array(number, node.dtype), node.dtype)


def _attention(node: Node, *operands: Expr) -> Expr:
    scale = node.attrs["scale"]
    twin = op.nn.attention_bias if len(operands) == 4 else op.nn.attention
    return twin(
        *operands,
        scale=None if scale is None else tirx.FloatImm("float32", scale),
        causal_mask=node.attrs["causal_mask"] or None,
    )


def _l2_normalize(node: Node, x: Expr) -> Expr:
    squares = op.sum(op.square(x), node.attrs["axis"] or None, keepdims=True)
    return x / op.sqrt(op.maximum(squares, _number(node, node.attrs["eps"])))


def _lrn(node: Node, x: Expr) -> Expr:
    """The mean of the squares is an average pool along the axis."""
    a = node.attrs
    layout = "NHWC" if a["axis"] == 1 else "NCWH"
    order = [layout.index(letter) for letter in "NCHW"]
    squares = op.permute_dims(op.square(x), order)
    means = op.nn.avg_pool2d(
        squares, (a["size"], 1), padding=(a["size"] // 2, 0), count_include_pad=True
    )
    means = op.permute_dims(means, np.argsort(order).tolist())
    bias, alpha, beta = (_number(node, a[name]) for name in ("bias", "alpha", "beta"))
    return x / op.power(bias + alpha * means, beta)


def _rms_norm(node: Node, x: Expr, weight: Expr) -> Expr:
    """Relax pairs the weight's axes with `axes` as written, and we with the data's order."""
    axes = sorted(node.attrs["axes"], key=lambda axis: axis % len(node.inputs[0].shape))
    return op.nn.rms_norm(x, weight, axes, node.attrs["epsilon"])


def _einsum(node: Node, *operands: Expr) -> Expr:
    return op.einsum(list(operands), node.attrs["equation"])


def _matmul(node: Node, a: Expr, b: Expr) -> Expr:
    return op.matmul(a, b, node.attrs["out_dtype"] or None)


def _twin(function: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda node, *operands: function(*operands, **node.attrs)


LAYER_LOWERINGS: dict[str, Callable[..., Expr]] = {
    **{
        f"nn.{name}": _twin(getattr(op.nn, name))
        for name in ("gelu", "gelu_tanh", "relu6", "selu", "silu", "softplus")
    },
    "einsum": _einsum,
    "matmul": _matmul,
    "nn.attention": _attention,
    "nn.attention_bias": _attention,
    "nn.l2_normalize": _l2_normalize,
    "nn.lrn": _lrn,
    "nn.rms_norm": _rms_norm,
}
