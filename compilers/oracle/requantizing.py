"""How far a quantised result may move once the floats before it are computed in integers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from relay_gym.graph.ir import Array, Graph, Node
from relay_gym.graph.reference import trace


def requantized_steps(graph: Graph, arguments: Mapping[str, Array]) -> dict[int, float]:
    """By id, the error allowed in each result of `qnn.quantize` that `qnn.dequantize` feeds.

    Across one operation it is a step of the result, and one of each operand. A longer region also
    rounds and saturates in between, at scales that the compiler chooses, so it has no bound.
    """
    fed: set[int] = set()
    steps, exact = {}, trace(graph, arguments)
    for node in graph.nodes:
        is_fed = any(value.id in fed for value in node.inputs)
        if is_fed and node.op == "qnn.quantize":
            steps[node.outputs[0].id] = _steps(graph, node, exact)
        elif is_fed or node.op == "qnn.dequantize":
            fed.update(value.id for value in node.outputs)
    return steps


def _steps(graph: Graph, quantize: Node, exact: Sequence[Array]) -> float:
    if (last := graph.producers.get(quantize.inputs[0].id)) is None:
        return math.inf
    operands = quantize.inputs[:1] if last.op == "qnn.dequantize" else last.inputs
    coarseness = 0.0
    for source in (graph.producers.get(value.id) for value in operands):
        if source is None or source.op != "qnn.dequantize":
            return math.inf
        coarseness += np.abs(exact[source.inputs[1].id]).max()
    return float(1 + np.ceil(coarseness / np.abs(exact[quantize.inputs[1].id]).min()))
