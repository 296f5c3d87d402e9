"""Functions and made tensors that only Relax has, in Relay's own operators."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.ir import Node, Value


def _atan2(b: GraphBuilder, node: Node, y: Value, x: Value) -> Value:
    """The angle within the first quadrant, mirrored. Two zeros or infinities have no quotient."""
    zero, pi = b.constant(0, x.dtype), b.constant(math.pi, x.dtype)
    rise, run = b.call("abs", y), b.call("abs", x)
    diagonal, slope = b.call("equal", rise, run), b.call("divide", rise, run)
    angle = b.call("atan", b.call("where", diagonal, b.call("sign", rise), slope))
    angle = b.call("where", b.call("less", x, zero), b.call("subtract", pi, angle), angle)
    return b.call("where", b.call("less", y, zero), b.call("negative", angle), angle)


def _log_add_exp(b: GraphBuilder, node: Node, x: Value, y: Value) -> Value:
    return b.call("log", b.call("add", b.call("exp", x), b.call("exp", y)))


def _std(b: GraphBuilder, node: Node, x: Value) -> Value:
    mean = b.call("mean", x, **{**node.attrs, "keepdims": True})
    return b.call("sqrt", b.call("variance", x, mean, **node.attrs))


def _eye(b: GraphBuilder, node: Node) -> Value:
    shape, dtype = node.outputs[0].type
    ones, k = b.call("ones", shape=shape, dtype=dtype), b.constant(np.int64(node.attrs["k"]))
    return b.call("trilu", b.call("trilu", ones, k, upper=True), k, upper=False)


FUNCTION_COMPOSITIONS: dict[str, Callable[..., Value]] = {
    "atan2": _atan2,
    "eye": _eye,
    "log_add_exp": _log_add_exp,
    "square": lambda b, node, x: b.call("multiply", x, x),
    "std": _std,
}
