"""The quantised operators, and products of dequantised operands, as sums of integers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from relay_gym.compilers.tuning.tiled.convolving import image_layout
from relay_gym.compilers.tuning.tiled.expressions import MATRIX_PRODUCTS, transposes
from relay_gym.compilers.tuning.tiled.primitives.products import bound
from relay_gym.compilers.tuning.tiled.primitives.writing import Rule, Writer, spelled
from relay_gym.graph.ir import Node, Value
from relay_gym.graph.operators.quantization import BYTES
from relay_gym.graph.tracing.shapes import reshape
from relay_gym.graph.tracing.terms import Term, call, cast


def in_integers(writer: Writer, node: Node) -> Value | None:
    """A product of bytes that were dequantised, scaled after its sums and not before them."""
    found = [writer.dequantized[x.id] for x in node.inputs if x.id in writer.dequantized]
    if len(found) != 2 or any(each.dtype not in BYTES for each in found):
        return None
    (data, weights), a, result = found, node.attrs, node.outputs[0]
    rank = len(weights.outputs[0].shape)
    if node.op in MATRIX_PRODUCTS and rank > 1:
        made, axis = rank - 1 - transposes(node)[1], -1
        terms = weights.outputs[0].shape[2 * rank - 3 - made]
    elif node.op == "nn.conv2d" and _gains_as_integers(writer, node):
        made, axis = a["kernel_layout"].index("O"), image_layout(node).index("C")
        terms = weights.outputs[0].size // a["channels"]
    else:
        return None
    by_column = weights.inputs[1].size == 1 or weights.attrs["axis"] % rank == made
    sizes = [bound(writer, each.inputs[0]) + bound(writer, each.inputs[2]) for each in found]
    fits = max(sizes) < 2**15 and terms * math.prod(sizes) < 2**31
    if data.inputs[1].size > 1 or not (by_column and fits):
        return None

    def scaled(node: Node, x: Term, scale: Term, zero: Term, y: Term, *encoding: Term) -> Any:
        x, y = (
            _centred(x, zero, data.attrs["axis"]),
            _centred(y, encoding[1], weights.attrs["axis"]),
        )
        sums = call(node.op, cast(x, "int16"), cast(y, "int16"), **a | {"out_dtype": "int32"})
        return cast(sums, result.dtype) * _along(reshape(scale, ()) * encoding[0], axis, sums)

    return spelled(scaled)(writer, node, *data.inputs, *weights.inputs)  # type: ignore[return-value]


def _gains_as_integers(writer: Writer, node: Node) -> bool:
    """Winograd's method on floats saves more than pairs of channels do, but less than four."""
    a = node.attrs
    is_plain = (a["kernel_size"], a["strides"], a["dilation"]) == ((3, 3), (1, 1), (1, 1))
    channels = node.inputs[0].shape[a["data_layout"].index("C")]
    gains = not is_plain or (writer.has_vnni and channels % 4 == 0)
    return a["groups"] == 1 and channels % 2 == 0 and gains


def _along(vector: Term, axis: int, x: Term) -> Term:
    shape = (vector.size, *[1] * (x.rank - 1 - axis % x.rank)) if vector.size > 1 else ()
    return reshape(vector, shape)


def _centred(x: Term, zero: Term, axis: int) -> Any:
    wide = "int64" if x.dtype == "int32" else "int32"
    return cast(x, wide) - cast(_along(zero, axis, x), wide)


def _real(node: Node, x: Term, scale: Term, zero: Term, axis: int) -> Any:
    return _precise(node, _centred(x, zero, axis)) * _precise(node, _along(scale, axis, x))


def _precise(node: Node, x: Term) -> Term:
    """In floats that have digits enough for the node's results."""
    return cast(x, "float32" if node.outputs[0].dtype in (*BYTES, "float32") else "float64")


def _quantized(node: Node, scale: Term, zero: Term, *reals: Term) -> Term:
    """The sum of the scaled and rounded terms."""
    total: Any = _precise(node, zero)
    rounder, dtype = 1.5 * 2.0 ** np.finfo(total.dtype).nmant, node.outputs[0].dtype
    for real in reals:  # Adding `rounder` leaves the nearest whole number, and a tie even.
        total = total + (real / _precise(node, scale) + rounder - rounder)
    return cast(total.at_least(np.iinfo(dtype).min).at_most(np.iinfo(dtype).max), dtype)


def _quantize(node: Node, x: Term, *encoding: Term) -> Term:
    scale, zero = (_along(each, node.attrs["axis"], x) for each in encoding)
    return _quantized(node, scale, zero, _precise(node, x))


def _requantize(node: Node, x: Term, scale: Term, zero: Term, *new: Term) -> Term:
    real = _real(node, x, scale, zero, node.attrs["axis"])
    return _quantized(node, reshape(new[0], ()), reshape(new[1], ()), real)


def _add(node: Node, x: Term, y: Term, *encodings: Term) -> Term:
    scale, zero = (reshape(each, ()) for each in encodings[4:])
    first = _real(node, x, encodings[0], encodings[1], node.attrs["lhs_axis"])
    second = _real(node, y, encodings[2], encodings[3], node.attrs["rhs_axis"])
    return _quantized(node, scale, zero, first, second)


def _product(node: Node, x: Term, weight: Term, zero: Term, its_zero: Term, *_: Term) -> Term:
    operands = _centred(x, zero, -1), _centred(weight, its_zero, -1)
    return call(node.op.removeprefix("q"), *operands, **node.attrs)


_SPELLED: dict[str, Callable[..., Any]] = {
    "qnn.add": _add,
    "qnn.conv2d": _product,
    "qnn.dense": _product,
    "qnn.dequantize": lambda node, x, scale, zero: _real(node, x, scale, zero, node.attrs["axis"]),
    "qnn.quantize": _quantize,
    "qnn.requantize": _requantize,
}
RULES: dict[str, Rule] = {op: spelled(function) for op, function in _SPELLED.items()}
