"""Elementwise operators, reductions and scans."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relay_gym.compilers.tuning.tiled.primitives.writing import Rule, spelled
from relay_gym.compilers.tuning.tiled.simplifying import number_of
from relay_gym.graph.decompositions import DECOMPOSITIONS
from relay_gym.graph.ir import Node
from relay_gym.graph.operators.elementwise import clip_bounds
from relay_gym.graph.operators.reduction import reduced_axes
from relay_gym.graph.operators.registry import normal_axes
from relay_gym.graph.tracing.scalars import sqrt, where
from relay_gym.graph.tracing.shapes import reshape
from relay_gym.graph.tracing.terms import Term, call, cast, constant

_LONGEST_GROUP = 1 << 17
"""A longer one is reduced in two steps, if the threads would otherwise lack work."""


def _clip(node: Node, x: Term) -> Any:
    low, high = clip_bounds(x.dtype, node.attrs["a_min"], node.attrs["a_max"])
    return x.at_most(high).at_least(low)


def _floored(x: Term, y: Term) -> tuple[Any, Any]:
    """The quotient and the remainder of floats, by way of C's exact remainder."""
    rest = call("mod", x, y)
    is_over = rest.differs(0) & (rest < 0).differs(y < 0)
    quotient = call("floor", (x - rest) / y + 0.5) - cast(is_over, x.dtype)
    return where(y.equals(0), x / y, quotient), where(is_over, rest + y, rest)


def _power(node: Node, x: Term, y: Term) -> Any:
    if (number := number_of(node.inputs[1])) not in (1, 2, 3, 4) or y.rank > x.rank:
        return None
    return functools.reduce(operator.mul, [x] * int(number))


def _round(node: Node, x: Term) -> Term:
    half = constant(np.nextafter(np.array(0.5, x.dtype), 0))
    return call("trunc", x + where(x < 0, -half, half))


def _sign(node: Node, x: Term) -> Any:
    return where(x > 0, constant(1, x.dtype), where(x < 0, constant(-1, x.dtype), x))


def _axes(node: Node) -> tuple[int, ...]:
    return reduced_axes(len(node.inputs[0].shape), node.attrs["axis"], node.attrs["exclude"])


def over(op: str, x: Term, axes: Sequence[int]) -> Term:
    return call(op, x, axis=axes, keepdims=True) if axes else x


def _reduction(node: Node, x: Term) -> Term | None:
    """A kernel's own keeps its axes."""
    axes, (result,) = _axes(node), node.outputs
    op = {"sum": "max", "any": "max", "all": "min"} if x.dtype == "bool" else {}
    name, count = op.get(node.op, node.op), x.size // result.size
    parts = math.gcd(count, 240)
    is_last = all(
        x.shape[axis] == 1 or axis in axes for axis in range(min(axes, default=0), x.rank)
    )
    if count > _LONGEST_GROUP and result.size < 4 and is_last and parts > 1:
        x, axes = over(name, reshape(x, (result.size, parts, count // parts)), (2,)), (1,)
    elif count > 1 and (name, node.attrs["keepdims"]) == (node.op, True):
        return None
    return reshape(over(name, x, axes) if count > 1 else x, result.shape)


def _average(node: Node, x: Term, count: int) -> Term:
    """Integers could overflow in their own type."""
    total = over("sum", x if x.is_float else cast(x, "float64"), _axes(node))
    return cast(reshape(total, node.outputs[0].shape) / count, node.outputs[0].dtype)


def _mean(node: Node, x: Term) -> Term:
    return _average(node, x, x.size // node.outputs[0].size)


def _variance(node: Node, x: Term, mean: Term) -> Term:
    deviation = x - mean
    return _average(node, deviation * deviation, x.size // mean.size - node.attrs["unbiased"])


def _argument(node: Node, x: Term) -> Term:
    """The first or the last place of the extreme, which is a NaN if there is one."""
    axes, last = _axes(node), node.attrs["select_last_index"]
    shape = [n if axis in axes else 1 for axis, n in enumerate(x.shape)]
    found = x.equals(over(node.op.removeprefix("arg"), x, axes))
    found = found | x.differs(x) if x.is_float else found
    places = constant(np.arange(math.prod(shape)).reshape(shape), "int32")
    places = where(found, places, constant(0 if last else math.prod(shape), "int32"))
    return reshape(over("max" if last else "min", places, axes), node.outputs[0].shape)


def _scan(node: Node, x: Term) -> Term | None:
    """A kernel's own is inclusive, and goes along an axis that is longer than 1."""
    (result,), given, exclusive = node.outputs, node.attrs["axis"], node.attrs["exclusive"]
    axis = (given or 0) % len(result.shape)
    if result.dtype == "bool":
        counts = cast(cast(x, "bool"), "int32")
        return cast(call(node.op, counts, **node.attrs | {"dtype": "int32"}), "bool")
    if (given, x.dtype, exclusive) == (axis, result.dtype, False) and x.shape[axis] > 1:
        return None
    x = reshape(cast(x, result.dtype), result.shape)
    if exclusive:
        widths = [(int(i == axis), 0) for i in range(x.rank)]
        x = call("nn.pad", x, constant(node.op == "cumprod", x.dtype), pad_width=widths)
        x = call("strided_slice", x, begin=[0], end=[-1], axes=[axis])
    return call(node.op, x, axis=axis) if x.shape[axis] > 1 else x


def _l2_normalize(node: Node, x: Term) -> Any:
    axes = normal_axes(node.attrs["axis"] or range(x.rank), x.rank)
    return x * call("rsqrt", over("sum", x * x, axes).at_least(node.attrs["eps"]))


def _local_response(node: Node, x: Term) -> Any:
    a, axis, size = node.attrs, node.attrs["axis"], node.attrs["size"]
    widths = [(size // 2 * (i == axis),) * 2 for i in range(x.rank)]
    squares = call("nn.pad", x * x, constant(0, x.dtype), pad_width=widths)
    ends = ({"begin": [i], "end": [i + x.shape[axis]], "axes": [axis]} for i in range(size))
    total = functools.reduce(operator.add, (call("strided_slice", squares, **e) for e in ends))
    return x / call("power", total * (a["alpha"] / size) + a["bias"], constant(a["beta"], x.dtype))


def _collapsed(node: Node, x: Term, like: Term) -> Term:
    shape = (1,) * (x.rank - like.rank) + like.shape
    return reshape(over("sum", x, tuple(i for i, n in enumerate(shape) if n == 1)), like.shape)


def _declared(node: Node, *operands: Term) -> Term:
    return DECOMPOSITIONS[node.op](*operands, **node.attrs)


_DECLARED = """
    atan2 log_add_exp slice_scatter square std nn.attention nn.attention_bias nn.bias_add nn.gelu
    nn.gelu_tanh nn.group_norm nn.instance_norm nn.layer_norm nn.leaky_relu nn.log_softmax nn.prelu
    nn.relu6 nn.rms_norm nn.selu nn.silu nn.softmax nn.softplus
"""
_SPELLED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_DECLARED.split(), _declared),
    **dict.fromkeys(["sum", "max", "min", "prod", "any", "all"], _reduction),
    **dict.fromkeys(["argmax", "argmin"], _argument),
    **dict.fromkeys(["cumsum", "cumprod"], _scan),
    "abs": lambda node, x: where(x < 0, 0 - x, x) if x.dtype.startswith("int") else None,
    "bitwise_not": lambda node, x: ~x if x.dtype == "bool" else None,
    "cast": lambda node, x: x if x.dtype == node.outputs[0].dtype else None,
    "clip": _clip,
    "collapse_sum_like": _collapsed,
    "copy": lambda node, x: x,
    "floor_divide": lambda node, x, y: _floored(x, y)[0] if x.is_float else None,
    "floor_mod": lambda node, x, y: _floored(x, y)[1] if x.is_float else None,
    "isfinite": lambda node, x: abs(x) < math.inf,
    "isinf": lambda node, x: abs(x).equals(math.inf),
    "isnan": lambda node, x: x.differs(x),
    "mean": _mean,
    "negative": lambda node, x: x * -1 if x.is_float else 0 - x,
    "power": _power,
    "round": _round,
    "rsqrt": lambda node, x: 1 / sqrt(x),
    "sign": _sign,
    "variance": _variance,
    "nn.l2_normalize": _l2_normalize,
    "nn.lrn": _local_response,
    "nn.relu": lambda node, x: x.at_least(0),
}
RULES: dict[str, Rule] = {op: spelled(function) for op, function in _SPELLED.items()}
