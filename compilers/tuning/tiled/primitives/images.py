"""Convolutions, pools and resizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from relay_gym.compilers.tuning.tiled import convolving
from relay_gym.compilers.tuning.tiled.convolving import input_layout, windows_of
from relay_gym.compilers.tuning.tiled.primitives.elements import over
from relay_gym.compilers.tuning.tiled.primitives.movements import picked
from relay_gym.compilers.tuning.tiled.primitives.products import operand_type
from relay_gym.compilers.tuning.tiled.primitives.writing import Rule, Writer, spelled
from relay_gym.graph.ir import FLOATS, Array, Node, Value
from relay_gym.graph.operators.pooling import spatial_axes
from relay_gym.graph.operators.resizing import as_resize, resizing_taps
from relay_gym.graph.operators.windows import Window, attrs_of, permutation, spatial
from relay_gym.graph.tracing.scalars import where
from relay_gym.graph.tracing.shapes import reshape
from relay_gym.graph.tracing.terms import Term, call, cast, constant

_NO_WINDOW = Window(1, 1, 1, 0, 0)
_FEWEST_CHANNELS = 4


def _sweeps(writer: Writer, node: Node) -> bool:
    """Whether vectors can lie along the channels of a pool or a depthwise convolution."""
    x, layout = node.inputs[0], input_layout(node)
    if len(windows_of(node)) != 2 or len(layout) != 4 or node.outputs[0].dtype != "float32":
        return False
    is_last = layout[-1] == "C" or x.id in writer.convolved
    return (
        is_last
        and x.shape[layout.index("C")] >= _FEWEST_CHANNELS
        and convolving.suits_a_sweep(node)
    )


def _relaid(x: Term, source: str, target: str) -> Term:
    return x if source == target else call("transpose", x, axes=permutation(source, target))


def _with_sides(x: Term, layout: str, lead: str, given: int, wanted: int) -> Term:
    """In the usual order of axes, and with more sides, of 1."""
    x = _relaid(x, layout, lead[-(x.rank - given) :] + spatial(given))
    return reshape(x, (*(1, *x.shape[:-given])[-2:], *[1] * (wanted - given), *x.shape[-given:]))


def _as_result(x: Term, node: Node) -> Term:
    layout, (result,) = convolving.image_layout(node), node.outputs
    usual = "NC"[-(len(layout) - (n := len(windows_of(node)))) :] + spatial(n)
    return _relaid(
        reshape(x, [result.shape[layout.index(letter)] for letter in usual]), usual, layout
    )


def _padded(x: Term, widths: Sequence[tuple[int, int]], number: float = 0) -> Term:
    return call("nn.pad", x, constant(number, x.dtype), pad_width=[(0, 0), (0, 0), *widths])


def _convolution(writer: Writer, node: Node, x: Value, weight: Value) -> Any:
    """A kernel's own has 2 or 3 sides. Only a plain one with 2 may need padding."""
    a, moves, dtype = node.attrs, windows_of(node), operand_type(writer, node)
    transposes, n = "transpose" in node.op, len(moves)
    lead, channels = "IO" if transposes else "OI", x.shape[a["data_layout"].index("C")]
    is_thin = not transposes and 1 < a["groups"] == channels > a["channels"] // _FEWEST_CHANNELS
    is_typed = x.dtype == weight.dtype == dtype
    if is_thin and convolving.is_depthwise(node) and is_typed and _sweeps(writer, node):
        return None
    wanted = 3 if is_thin and (n != 1 or x.id not in writer.convolved) else max(n, 2)
    dtype = node.outputs[0].dtype if is_thin else dtype
    moves = [_NO_WINDOW] * (wanted - n) + moves
    sides = [1] * (wanted - n) + [x.shape[axis] for axis in spatial_axes(a["data_layout"], n)]
    widths = [(w.before, w.after) if wanted == 3 else (0, 0) for w in moves]
    if transposes:
        walks = [[convolving.Walk(0, 1, 1, 1, 1)]] * (wanted - n) + convolving.walks_of(node)
        walks = [[walk for walk in each if walk.taps] for each in walks]
        widths = [
            (max([0, *(-w.start for w in each)]), max([0, *(w.end - side for w in each)]))
            for each, side in zip(walks, sides, strict=True)
        ]
    usual = "NC" + spatial(wanted), lead + spatial(wanted)
    is_usual = (a["data_layout"], a["kernel_layout"]) == usual and a["out_layout"] in ("", usual[0])
    is_plain = node.op == "nn.conv2d" and wanted == 2
    is_ready = (is_usual or is_plain) and not np.any(widths) and x.dtype == weight.dtype == dtype
    if is_ready and (not is_thin or a["channels"] == channels):
        return None

    def rewritten(node: Node, x: Term, weight: Term) -> Term:
        x = _with_sides(cast(x, dtype), a["data_layout"], "NC", n, wanted)
        weight = _with_sides(cast(weight, dtype), a["kernel_layout"], lead, n, wanted)
        if is_thin:
            x = picked(x, 1, np.arange(channels).repeat(a["channels"] // channels))
            weight = reshape(weight, (a["channels"], 1, *weight.shape[2:]))
        shifts = [
            np.multiply(pair, w.stride if transposes else -1).tolist()
            for w, pair in zip(moves, widths, strict=True)
        ]
        rest = [
            w._replace(before=w.before + i, after=w.after + j)
            for w, (i, j) in zip(moves, shifts, strict=True)
        ]
        attrs: dict[str, Any] = {
            "groups": a["channels"] if is_thin else a["groups"],
            **attrs_of(rest),
        }
        attrs |= {"output_padding": [w.output_padding for w in moves]} if transposes else {}
        op = f"nn.conv{wanted}d{'_transpose' * transposes}"
        return _as_result(
            call(op, _padded(x, widths), weight, out_dtype=node.outputs[0].dtype, **attrs), node
        )

    return spelled(rewritten)(writer, node, x, weight)


def _pool(writer: Writer, node: Node, x: Value) -> Any:
    """A kernel's own is a sweep, or has 3 sides and no padding."""
    a, moves, averages = node.attrs, windows_of(node), "avg" in node.op
    n, is_bare = len(moves), not any(a["padding"]) and not a["ceil_mode"]
    if _sweeps(writer, node) or (is_bare and a["layout"] == "NCDHW"):
        return None

    def rewritten(node: Node, x: Term) -> Any:
        as_image = n == 1 and node.inputs[0].id in writer.convolved
        x = _with_sides(x, a["layout"], "NC", n, 2 if as_image else 3)
        all_moves = [_NO_WINDOW] * (x.rank - 2 - n) + moves
        op, size = node.op[:-2] + f"{x.rank - 2}d", [w.kernel for w in all_moves]
        if as_image:
            flags = {name: a[name] for name in ("ceil_mode", "count_include_pad") if name in a}
            return _as_result(call(op, x, pool_size=size, **attrs_of(all_moves), **flags), node)
        widths, shares = [], np.ones(())
        for w, side in zip(all_moves, x.shape[2:], strict=True):
            taps = np.arange(w.count(side, a["ceil_mode"]))[:, None] * w.stride - w.before
            taps = taps + np.arange(w.kernel) * w.dilation
            widths.append((w.before, max(int(taps.max()) + 1 - side, 0)))
            counted = (
                taps < side + w.after if a.get("count_include_pad") else (taps >= 0) & (taps < side)
            )
            shares = shares[..., None] * w.kernel / counted.sum(1).clip(1)
        lowest = (np.finfo if x.is_float else np.iinfo)(x.dtype).min
        bare = attrs_of([w._replace(before=0, after=0) for w in all_moves])
        x = call(op, _padded(x, widths, 0 if averages else lowest), pool_size=size, **bare)
        return _as_result(
            x * constant(shares, x.dtype) if averages and np.any(shares != 1) else x, node
        )

    return spelled(rewritten)(writer, node, x) if x.dtype in FLOATS or not averages else None


def _adaptive_pool(node: Node, x: Term) -> Term | None:
    (result,), op = node.outputs, "mean" if "avg" in node.op else "max"
    axes = spatial_axes(node.attrs["layout"], x.rank - 2)
    if op == "mean" and not x.is_float:
        return None
    if all(result.shape[axis] == 1 for axis in axes):
        return over(op, x, tuple(axes))
    if not any(x.shape[axis] % result.shape[axis] for axis in axes):
        size = [x.shape[axis] // result.shape[axis] for axis in axes]
        return call(
            node.op.replace("adaptive_", ""),
            x,
            pool_size=size,
            strides=size,
            layout=node.attrs["layout"],
        )
    for axis in axes:
        edges = np.arange(result.shape[axis] + 1)[:, None] * x.shape[axis]
        starts, ends = edges[:-1] // result.shape[axis], -(-edges[1:] // result.shape[axis])
        indices = starts + np.arange((ends - starts).max())
        x = _looked_up(x, axis, np.minimum(indices, ends - 1))
        if op == "mean":
            x = where(_table(indices < ends, x, axis), x, 0) * _table(1 / (ends - starts), x, axis)
        x = call("sum" if op == "mean" else op, x, axis=[axis])
    return x


def _looked_up(x: Term, axis: int, indices: Array) -> Term:
    """With two axes in place of one: the columns of `indices`, and then its rows."""
    return call("take", x, constant(indices.T, "int32"), axis=axis)


def _table(numbers: Array, x: Term, axis: int) -> Term:
    """One for each of the indices with which `x` was looked up."""
    shape = (*numbers.T.shape, *[1] * (x.rank - 2 - axis))
    return constant(numbers.T.reshape(shape), "bool" if numbers.dtype == bool else x.dtype)


def _resize(node: Node, x: Term) -> Term | None:
    """The last axis comes first, since it is gathered element by element, and may be small yet."""
    how = as_resize(x.shape, node.attrs)
    if not x.is_float and how["method"] != "nearest_neighbor":
        return None
    for axis, new in sorted(zip(spatial_axes(how["layout"], x.rank - 2), how["size"], strict=True))[
        ::-1
    ]:
        indices, weights = resizing_taps(x.shape[axis], new, how)
        indices = indices.astype(int).clip(0, x.shape[axis] - 1)
        if weights is None:
            x = picked(x, axis, indices[:, 0])
        elif (new, how["coordinate_transformation_mode"]) != (x.shape[axis], "half_pixel"):
            taps = (
                _table(weights[:, [k]], taken := _looked_up(x, axis, indices[:, [k]]), axis) * taken
                for k in range(indices.shape[1])
            )
            x = call("squeeze", sum(taps, next(taps)), axis=[axis])
    return cast(x, node.outputs[0].dtype)


RULES: dict[str, Rule] = {
    **{f"nn.conv{n}d{end}": _convolution for n in (1, 2, 3) for end in ("", "_transpose")},
    **{f"nn.{kind}_pool{n}d": _pool for n in (1, 2, 3) for kind in ("avg", "max")},
    **{
        f"nn.{name}": spelled(_adaptive_pool)
        for kind in ("avg", "max")
        for name in (f"global_{kind}_pool2d", *(f"adaptive_{kind}_pool{n}d" for n in (1, 2, 3)))
    },
    **dict.fromkeys(
        ["nn.upsampling", "nn.upsampling3d", "image.resize2d", "image.resize3d"], spelled(_resize)
    ),
}
