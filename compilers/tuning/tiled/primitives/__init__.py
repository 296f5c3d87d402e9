"""A graph in the few operators that the kernels of Optimize-v2 are made of, in any dtype."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from relay_gym.compilers.backends.plans import Machine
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
from relay_gym.compilers.tuning.tiled.primitives import (
    elements,
    images,
    indexing,
    movements,
    ordering,
    products,
    quads,
    quantized,
)
from relay_gym.compilers.tuning.tiled.primitives.copies import with_copies
from relay_gym.compilers.tuning.tiled.primitives.writing import Writer
from relay_gym.compilers.tuning.tiled.simplifying import frozen, with_reciprocals
from relay_gym.graph.decompositions import decomposition
from relay_gym.graph.ir import FLOATS, Attrs, Graph, Node, TensorType, Value
from relay_gym.graph.operators import OPERATORS

_RULES = elements.RULES | movements.RULES | indexing.RULES | products.RULES | images.RULES
_RULES |= ordering.RULES | quantized.RULES
_FEWEST_NARROWED = 1 << 12


def in_primitives(graph: Graph, machine: Machine, exact: bool = False) -> Graph:
    """A graph with the same arguments and outputs."""

    def first_result(node: Node, operands: Sequence[Value]) -> Value | None:
        if node.op not in ("nn.batch_norm", "nn.dropout") or not OPERATORS.is_built_in(node.op):
            return None
        return writer.extend(decomposition(node), operands)[0] if operands[1:] else operands[0]

    writer = _Lowerer(machine.has_vnni)
    graph = prepared(frozen(graph), centring=False, guarding=False).graph
    graph = writer.build(outputs := writer.extend(graph, rewrite=first_result)).needed_for(outputs)
    graph = with_copies(graph if exact else with_reciprocals(graph))
    has_halves = machine.vector_bytes > 16 or machine.registers > 16  # It converts float16.
    narrow = {"int16": "int8"} | ({"float32": "float16"} if has_halves else {})
    return _with_narrow_weights(graph, narrow)


def is_primitive(node: Node) -> bool:
    """Whether a kernel can compute it. Sorts and searches are left to TVM."""
    if not OPERATORS.is_built_in(node.op):
        return False
    if node.op in OF_FLOATS:
        return node.dtype in FLOATS
    if node.op in OF_INTEGERS:
        return node.dtype not in FLOATS
    if node.op == "nn.pad":
        return node.inputs[1].kind == "constant"
    return node.op in (*ELEMENTWISE, *VIEWS, *LOOKUPS, *PARTS) or reduces(node) or is_anchor(node)


class _Lowerer(Writer):
    """Each operation that is appended, even by a rule, goes through its rule."""

    def append(
        self, op: str, operands: Sequence[Value], attrs: Mapping[str, Any], types: list[TensorType]
    ) -> tuple[Value, ...]:
        node = Node(op, tuple(operands), Attrs(attrs), tuple(Value(-1, *each) for each in types))
        made: Value | Sequence[Value] | None = None
        if OPERATORS.is_built_in(op) and not self.folds(node):
            rule = (self.has_vnni and quads.rule_for(self, node)) or _RULES.get(op)
            made = quantized.in_integers(self, node) or (rule and rule(self, node, *operands))
        made = (made,) if isinstance(made, Value) else made
        results = tuple(made or super().append(op, operands, attrs, types))
        if op == "qnn.dequantize":
            self.dequantized[results[0].id] = node
        return results


def _with_narrow_weights(graph: Graph, narrow: Mapping[str, str]) -> Graph:
    """A matrix that loses nothing in a narrower type is held in it, so that less is read."""
    weights = {node.inputs[1] for node in graph.nodes if node.op in MATRIX_PRODUCTS}
    for node in graph.nodes:
        weights -= set(node.inputs[: 1 if node.op in MATRIX_PRODUCTS else None])
    narrowed = []
    for value in weights - set(graph.outputs):
        if value.kind == "constant" and value.size >= _FEWEST_NARROWED and value.dtype in narrow:
            data, dtype = np.asarray(value.data), narrow[value.dtype]
            with np.errstate(over="ignore"):
                if all(np.array_equal(part, part.astype(dtype)) for part in (data.flat[:64], data)):
                    narrowed.append(value._replace(dtype=dtype, data=data.astype(dtype)))
    return graph.with_values(narrowed)
