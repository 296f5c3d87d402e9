"""The stages with which products, convolutions and pools begin, before a formula finishes them."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Protocol

from relay_gym.compilers.kernels.stages import (
    STAGED,
    Formula,
    Image,
    Operand,
    Product,
    Rows,
    Stage,
    Sweep,
)
from relay_gym.compilers.kernels.views import Unviewable, View
from relay_gym.compilers.tuning.tiled import convolving
from relay_gym.compilers.tuning.tiled.convolving import POOLS, TRANSPOSED, frame_of_image
from relay_gym.compilers.tuning.tiled.expressions import MATRIX_PRODUCTS, transposes
from relay_gym.compilers.tuning.tiled.frames import Frame, framed
from relay_gym.graph.ir import Node, Value
from relay_gym.graph.operators.windows import permutation, spatial

LARGEST_TENSOR = 1 << 28
"""Indices have 32 bits."""
MOST_STAGES = 64

_MOST_WEIGHTS_PER_PIXEL = 1 << 13
"""Winograd's filters are larger. With more, reading them costs what the method saves."""
_WORDS = {("int16", "int16"): 2, ("int16", "int8"): 2, ("uint8", "int8"): 4}
"""How many terms of such operands one instruction multiplies."""
_UNFINISHED = Formula((), Operand(0, View(())))


class Supplier(Protocol):
    """The kernel in which an anchor finds its operands."""

    stages: list[Stage]
    is_v1: bool

    def view_of(self, value: Value) -> View: ...

    def take(self, value: Value, shaping: Callable[[View], View] = ...) -> Operand:
        """One that lies in memory."""

    def computed(self, value: Value, frame: Frame) -> Operand | None:
        """One that the kernel computes, from stages that this appends."""


def begin(node: Node, kernel: Supplier) -> list[tuple[Frame, Stage]]:
    """Each stage comes with the frame of its results."""
    if node.op in MATRIX_PRODUCTS:
        return [_matrix_product(node, kernel)]
    if node.op in POOLS or convolving.is_depthwise(node):
        return [(frame_of_image(node, 1), _sweep(node, kernel))]
    return _convolution(node, kernel)


def _matrix_product(node: Node, kernel: Supplier) -> tuple[Frame, Stage]:
    (x, y), shape = node.inputs, node.outputs[0].shape
    if min(len(x.shape), len(y.shape)) < 2:
        raise Unviewable
    axes, stack = range(len(shape)), shape[:-2]
    shared = math.prod(y.shape[:-2]) == 1  # Then the whole stack is one tall matrix.
    groups = ((), axes[:-1], axes[-1:]) if shared else (axes[:-2], axes[-2:-1], axes[-1:])

    def matrices(view: View, transpose: bool) -> View:
        view = view.broadcast((*stack, *view.shape[-2:]))
        return view.transposed((*axes[:-2], -1, -2)) if transpose else view

    def of_left(view: View) -> View:
        return matrices(view.reshaped(x.shape), flip_x).grouped(*groups)

    flip_x, flip_y = transposes(node)
    left, whole = kernel.computed(x, of_left), of_left(View.plain(x.shape))
    if left and not left.view == whole == View.plain(whole.shape):
        raise Unviewable
    left = left or kernel.take(x, of_left)
    right = kernel.take(y, lambda view: matrices(view, flip_y).grouped(groups[0], [-2], [-1]))
    return framed(shape, *groups), _typed(node, Product(left, right, _UNFINISHED))


def _typed(node: Node, stage: Product) -> Product:
    """With the type of its sums, and several terms to a word where it can."""
    (x, y), stage = node.inputs, stage._replace(dtype=node.outputs[0].dtype)
    word = _WORDS.get((x.dtype, y.dtype), 0)
    is_whole = stage.left.argument > 0 and node.op not in TRANSPOSED
    if word and is_whole and stage.dtype == "int32" and x.size % word == y.size % word == 0:
        with contextlib.suppress(Unviewable):
            left = stage.left._replace(view=stage.left.view.in_words(2, word))
            right = stage.right._replace(view=stage.right.view.in_words(1, word))
            return stage._replace(left=left, right=right, word=word)
    return stage


def _convolution(node: Node, kernel: Supplier) -> list[tuple[Frame, Stage]]:
    """A transposed one has a stage for each of its phases."""
    (x, weight), groups, order = node.inputs, node.attrs["groups"], convolving.channels_first(node)
    source = kernel.take(x, lambda view: view.transposed(order))
    image, staged = None, None
    weights, filters = _filters(node, kernel.view_of(weight), source.view.shape[1])
    suits = _suits_winograd(node, source.view, kernel.is_v1)
    if node.op == "nn.conv2d":
        image = _image(node, source)
        if staged := _padded_copy(image, groups):
            source = Operand(STAGED, staged)
    elif node.op not in TRANSPOSED and any(node.attrs["padding"]):
        raise Unviewable
    elif suits and node.op == "nn.conv3d" and source.view.shape[1] % 8 == 0:
        image = _image(node, source._replace(view=convolving.depth_as_channels(node, source.view)))
        weights = weights.grouped([0], [2, 1], [3], [4])
    for_winograd, found = weights if suits and image else None, []
    every = itertools.islice(itertools.product(*convolving.walks_of(node)), MOST_STAGES + 1)
    for walks in sorted(every, key=lambda walks: -math.prod(w.taps * w.phases for w in walks)):
        stage: Stage = Rows(_UNFINISHED)
        if all(walk.taps for walk in walks):
            left, right = convolving.factors(source.view, filters, walks)
            operands = source._replace(view=left), kernel.take(weight)._replace(view=right)
            stage = _typed(node, Product(*operands, _UNFINISHED, image, staged, for_winograd))
        found.append((frame_of_image(node, groups, walks), stage))
    return found


def _filters(node: Node, weights: View, channels: int) -> tuple[View, View]:
    """In the usual order of their axes, and as (groups, made, taken, ...)."""
    a, letters = node.attrs, spatial(len(weights.axes) - 2)
    groups, made, taken = a["groups"], a["channels"] // a["groups"], channels // a["groups"]
    if node.op in TRANSPOSED:
        weights = weights.transposed(permutation(a["kernel_layout"], "IO" + letters))
        filters = weights.reshaped((groups, taken, made, *a["kernel_size"]))
        return weights, filters.transposed((0, 2, 1, *range(3, len(filters.axes))))
    weights = weights.transposed(permutation(a["kernel_layout"], "OI" + letters))
    if weights.shape[:2] != (a["channels"], taken):
        raise Unviewable
    return weights, weights.reshaped((groups, made, taken, *a["kernel_size"]))


def _suits_winograd(node: Node, image: View, is_v1: bool) -> bool:
    x, weight = node.inputs
    return (
        all(window[:3] == (3, 1, 1) for window in convolving.windows_of(node)[-2:])
        and (node.attrs["groups"], weight.kind, x.dtype) == (1, "constant", "float32")
        and (is_v1 or weight.size <= _MOST_WEIGHTS_PER_PIXEL * (x.size // image.shape[1]))
    )


def _padded_copy(image: Image, groups: int) -> View | None:
    """Where a product finds an image that it cannot read in place."""
    view, padded = image.source.view, image.padded_shape
    if math.prod(padded) > LARGEST_TENSOR:
        raise Unviewable
    is_split = groups > 1 and len(view.axes[1]) > 1
    if padded == view.shape and max(map(len, view.axes[2:])) <= 1 and not is_split:
        return None
    return View.blocked(padded, padded[1]) if view.run(1) > 1 else View.plain(padded)


def _sweep(node: Node, kernel: Supplier) -> Stage:
    """Its image may come from a convolution in the same kernel."""
    x, a, order = node.inputs[0], node.attrs, convolving.channels_first(node)
    if not convolving.suits_a_sweep(node) or node.outputs[0].dtype != "float32":
        raise Unviewable
    pixels = framed(x.shape, [], [order[0], *order[2:]], order[1:2])
    if source := kernel.computed(x, pixels):
        first, *others = kernel.stages
        if others or not (isinstance(first, Product) and first.image):
            raise Unviewable
        source = source._replace(view=View.plain(x.shape).transposed(order))
    else:
        source = kernel.take(x, lambda view: view.transposed(order))
    if len(source.view.axes[3]) > 1:
        raise Unviewable
    image = _image(node, source)
    if node.op == "nn.conv2d":
        o, i, *taps = permutation(a["kernel_layout"], "OIHW")
        right = kernel.take(node.inputs[1], lambda view: view.grouped([], taps, [o, i]))
        return Sweep("weighted", image, _UNFINISHED, right)
    if node.op == "nn.max_pool2d":
        return Sweep("max", image, _UNFINISHED)
    return Sweep("padded mean" if a["count_include_pad"] else "mean", image, _UNFINISHED)


def _image(node: Node, source: Operand) -> Image:
    (*_, down, across), (*_, height, width) = convolving.windows_of(node), convolving.sides_of(node)
    return Image(source, down, across, height, width)
