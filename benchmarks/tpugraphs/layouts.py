"""Layouts for our own graphs: which there are, and the graph that results from a choice of them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.ir import Graph, Node, Shape, Value
from relay_gym.graph.operators.windows import permutation

_IMAGES = ("NCHW", "NHWC")
_FILTERS = ("OIHW", "HWIO", "OHWI")
_MATRICES = ((0, 1), (1, 0))
_ELEMENTWISE = {"nn.relu", "clip", "sigmoid", "tanh", "add", "subtract", "multiply", "maximum"}


class Layout(NamedTuple):
    """For each tensor of a convolution or a dense layer, its axes from outermost to innermost."""

    output: Shape
    input: Shape
    kernel: Shape


def layouts_of(node: Node) -> list[Layout]:
    """The choices for a node: none unless it is a plain 2-D convolution or a dense layer."""
    if node.op == "nn.dense" and len(node.inputs[0].shape) == 2:
        return [Layout(*orders) for orders in itertools.product(_MATRICES, repeat=3)]
    if node.op != "nn.conv2d" or node.attrs["groups"] != 1:
        return []
    written = written_layouts(node)
    return [
        Layout(*map(permutation, written, chosen))
        for chosen in itertools.product(_IMAGES, _IMAGES, _FILTERS)
    ]


def written_layouts(node: Node) -> tuple[str, str, str]:
    """The letters of a convolution's output, input and kernel, as the graph has them."""
    attrs = node.attrs
    return attrs["out_layout"] or attrs["data_layout"], attrs["data_layout"], attrs["kernel_layout"]


def lay_out(graph: Graph, layouts: Mapping[int, Layout]) -> tuple[Graph, list[tuple[str, Shape]]]:
    """The same function with the nodes at these positions in these layouts.

    As in XLA, an elementwise operator keeps the layout that it gets, a copy is made wherever two
    layouts meet, and a weight is stored as it is needed. Also returns, for each argument of the
    new graph, the name of the old one and the axes that transpose it.
    """
    tensors = _Tensors()
    for position, node in enumerate(graph.nodes):
        result = node.outputs[0]
        if layout := layouts.get(position):
            x, weight = map(tensors.get, node.inputs, (layout.input, layout.kernel))
            compute = _dense if node.op == "nn.dense" else _convolution
            made, order = compute(tensors.builder, node, layout, x, weight)
            tensors.held[result.id] = {
                layout.output: _transposed(tensors.builder, made, order, layout.output)
            }
            continue
        order = _as_written(result)
        follows = node.op in _ELEMENTWISE and all(v.shape == result.shape for v in node.inputs)
        if follows:
            order = next(iter(tensors.held.get(node.inputs[0].id, [order])))
        operands = [tensors.get(value, order if follows else None) for value in node.inputs]
        results = tensors.builder.add(node.op, *operands, **node.attrs)
        for old, new in zip(node.outputs, results, strict=True):
            tensors.held[old.id] = {order if follows else _as_written(old): new}
    laid_out = tensors.builder.build([tensors.get(value) for value in graph.outputs])
    return laid_out, [tensors.sources[v.name] for v in laid_out.inputs + laid_out.parameters]


class _Tensors:
    """The values of the old graph, each in the orders in which the new graph holds it."""

    def __init__(self) -> None:
        self.builder = GraphBuilder()
        self.held: dict[int, dict[Shape, Value]] = {}
        self.sources: dict[str, tuple[str, Shape]] = {}

    def get(self, value: Value, order: Shape | None = None) -> Value:
        order = order or _as_written(value)
        copies = self.held.setdefault(value.id, {})
        if value.kind in ("parameter", "constant") and order not in copies:
            copies[order] = self._leaf(value, order)
        elif not copies:
            copies[_as_written(value)] = self._leaf(value, _as_written(value))
        if order not in copies:
            source, tensor = next(iter(copies.items()))
            copies[order] = _transposed(self.builder, tensor, source, order)
        return copies[order]

    def _leaf(self, value: Value, order: Shape) -> Value:
        if value.kind == "constant" and value.data is not None:
            return self.builder.constant(value.data.transpose(order))
        shape = tuple(value.shape[axis] for axis in order)
        leaf = self.builder.adopt(value._replace(shape=shape, data=None))
        self.sources[leaf.name] = (value.name, order)
        return leaf


def _convolution(
    builder: GraphBuilder, node: Node, layout: Layout, x: Value, weight: Value
) -> tuple[Value, Shape]:
    output, data, kernel = written_layouts(node)
    data = "".join(data[axis] for axis in layout.input)
    kernel = "".join(kernel[axis] for axis in layout.kernel)
    attrs = node.attrs | {"data_layout": data, "kernel_layout": kernel, "out_layout": ""}
    return builder.call(node.op, x, weight, **attrs), permutation(output, data)


def _dense(
    builder: GraphBuilder, node: Node, layout: Layout, x: Value, weight: Value
) -> tuple[Value, Shape]:
    """With the batch innermost it computes the transposed product."""
    weight = _transposed(builder, weight, layout.kernel, layout.input[::-1])
    operands = (x, weight) if layout.input == (0, 1) else (weight, x)
    return builder.call("nn.matmul", *operands, out_dtype=node.attrs["out_dtype"]), layout.input


def _transposed(builder: GraphBuilder, tensor: Value, source: Shape, target: Shape) -> Value:
    if source == target:
        return tensor
    return builder.call("transpose", tensor, axes=[source.index(axis) for axis in target])


def _as_written(value: Value) -> Shape:
    return tuple(range(len(value.shape)))
