"""Operators that cut axes into blocks and move the blocks: each is a transposition of a view."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from relay_gym.graph.choices import Call, Choice, Choices, Scope, among, divisors, flag
from relay_gym.graph.ir import Array, Shape, TensorType, Value
from relay_gym.graph.operators.attributes import Int, Text
from relay_gym.graph.operators.numerics import EXACT
from relay_gym.graph.operators.registry import at_least, declare, exactly, require, support
from relay_gym.graph.operators.windows import layout_choice


class Shuffle(NamedTuple):
    """A reshape, a transposition and another reshape."""

    view: Shape
    order: Shape
    result: Shape


def _shuffle(sizes: dict[str, int], source: str, target: str) -> Shuffle:
    """Each word of `source` and `target` is an axis, and each letter one of its factors."""
    before, after = source.replace(" ", ""), target.replace(" ", "")
    result = tuple(math.prod(sizes[letter] for letter in word) for word in target.split())
    return Shuffle(
        tuple(sizes[letter] for letter in before), tuple(map(before.index, after)), result
    )


def _blocks(layout: str, depth: str) -> tuple[str, str]:
    """The axes with the blocks in the depth, and with the blocks in space."""
    if layout == "NCHW":
        return f"N {depth} H W", "N C Hh Ww"
    return f"N H W {depth}", "N Hh Ww C"


def depth_to_space(shape: Shape, block_size: int, layout: str, mode: str) -> Shuffle:
    sizes = dict(zip(layout, shape, strict=True), h=block_size, w=block_size)
    sizes["C"], rest = divmod(sizes["C"], block_size**2)
    support(rest == 0, "the square of block_size must divide the channels")
    return _shuffle(sizes, *_blocks(layout, "hwC" if mode == "DCR" else "Chw"))


def space_to_depth(shape: Shape, block_size: int, layout: str, mode: str) -> Shuffle:
    sizes = dict(zip(layout, shape, strict=True), h=block_size, w=block_size)
    for letter in "HW":
        sizes[letter], rest = divmod(sizes[letter], block_size)
        support(rest == 0, "block_size must divide the height and the width")
    return _shuffle(sizes, *_blocks(layout, "hwC")[::-1])


def _choose_depth_to_space(scope: Scope, x: Value) -> Choices[Call]:
    layout = yield layout_choice(scope.bounds, 2)
    channels = x.shape[layout.index("C")]
    block = yield among("kernel", [d for d in divisors(channels) if channels % d**2 == 0])
    mode = yield Choice("mode", ("DCR", "CRD"))
    return [x], {"block_size": block, "layout": layout, "mode": mode}


def _choose_space_to_depth(scope: Scope, x: Value) -> Choices[Call]:
    layout = yield layout_choice(scope.bounds, 2)
    common = math.gcd(*(x.shape[layout.index(letter)] for letter in "HW"))
    return [x], {"block_size": (yield among("kernel", divisors(common))), "layout": layout}


def _declare_shuffle(plan: Callable[..., Shuffle], modes: Sequence[str], **details: Any) -> None:
    def reference(x: Array, **attrs: Any) -> Array:
        view, order, result = plan(x.shape, **attrs)
        return x.reshape(view).transpose(order).reshape(result)

    declare(
        f"nn.{plan.__name__}",
        reference,
        attrs={
            "block_size": Int(1, least=1, bound="kernel"),
            "layout": Text("NCHW", ("NCHW", "NHWC")),
            "mode": Text(modes[0], modes),
        },
        infer=lambda x, **attrs: TensorType(plan(x.shape, **attrs).result, x.dtype),
        ranks=exactly(4),
        numerics=EXACT,
        **details,
    )


_declare_shuffle(depth_to_space, ("DCR", "CRD"), choices=_choose_depth_to_space)
_declare_shuffle(space_to_depth, ("DCR", ""), choices=_choose_space_to_depth)

_AXIS = re.compile(r"([1-9][0-9]{0,8}(?=[a-z])|(?=[A-Z]))([a-zA-Z])")


def layout_axes(layout: str) -> dict[str, int]:
    """The letters of a layout such as NCHW4c, each small one with the size of its block."""
    found = _AXIS.findall(layout)
    axes = {letter: int(size or 0) for size, letter in found}
    whole = "".join(map("".join, found)) == layout and len(axes) == len(found)
    support(whole and all(key.upper() in axes for key in axes), f"{layout!r:.80} is no layout")
    return axes


def _relaid(shape: Shape, src_layout: str, dst_layout: str) -> Shape:
    source, target = layout_axes(src_layout), layout_axes(dst_layout)
    require(len(source) == len(shape), f"{src_layout} does not fit the rank")
    sizes = dict(zip(source, shape, strict=True))
    support(all(source[key] in (0, sizes[key]) for key in source), "a block has another size")
    same = {key.upper() for key in source} == {key.upper() for key in target}
    require(same, "the layouts must have the same axes")
    dims = []
    for letter, block in target.items():
        count, rest = divmod(
            sizes[letter.upper()] * source.get(letter.lower(), 1), target.get(letter.lower(), 1)
        )
        support(rest == 0, "a block must divide its axis")
        dims.append(block or count)
    return tuple(dims)


def layout_moves(shape: Shape, src_layout: str, dst_layout: str) -> list[list[int]]:
    """An order of axes, a shape and another order. In alphabetical order, it is a reshape."""
    before, after = (
        np.argsort([k.upper() + k for k in layout_axes(each)]) for each in (src_layout, dst_layout)
    )
    between = np.take(_relaid(shape, src_layout, dst_layout), after)
    return [each.tolist() for each in (before, between, np.argsort(after))]


def _layout_transform(x: Array, **layouts: str) -> Array:
    before, shape, after = layout_moves(x.shape, **layouts)
    return x.transpose(before).reshape(shape).transpose(after)


_PLAIN = ("", "C", "NC", "NCW", "NCHW", "NCDHW", "NCEDHW", "NCFEDHW", "NCGFEDHW")


def _choose_layout_transform(scope: Scope, x: Value) -> Choices[Call]:
    """The last axis may be read as a block of the channels, and the result may have one."""
    blocked = yield flag("blocked")
    letters = _PLAIN[len(x.shape) - blocked]
    source = letters + f"{x.shape[-1]}c" * blocked
    channels = x.shape[letters.index("C")] * (x.shape[-1] if blocked else 1)
    target = yield Choice("layout", list(dict.fromkeys([letters, letters.replace("C", "") + "C"])))
    blocks = divisors(channels) if len(letters) < scope.bounds.rank else ()
    block = yield among("dim", (0, *blocks))
    return [x], {"src_layout": source, "dst_layout": target + f"{block}c" * bool(block)}


declare(
    "layout_transform",
    _layout_transform,
    attrs={"src_layout": Text("NCHW"), "dst_layout": Text("NCHW")},
    infer=lambda x, **attrs: TensorType(_relaid(x.shape, **attrs), x.dtype),
    choices=_choose_layout_transform,
    ranks=at_least(1),
    generated_for=lambda rank, dtype: rank >= 2,
    printed=["src_layout", "dst_layout"],
    numerics=EXACT,
)
