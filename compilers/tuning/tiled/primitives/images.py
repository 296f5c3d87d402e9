"""Convolutions, pools and resizes."""

from __future__ import annotations

import functools
import math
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


def _padded(x: Term, widths: Sequence[tuple[int, int]], number: Any = 0) -> Term:
    return call(
        "nn.pad",
        x,
        constant(number, x.dtype),
        pad_width=[(0, 0)] * (x.rank - len(widths)) + [*widths],
    )


def _convolution(writer: Writer, node: Node, x: Value, weight: Value) -> Any:
    """A kernel's own has 2 or 3 sides, and one type. Only a plain one with 2 may have padding."""
    a, moves, dtype = node.attrs, windows_of(node), operand_type(writer, node)
    channels, transposes = x.shape[a["data_layout"].index("C")], node.op.endswith("transpose")
    is_typed, sides = x.dtype == weight.dtype == dtype, max(len(moves), 2)
    if transposes and all(w.stride == 1 and max(w.before, w.after) < w.span for w in moves):
        return spelled(_mirrored)(writer, node, x, weight)
    if not transposes and 1 < a["groups"] == channels > a["channels"] // _FEWEST_CHANNELS:
        if a["channels"] > channels:
            return spelled(_depthwise)(writer, node, x, weight)
        dtype = node.outputs[0].dtype
        is_typed = x.dtype == weight.dtype == dtype
        if is_typed and _sweeps(writer, node):
            return None
        sides = 2 if len(moves) == 1 and x.id in writer.convolved else 3
    elif node.op == "nn.conv2d" and (dtype, a["groups"], channels % 2) == ("int16", 1, 0):
        is_last = (a["data_layout"], a["kernel_layout"]) == ("NHWC", "OHWI")
        if not (is_last and is_typed) or any(a["padding"]):
            return spelled(side_by_side)(writer, node, x, weight)
    widths = _needed_padding(node) if transposes or sides == 3 else [(0, 0)] * len(moves)
    layouts = a["data_layout"], a["kernel_layout"], convolving.image_layout(node)
    usual = [lead + spatial(sides) for lead in ("NC", "IO" if transposes else "OI", "NC")]
    is_usual = list(layouts) == usual or node.op == "nn.conv2d"
    if is_usual and is_typed and sides == len(moves) and not np.any(widths):
        return None
    return spelled(functools.partial(_in_usual_form, sides, dtype, widths))(writer, node, x, weight)


def _needed_padding(node: Node) -> list[tuple[int, int]]:
    """What must be around the image, so that each tap meets something."""
    if not node.op.endswith("transpose"):
        return [(window.before, window.after) for window in windows_of(node)]
    walks, x = convolving.walks_of(node), node.inputs[0]
    widths = []
    for axis, phases in zip(spatial_axes(input_layout(node), len(walks)), walks, strict=True):
        overhangs = [(-walk.start, walk.end - x.shape[axis]) for walk in phases if walk.taps]
        widths.append(tuple(np.max([(0, 0), *overhangs], 0).tolist()))
    return widths


def _in_usual_form(
    sides: int, dtype: str, widths: list[tuple[int, int]], node: Node, x: Term, weight: Term
) -> Term:
    """With so many sides, operands of that type, and an image that has been padded so."""
    a, moves, transposes = node.attrs, windows_of(node), node.op.endswith("transpose")
    x = _with_sides(cast(x, dtype), a["data_layout"], "NC", len(moves), sides)
    lead = "IO" if transposes else "OI"
    weight = _with_sides(cast(weight, dtype), a["kernel_layout"], lead, len(moves), sides)
    rest = [_NO_WINDOW] * (sides - len(moves))
    for w, (before, after) in zip(moves, widths, strict=True):
        step = w.stride if transposes else -1
        rest.append(w._replace(before=w.before + before * step, after=w.after + after * step))
    attrs = {"groups": a["groups"], "out_dtype": node.outputs[0].dtype, **attrs_of(rest)}
    attrs |= {"output_padding": [w.output_padding for w in rest]} if transposes else {}
    op = f"nn.conv{sides}d{'_transpose' * transposes}"
    return _as_result(call(op, _padded(x, widths), weight, **attrs), node)


def _depthwise(node: Node, x: Term, weight: Term) -> Term:
    """A few results of each channel, as one result of each of its copies."""
    a, usual = node.attrs, "OI" + spatial(x.rank - 2)
    axis, made = a["data_layout"].index("C"), a["channels"]
    x = picked(x, axis, np.arange(x.shape[axis]).repeat(made // x.shape[axis]))
    weight = reshape(_relaid(weight, a["kernel_layout"], usual), (made, 1, *a["kernel_size"]))
    return call(node.op, x, weight, **a | {"groups": made, "kernel_layout": usual})


def side_by_side(
    node: Node, x: Term, weight: Term, types: Sequence[str] = ("int16", "int16"), filling: int = 0
) -> Term:
    """Several integers go at a time, if the channels come last. The casts make such a copy."""
    a, layouts = node.attrs, {"data_layout": "NHWC", "kernel_layout": "OHWI", "out_layout": ""}
    x = cast(_relaid(cast(x, "int32"), a["data_layout"], "NHWC"), types[0])
    weight = cast(_relaid(cast(weight, "int32"), a["kernel_layout"], "OHWI"), types[1])
    widths = [(0, 0), *((window.before, window.after) for window in windows_of(node)), (0, 0)]
    x = call("nn.pad", x, constant(filling, x.dtype), pad_width=widths)
    sums = call(node.op, x, weight, **a | layouts | {"padding": 0, "out_dtype": "int32"})
    return _relaid(sums, "NHWC", convolving.image_layout(node))


def _mirrored(node: Node, x: Term, weight: Term) -> Term:
    """A transposed convolution without strides is an ordinary one with mirrored filters."""
    a, moves = node.attrs, windows_of(node)
    weight = _relaid(weight, a["kernel_layout"], "IO" + spatial(len(moves)))
    taken, made, *kernel = weight.shape
    weight = reshape(weight, (a["groups"], taken // a["groups"], made, math.prod(kernel)))
    weight = call("transpose", call("reverse", weight, axis=3), axes=(0, 2, 1, 3))
    weight = reshape(weight, (a["channels"], taken // a["groups"], *kernel))
    moves = [
        w._replace(before=w.span - 1 - w.before, after=w.span - 1 - w.after + w.output_padding)
        for w in moves
    ]
    same = {name: a[name] for name in ("groups", "data_layout", "out_layout", "out_dtype")}
    return call(node.op.removesuffix("_transpose"), x, weight, **attrs_of(moves), **same)


def _lines_first(node: Node, x: Term) -> Term:
    """Whole lines are pooled in vectors, which leaves little to gather along them."""
    *down, across = windows_of(node)
    for moves in [*down, _NO_WINDOW], [_NO_WINDOW, _NO_WINDOW, across]:
        x = call(node.op, x, pool_size=[w.kernel for w in moves], **attrs_of(moves))
    return x


def _of_integers(node: Node, x: Term) -> Term:
    """An average, which is raised by a few last bits so that a whole one stays whole."""
    return cast(call(node.op, cast(x, "float64"), **node.attrs) * (1 + 2.0**-48), x.dtype)


def _pool(writer: Writer, node: Node, x: Value) -> Any:
    """A kernel's own is a sweep, or has 3 sides and no padding."""
    a, moves, averages = node.attrs, windows_of(node), "avg" in node.op
    n, is_bare = len(moves), not any(a["padding"]) and not a["ceil_mode"]
    if averages and x.dtype not in FLOATS:
        return spelled(_of_integers)(writer, node, x)
    if _sweeps(writer, node):
        return None
    if is_bare and a["layout"] == "NCDHW":
        is_gathered = moves[2].stride > 4 and x.id not in writer.convolved
        is_wide = min(moves[1].kernel, moves[2].kernel) > 1
        return spelled(_lines_first)(writer, node, x) if is_gathered and is_wide else None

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

    return spelled(rewritten)(writer, node, x)


def _adaptive_pool(node: Node, x: Term) -> Term:
    (result,), op = node.outputs, "mean" if "avg" in node.op else "max"
    axes = spatial_axes(node.attrs["layout"], x.rank - 2)
    if op == "mean" and not x.is_float:
        return _of_integers(node, x)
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
