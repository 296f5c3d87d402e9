"""From a graph with unknown sizes to a Relax module that takes any of them.

Lowerings see whole numbers in their nodes, and may write them into the program. So each operation
is lowered at two sizes, and is refused unless both give the same.
"""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi

from relay_gym.compilers.backends.relax.worker.lowering import (
    Expr,
    UserLowerings,
    lower,
    lower_node,
    module_of,
)
from relay_gym.compilers.runtime.worker.protocol import Unsupported
from relay_gym.graph.ir import Graph, Node, Value
from relay_gym.graph.sizes import both_sizes


def lower_symbolic(graph: Graph, user_lowerings: UserLowerings) -> tvm.IRModule:
    """Like `lower`. With whole numbers put in, the module is one that `lower` has checked."""
    graph, *others = both_sizes(graph)
    modules = [lower(each, user_lowerings) for each in (graph, *others)]
    if not others:
        return modules[0]
    twins = iter(others[0].nodes)
    current = graph.nodes[:1]

    def translate(node: Node, operands: list[Expr]) -> Expr:
        nonlocal current
        current = (node, next(twins))
        first, second = (lower_node(each, operands, user_lowerings) for each in current)
        if not tvm_ffi.structural_equal(first, second):
            raise Unsupported(f"the lowering of {node.op} would bake an unknown size in")
        return first

    sizes = {name: tvm.tirx.Var(f"n{i}", "int64") for i, name in enumerate(graph.dims)}
    try:
        return module_of(graph, sizes, translate, _require_shape)
    except Unsupported:
        raise
    except Exception as error:
        raise Unsupported(f"Relax refuses an unknown size in {current[0].op}: {error}") from error


def _require_shape(node: Node, value: Value, inferred: Any) -> None:
    """Relax has no kernel for an operator whose shape it cannot write down."""
    if not isinstance(inferred.shape, tvm.relax.ShapeExpr):
        raise Unsupported(f"Relax cannot infer the shape of {node.op} from unknown sizes")
