"""Operators with a weight for each channel: bias, PReLU and the normalisations."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from relay_gym.graph.choices import (
    Call,
    Choice,
    Choices,
    New,
    Scope,
    among,
    axis_of,
    divisors,
    flag,
)
from relay_gym.graph.ir import FLOATS, NUMBERS, Array, Attrs, Node, Shape, TensorType, Value
from relay_gym.graph.operators.attributes import Flag, Int, Real
from relay_gym.graph.operators.numerics import NOISE, UNIT, Numerics, Site
from relay_gym.graph.operators.registry import (
    at_least,
    declare,
    normal_axis,
    require,
    same_type,
    support,
)


def along(weight: Array, axis: int, x: Array) -> Array:
    """A vector, shaped to broadcast along an axis of `x`."""
    return weight.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _infer_channelwise(x: Value, *weights: Value, axis: int, **_: Any) -> TensorType:
    shape = (x.shape[normal_axis(axis, len(x.shape))],)
    require(all(w.shape == shape for w in weights), f"each weight must have the shape {shape}")
    return same_type(x)


def _choose_weights(scope: Scope, x: Value, axis: int, count: int) -> Choices[list[Value]]:
    operands = [x]
    for _ in range(count):
        operands.append((yield from scope.weight((x.shape[axis],), x.dtype)))
    return operands


def _choose_bias_add(scope: Scope, x: Value) -> Choices[Call]:
    axis = yield axis_of(x)
    return (yield from _choose_weights(scope, x, axis, 1)), {"axis": axis}


def _choose_prelu(scope: Scope, x: Value) -> Choices[Call]:
    axis = yield Choice("axis", range(len(x.shape)))
    return (yield from _choose_weights(scope, x, axis, 1)), {"axis": axis}


declare(
    "nn.bias_add",
    lambda x, bias, axis: x + along(bias, axis, x),
    attrs={"axis": Int(1)},
    infer=_infer_channelwise,
    choices=_choose_bias_add,
    numerics=Numerics(overflowing=True),
    operands=2,
    dtypes=NUMBERS,
    ranks=at_least(1),
)
declare(
    "nn.prelu",
    lambda x, alpha, axis: np.where(x > 0, x, x * along(alpha, axis, x)),
    attrs={"axis": Int(1, least=0)},
    infer=_infer_channelwise,
    choices=_choose_prelu,
    operands=2,
    dtypes=FLOATS,
    ranks=at_least(1),
)


def _affine(x: Array, gamma: Array, beta: Array, axis: int, center: bool, scale: bool) -> Array:
    x = x * along(gamma, axis, x) if scale else x
    return x + along(beta, axis, x) if center else x


def _standardized(x: Array, axes: Sequence[int], epsilon: float) -> Array:
    centred = x - x.mean(tuple(axes), keepdims=True)
    return np.asarray(centred / np.sqrt((centred**2).mean(tuple(axes), keepdims=True) + epsilon))


def _batch_norm(
    x: Array, gamma: Array, beta: Array, mean: Array, variance: Array, epsilon: float, **attrs: Any
) -> list[Array]:
    axis = attrs["axis"]
    normal = (x - along(mean, axis, x)) / np.sqrt(along(variance, axis, x) + epsilon)
    return [_affine(normal, gamma, beta, **attrs), mean, variance]


def _layer_norm(x: Array, gamma: Array, beta: Array, epsilon: float, **attrs: Any) -> Array:
    return _affine(_standardized(x, [attrs["axis"]], epsilon), gamma, beta, **attrs)


def _instance_norm(x: Array, gamma: Array, beta: Array, epsilon: float, **attrs: Any) -> Array:
    return _affine(_standardized(x, _instances(x.shape, attrs)[1], epsilon), gamma, beta, **attrs)


def _group_norm(
    x: Array, gamma: Array, beta: Array, num_groups: int, epsilon: float, **attrs: Any
) -> Array:
    grouped = x.reshape(_groups(x.shape, attrs | {"num_groups": num_groups})[0])
    return _affine(_standardized(grouped, [-1], epsilon).reshape(x.shape), gamma, beta, **attrs)


def _infer_group_norm(x: Value, *weights: Value, num_groups: int, **attrs: Any) -> TensorType:
    result = _infer_channelwise(x, *weights, **attrs)
    support(x.shape[attrs["axis"]] % num_groups == 0, "num_groups must divide the channels")
    return result


def _choose_norm(scope: Scope, x: Value, axes: Choice, weights: int = 2) -> Choices[Call]:
    axis = yield axes
    attrs = {"axis": axis, "center": (yield flag("center")), "scale": (yield flag("scale"))}
    return (yield from _choose_weights(scope, x, axis, weights)), attrs


def _choose_batch_norm(scope: Scope, x: Value) -> Choices[Call]:
    axes = Choice("axis", range(-1, len(x.shape)))  # Relay knows no other negative axis here.
    operands, attrs = yield from _choose_norm(scope, x, axes, weights=3)
    # The variance is always new, since only then is it sure to be positive.
    kind = yield Choice("operand", tuple(New))
    return [*operands, scope.new(kind, operands[1].shape, x.dtype, positive=True)], attrs


def _choose_group_norm(scope: Scope, x: Value) -> Choices[Call]:
    operands, attrs = yield from _choose_norm(scope, x, Choice("axis", (1, 1 - len(x.shape))))
    return operands, attrs | {"num_groups": (yield among("groups", divisors(x.shape[1])))}


def _scaling_overflows(site: Site) -> Any:
    """A rewrite may scale the data and the mean apart."""
    x, gamma, _, mean, _ = (np.nanmax(np.abs(o), initial=1) for o in site.operands)
    least = np.nanmin(site.operands[4], initial=1) + site.node.attrs["epsilon"]
    return (x + mean) * gamma / np.sqrt(abs(least)) > site.largest


_MOST_CANCELLED = 1e-5
"""As noise, it gives a bound of about 1e-4."""


def standardizing(groups: Callable[[Shape, Attrs], tuple[Shape, Sequence[int]]]) -> Numerics:
    """For a norm over the axes that `groups` gives, of the data in the shape that it gives.

    It is bounded by the two-pass formula, which takes the mean off before it squares. The noise in
    the data covers that formula. The cancellation in E[x²] - E[x]² is allowed only while it is
    slight, as it is in a small group whose numbers happen to lie close together.
    """

    def terms(node: Node) -> int:
        shape, axes = groups(node.inputs[0].shape, node.attrs)
        return math.prod(shape[axis] for axis in axes)

    def floor(site: Site, level: float) -> Any:
        x = site.operands[0]
        shape, axes = groups(x.shape, site.node.attrs)
        mean, variance = (
            f(x.reshape(shape), tuple(axes), keepdims=True) for f in (np.mean, np.var)
        )
        lost = NOISE * UNIT["float32"] * mean**2 / (variance + site.node.attrs["epsilon"])
        return level + np.broadcast_to(np.fmin(lost, _MOST_CANCELLED), shape).reshape(x.shape)

    def sums_overflow(site: Site) -> Any:
        x = site.operands[0]
        shape, axes = groups(x.shape, site.node.attrs)
        grouped = x.reshape(shape)
        squares = terms(site.node) * grouped.var(tuple(axes), keepdims=True)
        sums = np.maximum(squares, np.abs(grouped).sum(tuple(axes), keepdims=True))
        return np.broadcast_to(sums > site.largest, shape).reshape(x.shape)

    return Numerics(terms=terms, floor=floor, trouble=sums_overflow)


def _instances(shape: Shape, attrs: Mapping[str, Any]) -> tuple[Shape, Sequence[int]]:
    return shape, [axis for axis in range(1, len(shape)) if axis != attrs["axis"] % len(shape)]


def _groups(shape: Shape, attrs: Mapping[str, Any]) -> tuple[Shape, Sequence[int]]:
    """A group spans its channels and every axis after the channel axis."""
    axis, count = attrs["axis"], attrs["num_groups"]
    return (*shape[:axis], count, math.prod(shape[axis:]) // count), [-1]


def _declare_norm(name: str, reference: Any, axis: Int, **details: Any) -> None:
    attrs = {"axis": axis, "epsilon": Real(1e-5), "center": Flag(True), "scale": Flag(True)}
    usual = {"infer": _infer_channelwise, "operands": 3, "dtypes": FLOATS, "ranks": at_least(1)}
    declare(name, reference, attrs=details.pop("attrs", {}) | attrs, **(usual | details))


_declare_norm(
    "nn.batch_norm",
    _batch_norm,
    axis=Int(1, least=-1, bound="rank"),
    infer=lambda x, *w, **attrs: [_infer_channelwise(x, *w, **attrs), w[0].type, w[0].type],
    choices=_choose_batch_norm,
    operands=5,
    returns_tuple=True,
    by_products=True,
    positive=[4],
    numerics=Numerics(terms=lambda node: 4, trouble=_scaling_overflows),
    configurations=3072,
)
_declare_norm(
    "nn.layer_norm",
    _layer_norm,
    axis=Int(-1),
    numerics=standardizing(lambda shape, attrs: (shape, [attrs["axis"]])),
    choices=lambda scope, x: _choose_norm(scope, x, axis_of(x)),
)
_declare_norm(
    "nn.instance_norm",
    _instance_norm,
    axis=Int(1),
    choices=lambda scope, x: _choose_norm(scope, x, Choice("axis", (1, -1))),
    ranks=at_least(3),
    numerics=standardizing(_instances),
)
_declare_norm(
    "nn.group_norm",
    _group_norm,
    axis=Int(1),
    attrs={"num_groups": Int(least=1)},
    infer=_infer_group_norm,
    numerics=standardizing(_groups),
    choices=_choose_group_norm,
    generated_for=lambda rank, dtype: rank >= 3,
)
