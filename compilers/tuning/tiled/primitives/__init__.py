"""A graph in the few operators that the kernels of Optimize-v2 are made of, in any dtype."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from relay_gym.compilers.kernels.stages import ELEMENTWISE, OF_FLOATS, OF_INTEGERS
from relay_gym.compilers.tuning.preparing import prepared
from relay_gym.compilers.tuning.tiled.describing import PARTS
from relay_gym.compilers.tuning.tiled.expressions import (
    LOOKUPS,
    MATRIX_PRODUCTS,
    is_anchor,
    reduces,
)
from relay_gym.compilers.tuning.tiled.memory import VIEWS
from relay_gym.compilers.tuning.tiled.primitives import elements, images, movements, products
from relay_gym.compilers.tuning.tiled.primitives.writing import Writer
from relay_gym.compilers.tuning.tiled.simplifying import frozen
from relay_gym.graph.decompositions import decomposition
from relay_gym.graph.ir import FLOATS, Attrs, Graph, Node, TensorType, Value
from relay_gym.graph.operators import OPERATORS

_RULES = elements.RULES | movements.RULES | products.RULES | images.RULES
_FEWEST_HALVED = 1 << 12


def in_primitives(graph: Graph, has_halves: bool) -> Graph:
    """A graph with the same arguments and outputs. `has_halves`: the CPU converts float16."""

    def first_result(node: Node, operands: Sequence[Value]) -> Value | None:
        if node.op not in ("nn.batch_norm", "nn.dropout") or not OPERATORS.is_built_in(node.op):
            return None
        return writer.extend(decomposition(node), operands)[0] if operands[1:] else operands[0]

    writer, graph = _Lowerer(), prepared(frozen(graph), centring=False, guarding=False).graph
    graph = writer.build(outputs := writer.extend(graph, rewrite=first_result)).needed_for(outputs)
    return _with_halved_weights(graph) if has_halves else graph


def is_primitive(node: Node) -> bool:
    """Whether a kernel can compute it. Such operators as sorts and scatters are left to TVM."""
    if not OPERATORS.is_built_in(node.op):
        return False
    if node.op in OF_FLOATS or node.op in OF_INTEGERS or is_anchor(node) or "avg" in node.op:
        return (is_anchor(node) and "pool" not in node.op) or (node.dtype in FLOATS) != (
            node.op in OF_INTEGERS
        )
    if node.op == "nn.pad":
        return node.inputs[1].kind == "constant"
    return node.op in (*ELEMENTWISE, *VIEWS, *LOOKUPS, *PARTS) or reduces(node)


class _Lowerer(Writer):
    """Each operation that is appended, even by a rule, goes through its rule."""

    def append(
        self, op: str, operands: Sequence[Value], attrs: Mapping[str, Any], types: list[TensorType]
    ) -> tuple[Value, ...]:
        node = Node(op, tuple(operands), Attrs(attrs), tuple(Value(-1, *each) for each in types))
        rule = _RULES.get(op) if OPERATORS.is_built_in(op) and not self.folds(node) else None
        if made := rule and rule(self, node, *operands):
            return (made,) if isinstance(made, Value) else tuple(made)
        return super().append(op, operands, attrs, types)


def _with_halved_weights(graph: Graph) -> Graph:
    """A matrix that loses nothing in float16 is held in that, so that half as much is read."""
    weights = {n.inputs[1] for n in graph.nodes if n.op in MATRIX_PRODUCTS}
    weights -= {x for n in graph.nodes for x in n.inputs[: 1 if n.op in MATRIX_PRODUCTS else None]}
    halved = []
    for value in weights - set(graph.outputs):
        if (value.kind, value.dtype) == ("constant", "float32") and value.size >= _FEWEST_HALVED:
            assert value.data is not None
            with np.errstate(over="ignore"):
                if all(
                    np.array_equal(x, x.astype("float16"))
                    for x in (value.data.flat[:64], value.data)
                ):
                    halved.append(
                        value._replace(dtype="float16", data=value.data.astype("float16"))
                    )
    return graph.with_values(halved)
