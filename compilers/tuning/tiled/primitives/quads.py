"""Products of bytes for VNNI, which multiplies four unsigned ones by four signed ones at once."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from relay_gym.compilers.tuning.tiled.convolving import image_layout
from relay_gym.compilers.tuning.tiled.expressions import MATRIX_PRODUCTS, transposes
from relay_gym.compilers.tuning.tiled.primitives.images import side_by_side
from relay_gym.compilers.tuning.tiled.primitives.products import SIGNED, bound, swapped
from relay_gym.compilers.tuning.tiled.primitives.writing import Rule, Writer, spelled
from relay_gym.compilers.tuning.tiled.simplifying import number_of
from relay_gym.graph.ir import Node, Value
from relay_gym.graph.operators.quantization import BYTES
from relay_gym.graph.tracing.shapes import reshape
from relay_gym.graph.tracing.terms import Term, call, cast, constant

_TYPES = "uint8", "int8"


def rule_for(writer: Writer, node: Node) -> Rule | None:
    """There is one where bytes, less a zero point, meet weights that fit in signed bytes."""
    is_conv = node.op == "nn.conv2d" and node.attrs["groups"] == 1
    if not (is_conv or node.op in MATRIX_PRODUCTS) or node.outputs[0].dtype != "int32":
        return None
    (x, weight), a = node.inputs, node.attrs
    if weight.kind != "constant" or len(weight.shape) != 2 + 2 * is_conv or len(x.shape) < 2:
        return None
    data, found = np.asarray(weight.data), _bytes_and_zero(writer, x)
    if is_conv:
        made, taken = (a["kernel_layout"].index(letter) for letter in "OI")
    else:
        made, taken = (0, 1) if transposes(node)[1] else (1, 0)
    if not found or data.shape[taken] % 4 or data.shape[made] < 4:
        return None
    if (data.astype("int8") != data).any() or bound(writer, x) >= 2**15:
        return None
    (source, zero), has_padding = found, any(a.get("padding", ()))
    filling = (number_of(zero) if zero else 0) if has_padding else 0
    if filling is None or not np.iinfo(source.dtype).min <= filling <= np.iinfo(source.dtype).max:
        return None
    is_last = (a.get("data_layout"), a.get("kernel_layout")) == ("NHWC", "OHWI")
    is_usual = not has_padding and (is_last or node.op == "nn.dense")
    if is_usual and (x.dtype, weight.dtype) == _TYPES:
        return lambda *_: None
    totals = np.moveaxis(data, made, 0).reshape(data.shape[made], -1).sum(1, dtype="int32")
    rule = spelled(functools.partial(_shifted, totals, int(filling)))
    return lambda *_: rule(writer, node, source, weight, zero or writer.constant(0, "int32"))


def _bytes_and_zero(writer: Writer, x: Value) -> tuple[Value, Value | None] | None:
    zero = None
    while x.dtype in SIGNED and (maker := writer.producers.get(x.id)):
        first, *others = maker.inputs
        if maker.op == "subtract" and not zero and first.shape == x.shape and others[0].size == 1:
            zero = others[0]
        elif maker.op != "cast":
            break
        x = first
    return (x, zero) if x.dtype in BYTES else None


def _shifted(totals: Any, filling: int, node: Node, x: Term, weight: Term, zero: Term) -> Any:
    """The product of the bytes as they are, less the zero point times each column's total."""
    shift, shape = 128 * (x.dtype == "int8"), node.outputs[0].shape
    x = cast(cast(x, "int32") + shift, "uint8") if shift else x
    if node.op == "nn.conv2d":
        sums = side_by_side(node, x, weight, _TYPES, filling + shift)
        totals = totals.reshape(-1, *[1] * (3 - image_layout(node).index("C")))
    else:
        flip_x, flip_y = transposes(node)
        x, weight = swapped(x) if flip_x else x, weight if flip_y else swapped(weight)
        x = reshape(x, (x.size // x.shape[-1], x.shape[-1]))
        sums = reshape(call("nn.dense", x, cast(weight, "int8"), out_dtype="int32"), shape)
    return sums - (reshape(cast(zero, "int32"), ()) + shift) * constant(totals)
