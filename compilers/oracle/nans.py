"""Where a result must be NaN, whatever the rounding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from relay_gym.compilers.oracle.rounding import Tolerances
from relay_gym.graph.ir import FLOATS, Array, Graph, Node
from relay_gym.graph.reference import evaluate_node


@np.errstate(all="ignore")
def with_nans_required(graph: Graph, bounds: Tolerances) -> Tolerances:
    """The bounds with no error allowed where the reference is NaN beyond doubt."""
    exact, allowed, undefined = bounds.exact, dict(bounds.allowed), dict(bounds.undefined)
    radii = dict(allowed)
    for value in graph.values:
        if value.kind != "result" and value.dtype in FLOATS:  # A given infinity is exact.
            radii[value.id] = np.where(np.isfinite(exact[value.id]), radii[value.id], 0)
    for node in graph.nodes:
        for value, certain in zip(node.outputs, _certain(node, exact, radii), strict=False):
            radii[value.id] = allowed[value.id] = np.where(certain, 0, allowed[value.id])
            undefined[value.id] = undefined[value.id] & ~certain
    return bounds._replace(allowed=allowed, undefined=undefined)


def _certain(node: Node, exact: Mapping[int, Array], radii: Mapping[int, Array]) -> Sequence[Array]:
    """Each result's elements that stay NaN at both ends of the operands' errors.

    An operand's element that has no bound could be anything, so it is tried as 1 and as 2.
    """
    results = [exact[value.id] for value in node.outputs]
    if not any(np.isnan(result).any() for result in results):
        return []
    if any(v.dtype not in FLOATS and np.isinf(radii[v.id]).any() for v in node.inputs):
        return []

    def at_end(side: int, anything: float) -> list[Array]:
        pairs = ((exact[value.id], radii[value.id]) for value in node.inputs)
        moved = [
            np.where(np.isfinite(r), x + side * r, anything) if x.dtype.kind == "f" else x
            for x, r in pairs
        ]
        return evaluate_node(node, moved)

    versions = zip(results, at_end(-1, 1), at_end(1, 2), strict=True)
    return [np.asarray(np.isnan(each).all(axis=0)) for each in versions]
