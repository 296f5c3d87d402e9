"""Convolutions and transposed convolutions in one, two and three dimensions."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from relay_gym.graph.choices import Call, Choices, Scope, among, divisors
from relay_gym.graph.ir import NUMBERS, Array, Node, Shape, TensorType, Value
from relay_gym.graph.operators.attributes import Int, Ints, Text
from relay_gym.graph.operators.elementwise import floats_only
from relay_gym.graph.operators.linear import OUT_DTYPE, multiplied, product_dtype
from relay_gym.graph.operators.numerics import Effort, Numerics, Site
from relay_gym.graph.operators.registry import declare, exactly, require, support
from relay_gym.graph.operators.windows import (
    Window,
    attrs_of,
    choose_windows,
    layout_choice,
    relaid,
    spatial,
    taps,
    transposed,
    window_attrs,
    windows,
)

_PIECE = 1 << 18
"""The reference works on about this many elements at a time, which stay in the cache."""


class _Convolution:
    """The rules for `n` spatial axes.

    They work in the layouts NC... and OI..., or IO... if transposed. In both cases a weight's
    first axis holds all its channels, and its second those of one group.
    """

    def __init__(self, n: int, transpose: bool) -> None:
        self.n, self.transpose = n, transpose
        self.data = "NC" + spatial(n)
        self.kernel = ("IO" if transpose else "OI") + spatial(n)

    def weight_shape(
        self, shape: Shape, kernel_layout: str, groups: int, channels: int | None, **_: Any
    ) -> Shape:
        """In the usual layout. A depthwise weight may come as (channels, multiplier, ...)."""
        first, second, *kernel = relaid(shape, kernel_layout, self.kernel)
        if self.kernel == "OIHW" and first == groups > 1 and channels == first * second:
            return (channels, 1, *kernel)
        return (first, second, *kernel)

    def implied(self, x: Value, w: Value, **attrs: Any) -> dict[str, Any]:
        first, second, *kernel = self.weight_shape(w.shape, **attrs)
        return {
            "channels": second * attrs["groups"] if self.transpose else first,
            "kernel_size": tuple(kernel),
        }

    def infer(
        self, x: Value, w: Value, data_layout: str, kernel_layout: str, groups: int, **attrs: Any
    ) -> TensorType:
        batch, inputs, *dims = relaid(x.shape, data_layout, self.data)
        first, second, *kernel = self.weight_shape(w.shape, kernel_layout, groups, **attrs)
        taken, made = (first, second * groups) if self.transpose else (second * groups, first)
        divides = first % groups == 0 and inputs % groups == 0
        refuse = require if divides or self.kernel == "IOHW" else support
        refuse(taken == inputs, f"the weight takes {taken} channels and the data has {inputs}")
        support(divides, "groups must divide the channels")
        sizes = [
            window.spread(dim) if self.transpose else window.count(dim)
            for window, dim in zip(windows(tuple(kernel), **attrs), dims, strict=True)
        ]
        shape = relaid((batch, made, *sizes), self.data, attrs["out_layout"] or data_layout)
        return TensorType(shape, product_dtype(x, w, attrs["out_dtype"]))

    def reference(
        self, x: Array, w: Array, data_layout: str, kernel_layout: str, groups: int, **attrs: Any
    ) -> Array:
        x = transposed(x, data_layout, self.data)
        shape = self.weight_shape(w.shape, kernel_layout, groups, **attrs)
        w = transposed(w, kernel_layout, self.kernel).reshape(shape)
        moves = windows(w.shape[2:], **attrs)
        x = x.reshape(x.shape[0], groups, -1, *x.shape[2:])
        w = w.reshape(groups, -1, *w.shape[1:])
        convolve = _scatter_taps if self.transpose else _gather_taps
        result = multiplied(functools.partial(convolve, moves=moves), x, w)
        result = result.reshape(x.shape[0], -1, *result.shape[3:])
        return transposed(result, self.data, attrs["out_layout"] or data_layout)

    def effort(self, node: Node) -> Effort:
        """The padded data, or a transposed convolution's result before it is cropped."""
        a, (x, w, *_), (result,) = node.attrs, node.inputs, node.outputs
        moves, layout = windows(a["kernel_size"], **a), a["data_layout"]
        inner, outer = (result, x) if self.transpose else (x, result)
        layout = (a["out_layout"] or layout) if self.transpose else layout
        batch, channels, *dims = relaid(inner.shape, layout, self.data)
        padded = [dim + m.before + m.after for m, dim in zip(moves, dims, strict=True)]
        steps = outer.size * w.size // relaid(w.shape, a["kernel_layout"], self.kernel)[0]
        return Effort(batch * channels * math.prod(padded), steps)

    def choices(self, scope: Scope, x: Value) -> Choices[Call]:
        bounds = scope.bounds
        layout = yield layout_choice(bounds, self.n)
        batch, inputs, *dims = relaid(x.shape, layout, self.data)
        kind = "transposed" if self.transpose else "convolution"
        moves, sizes = yield from choose_windows(bounds, kind, tuple(dims), batch, inputs)
        kernel = [window.kernel for window in moves]
        most = bounds.size // (batch * math.prod(sizes))
        groups = yield among("groups", [g for g in divisors(inputs) if g <= most])
        most = min(
            most, bounds.size * groups // (inputs * math.prod(kernel)), max(bounds.dim, groups)
        )
        made = yield among("channels", range(groups, most + 1, groups))
        channels = (inputs, made // groups) if self.transpose else (made, inputs // groups)
        kernel_layout = self.kernel if layout == self.data else spatial(self.n) + self.kernel[1::-1]
        weight = yield from scope.weight(
            relaid((*channels, *kernel), self.kernel, kernel_layout), x.dtype
        )
        attrs: dict[str, Any] = {
            "groups": groups,
            "data_layout": layout,
            "kernel_layout": kernel_layout,
        }
        if self.transpose:
            attrs["output_padding"] = [window.output_padding for window in moves]
        return [x, weight], attrs | attrs_of(moves)


def _boxes(shape: Shape, most: int) -> Iterator[tuple[slice, ...]]:
    """Cuts along the leading axes, into pieces of up to `most` elements."""
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= most)
    step = most // math.prod(shape[axis + 1 :])
    for *outer, start in np.ndindex(*shape[:axis], -(-shape[axis] // step)):
        yield *(slice(i, i + 1) for i in outer), slice(start * step, (start + 1) * step)


def _gather_taps(x: Any, w: Any, moves: list[Window]) -> Array:
    """x is (batch, group, in, *space) and w is (group, out, in, *kernel)."""
    n, space = len(moves), range(3, x.ndim)
    if any(m.before or m.after for m in moves):
        x = np.pad(x, [(0, 0)] * 3 + [(m.before, m.after) for m in moves])
    met: Any = sliding_window_view(x, [m.span for m in moves], tuple(space))
    steps = [m.stride for m in moves] + [m.dilation for m in moves]
    met = met[..., *(slice(None, None, step) for step in steps)]
    sizes, met = met.shape[3:-n], np.moveaxis(met, range(-n, 0), space)
    w = w.reshape(*w.shape[:2], -1)
    result: Any = np.empty((len(x), *w.shape[:2], *sizes), np.result_type(x, w))
    for batch, *places in _boxes((len(x), *sizes), max(_PIECE // w[:, 0].size, 256)):
        box = batch, ..., *places, *[slice(None)] * (n - len(places))
        columns = met[box].reshape(*result[box].shape[:2], w.shape[2], -1)
        result[box] = (w @ columns).reshape(result[box].shape)
    return np.asarray(result)


def _scatter_taps(x: Array, w: Any, moves: list[Window]) -> Array:
    """x is (batch, group, in, *space) and w is (group, in, out, *kernel)."""
    dims = x.shape[3:]
    full = [m.spread(dim) + m.before + m.after for m, dim in zip(moves, dims, strict=True)]
    result: Any = np.zeros((*x.shape[:2], w.shape[2], *full), np.result_type(x, w))
    flat = x.reshape(*x.shape[:3], -1)
    w = np.ascontiguousarray(np.moveaxis(w, (0, 2, 1), (-3, -2, -1)))
    for batch in _boxes(x.shape[:1], max(_PIECE // result[0].size, 1)):
        part = result[batch]
        for position, met in taps(moves, dims):
            part[..., *met] += (w[position] @ flat[batch]).reshape(*part.shape[:3], *dims)
    kept = [slice(m.before, size - m.after) for m, size in zip(moves, full, strict=True)]
    return np.asarray(result[..., *kept])


def _terms(node: Node) -> int:
    return node.inputs[1].size // int(node.attrs["channels"])


def _spread(site: Site, lost: object) -> bool | None:
    """TVM may multiply by zeros that the reference skips, and 0 * NaN is NaN."""
    has_holes = max(site.node.attrs["dilation"]) > 1 or "output_padding" in site.node.attrs
    return has_holes or None


NUMERICS = Numerics(product=True, terms=_terms, spread=_spread)

for _n, _configurations in ((1, 576), (2, 4608), (3, 4608)):
    for _rules in (_Convolution(_n, transpose=False), _Convolution(_n, transpose=True)):
        _extra = {"output_padding": Ints((0,) * _n, least=0, bound="stride", length=_n)}
        declare(
            f"nn.conv{_n}d{'_transpose' * _rules.transpose}",
            _rules.reference,
            attrs={
                **window_attrs(_n),
                **(_extra if _rules.transpose else {}),
                "groups": Int(1, least=1),
                "channels": Int(None, least=1),
                "kernel_size": Ints(None, least=1, length=_n),
                "data_layout": Text(_rules.data),
                "kernel_layout": Text(_rules.kernel),
                "out_layout": Text(""),
                "out_dtype": OUT_DTYPE,
            },
            infer=_rules.infer,
            implied=_rules.implied,
            choices=_rules.choices,
            operands=2,
            mixes_dtypes=True,
            dtypes=NUMBERS,
            ranks=exactly(_n + 2),
            generated_for=floats_only,
            configurations=_configurations,
            numerics=NUMERICS,
            effort=_rules.effort,
        )
