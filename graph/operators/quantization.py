"""Quantised operators. An integer q with a scale and a zero point stands for scale * (q - zero)."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from relay_gym.graph.choices import Call, Choice, Choices, Scope, flag
from relay_gym.graph.ir import Array, TensorType, Value
from relay_gym.graph.operators import convolution, linear  # noqa: F401  (they declare the products)
from relay_gym.graph.operators.attributes import Int, Text
from relay_gym.graph.operators.elementwise import broadcast
from relay_gym.graph.operators.normalization import along
from relay_gym.graph.operators.numerics import Numerics, Site, everywhere
from relay_gym.graph.operators.registry import (
    OPERATORS,
    Operator,
    declare,
    normal_axis,
    require,
    support,
)

BYTES = ("int8", "uint8")
QUANTIZED = (*BYTES, "int16", "uint16", "int32")
_ENCODINGS = ((0.0625, 0), (0.0137, 0), (0.0291, 3), (0.73, 100))


def _choose_encoding(scope: Scope, channels: int = 0) -> Choices[list[Value]]:
    """A scale and a zero point: scalars, or with a scale for each channel."""
    scale, zero = yield Choice("scale", _ENCODINGS)
    scales = scale * (1 + np.arange(channels) % 4 * 0.37) if channels else scale
    return [scope.constant(np.array(scales, "float32")), scope.constant(np.array(zero, "int32"))]


def _choose_channelwise(scope: Scope, x: Value) -> Choices[Call]:
    by_channel = bool(x.shape) and (yield flag("center"))
    axis = (yield Choice("axis", range(len(x.shape)))) if by_channel else -1
    encoding = yield from _choose_encoding(scope, x.shape[axis] if by_channel else 0)
    return [x, *encoding], {"axis": axis}


def _require_encoding(x: Value, scale: Value, zero: Value, axis: int | None = None) -> None:
    """With an axis, either may have an entry for each of its elements."""
    require(scale.dtype == "float32", "a scale must be float32")
    require(zero.dtype == "int32", "a zero point must be int32")
    for value in (scale, zero):
        if value.shape not in ((), (1,)):
            fits = axis is not None and value.shape == (x.shape[normal_axis(axis, len(x.shape))],)
            require(fits, f"a scale or zero point cannot have the shape {value.shape}")


def _along(x: Array, vector: Array, axis: int) -> Array:
    return vector.reshape(()) if vector.size == 1 else along(vector, axis, x)


def _real(x: Array, scale: Array, zero: Array, axis: int = -1, **_: Any) -> Array:
    return np.asarray((x.astype(float) - _along(x, zero, axis)) * _along(x, scale, axis))


def _declare_rounding(
    name: str, unrounded: Callable[..., tuple[list[Array], Array]], **details: Any
) -> None:
    """An operator that rounds real numbers, sums them with a zero point, and saturates.

    A result is open if one of them lies near a tie, which compilers break in several ways.
    """

    def rounded(terms: Iterable[Array], zero: Array, dtype: str) -> Array:
        limits = np.iinfo(dtype)
        return np.asarray(np.clip(sum(map(np.rint, terms)) + zero, limits.min, limits.max))

    def reference(*operands: Array, dtype: str, **attrs: Any) -> Array:
        return rounded(*unrounded(*operands, **attrs), attrs.get("out_dtype") or dtype)

    def trouble(site: Site) -> Any:
        (x, *others), node = site.operands, site.node
        terms, zero = unrounded(x, *others, **node.attrs)
        moved, _ = unrounded(x + site.radii[0], *others, **node.attrs)
        errors = [abs(m - t) + abs(t) * 2.0**-21 for m, t in zip(moved, terms, strict=True)]
        low, high = (
            rounded(map(step, terms, errors), zero, node.outputs[0].dtype)
            for step in (np.subtract, np.add)
        )
        return (low != high) | any(radius.any() for radius in site.radii[1:])

    numerics = Numerics(exact=True, trouble=trouble, spread=everywhere)
    declare(
        name, reference, mixes_dtypes=True, reference_takes_dtype=True, numerics=numerics, **details
    )


def _infer_conversion(x: Value, scale: Value, zero: Value, out_dtype: str, axis: int) -> TensorType:
    _require_encoding(x, scale, zero, axis)
    return TensorType(x.shape, out_dtype)


def _choose_quantize(scope: Scope, x: Value) -> Choices[Call]:
    operands, attrs = yield from _choose_channelwise(scope, x)
    return operands, attrs | {"out_dtype": (yield Choice("dtype", BYTES))}


_declare_rounding(
    "qnn.quantize",
    lambda x, scale, zero, axis, **_: ([x / _along(x, scale, axis)], _along(x, zero, axis)),
    attrs={"out_dtype": Text("int8", QUANTIZED), "axis": Int(-1)},
    infer=_infer_conversion,
    choices=_choose_quantize,
    operands=3,
    dtypes=["float32"],
    printed=["out_dtype"],
    positive=[1],
)
declare(
    "qnn.dequantize",
    _real,
    attrs={"out_dtype": Text("float32", ("float32", "float16")), "axis": Int(-1)},
    infer=_infer_conversion,
    choices=_choose_channelwise,
    operands=3,
    dtypes=QUANTIZED,
    generated_for=lambda rank, dtype: dtype in (*BYTES, "int32"),
    mixes_dtypes=True,
    positive=[1],
    numerics=Numerics(spread=everywhere),
    printed=["out_dtype"],
)


def _infer_requantize(x: Value, *encodings: Value, axis: int, **attrs: Any) -> TensorType:
    _require_encoding(x, encodings[0], encodings[1], axis)
    _require_encoding(x, encodings[2], encodings[3])
    return TensorType(x.shape, attrs["out_dtype"] or x.dtype)


def _choose_requantize(scope: Scope, x: Value) -> Choices[Call]:
    operands, attrs = yield from _choose_quantize(scope, x)
    return [*operands, *(yield from _choose_encoding(scope))], attrs


_declare_rounding(
    "qnn.requantize",
    lambda x, scale, zero, to, new_zero, axis, **_: (
        [_real(x, scale, zero, axis) / to.item()],
        new_zero.item(),
    ),
    attrs={
        "axis": Int(-1),
        "rounding": Text("None", ("None", "UPWARD", "TONEAREST")),
        "compute_dtype": Text("None", ("None", "int64", "float32", "float64")),
        "out_dtype": Text("int8", (*BYTES, "int16", "int32")),
    },
    infer=_infer_requantize,
    choices=_choose_requantize,
    operands=5,
    dtypes=(*BYTES, "int16", "int32"),
    generated_for=lambda rank, dtype: dtype in (*BYTES, "int32"),
    positive=[1, 3],
    printed=["out_dtype"],
)


def _infer_add(a: Value, b: Value, *encodings: Value, lhs_axis: int, rhs_axis: int) -> TensorType:
    require(a.dtype == b.dtype, "both terms must have one dtype")
    _require_encoding(a, encodings[0], encodings[1], lhs_axis)
    _require_encoding(b, encodings[2], encodings[3], rhs_axis)
    _require_encoding(a, encodings[4], encodings[5])
    return TensorType(broadcast(a.shape, b.shape), a.dtype)


def _add(
    a: Array, b: Array, *encodings: Array, lhs_axis: int, rhs_axis: int
) -> tuple[list[Array], Array]:
    """As in Relay, each term is rounded to the result's scale before they are added."""
    scale_a, zero_a, scale_b, zero_b, scale, zero = encodings
    terms = _real(a, scale_a, zero_a, lhs_axis), _real(b, scale_b, zero_b, rhs_axis)
    return [term / scale.item() for term in terms], zero.item()


def _choose_add(scope: Scope, x: Value) -> Choices[Call]:
    operands = [x, (yield from scope.weight(x.shape, x.dtype))]
    for _ in range(3):
        operands += yield from _choose_encoding(scope)
    return operands, {}


_declare_rounding(
    "qnn.add",
    _add,
    attrs={"lhs_axis": Int(-1), "rhs_axis": Int(-1)},
    infer=_infer_add,
    choices=_choose_add,
    operands=8,
    dtypes=(*BYTES, "int16", "int32"),
    generated_for=lambda rank, dtype: dtype in BYTES,
    positive=[2, 4, 6],
)


def _declare_product(plain: Operator, rank: int) -> None:
    """`plain` on operands less their zero points, in int32. The scales only describe the result."""

    def infer(x: Value, w: Value, *encodings: Value, **attrs: Any) -> TensorType:
        require(w.dtype in BYTES, "the weight must be int8 or uint8")
        zero, kernel_zero, scale, kernel_scale = encodings
        _require_encoding(x, scale, zero)
        support(kernel_zero.dtype == "int32", "a zero point must be int32")
        _require_encoding(w, scale, kernel_zero)
        result: TensorType = plain.infer(x, w, **attrs)
        channels = implied(x, w, **attrs).get("channels", result.shape[-1])
        fits = kernel_scale.dtype == "float32" and kernel_scale.shape in ((), (1,), (channels,))
        require(fits, "the weight needs one float32 scale, or one for each channel of the result")
        return result

    def implied(x: Value, w: Value, *_: Value, **attrs: Any) -> Any:
        assert plain.implied is not None
        return plain.implied(x, w, **attrs)

    def reference(x: Array, w: Array, zero: Array, kernel_zero: Array, *_: Array, **a: Any) -> Any:
        return plain.reference(x.astype(int) - zero.item(), w.astype(int) - kernel_zero.item(), **a)

    def choices(scope: Scope, x: Value) -> Choices[Call]:
        assert plain.choices is not None
        operands, attrs = yield from plain.choices(scope, x)
        scale, zero = yield from _choose_encoding(scope)
        kernel_scale, kernel_zero = yield from _choose_encoding(scope)
        return [*operands, zero, kernel_zero, scale, kernel_scale], attrs

    quantized = dataclasses.replace(
        plain,
        name=f"q{plain.name}",
        reference=reference,
        infer=infer,
        implied=implied,
        choices=choices,
        attrs={**plain.attrs, "out_dtype": Text("int32", ["int32"])},
        any_rank_in_relay=True,
        operands=6,
        dtypes=BYTES,
        ranks=range(rank, rank + 1),
        generated_for=lambda rank, dtype: True,
        mixes_dtypes=True,
        positive=[4, 5],
        printed=["out_dtype"],
        numerics=Numerics(exact=True, spread=everywhere),
    )
    OPERATORS.declare(quantized.name, quantized)


_declare_product(OPERATORS["nn.dense"], 2)
_declare_product(OPERATORS["nn.conv2d"], 4)
