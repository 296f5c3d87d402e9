"""Normalisations that divide by a sum of squares."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from relay_gym.graph.choices import Call, Choice, Choices, Scope, axis_of
from relay_gym.graph.ir import FLOATS, Array, Node, Shape, TensorType, Value
from relay_gym.graph.operators.attributes import Int, Ints, Real
from relay_gym.graph.operators.numerics import Effort, Numerics
from relay_gym.graph.operators.registry import (
    at_least,
    declare,
    exactly,
    normal_axes,
    require,
    same_type,
    support,
    support_axis,
)


def _infer_rms_norm(x: Value, weight: Value, axes: Shape, epsilon: float) -> TensorType:
    shape = tuple(x.shape[axis] for axis in sorted(normal_axes(axes, len(x.shape))))
    require(axes and weight.shape == shape, f"the weight must have the shape {shape}")
    return same_type(x)


def _rms_norm(x: Array, weight: Array, axes: Shape, epsilon: float) -> Array:
    others = [axis for axis in range(x.ndim) if axis not in normal_axes(axes, x.ndim)]
    root = np.sqrt((x**2).mean(axes, keepdims=True) + epsilon)
    return np.asarray(x / root * np.expand_dims(weight, others))


def _choose_rms_norm(scope: Scope, x: Value) -> Choices[Call]:
    first = yield axis_of(x)
    weight = yield from scope.weight(x.shape[first:], x.dtype)
    return [x, weight], {"axes": range(first, 0 if first < 0 else len(x.shape))}


def _infer_l2_normalize(x: Value, eps: float, axis: Shape | None) -> TensorType:
    for each in axis or ():
        support_axis(each, len(x.shape))
    normal_axes(axis or (), len(x.shape))
    return same_type(x)


def _l2_normalize(x: Array, eps: float, axis: Shape | None) -> Array:
    return np.asarray(x / np.sqrt(np.maximum((x**2).sum(axis or None, keepdims=True), eps)))


def _choose_l2_normalize(scope: Scope, x: Value) -> Choices[Call]:
    return [x], {"eps": 1e-3, "axis": [(yield axis_of(x))]}


def _infer_lrn(x: Value, size: int, axis: int, **_: Any) -> TensorType:
    support(size % 2 and size < 1024, "size must be odd and below 1024")
    support(axis in (1, 3), "axis must be 1 or 3")
    return same_type(x)


def _lrn(x: Array, size: int, axis: int, bias: float, alpha: float, beta: float) -> Array:
    squares = np.pad(x**2, [(size // 2 * (index == axis),) * 2 for index in range(x.ndim)])
    sums = sliding_window_view(squares, size, axis).sum(-1)
    return np.asarray(x / (bias + alpha * sums / size) ** beta)


def _lrn_effort(node: Node) -> Effort:
    x, size = node.inputs[0], node.attrs["size"]
    return Effort(x.size + x.size // x.shape[node.attrs["axis"]] * size, x.size * size)


def _choose_lrn(scope: Scope, x: Value) -> Choices[Call]:
    return [x], {
        "axis": (yield Choice("axis", (1, 3)[: 1 + scope.bounds.channels_last])),
        "size": (yield Choice("kernel", (1, 3, 5))),
        "alpha": (yield Choice("alpha", (1e-4, 0.5))),
    }


_SQUARES = Numerics(terms=lambda node: node.inputs[0].size)

declare(
    "nn.rms_norm",
    _rms_norm,
    attrs={"axes": Ints((-1,)), "epsilon": Real(1e-5)},
    infer=_infer_rms_norm,
    choices=_choose_rms_norm,
    operands=2,
    dtypes=FLOATS,
    ranks=at_least(1),
    numerics=_SQUARES,
)
declare(
    "nn.l2_normalize",
    _l2_normalize,
    attrs={"eps": Real(), "axis": Ints(None)},
    printed=["axis"],
    any_rank_in_relay=True,
    infer=_infer_l2_normalize,
    choices=_choose_l2_normalize,
    dtypes=FLOATS,
    ranks=at_least(1),
    numerics=_SQUARES,
)
declare(
    "nn.lrn",
    _lrn,
    attrs={
        "size": Int(5, least=1, bound="kernel"),
        "axis": Int(1),
        "bias": Real(2.0),
        "alpha": Real(1e-4),
        "beta": Real(0.75),
    },
    any_rank_in_relay=True,
    infer=_infer_lrn,
    choices=_choose_lrn,
    effort=_lrn_effort,
    dtypes=FLOATS,
    ranks=exactly(4),
    numerics=_SQUARES,
)
