"""Copies of the matrices that a product would read badly where they lie."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from relay_gym.compilers.kernels.views import Unviewable
from relay_gym.compilers.tuning.tiled.expressions import MATRIX_PRODUCTS, transposes
from relay_gym.compilers.tuning.tiled.frames import overflows_a_set
from relay_gym.compilers.tuning.tiled.memory import VIEWS, Memory
from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.ir import Graph, Node, Value

_FEWEST_COLUMNS = 128
"""With fewer, a left operand is read too seldom to repay a copy for the cache's sake."""


def with_copies(graph: Graph) -> Graph:
    """A copy is a cast that changes nothing. Unlike a view, it can be stored."""
    memory = Memory({id_: n for id_, n in graph.producers.items() if n.op in VIEWS}, {})
    products = (node for node in graph.nodes if node.op in MATRIX_PRODUCTS)
    wanted = {(n.outputs[0].id, i) for n in products for i in (0, 1) if _lies_badly(memory, n, i)}

    def rewrite(node: Node, operands: Sequence[Value]) -> Value | None:
        if node.op not in MATRIX_PRODUCTS:
            return None
        copies = (
            builder.call("cast", x, dtype=x.dtype) if (node.outputs[0].id, i) in wanted else x
            for i, x in enumerate(operands)
        )
        return builder.call(node.op, *copies, **node.attrs)

    builder = GraphBuilder()
    return builder.build(builder.extend(graph, rewrite=rewrite)) if wanted else graph


def _lies_badly(memory: Memory, node: Node, position: int) -> bool:
    """Whether it is strided both ways, or a left operand whose terms share a set of the cache."""
    with contextlib.suppress(Unviewable):
        _, view = memory.find(node.inputs[position])
        terms, stride = view.innermost(-1)
        is_wide = node.outputs[0].shape[-1] >= _FEWEST_COLUMNS and not transposes(node)[0]
        is_crowded = position == 0 and is_wide and stride > 0 and overflows_a_set(terms, stride)
        return view.is_scattered or is_crowded
    return False
