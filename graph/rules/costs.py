"""What an operation costs, in the time of one multiply-add of a large matrix product.

The proportions are those of one CPU core under `relay-gym optimize`. Every cost is a whole number,
so a sum of them is exact in any order. Changing one changes the returns of Rewrite-v0.
"""

from __future__ import annotations

import numpy as np

from relay_gym.graph.ir import Node, Value
from relay_gym.graph.operators import get_operator

CALL = 16384
BYTE = 2

RESHAPES = ("reshape", "squeeze", "expand_dims", "nn.batch_flatten", "nn.dropout", "copy")
VIEWS = ("transpose", "strided_slice", "split", "broadcast_to")
SIMPLE = ("add", "subtract", "multiply", "maximum", "minimum", "nn.relu", "abs", "clip", "square")
FUNCTIONS = (
    *("exp", "log", "sqrt", "rsqrt", "erf", "tanh", "sigmoid", "sin", "cos"),
    *("nn.leaky_relu", "nn.gelu", "nn.gelu_tanh", "nn.silu", "nn.relu6", "nn.softplus"),
)
_SCATTERS = ("aggregate", "scatter_elements", "scatter_nd")
_GATHERS = ("take", "gather", "gather_nd", "adv_index")
_FUSED = {**dict.fromkeys(SIMPLE, 2), "divide": 8, **dict.fromkeys(FUNCTIONS, 16)}
"""The arithmetic for one element, of the operators that usually join the kernel before them."""


def node_cost(node: Node) -> int:
    """Its arithmetic, the bytes that it reads and writes, and its call."""
    written, elements = sum(map(_bytes, node.outputs)), node.outputs[0].size
    read = sum(map(_bytes, node.inputs))
    if node.op in RESHAPES:
        return CALL // 256
    if node.op in VIEWS:  # The next kernel reads it in place, but less quickly.
        return CALL // 16 + written
    if node.op in _FUSED:
        return CALL // 2 + BYTE * (read + written) // 2 + _FUSED[node.op] * elements
    if node.op in _GATHERS:
        return CALL + BYTE * 2 * written + 8 * elements
    largest = max(value.size for value in node.inputs + node.outputs)
    if node.op in _SCATTERS:
        return CALL + BYTE * (read + written) + 32 * largest
    steps = get_operator(node.op).effort(node).steps * (4 if "pool" in node.op else 1)
    passes = 8 if "norm" in node.op or "softmax" in node.op else 1
    return CALL + BYTE * (read + written) + (steps or 4 * passes * largest)


def _bytes(value: Value) -> int:
    return value.size * np.dtype(value.dtype).itemsize
