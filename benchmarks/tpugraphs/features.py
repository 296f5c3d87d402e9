"""One of our graphs as the arrays of a TpuGraphs layout file, with XLA's opcodes and columns."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from relay_gym.benchmarks.tpugraphs.layouts import Layout, written_layouts
from relay_gym.graph.ir import Array, Graph, Node, Value

_NODE_WIDTH = 140
_SLOTS = 6

_PARAMETER, _CONSTANT, _CUSTOM_CALL = 63, 24, 31
_OPCODES_OF = {
    2: ("add", "nn.bias_add"),
    9: ("nn.batch_norm",),
    17: ("clip",),
    22: ("concatenate",),
    26: ("nn.conv2d",),
    34: ("nn.dense",),
    57: ("maximum", "nn.relu"),
    59: ("multiply",),
    70: ("mean", "sum", "max", "min", "nn.global_avg_pool2d"),
    72: ("nn.max_pool2d", "nn.avg_pool2d"),
    75: ("reshape", "nn.batch_flatten"),
    95: ("subtract",),
}
_OPCODES = {name: code for code, names in _OPCODES_OF.items() for name in names}

# The first column of each feature.
_IS_ROOT, _DTYPE, _SHAPE, _WINDOW, _STRIDES, _GROUPS, _LAYOUT = 0, 3, 21, 37, 45, 107, 134
_INPUT_AXES, _KERNEL_AXES, _OUTPUT_AXES = 93, 99, 105
_DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"


def layout_arrays(graph: Graph, configs: Sequence[Mapping[int, Layout]]) -> dict[str, Array]:
    """Every key but `config_runtime`. Each value of the graph becomes a node."""
    outputs = set(graph.outputs)
    features = np.zeros((len(graph.values), _NODE_WIDTH), np.float32)
    opcodes = np.zeros(len(graph.values), np.uint8)
    edges = []
    for value, row in zip(graph.values, features, strict=True):
        row[_IS_ROOT] = value in outputs
        _describe_value(row, value)
        opcodes[value.id] = _CONSTANT if value.kind == "constant" else _PARAMETER
        if node := graph.producers.get(value.id):
            opcodes[value.id] = _OPCODES.get(node.op, _CUSTOM_CALL)
            edges += [(value.id, operand.id) for operand in node.inputs]
            if node.op == "nn.conv2d":
                _describe_convolution(row, node)
    settings = [
        [[slot for order in layout for slot in _slots(order[::-1], -1)] for layout in c.values()]
        for c in configs
    ]
    return {
        "node_feat": features,
        "node_opcode": opcodes,
        "edge_index": np.array(edges, np.int64),
        "node_config_ids": np.array([graph.nodes[at].outputs[0].id for at in configs[0]], np.int64),
        "node_config_feat": np.array(settings, np.float32),
        "node_splits": np.array([[0, len(graph.values)]], np.int64),
    }


def _describe_value(row: Array, value: Value) -> None:
    row[_DTYPE + _DTYPES.split().index(value.dtype)] = 1
    _put_sizes(row, _SHAPE, value.shape)
    row[_LAYOUT:] = _slots(range(len(value.shape))[::-1], 0)


def _describe_convolution(row: Array, node: Node) -> None:
    _put_sizes(row, _WINDOW, node.attrs["kernel_size"])
    _put_sizes(row, _STRIDES, node.attrs["strides"])
    columns = ((_OUTPUT_AXES, "NC"), (_INPUT_AXES, "NCHW"), (_KERNEL_AXES, "IOHW"))
    for layout, (first, letters) in zip(written_layouts(node), columns, strict=True):
        row[first : first + len(letters)] = [layout.index(letter) for letter in letters]
    row[_GROUPS] = node.attrs["groups"]


def _put_sizes(row: Array, first: int, sizes: Sequence[int]) -> None:
    row[first : first + _SLOTS + 2] = [*_slots(sizes, 0), sum(sizes), math.prod(sizes)]


def _slots(values: Sequence[int], padding: int) -> list[int]:
    return [*values, *[padding] * _SLOTS][:_SLOTS]
