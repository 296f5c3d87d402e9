"""A graph in the few operators that tiled kernels know, with its constant parts computed."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from relay_gym.compilers.backends.relay.composed_layers import LAYER_COMPOSITIONS
from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.ir import Graph, Node, TensorType, Value
from relay_gym.graph.operators import OPERATORS
from relay_gym.graph.operators.reduction import reduced_axes
from relay_gym.graph.reference import evaluate_node
from relay_gym.graph.sizes import static

_LARGEST_GROWN_CONSTANT = 1 << 20

Rule = Callable[..., Value | None]
"""Takes a builder, the node and its operands. None leaves the node as it is."""


def frozen(graph: Graph) -> Graph:
    """The graph at its present sizes, with a constant for each argument that has values."""
    graph = static(graph)
    weights = (value for value in graph.inputs + graph.parameters if value.data is not None)
    return graph.with_values(value._replace(kind="constant", name="") for value in weights)


def simplified(graph: Graph) -> Graph:
    """A graph with the same arguments and outputs."""
    builder = _Folder()
    known = {value.id: builder.adopt(value) for value in graph.values if value.kind != "result"}
    used = {v.id for node in graph.nodes for v in node.inputs} | {v.id for v in graph.outputs}
    for node in graph.nodes:
        operands = [known[value.id] for value in node.inputs]
        rule = _RULES.get(node.op) if is_ordinary(node) else None
        if used & {value.id for value in node.outputs[1:]}:
            rule = None
        if rule and (made := rule(builder, node, *operands)):
            known[node.outputs[0].id] = made
        else:
            results = builder.append(node.op, operands, node.attrs, [v.type for v in node.outputs])
            known.update(zip((value.id for value in node.outputs), results, strict=True))
    return builder.build(known[value.id] for value in graph.outputs)


def is_ordinary(node: Node) -> bool:
    """Whether it is a built-in operator on float32, the only type that tiled kernels know."""
    types = {value.dtype for value in node.inputs + node.outputs}
    return types == {"float32"} and OPERATORS.is_built_in(node.op)


def number_of(value: Value) -> float | None:
    """The one number of a constant."""
    is_number = value.kind == "constant" and value.size == 1 and value.data is not None
    return float(np.asarray(value.data).item()) if is_number else None


class _Folder(GraphBuilder):
    """Computes an operation on constants at once, unless that makes a large one of small ones."""

    def append(
        self, op: str, operands: Sequence[Value], attrs: Mapping[str, Any], types: list[TensorType]
    ) -> tuple[Value, ...]:
        results = super().append(op, operands, attrs, types)
        limit = max(sum(value.size for value in operands), _LARGEST_GROWN_CONSTANT)
        if any(value.kind != "constant" for value in operands) or results[0].size > limit:
            return results
        node = self.nodes.pop()
        data = [np.asarray(v.data, float if v.dtype[0] == "f" else v.dtype) for v in operands]
        with np.errstate(all="ignore"):
            for value, array in zip(results, evaluate_node(node, data), strict=True):
                folded = np.asarray(array, value.dtype, order="C")
                self.values[value.id] = value._replace(kind="constant", data=folded)
                del self.producers[value.id]
        return tuple(self.values[value.id] for value in results)


def _with(b: GraphBuilder, op: str, x: Value, number: float) -> Value:
    return b.call(op, x, b.constant(number, x.dtype))


def _along(b: GraphBuilder, vector: Value, node: Node) -> Value:
    """Shaped so that it broadcasts along the node's axis."""
    rank = len(node.inputs[0].shape)
    return b.call("reshape", vector, newshape=(-1, *[1] * (rank - 1 - node.attrs["axis"] % rank)))


def _reciprocal(b: GraphBuilder, x: Value) -> Value:
    return b.call("divide", b.constant(1.0), x)


def _of_rows(node: Node) -> bool:
    """Whether the node works along the last axis, which has more than one element."""
    shape, a = node.inputs[0].shape, node.attrs
    if "exclude" in a:
        axes = reduced_axes(len(shape), a["axis"], a["exclude"])
        return bool(a["keepdims"]) and axes == (len(shape) - 1,) and shape[-1] > 1
    return shape[-1] > 1 and a["axis"] in (-1, len(shape) - 1)


def _reduced(b: GraphBuilder, op: str, x: Value) -> Value:
    return b.call(op, x, axis=(-1,), keepdims=True)


def _mean(b: GraphBuilder, x: Value) -> Value:
    return _with(b, "multiply", _reduced(b, "sum", x), 1 / x.shape[-1])


def _inverse_deviation(b: GraphBuilder, variance: Value, node: Node) -> Value:
    return _reciprocal(b, b.call("sqrt", _with(b, "add", variance, node.attrs["epsilon"])))


def _batch_norm(b: GraphBuilder, node: Node, x: Value, *weights: Value) -> Value:
    gamma, beta, mean, variance = (_along(b, vector, node) for vector in weights)
    scale = _inverse_deviation(b, variance, node)
    scale = b.call("multiply", scale, gamma) if node.attrs["scale"] else scale
    beta = beta if node.attrs["center"] else b.constant(0.0)
    shift = b.call("subtract", beta, b.call("multiply", mean, scale))
    return b.call("add", b.call("multiply", x, scale), shift)


def _layer_norm(b: GraphBuilder, node: Node, x: Value, gamma: Value, beta: Value) -> Value | None:
    if not _of_rows(node):
        return None
    x = b.call("subtract", x, _mean(b, x))
    x = b.call("multiply", x, _inverse_deviation(b, _mean(b, b.call("multiply", x, x)), node))
    x = b.call("multiply", x, gamma) if node.attrs["scale"] else x
    return b.call("add", x, beta) if node.attrs["center"] else x


def _softmax(b: GraphBuilder, node: Node, x: Value) -> Value | None:
    if not _of_rows(node):
        return None
    x = b.call("subtract", x, _reduced(b, "max", x))
    total = _reduced(b, "sum", powers := b.call("exp", x))
    if node.op == "nn.log_softmax":
        return b.call("subtract", x, b.call("log", total))
    return b.call("multiply", powers, _reciprocal(b, total))


def _clip(b: GraphBuilder, node: Node, x: Value) -> Value | None:
    low, high = node.attrs["a_min"], node.attrs["a_max"]
    is_usual = -1e38 < low <= high < 1e38
    return _with(b, "minimum", _with(b, "maximum", x, low), high) if is_usual else None


def _leaky(b: GraphBuilder, x: Value, slope: Value) -> Value:
    below = b.call("multiply", _with(b, "minimum", x, 0), slope)
    return b.call("add", below, _with(b, "maximum", x, 0))


def _divide(b: GraphBuilder, node: Node, x: Value, y: Value) -> Value | None:
    is_tame = 1e-30 < abs(number_of(y) or 0) < 1e30
    return b.call("multiply", x, _reciprocal(b, y)) if is_tame else None


def _power(b: GraphBuilder, node: Node, x: Value, y: Value) -> Value | None:
    if number_of(y) not in (2, 3) or x.shape != node.outputs[0].shape:
        return None
    square = b.call("multiply", x, x)
    return square if number_of(y) == 2 else b.call("multiply", square, x)


def _composed(b: GraphBuilder, node: Node, *operands: Value) -> Value:
    """As for Relay, and then simplified in turn."""
    alone = GraphBuilder()
    leaves = [alone.input(f"x{i}", value.shape) for i, value in enumerate(operands)]
    inner = simplified(alone.build([LAYER_COMPOSITIONS[node.op](alone, node, *leaves)]))
    known = {value.id: b.adopt(value) for value in inner.constants}
    known.update(zip((value.id for value in inner.inputs), operands, strict=True))
    for step in inner.nodes:
        taken, types = [known[v.id] for v in step.inputs], [step.outputs[0].type]
        (known[step.outputs[0].id],) = b.append(step.op, taken, step.attrs, types)
    return known[inner.outputs[0].id]


def _as_conv2d(b: GraphBuilder, node: Node, x: Value, weight: Value) -> Value | None:
    a = node.attrs
    if (a["data_layout"], a["kernel_layout"], a["out_layout"] or "NCW") != ("NCW", "OIW", "NCW"):
        return None
    image, filters = (b.call("expand_dims", value, axis=2) for value in (x, weight))
    before, after = a["padding"]
    moves = {name: (1, *a[name]) for name in ("strides", "dilation")}
    result = b.call(
        "nn.conv2d", image, filters, padding=(0, before, 0, after), groups=a["groups"], **moves
    )
    return b.call("reshape", result, newshape=node.outputs[0].shape)


def _as_pool(b: GraphBuilder, node: Node, x: Value) -> Value | None:
    """A global pool, or an adaptive one whose windows are all alike."""
    if (layout := node.attrs["layout"]) not in ("NCHW", "NHWC"):
        return None
    sides = [(x.shape[i], node.outputs[0].shape[i]) for i in map(layout.index, "HW")]
    if any(old % new for old, new in sides):
        return None
    window, op = [old // new for old, new in sides], f"nn.{node.op.split('_')[1]}_pool2d"
    return b.call(op, x, pool_size=window, strides=window, layout=layout)


def _mean_of(b: GraphBuilder, node: Node, x: Value) -> Value | None:
    """Of each row, or of each channel of an image."""
    if _of_rows(node):
        return _mean(b, x)
    axes = reduced_axes(len(x.shape), node.attrs["axis"], node.attrs["exclude"])
    layout = {(2, 3): "NCHW", (1, 2): "NHWC"}.get(axes)  # type: ignore[arg-type]
    if len(x.shape) != 4 or not layout or math.prod(x.shape[i] for i in axes) == 1:
        return None
    pooled = b.call("nn.avg_pool2d", x, pool_size=[x.shape[i] for i in axes], layout=layout)
    return b.call("reshape", pooled, newshape=node.outputs[0].shape)


_COMPOSED = ("gelu", "gelu_tanh", "relu6", "rms_norm", "silu", "attention", "attention_bias")
_RULES: dict[str, Rule] = {
    **{f"nn.{name}": _composed for name in _COMPOSED},
    **{f"nn.{a}_{b}_pool2d": _as_pool for a in ("global", "adaptive") for b in ("avg", "max")},
    "nn.batch_norm": _batch_norm,
    "nn.bias_add": lambda b, node, x, bias: b.call("add", x, _along(b, bias, node)),
    "nn.conv1d": _as_conv2d,
    "nn.layer_norm": _layer_norm,
    "nn.leaky_relu": lambda b, node, x: _leaky(b, x, b.constant(node.attrs["alpha"], x.dtype)),
    "nn.log_softmax": _softmax,
    "nn.prelu": lambda b, node, x, slope: _leaky(b, x, _along(b, slope, node)),
    "nn.relu": lambda b, node, x: _with(b, "maximum", x, 0),
    "nn.softmax": _softmax,
    "clip": _clip,
    "divide": _divide,
    "mean": _mean_of,
    "negative": lambda b, node, x: _with(b, "multiply", x, -1),
    "power": _power,
    "rsqrt": lambda b, node, x: _reciprocal(b, b.call("sqrt", x)),
    "square": lambda b, node, x: b.call("multiply", x, x),
    **{
        op: lambda b, node, x: _reduced(b, node.op, x) if _of_rows(node) else None
        for op in ("sum", "max")
    },
}
