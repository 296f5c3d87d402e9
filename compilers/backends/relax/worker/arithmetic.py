"""The lowerings of the further elementwise functions, and of the operators that make tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op

from relay_gym.graph.ir import Node
from relay_gym.graph.operators.creation import arange_bounds

Expr = Any


def _twin(name: str) -> Callable[..., Expr]:
    return lambda node, *operands: getattr(op, name)(*operands, **node.attrs)


def _logarithm(base: int) -> Callable[..., Expr]:
    return lambda node, x: op.log(x) / relax.const(math.log(base), node.dtype)


def _arange(node: Node) -> Expr:
    return op.arange(*arange_bounds(**node.attrs), node.dtype)


def _trilu(node: Node, x: Expr, k: Expr) -> Expr:
    """Relax takes the diagonal as a number, and not as a tensor."""
    diagonal, upper = node.inputs[1], node.attrs["upper"]
    if diagonal.kind == "constant":
        return (op.triu if upper else op.tril)(x, int(np.asarray(diagonal.data)))
    rows, columns = (op.arange(dim, dtype="int64") for dim in node.inputs[0].shape[-2:])
    keeps = op.greater_equal if upper else op.less_equal
    kept = keeps(columns - op.expand_dims(rows, 1), op.astype(k, "int64"))
    return op.where(kept, x, op.zeros((), node.dtype))


_SAME_NAME = """
    acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor
    collapse_sum_like cosh eye floor_divide floor_mod isfinite isinf isnan left_shift log_add_exp
    logical_xor mod ones ones_like right_shift sinh square zeros zeros_like full_like
""".split()  # noqa: SIM905

ARITHMETIC_LOWERINGS: dict[str, Callable[..., Expr]] = {
    **{name: _twin(name) for name in _SAME_NAME},
    "arange": _arange,
    "broadcast_to_like": lambda node, x, like: op.broadcast_to(x, node.outputs[0].shape),
    "cast_like": lambda node, x, like: op.astype(x, node.outputs[0].dtype),
    "full": lambda node, fill: op.full(node.outputs[0].shape, fill, node.outputs[0].dtype),
    "log10": _logarithm(10),
    "log2": _logarithm(2),
    "reshape_like": lambda node, x, like: op.reshape(x, node.outputs[0].shape),
    "trilu": _trilu,
}
