"""The lowerings of sorts, searches and scans."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tvm import relax
from tvm.relax import op

from relay_gym.graph.ir import Node
from relay_gym.graph.operators.reduction import reduced_axes

Expr = Any


def _extreme(function: Callable[..., Expr]) -> Callable[..., Expr]:
    """Relax searches one axis or all, finds the first of equals, and answers in int64."""

    def lowering(node: Node, x: Expr) -> Expr:
        a, shape = node.attrs, node.inputs[0].shape
        axes = reduced_axes(len(shape), a["axis"], a["exclude"])
        if len(a["axis"] or ()) < 2 and not (a["exclude"] or a["select_last_index"]):
            return op.astype(
                function(x, a["axis"][0] if a["axis"] else None, a["keepdims"]), "int32"
            )
        count = math.prod(shape[axis] for axis in axes)
        others = [axis for axis in range(len(shape)) if axis not in axes]
        rows = op.reshape(op.permute_dims(x, [*others, *axes]), (math.prod(shape) // count, count))
        if a["select_last_index"]:
            found = op.subtract(relax.const(count - 1, "int64"), function(op.flip(rows, 1), 1))
        else:
            found = function(rows, 1)
        return op.reshape(op.astype(found, "int32"), node.outputs[0].shape)

    return lowering


def _argsort(node: Node, x: Expr) -> Expr:
    return op.argsort(x, node.attrs["axis"], not node.attrs["is_ascend"], node.attrs["dtype"])


def _topk(node: Node, x: Expr) -> Expr:
    a = node.attrs
    return op.topk(x, a["k"], a["axis"], a["ret_type"], not a["is_ascend"], a["dtype"])


def _searchsorted(node: Node, edges: Expr, x: Expr) -> Expr:
    return op.bucketize(x, edges, node.attrs["dtype"] == "int32", node.attrs["right"])


def _scan(function: Callable[..., Expr]) -> Callable[..., Expr]:
    def lowering(node: Node, x: Expr) -> Expr:
        return function(x, node.attrs["axis"], node.attrs["dtype"] or None, node.attrs["exclusive"])

    return lowering


ORDERING_LOWERINGS: dict[str, Callable[..., Expr]] = {
    "argmax": _extreme(op.argmax),
    "argmin": _extreme(op.argmin),
    "argsort": _argsort,
    "cumprod": _scan(op.cumprod),
    "cumsum": _scan(op.cumsum),
    "searchsorted": _searchsorted,
    "sort": lambda node, x: op.sort(x, node.attrs["axis"], not node.attrs["is_ascend"]),
    "topk": _topk,
}
