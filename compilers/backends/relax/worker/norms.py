"""The lowerings to Relax of the normalisations."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op

from relay_gym.graph.ir import Node, Shape

Expr = Any


def _options(node: Node) -> dict[str, Any]:
    return {name: node.attrs[name] for name in ("epsilon", "center", "scale")}


def _around_axis(node: Node) -> tuple[int, int, int]:
    """The number of elements before, along and after the axis."""
    shape = node.inputs[0].shape
    axis = node.attrs["axis"] % len(shape)
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def _spelled_out(node: Node, grouped: Shape, x: Expr, gamma: Expr, beta: Expr) -> Expr:
    """For float64, which Relax's layer and group norms refuse: standardise axis 1 of `grouped`.

    This is not the operator's decomposition, since stored goals want effects on these reshapes.
    """
    x = op.reshape(x, grouped)
    epsilon = relax.const(np.array(node.attrs["epsilon"]), "float64")
    x = (x - op.mean(x, [1], True)) / op.sqrt(op.variance(x, [1], True) + epsilon)
    x = op.reshape(x, _around_axis(node))
    x = x * op.expand_dims(gamma, 1) if node.attrs["scale"] else x
    x = x + op.expand_dims(beta, 1) if node.attrs["center"] else x
    return op.reshape(x, node.outputs[0].shape)


def _batch_norm(node: Node, *operands: Expr) -> Expr:
    return op.nn.batch_norm(*operands, node.attrs["axis"], **_options(node), training=False)


def _layer_norm(node: Node, *operands: Expr) -> Expr:
    if node.inputs[0].dtype == "float64":
        return _spelled_out(node, _around_axis(node), *operands)
    return op.nn.layer_norm(*operands, node.attrs["axis"], **_options(node))


def _instance_norm(node: Node, *operands: Expr) -> Expr:
    rank = len(node.inputs[0].shape)
    channel = node.attrs["axis"] % rank
    axes = [axis for axis in range(1, rank) if axis != channel]
    return op.nn.instance_norm(*operands, channel, axes, **_options(node))


def _group_norm(node: Node, x: Expr, *weights: Expr) -> Expr:
    shape, groups = node.inputs[0].shape, node.attrs["num_groups"]
    before, channels, after = _around_axis(node)
    if node.inputs[0].dtype == "float64":
        return _spelled_out(node, (before * groups, channels // groups * after), x, *weights)
    channel = node.attrs["axis"] % len(shape)
    axes = list(range(channel + 1, len(shape)))
    return op.nn.group_norm(x, *weights, groups, channel, axes, **_options(node))


def _l2_normalize(node: Node, x: Expr) -> Expr:
    squares = op.sum(op.square(x), node.attrs["axis"] or None, keepdims=True)
    return x / op.sqrt(op.maximum(squares, relax.const(node.attrs["eps"], node.dtype)))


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
    bias, alpha, beta = (relax.const(a[name], node.dtype) for name in ("bias", "alpha", "beta"))
    return x / op.power(bias + alpha * means, beta)


def _rms_norm(node: Node, x: Expr, weight: Expr) -> Expr:
    """Relax pairs the weight's axes with `axes` as written, and we with the data's order."""
    axes = sorted(node.attrs["axes"], key=lambda axis: axis % len(node.inputs[0].shape))
    return op.nn.rms_norm(x, weight, axes, node.attrs["epsilon"])


NORM_LOWERINGS: dict[str, Callable[..., Expr]] = {
    "nn.batch_norm": _batch_norm,
    "nn.group_norm": _group_norm,
    "nn.instance_norm": _instance_norm,
    "nn.l2_normalize": _l2_normalize,
    "nn.layer_norm": _layer_norm,
    "nn.lrn": _lrn,
    "nn.rms_norm": _rms_norm,
}
