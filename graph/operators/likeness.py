"""Operators whose second operand gives only the shape or the dtype of the result."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relay_gym.graph.choices import Call, Choice, Choices, Scope, among, divisors
from relay_gym.graph.ir import NUMBERS, Array, Shape, TensorType, Value
from relay_gym.graph.operators.elementwise import CAST, broadcasts_to
from relay_gym.graph.operators.numerics import Numerics, Site
from relay_gym.graph.operators.registry import declare, require, support
from relay_gym.graph.operators.shaping import choose_wider, infer_broadcast_to


def _moved(site: Site, lost: Sequence[Array]) -> Array:
    """For `spread`: the numbers of the second operand do not matter."""
    node, marks = site.node, np.broadcast_to(lost[0], site.node.inputs[0].shape).astype(float)
    node = node._replace(outputs=(node.outputs[0]._replace(dtype="float64"),))
    return site.evaluate(node, [marks, site.operands[1]])[0] > 0


def _like(name: str, function: Callable[[Array, Shape], Array], **details: Any) -> None:
    usual = {"operands": 2, "mixes_dtypes": True, "numerics": Numerics(exact=True, spread=_moved)}
    declare(name, lambda x, like: function(x, like.shape), **usual | details)


def _choose_model(
    scope: Scope, x: Value, fits: Callable[[Shape], bool], new_shape: Callable[[], Choices[Shape]]
) -> Choices[Call]:
    return [x, (yield from scope.operand(x.dtype, fits, new_shape))], {}


def _infer_reshape_like(x: Value, like: Value) -> TensorType:
    require(x.size == like.size, "both must have the same number of elements")
    return TensorType(like.shape, x.dtype)


def _choose_reshape_like(scope: Scope, x: Value) -> Choices[Call]:
    def new_shape() -> Choices[Shape]:
        rows = yield among("dim", divisors(x.size) if scope.bounds.rank > 1 else [1])
        return (rows, x.size // rows) if rows > 1 else (x.size,)

    return _choose_model(scope, x, lambda shape: np.prod(shape) == x.size, new_shape)


_like("reshape_like", np.reshape, infer=_infer_reshape_like, choices=_choose_reshape_like)


def _choose_broadcast_like(scope: Scope, x: Value) -> Choices[Call]:
    return _choose_model(
        scope, x, lambda shape: broadcasts_to(x.shape, shape), lambda: choose_wider(scope, x)
    )


_like(
    "broadcast_to_like",
    np.broadcast_to,
    infer=lambda x, like: infer_broadcast_to(x, like.shape),
    choices=_choose_broadcast_like,
    mixes_dtypes=False,
)


def _infer_collapse(x: Value, like: Value) -> TensorType:
    support(broadcasts_to(like.shape, x.shape), f"{like.shape} does not broadcast to it")
    return TensorType(like.shape, x.dtype)


def _collapse(x: Array, shape: Shape) -> Array:
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(axis for axis, dim in enumerate(padded) if dim == 1)
    return np.asarray(x.sum(axes)).reshape(shape)


def _choose_collapse(scope: Scope, x: Value) -> Choices[Call]:
    def new_shape() -> Choices[Shape]:
        dims = []
        for dim in x.shape[-(yield Choice("rank", range(1, len(x.shape) + 1))) :]:
            dims.append((yield Choice("dim", sorted({1, dim}))))
        return tuple(dims)

    return _choose_model(scope, x, lambda shape: broadcasts_to(shape, x.shape), new_shape)


_like(
    "collapse_sum_like",
    _collapse,
    infer=_infer_collapse,
    choices=_choose_collapse,
    dtypes=NUMBERS,
    generated_for=lambda rank, dtype: rank >= 1,
    mixes_dtypes=False,
    numerics=Numerics(overflowing=True, shaken=1, spread=_moved),
)


def _choose_cast_like(scope: Scope, x: Value) -> Choices[Call]:
    return [x, (yield Choice("operand", list(dict.fromkeys([*scope.values, x]))))], {}


declare(
    "cast_like",
    lambda x, like: x,  # `evaluate_node` gives a result its declared type.
    infer=lambda x, like: TensorType(x.shape, like.dtype),
    choices=_choose_cast_like,
    operands=2,
    mixes_dtypes=True,
    numerics=dataclasses.replace(CAST, spread=lambda site, lost: lost[0]),
)
