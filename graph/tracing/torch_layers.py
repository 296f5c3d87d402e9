"""ATen's neural-network layers, as terms. Those that Relay has stay whole, for the optimiser."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from relay_gym.graph.ir import TensorType
from relay_gym.graph.tracing import formulas, scalars, shapes
from relay_gym.graph.tracing.errors import Untranslatable, unsupported
from relay_gym.graph.tracing.formulas import clip, matmul, reduce
from relay_gym.graph.tracing.indexing import get_item
from relay_gym.graph.tracing.rules import Rule
from relay_gym.graph.tracing.scalars import where
from relay_gym.graph.tracing.shapes import reshape
from relay_gym.graph.tracing.terms import Term, call, cast, constant

UPDATES_STATISTICS = {"batch_norm", "native_batch_norm", "instance_norm"}


def refuse_training(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, on: bool, *_: Any
) -> None:
    """These operators write to their running statistics without declaring it."""
    if on and mean is not None:
        raise unsupported(
            "batch_norm or instance_norm", "it is in training mode. Call .eval() first"
        )


def _convolution(
    out: TensorType,
    x: Term,
    weight: Term,
    bias: Term | None,
    strides: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *_: Any,
) -> Term:
    attrs: dict[str, Any] = {"strides": strides, "padding": padding, "dilation": dilation}
    if transposed:
        attrs["output_padding"] = output_padding
    op = f"nn.conv{x.rank - 2}d{'_transpose' * transposed}"
    x = call(op, x, weight, groups=groups, **attrs)
    return x if bias is None else call("nn.bias_add", x, bias, axis=1)


def _batched(x: Term, n: int) -> Term:
    return reshape(x, (1,) * (n + 2 - x.rank) + x.shape)


def _pool(op: str, n: int, out: TensorType, x: Term, size: Any, strides: Any, **attrs: Any) -> Term:
    """In ceil mode, PyTorch drops a last window that starts in the padding. Relay keeps it."""
    x = call(f"nn.{op}_pool{n}d", _batched(x, n), pool_size=size, strides=strides or size, **attrs)
    return reshape(get_item(x, [..., *map(slice, out.shape[-n:])]), out.shape)


def _max_pool(
    n: int, out: Any, x: Term, size: Any, strides: Any, padding: Any, dilation: Any, ceil: bool
) -> Term:
    out = out[0] if isinstance(out, list) else out
    return _pool(
        "max", n, out, x, size, strides, padding=padding, dilation=dilation, ceil_mode=ceil
    )


def _avg_pool(
    n: int,
    out: TensorType,
    x: Term,
    size: Any,
    strides: Any,
    padding: Any,
    ceil: bool,
    pads_count: bool,
    divisor: int | None = None,
) -> Term:
    if divisor is not None:
        raise Untranslatable("it has a divisor_override")
    attrs = {"padding": padding, "ceil_mode": ceil, "count_include_pad": pads_count}
    return _pool("avg", n, out, x, size, strides, **attrs)


def _adaptive_pool(op: str, n: int, out: Any, x: Term, size: Any) -> Term:
    shape = (out[0] if isinstance(out, list) else out).shape
    if shape[-n:] == (1, 1):
        return reshape(call(f"nn.global_{op}_pool2d", _batched(x, n)), shape)
    return reshape(
        call(f"nn.adaptive_{op}_pool{n}d", _batched(x, n), output_size=shape[-n:]), shape
    )


def _vector(weight: Term | None, neutral: int, x: Term, axis: int) -> Term:
    if weight is None:
        return constant(np.full(x.shape[axis], neutral), x.dtype)
    return reshape(cast(weight, x.dtype), [x.shape[axis]])


def _normalized(
    op: str, x: Term, axis: int, weight: Any, bias: Any, *rest: Term, **attrs: Any
) -> Term:
    weights = _vector(weight, 1, x, axis), _vector(bias, 0, x, axis)
    return call(op, x, *weights, *rest, axis=axis, **attrs)


def _batch_norm(
    out: Any,
    x: Term,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    on_batch: bool,
    momentum: float,
    epsilon: float,
    *_: Any,
) -> Term:
    if on_batch:
        axes = [0, *range(2, x.rank)]
        mean, variance = reduce("mean", x, axes, False), formulas.variance(x, axes, 0, False)
    return _normalized("nn.batch_norm", x, 1, weight, bias, mean, variance, epsilon=epsilon)


def _instance_norm(
    out: Any,
    x: Term,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    on_input: bool,
    momentum: float,
    epsilon: float,
    *_: Any,
) -> Term:
    if on_input:
        return _normalized("nn.instance_norm", x, 1, weight, bias, epsilon=epsilon)
    return _batch_norm(out, x, weight, bias, mean, variance, False, momentum, epsilon)


def _layer_norm(
    out: TensorType, x: Term, shape: Any, weight: Any, bias: Any, epsilon: float, *_: Any
) -> Term:
    x = reshape(x, (*x.shape[: -len(shape)], math.prod(shape)))
    return reshape(_normalized("nn.layer_norm", x, -1, weight, bias, epsilon=epsilon), out.shape)


def _group_norm(
    out: TensorType, x: Term, groups: int, weight: Any, bias: Any, epsilon: float, *_: Any
) -> Term:
    x = _batched(x, 1) if x.rank > 2 else reshape(x, (*x.shape, 1))
    x = _normalized("nn.group_norm", x, 1, weight, bias, num_groups=groups, epsilon=epsilon)
    return reshape(x, out.shape)


def _softmax(op: str) -> Rule:
    def rule(out: TensorType, x: Term, dim: int, *_: Any) -> Term:
        return reshape(call(op, reshape(cast(x, out.dtype), x.shape or (1,)), axis=dim), out.shape)

    return rule


def _masked_softmax(x: Term, visible: Term, axis: int) -> Term:
    """A row with nothing visible gives zeros."""
    weights, rows = call("nn.softmax", x, axis=axis), reduce("any", visible, axis)
    return weights if rows.data is not None and rows.data.all() else where(rows, weights, 0)


def _attention(
    out: TensorType,
    query: Term,
    key: Term,
    value: Term,
    mask: Term | None,
    dropout: float,
    causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Term:
    if dropout:
        raise Untranslatable("its dropout draws random numbers. Call .eval() first")
    if enable_gqa:
        heads = np.arange(query.shape[-3])
        key, value = (
            shapes.take(x, constant(heads * x.shape[-3] // len(heads)), -3) for x in (key, value)
        )
    scores = matmul(query, shapes.swap_axes(key))
    scores *= query.shape[-1] ** -0.5 if scale is None else scale
    if causal:
        earlier = constant(np.tri(*scores.shape[-2:], dtype=bool))
        if mask is None or mask.dtype == "bool":
            mask = earlier if mask is None else mask & earlier
        else:
            mask = where(earlier, mask, -math.inf)
    if mask is None:
        return matmul(call("nn.softmax", scores), value)
    if mask.dtype == "bool":
        return matmul(_masked_softmax(where(mask, scores, -math.inf), mask, -1), value)
    return matmul(_masked_softmax(scores + mask, mask.differs(-math.inf), -1), value)


def _resize(method: str, out: TensorType, x: Term, size: Any, *rest: Any) -> Term:
    """Relay finds the source from the two sizes. Other cases are left to the decomposition."""
    aligned = method != "nearest_neighbor" and rest[0]
    for old, new, scale in zip(x.shape[2:], size, rest[-2:], strict=True):
        exact = new % old == 0 if method == "nearest_neighbor" else new > 1 or not aligned
        if not exact or not x.is_float or (scale and not aligned and scale * old != new):
            raise Untranslatable
    linear = "align_corners" if aligned else "half_pixel"
    transform = "asymmetric" if method == "nearest_neighbor" else linear
    attrs = {"coordinate_transformation_mode": transform, "rounding_method": "floor"}
    return call("image.resize2d", x, size=size, method=method, cubic_alpha=-0.75, **attrs)


def _gelu(out: TensorType, x: Term, approximate: str = "none") -> Term:
    return call("nn.gelu_tanh" if approximate == "tanh" else "nn.gelu", x)


def _rms_norm(out: TensorType, x: Term, shape: Any, weight: Any, epsilon: float | None) -> Term:
    rows = x.shape[: -len(shape)] or (1,)  # TVM fails on a norm over all axes.
    x = reshape(x, (*rows, math.prod(shape)))
    if epsilon is None:
        epsilon = float(np.finfo(np.result_type(x.dtype, "float32")).eps)
    weight = _vector(weight, 1, x, -1)
    if x.dtype == "float64":  # TVM's own operator works in float32.
        return reshape(x * call("rsqrt", reduce("mean", x * x, -1) + epsilon) * weight, out.shape)
    return reshape(call("nn.rms_norm", x, weight, epsilon=epsilon), out.shape)


def _prelu(out: TensorType, x: Term, slopes: Term) -> Term:
    if slopes.size > 1:
        return call("nn.prelu", x, slopes, axis=1)
    return where(x > 0, x, x * reshape(slopes, ()))


_POOLS: dict[str, Rule] = {
    "max_pool{}d": _max_pool,
    "max_pool{}d_with_indices": _max_pool,
    "avg_pool{}d": _avg_pool,
    "adaptive_avg_pool{}d": functools.partial(_adaptive_pool, "avg"),
    "adaptive_max_pool{}d": functools.partial(_adaptive_pool, "max"),
}

RULES: dict[str, Rule] = {
    **dict.fromkeys(["convolution", "_convolution"], _convolution),
    **dict.fromkeys(["batch_norm", "native_batch_norm"], _batch_norm),
    **dict.fromkeys(["softmax", "_softmax"], _softmax("nn.softmax")),
    **dict.fromkeys(["log_softmax", "_log_softmax"], _softmax("nn.log_softmax")),
    **{
        name.format(n): functools.partial(rule, n)
        for name, rule in _POOLS.items()
        for n in (1, 2, 3)
    },
    "_safe_softmax": lambda out, x, dim, *_: _masked_softmax(x, x.differs(-math.inf), dim),
    "gelu": _gelu,
    "group_norm": _group_norm,
    "hardtanh": lambda out, x, low, high: clip(x, low, high),
    "instance_norm": _instance_norm,
    "layer_norm": _layer_norm,
    "leaky_relu": lambda out, x, slope: call("nn.leaky_relu", x, alpha=slope),
    "linear": lambda out, x, weight, bias: formulas.dense(x, weight, bias),
    "mish": lambda out, x: scalars.mish(x),
    "prelu": _prelu,
    "relu": lambda out, x: call("nn.relu", x),
    "rms_norm": _rms_norm,
    "scaled_dot_product_attention": _attention,
    "silu": lambda out, x: call("nn.silu", x),
    "upsample_bicubic2d.default": functools.partial(_resize, "cubic"),
    "upsample_bilinear2d.default": functools.partial(_resize, "linear"),
    "upsample_nearest2d.default": functools.partial(_resize, "nearest_neighbor"),
}
