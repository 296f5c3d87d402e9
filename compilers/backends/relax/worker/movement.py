"""The lowerings of operators that gather, scatter, repeat and move blocks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax, tirx
from tvm.relax import op

from relay_gym.graph.ir import Node
from relay_gym.graph.operators.blocking import Shuffle, depth_to_space, layout_axes, space_to_depth

Expr = Any


def _coordinates_last(node: Node, indices: Expr) -> Expr:
    """Relay has the coordinates in the first axis, and Relax in the last."""
    return op.permute_dims(indices, [*range(1, len(node.inputs[1].shape)), 0])


def _gather_nd(node: Node, x: Expr, indices: Expr) -> Expr:
    """Relax takes only int64 indices here."""
    if node.inputs[1].dtype != "int64":
        indices = op.astype(indices, "int64")
    return op.gather_nd(x, _coordinates_last(node, indices), node.attrs["batch_dims"])


def _scatter_nd(node: Node, x: Expr, indices: Expr, updates: Expr) -> Expr:
    return op.scatter_nd(x, _coordinates_last(node, indices), updates, node.attrs["mode"])


def _one_hot(node: Node, indices: Expr, on: Expr, off: Expr) -> Expr:
    """Relax takes the two values as numbers, not as tensors."""
    depth, axis, dtype = node.attrs["depth"], node.attrs["axis"], node.attrs["dtype"]
    if all(value.kind == "constant" for value in node.inputs[1:]):
        numbers = [tirx.const(np.asarray(v.data).item(), dtype) for v in node.inputs[1:]]
        return op.one_hot(indices, *numbers, depth, axis)
    hot = op.one_hot(indices, tirx.const(1, "int32"), tirx.const(0, "int32"), depth, axis)
    return op.where(op.equal(hot, relax.const(1, "int32")), on, off)


def _trilu(node: Node, x: Expr, k: Expr) -> Expr:
    """Relax takes the diagonal as a number, and not as a tensor."""
    diagonal, upper = node.inputs[1], node.attrs["upper"]
    if diagonal.kind == "constant":
        return (op.triu if upper else op.tril)(x, int(np.asarray(diagonal.data)))
    rows, columns = (op.arange(dim, dtype="int64") for dim in node.inputs[0].shape[-2:])
    keeps = op.greater_equal if upper else op.less_equal
    kept = keeps(columns - op.expand_dims(rows, 1), op.astype(k, "int64"))
    return op.where(kept, x, op.zeros((), node.dtype))


def _shuffled(x: Expr, plan: Shuffle) -> Expr:
    return op.reshape(op.permute_dims(op.reshape(x, plan.view), plan.order), plan.result)


def _depth_to_space(node: Node, x: Expr) -> Expr:
    if (node.attrs["layout"], node.attrs["mode"]) == ("NCHW", "CRD"):
        return op.nn.pixel_shuffle(x, node.attrs["block_size"])
    return _shuffled(x, depth_to_space(node.inputs[0].shape, **node.attrs))


def _layout_transform(node: Node, x: Expr) -> Expr:
    source, target = (layout_axes(node.attrs[name]) for name in ("src_layout", "dst_layout"))

    def moved(*indices: Expr) -> list[Expr]:
        at = dict(zip(source, indices, strict=True))
        for small, block in source.items():
            if block:
                at[small.upper()] = at[small.upper()] * block + at[small]
        for small, block in target.items():
            if block:
                at[small.upper()], at[small] = at[small.upper()] // block, at[small.upper()] % block
        return [at[letter] for letter in target]

    return op.layout_transform(x, tirx.IndexMap.from_func(moved, ndim=len(source)))


MOVEMENT_LOWERINGS: dict[str, Callable[..., Expr]] = {
    "adv_index": lambda node, x, *indices: op.index_tensor(x, list(indices)),
    "gather": lambda node, x, indices: op.gather_elements(x, indices, node.attrs["axis"]),
    "gather_nd": _gather_nd,
    "layout_transform": _layout_transform,
    "one_hot": _one_hot,
    "reverse": lambda node, x: op.flip(x, node.attrs["axis"]),
    "scatter_nd": _scatter_nd,
    "stack": lambda node, *parts: op.stack(list(parts), node.attrs["axis"]),
    "tile": lambda node, x: op.tile(x, node.attrs["reps"]),
    "trilu": _trilu,
    "nn.depth_to_space": _depth_to_space,
    "nn.space_to_depth": lambda node, x: _shuffled(
        x, space_to_depth(node.inputs[0].shape, **node.attrs)
    ),
}
