"""The operators that Relay lacks, composed from those that it has."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from relay_gym.compilers.backends.relay.composed_functions import FUNCTION_COMPOSITIONS
from relay_gym.compilers.backends.relay.composed_layers import LAYER_COMPOSITIONS
from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.ir import Graph, Node, Value
from relay_gym.graph.operators import OPERATORS

Composition = Callable[..., Value | Sequence[Value]]
"""Takes a builder, the node, and then its operands as values of that builder."""


def composed(graph: Graph) -> Graph:
    """A graph with the same arguments and outputs, in Relay's own operators."""
    if not any(map(_composition, graph.nodes)):
        return graph
    builder = GraphBuilder()
    known = {value.id: builder.adopt(value) for value in graph.values if value.kind != "result"}
    for node in graph.nodes:
        operands = [known[value.id] for value in node.inputs]
        if compose := _composition(node):
            made = compose(builder, node, *operands)
        else:
            made = builder.append(node.op, operands, node.attrs, [v.type for v in node.outputs])
        results = [made] if isinstance(made, Value) else made
        known.update(zip((value.id for value in node.outputs), results, strict=True))
    return builder.build(known[value.id] for value in graph.outputs)


def _composition(node: Node) -> Composition | None:
    return COMPOSITIONS.get(node.op) if OPERATORS.is_built_in(node.op) else None


COMPOSITIONS: dict[str, Composition] = {
    **FUNCTION_COMPOSITIONS,
    **LAYER_COMPOSITIONS,
}
