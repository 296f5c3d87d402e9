"""Each operator that can be written in simpler ones, for a back end or a kernel that lacks it.

A decomposition takes the operands as terms and the attributes by keyword, and gives the first
result. The kernels of Optimize-v1 are cut from these operations, so their order must stay.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.ir import Graph, Node, Shape, Value
from relay_gym.graph.operators import OPERATORS
from relay_gym.graph.operators.activations import GELU_CUBIC, GELU_SLOPE, SELU_ALPHA, SELU_SCALE
from relay_gym.graph.operators.attention import score_scale, visible
from relay_gym.graph.operators.registry import normal_axes
from relay_gym.graph.tracing.scalars import exp, log, sigmoid, sqrt, tanh, where
from relay_gym.graph.tracing.shapes import reshape
from relay_gym.graph.tracing.terms import Term, call, constant, to_graph, unfolded


def decomposed(graph: Graph, operators: Collection[str]) -> Graph:
    """A graph with the same arguments and outputs, without these built-in operators."""
    present = {node.op for node in graph.nodes}.intersection(operators)
    if not (unwanted := set(filter(OPERATORS.is_built_in, present))):
        return graph

    def rewrite(node: Node, operands: Sequence[Value]) -> Value | None:
        return builder.extend(decomposition(node), operands)[0] if node.op in unwanted else None

    builder = GraphBuilder()
    return builder.build(builder.extend(graph, rewrite=rewrite))


def decomposition(node: Node) -> Graph:
    """The graph that computes a node's first result, with an input for each operand."""
    operands = [Term(*value.type, "input", "x", varies=True) for value in node.inputs]
    return to_graph(operands, [DECOMPOSITIONS[node.op](*operands, **node.attrs)], compact=False)


def _gated(x: Term, odd: Term) -> Any:
    return x * ((odd + 1) * 0.5)


def _gelu_tanh(x: Term) -> Any:
    factor = x * x * GELU_CUBIC + 1
    return _gated(x, tanh(x * GELU_SLOPE * factor))


def _selu(x: Term) -> Any:
    below = (exp(x) - 1) * SELU_ALPHA
    return where(x > 0, x, below) * SELU_SCALE


def _softplus(x: Term, beta: float, threshold: float) -> Term:
    """max(y, 0) + log(1 + exp(-|y|)) cannot overflow."""
    y = x * beta
    rest = log(exp(-abs(y)) + 1)
    smooth = (call("nn.relu", y) + rest) / beta
    return where(y > threshold, x, smooth)


def _leaky_relu(x: Term, alpha: Term | float) -> Any:
    return x.at_most(0) * alpha + x.at_least(0)


def _atan2(y: Term, x: Term) -> Term:
    """The angle within the first quadrant, mirrored. Two zeros or infinities have no quotient."""
    rise, run = abs(y), abs(x)
    diagonal, slope = rise.equals(run), rise / run
    angle = call("atan", where(diagonal, call("sign", rise), slope))
    angle = where(x + 1 / x < 0, math.pi - angle, angle)  # The reciprocal tells a zero's sign.
    return where(y + 1 / y < 0, -angle, angle)


def _log_add_exp(x: Term, y: Term) -> Any:
    gap = where(x.equals(y), constant(0, x.dtype), abs(x - y))  # Two infinities have no difference.
    return call("maximum", x, y) + log(1 + exp(-gap))


def _std(x: Term, **attrs: Any) -> Term:
    return sqrt(call("variance", x, call("mean", x, **attrs | {"keepdims": True}), **attrs))


def _eye(n: int, m: int, k: int, dtype: str) -> Term:
    [ones], diagonal = unfolded("ones", shape=(n, m), dtype=dtype), constant(k, "int64")
    return call("trilu", call("trilu", ones, diagonal, upper=True), diagonal, upper=False)


def _slice_scatter(x: Term, part: Term, start: int, end: int, step: int, axis: int) -> Term:
    sources = np.arange(x.shape[axis])
    sources[start:end:step] = x.shape[axis] + np.arange(part.shape[axis])
    return call("take", call("concatenate", x, part, axis=axis), constant(sources), axis=axis)


def _over(op: str, x: Term, *axes: int) -> Term:
    return call(op, x, axis=axes, keepdims=True)


def _softmax(x: Term, axis: int) -> Any:
    powers = exp(x - _over("max", x, axis))
    return powers * (1 / _over("sum", powers, axis))


def _log_softmax(x: Term, axis: int) -> Any:
    x = x - _over("max", x, axis)
    return x - log(_over("sum", exp(x), axis))


def _along(vector: Term, axis: int, x: Term) -> Term:
    """Shaped so that it broadcasts along an axis of `x`."""
    return call("reshape", vector, newshape=(-1, *[1] * (x.rank - 1 - axis % x.rank)))


def _batch_norm(
    x: Term, *weights: Term, axis: int, epsilon: float, center: bool, scale: bool
) -> Any:
    """One product and one sum, whose factors can be computed ahead."""
    gamma, beta, mean, variance = (_along(vector, axis, x) for vector in weights)
    factor = call("rsqrt", variance + epsilon)
    factor = factor * gamma if scale else factor
    shift = (beta if center else 0) - mean * factor
    return x * factor + shift


def _standardized(x: Term, epsilon: float, *axes: int) -> Any:
    """In two passes, since E[x²] - E[x]² loses the variance of data with a large mean."""
    x = x - _over("mean", x, *axes)
    return x * call("rsqrt", _over("mean", x * x, *axes) + epsilon)


def _affine(x: Term, *weights: Term, axis: int, center: bool, scale: bool) -> Any:
    gamma, beta = weights
    if axis % x.rank < x.rank - 1:
        gamma, beta = _along(gamma, axis, x), _along(beta, axis, x)
    x = x * gamma if scale else x
    return x + beta if center else x


def _layer_norm(x: Term, *weights: Term, epsilon: float, **attrs: Any) -> Any:
    return _affine(_standardized(x, epsilon, attrs["axis"]), *weights, **attrs)


def _group_norm(x: Term, *weights: Term, num_groups: int, epsilon: float, **attrs: Any) -> Any:
    count = math.prod(x.shape[: attrs["axis"]]) * num_groups
    rows = _standardized(reshape(x, (count, x.size // count)), epsilon, -1)
    return _affine(reshape(rows, x.shape), *weights, **attrs)


def _instance_norm(x: Term, *weights: Term, epsilon: float, **attrs: Any) -> Any:
    if (channels := attrs["axis"] % x.rank) == 1:
        return _group_norm(x, *weights, num_groups=x.shape[1], epsilon=epsilon, **attrs)
    axes = (axis for axis in range(1, x.rank) if axis != channels)
    return _affine(_standardized(x, epsilon, *axes), *weights, **attrs)


def _rms_norm(x: Term, weight: Term, axes: Shape, epsilon: float) -> Any:
    within = normal_axes(axes, x.rank)
    shape = [dim if axis in within else 1 for axis, dim in enumerate(x.shape)]
    return x / sqrt(_over("mean", x * x, *within) + epsilon) * _shaped(weight, shape)


def _shaped(x: Term, shape: Sequence[int]) -> Term:
    return call("reshape", x, newshape=shape)


def _stacked(x: Term, shape: Shape, batch: Shape) -> Term:
    """`x` read as `shape`, and broadcast to a stack of matrices with one batch axis."""
    if shape[:-2] != batch:
        x = call("broadcast_to", _shaped(x, shape), shape=batch + shape[-2:])
    return _shaped(x, (-1, *shape[-2:]))


def _matmul(x: Term, y: Term, **attrs: Any) -> Term:
    left = x.shape if x.rank > 1 else (1, *x.shape)
    right = y.shape if y.rank > 1 else (*y.shape, 1)
    batch = np.broadcast_shapes(left[:-2], right[:-2])
    product = call("nn.batch_matmul", _stacked(x, left, batch), _stacked(y, right, batch), **attrs)
    return _shaped(product, call("matmul", x, y).shape)


def _attention(*operands: Term, **attrs: Any) -> Term:
    batch, queries, heads, features = operands[0].shape
    by_head = [call("transpose", x, axes=(0, 2, 1, 3)) for x in operands[:3]]
    q, k, v = (_stacked(x, x.shape, (batch, heads)) for x in by_head)
    scores = call("nn.batch_matmul", q, k, transpose_b=True) * score_scale(features, attrs)
    for bias in operands[3:]:
        scores += _shaped(bias, scores.shape)
    if mask := attrs["causal_mask"]:
        scores = where(constant(visible(queries, k.shape[1], mask)), scores, -math.inf)
    mixed = call("nn.batch_matmul", call("nn.softmax", scores), v)
    return call("transpose", _shaped(mixed, (batch, heads, queries, -1)), axes=(0, 2, 1, 3))


DECOMPOSITIONS: dict[str, Callable[..., Term]] = {
    "atan2": _atan2,
    "eye": _eye,
    "log_add_exp": _log_add_exp,
    "matmul": _matmul,
    "slice_scatter": _slice_scatter,
    "square": lambda x: x * x,
    "std": _std,
    "nn.attention": _attention,
    "nn.attention_bias": _attention,
    "nn.batch_norm": _batch_norm,
    "nn.bias_add": lambda x, bias, axis: x + _along(bias, axis, x),
    "nn.gelu": lambda x: _gated(x, call("erf", x * math.sqrt(0.5))),
    "nn.gelu_tanh": _gelu_tanh,
    "nn.group_norm": _group_norm,
    "nn.instance_norm": _instance_norm,
    "nn.layer_norm": _layer_norm,
    "nn.leaky_relu": _leaky_relu,
    "nn.log_softmax": _log_softmax,
    "nn.prelu": lambda x, slope, axis: _leaky_relu(x, _along(slope, axis, x)),
    "nn.relu6": lambda x: call("clip", x, a_min=0, a_max=6),
    "nn.rms_norm": _rms_norm,
    "nn.selu": _selu,
    "nn.silu": lambda x: x * sigmoid(x),
    "nn.softmax": _softmax,
    "nn.softplus": _softplus,
}
