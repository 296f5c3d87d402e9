"""Activations, attention, general products and `slice_scatter`, in Relay's own operators."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.ir import Node, Shape, Value
from relay_gym.graph.operators.activations import GELU_CUBIC, GELU_SLOPE, SELU_ALPHA, SELU_SCALE
from relay_gym.graph.operators.attention import score_scale, visible
from relay_gym.graph.operators.elementwise import broadcast
from relay_gym.graph.operators.registry import normal_axes


def _with(b: GraphBuilder, op: str, x: Value, number: float) -> Value:
    return b.call(op, x, b.constant(number, x.dtype))


def _gated(b: GraphBuilder, x: Value, odd: Value) -> Value:
    """x * (1 + odd) / 2"""
    return b.call("multiply", x, _with(b, "multiply", _with(b, "add", odd, 1), 0.5))


def _gelu(b: GraphBuilder, node: Node, x: Value) -> Value:
    return _gated(b, x, b.call("erf", _with(b, "multiply", x, math.sqrt(0.5))))


def _gelu_tanh(b: GraphBuilder, node: Node, x: Value) -> Value:
    factor = _with(b, "add", _with(b, "multiply", b.call("multiply", x, x), GELU_CUBIC), 1)
    inner = b.call("multiply", _with(b, "multiply", x, GELU_SLOPE), factor)
    return _gated(b, x, b.call("tanh", inner))


def _selu(b: GraphBuilder, node: Node, x: Value) -> Value:
    below = _with(b, "multiply", _with(b, "subtract", b.call("exp", x), 1), SELU_ALPHA)
    return _with(b, "multiply", b.call("where", _with(b, "greater", x, 0), x, below), SELU_SCALE)


def _softplus(b: GraphBuilder, node: Node, x: Value) -> Value:
    """max(y, 0) + log(1 + exp(-|y|)) cannot overflow."""
    y = _with(b, "multiply", x, node.attrs["beta"])
    rest = b.call("log", _with(b, "add", b.call("exp", b.call("negative", b.call("abs", y))), 1))
    smooth = _with(b, "divide", b.call("add", b.call("nn.relu", y), rest), node.attrs["beta"])
    return b.call("where", _with(b, "greater", y, node.attrs["threshold"]), x, smooth)


def _rms_norm(b: GraphBuilder, node: Node, x: Value, weight: Value) -> Value:
    axes = normal_axes(node.attrs["axes"], len(x.shape))
    mean = b.call("mean", b.call("multiply", x, x), axis=axes, keepdims=True)
    normal = b.call("divide", x, b.call("sqrt", _with(b, "add", mean, node.attrs["epsilon"])))
    shape = [dim if axis in axes else 1 for axis, dim in enumerate(x.shape)]
    return b.call("multiply", normal, b.call("reshape", weight, newshape=shape))


def _stacked(b: GraphBuilder, x: Value, shape: Shape, batch: Shape) -> Value:
    """`x` read as `shape`, and broadcast to a stack of matrices with one batch axis."""
    if shape[:-2] != batch:
        x = b.call("broadcast_to", b.call("reshape", x, newshape=shape), shape=batch + shape[-2:])
    return b.call("reshape", x, newshape=(-1, *shape[-2:]))


def _matmul(b: GraphBuilder, node: Node, x: Value, y: Value) -> Value:
    left = x.shape if len(x.shape) > 1 else (1, *x.shape)
    right = y.shape if len(y.shape) > 1 else (*y.shape, 1)
    batch = broadcast(left[:-2], right[:-2])
    stacks = _stacked(b, x, left, batch), _stacked(b, y, right, batch)
    product = b.call("nn.batch_matmul", *stacks, **node.attrs)
    return b.call("reshape", product, newshape=node.outputs[0].shape)


def _attention(b: GraphBuilder, node: Node, *operands: Value) -> Value:
    batch, queries, heads, features = operands[0].shape
    by_head = [b.call("transpose", x, axes=(0, 2, 1, 3)) for x in operands[:3]]
    q, k, v = (_stacked(b, x, x.shape, (batch, heads)) for x in by_head)
    scores = b.call("nn.batch_matmul", q, k, transpose_b=True)
    scores = _with(b, "multiply", scores, score_scale(features, node.attrs))
    for bias in operands[3:]:
        scores = b.call("add", scores, b.call("reshape", bias, newshape=scores.shape))
    if mask := node.attrs["causal_mask"]:
        seen = b.constant(visible(queries, k.shape[1], mask))
        scores = b.call("where", seen, scores, b.constant(-np.inf, scores.dtype))
    mixed = b.call("nn.batch_matmul", b.call("nn.softmax", scores, axis=-1), v)
    mixed = b.call("reshape", mixed, newshape=(batch, heads, queries, -1))
    return b.call("transpose", mixed, axes=(0, 2, 1, 3))


def _slice_scatter(b: GraphBuilder, node: Node, x: Value, part: Value) -> Value:
    start, end, step, axis = (node.attrs[name] for name in ("start", "end", "step", "axis"))
    sources = np.arange(x.shape[axis])
    sources[start:end:step] = x.shape[axis] + np.arange(part.shape[axis])
    return b.call("take", b.call("concatenate", x, part, axis=axis), b.constant(sources), axis=axis)


LAYER_COMPOSITIONS: dict[str, Callable[..., Value]] = {
    "matmul": _matmul,
    "slice_scatter": _slice_scatter,
    "nn.attention": _attention,
    "nn.attention_bias": _attention,
    "nn.gelu": _gelu,
    "nn.gelu_tanh": _gelu_tanh,
    "nn.relu6": lambda b, node, x: b.call("clip", x, a_min=0, a_max=6),
    "nn.rms_norm": _rms_norm,
    "nn.selu": _selu,
    "nn.silu": lambda b, node, x: b.call("multiply", x, b.call("sigmoid", x)),
    "nn.softplus": _softplus,
}
