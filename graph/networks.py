"""A graph as NetworkX sees it."""

from __future__ import annotations

from typing import Any

from relay_gym.graph.ir import Graph


def to_networkx(graph: Graph) -> Any:
    """A `MultiDiGraph` with a vertex for each value, under its id, and an edge for each use.

    A vertex has `kind`, `name`, `shape`, `dtype` and `is_output`, and a result also the `op` and
    `attrs` that made it. An edge's key is the operand's position.
    """
    import networkx  # It is slow to import.

    network = networkx.MultiDiGraph()
    outputs = {value.id for value in graph.outputs}
    for value in graph.values:
        facts = {name: getattr(value, name) for name in ("kind", "name", "shape", "dtype")}
        network.add_node(value.id, **facts, is_output=value.id in outputs)
    for node in graph.nodes:
        for result in node.outputs:
            network.add_node(result.id, op=node.op, attrs=dict(node.attrs))
            network.add_edges_from((v.id, result.id, i, {}) for i, v in enumerate(node.inputs))
    return network
