"""The lifting rules for operators that reduce, reshape, join and cut."""

from __future__ import annotations

from typing import Any

import numpy as np

from relay_gym.compilers.backends.relax.worker.lifting.writer import Rule, Writer, twin
from relay_gym.graph.ir import Value


def _reduction(op: str, on_flags: str | None = None) -> Rule:
    """In Relay an empty list of axes means all of them."""

    def rule(to: Writer, x: Value, axis: list[int] | None, keepdims: bool) -> Value:
        name = on_flags if on_flags and x.dtype == "bool" else op
        return x if axis == [] else to(name, x, axis=axis, keepdims=keepdims)

    return rule


def _variance(to: Writer, x: Value, axis: list[int] | None, keepdims: bool) -> Value:
    if axis == []:
        return to("subtract", x, x)
    return to("variance", x, to("mean", x, axis=axis, keepdims=True), axis=axis, keepdims=keepdims)


def _expand_dims(to: Writer, x: Value, axis: list[int]) -> Value:
    rank = len(x.shape) + len(axis)
    for position in sorted(each % rank for each in axis):
        x = to("expand_dims", x, axis=position)
    return x


def _squeeze(to: Writer, x: Value, axis: list[int] | None) -> Value:
    """Relax passes over an axis that is longer than 1."""
    if axis is None:
        return to("squeeze", x)
    axis = [each for each in axis if x.shape[each] == 1]
    return to("squeeze", x, axis=axis) if axis else x


def _strided_slice(
    to: Writer, x: Value, axes: list[int], *bounds: list[int], assume_inbound: bool = False
) -> Value:
    if not axes:
        return x
    attrs = dict(zip(("begin", "end", "strides"), bounds, strict=False))
    return to("strided_slice", x, axes=[axis % len(x.shape) for axis in axes], **attrs)


def _dynamic_slice(to: Writer, x: Value, *bounds: Value) -> Value:
    known = [to.known(bound, "the range of a slice").tolist() for bound in bounds]
    return _strided_slice(to, x, list(range(len(known[0]))), *known)


def _split(to: Writer, x: Value, indices_or_sections: Any, axis: int) -> Value | list[Value]:
    """Relax also cuts into sections of which the last is shorter."""
    cuts, dim = indices_or_sections, x.shape[axis]
    if isinstance(cuts, int) and dim % cuts:
        cuts = [-(-dim // cuts) * index for index in range(1, cuts)]
    return x if cuts in (1, []) else to.all("split", x, indices_or_sections=cuts, axis=axis)


def _collapse(to: Writer, x: Value, shape: list[int]) -> Value:
    padded = [1] * (len(x.shape) - len(shape)) + list(shape)
    axes = [axis for axis, dim in enumerate(x.shape) if dim != padded[axis]]
    return to.reshape(to("sum", x, axis=axes) if axes else x, shape)


def _identity(to: Writer, x: Value, **attrs: Any) -> Value:
    return x


TENSOR_RULES: dict[str, Rule] = {
    **{name: _reduction(name) for name in ("mean", "prod", "sum")},
    **dict.fromkeys(("builtin.stop_lift_params", "hint_on_device", "to_vdevice"), _identity),
    "broadcast_to": lambda to, x, shape: to("broadcast_to", x, shape=shape),
    "collapse_sum_like": twin("collapse_sum_like"),
    "collapse_sum_to": _collapse,
    "concat": lambda to, parts, axis: to("concatenate", *parts, axis=axis),
    "dynamic_strided_slice": _dynamic_slice,
    "expand_dims": _expand_dims,
    "flatten": lambda to, x: to("reshape", x, newshape=[-1]),
    "max": _reduction("max", on_flags="any"),
    "min": _reduction("min", on_flags="all"),
    "permute_dims": twin("transpose"),
    "reshape": lambda to, x, shape: to("reshape", x, newshape=shape, allowzero=0 in shape),
    "shape_of": lambda to, x: list(x.shape),
    "shape_to_tensor": lambda to, shape: to.constant(np.array(shape, "int64")),
    "size": lambda to, x: to.constant(x.size, "int64"),
    "split": _split,
    "squeeze": _squeeze,
    "std": lambda to, x, **attrs: (
        to("subtract", x, x) if attrs["axis"] == [] else to("std", x, **attrs)
    ),
    "strided_slice": _strided_slice,
    "tensor_to_shape": Writer.sizes,
    "variance": _variance,
    "vm.builtin.tensor_to_shape": Writer.sizes,
}
