"""A graph in the few operators that Optimize-v1 tiles, with its constant parts computed."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.decompositions import decomposition
from relay_gym.graph.ir import FLOATS, Graph, Node, TensorType, Value
from relay_gym.graph.operators import OPERATORS
from relay_gym.graph.operators.reduction import reduced_axes
from relay_gym.graph.reference import evaluate_node
from relay_gym.graph.sizes import static

_LARGEST_GROWN_CONSTANT = 1 << 20
_WORTH_MEMORY = ("matmul", "nn.batch_matmul", "nn.dense", "nn.matmul", "nn.pad")
"""On constants these make weights, which may be 64 times as large."""
_STEPS = ("floor", "ceil", "trunc", "round", "mod", "floor_mod", "floor_divide")
_BOUNDED = ("sqrt", "power", "log", "log2", "log10", "asin", "acos", "acosh", "atanh")
"""A last bit can take their operand past an edge, where they give a NaN."""

Rule = Callable[..., Value | None]
"""Takes a builder, the node and its operands. None leaves the node as it is."""


def frozen(graph: Graph) -> Graph:
    """The graph at its present sizes, with a constant for each parameter that has values."""
    graph = static(graph)
    weights = (value for value in graph.parameters if value.data is not None)
    return graph.with_values(value._replace(kind="constant", name="") for value in weights)


def simplified(graph: Graph) -> Graph:
    """A graph with the same arguments and outputs."""

    def rewrite(node: Node, operands: Sequence[Value]) -> Value | None:
        rule = _RULES.get(node.op) if is_ordinary(node) else None
        return rule(builder, node, *operands) if rule else None

    builder = Folder()
    return with_reciprocals(builder.build(builder.extend(graph, rewrite=rewrite)))


def with_reciprocals(graph: Graph) -> Graph:
    """It multiplies in place of dividing by a number, unless a step would magnify the last bit.

    41 times the reciprocal of 41 is less than 1.
    """
    if not any(node.op == "divide" for node in graph.nodes):
        return graph
    decisive: set[int] = set()
    for node in reversed(graph.nodes):
        is_step = node.op in (*_STEPS, *_BOUNDED) or node.outputs[0].dtype not in FLOATS
        is_sum = any(kind in node.op for kind in ("conv", "dense", "matmul", "sum"))
        if is_step or (node.outputs[0].id in decisive and not is_sum):
            decisive.update(value.id for value in node.inputs)

    def rewrite(node: Node, operands: Sequence[Value]) -> Value | None:
        if node.op != "divide" or node.outputs[0].id in decisive or not is_ordinary(node):
            return None
        is_tame = 1e-30 < abs(number_of(operands[1]) or 0) < 1e30
        return b.call("multiply", operands[0], _reciprocal(b, operands[1])) if is_tame else None

    b = Folder()
    return b.build(b.extend(graph, rewrite=rewrite))


def is_ordinary(node: Node) -> bool:
    """Whether it is a built-in operator on float32, the only type that Optimize-v1 tiles."""
    types = {value.dtype for value in node.inputs + node.outputs}
    return types == {"float32"} and OPERATORS.is_built_in(node.op)


def number_of(value: Value) -> float | None:
    """The one number of a constant."""
    is_number = value.kind == "constant" and value.size == 1 and value.data is not None
    return float(np.asarray(value.data).item()) if is_number else None


class Folder(GraphBuilder):
    """Computes an operation on constants at once, unless that makes a large one of small ones."""

    @staticmethod
    def folds(node: Node) -> bool:
        limit = _LARGEST_GROWN_CONSTANT * (64 if node.op in _WORTH_MEMORY else 1)
        limit = max(sum(value.size for value in node.inputs), limit)
        return all(x.kind == "constant" for x in node.inputs) and node.outputs[0].size <= limit

    def append(
        self, op: str, operands: Sequence[Value], attrs: Mapping[str, Any], types: list[TensorType]
    ) -> tuple[Value, ...]:
        results = super().append(op, operands, attrs, types)
        if not self.folds(self.nodes[-1]):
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


def _clip(b: GraphBuilder, node: Node, x: Value) -> Value | None:
    low, high = node.attrs["a_min"], node.attrs["a_max"]
    is_usual = -1e38 < low <= high < 1e38
    return _with(b, "minimum", _with(b, "maximum", x, low), high) if is_usual else None


def _power(b: GraphBuilder, node: Node, x: Value, y: Value) -> Value | None:
    if number_of(y) not in (2, 3) or x.shape != node.outputs[0].shape:
        return None
    square = b.call("multiply", x, x)
    return square if number_of(y) == 2 else b.call("multiply", square, x)


def _decomposed(b: GraphBuilder, node: Node, *operands: Value) -> Value:
    return b.extend(simplified(decomposition(node)), operands)[0]


def _decomposed_rows(b: GraphBuilder, node: Node, *operands: Value) -> Value | None:
    return _decomposed(b, node, *operands) if _of_rows(node) else None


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


_DECOMPOSED = """
    nn.attention nn.attention_bias nn.batch_norm nn.bias_add nn.gelu nn.gelu_tanh nn.leaky_relu
    nn.prelu nn.relu6 nn.rms_norm nn.silu square
"""
_RULES: dict[str, Rule] = {
    **dict.fromkeys(_DECOMPOSED.split(), _decomposed),
    **dict.fromkeys(["nn.layer_norm", "nn.log_softmax", "nn.softmax"], _decomposed_rows),
    **{f"nn.{a}_{b}_pool2d": _as_pool for a in ("global", "adaptive") for b in ("avg", "max")},
    "nn.conv1d": _as_conv2d,
    "nn.relu": lambda b, node, x: _with(b, "maximum", x, 0),
    "clip": _clip,
    "mean": _mean_of,
    "negative": lambda b, node, x: _with(b, "multiply", x, -1),
    "power": _power,
    "rsqrt": lambda b, node, x: _reciprocal(b, b.call("sqrt", x)),
    **{
        op: lambda b, node, x: _reduced(b, node.op, x) if _of_rows(node) else None
        for op in ("sum", "max")
    },
}
