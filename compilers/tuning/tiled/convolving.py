"""Convolutions of any dimension as products, and the windows of pools."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from relay_gym.compilers.kernels.views import Unviewable, View
from relay_gym.compilers.tuning.tiled.frames import Frame, framed
from relay_gym.graph.ir import Node, Shape
from relay_gym.graph.operators.windows import Window, permutation, spatial, windows

POOLS = ("nn.max_pool2d", "nn.avg_pool2d")
TRANSPOSED = ("nn.conv2d_transpose", "nn.conv3d_transpose")
CONVOLUTIONS = ("nn.conv2d", "nn.conv3d", *TRANSPOSED)

_MOST_EDGE_TAPS = 256


class Walk(NamedTuple):
    """How a product moves along one axis of an image that needs no padding."""

    start: int
    places: int
    stride: int
    taps: int
    dilation: int
    first_tap: int = 0
    tap_step: int = 1
    """In the filter."""
    first_phase: int = 0
    phases: int = 1
    """So many neighbours in the result read the same pixels, each with the next taps."""

    @property
    def end(self) -> int:
        return self.start + (self.places - 1) * self.stride + (self.taps - 1) * self.dilation + 1


def windows_of(node: Node) -> list[Window]:
    return windows(node.attrs.get("pool_size") or node.attrs["kernel_size"], **node.attrs)


def input_layout(node: Node) -> str:
    return str(node.attrs.get("data_layout") or node.attrs["layout"])


def image_layout(node: Node) -> str:
    """The letters of the result of a convolution or a pool."""
    return str(node.attrs["out_layout"] or input_layout(node))


def sides_of(node: Node) -> list[int]:
    """Those of its result."""
    shape, letters = node.outputs[0].shape, image_layout(node)
    return [shape[letters.index(letter)] for letter in spatial(len(windows_of(node)))]


def channels_first(node: Node) -> Shape:
    """The order that gives its image the axes N, C and then the sides."""
    usual = "NC" + spatial(len(windows_of(node)))
    if sorted(input_layout(node)) != sorted(usual):
        raise Unviewable
    return permutation(input_layout(node), usual)


def is_depthwise(node: Node) -> bool:
    if node.op not in ("nn.conv2d", "nn.conv3d"):
        return False
    channels = node.inputs[0].shape[node.attrs["data_layout"].index("C")]
    return bool(1 < node.attrs["groups"] == node.attrs["channels"] == channels)


def suits_a_sweep(node: Node) -> bool:
    """Whether `Sweep`, which makes no padded copy, can do a pool or a depthwise convolution."""
    (down, across), a = windows_of(node), node.attrs
    sides = (node.inputs[0].shape[input_layout(node).index(letter)] for letter in "HW")
    overhangs = a.get("ceil_mode", False)
    return (
        all(map(Window.always_meets_data, (down, across), sides, [overhangs] * 2))
        and (across.before + across.after + overhangs) * across.kernel <= _MOST_EDGE_TAPS
        and not (overhangs and a.get("count_include_pad"))
    )


def walks_of(node: Node) -> list[list[Walk]]:
    """For each axis, the walks that together make the result. They ignore the padding's zeros."""
    pairs = zip(windows_of(node), sides_of(node), strict=True)
    if node.op.endswith("transpose"):
        return list(itertools.starmap(_phases, pairs))
    return [[Walk(0, side, w.stride, w.kernel, w.dilation)] for w, side in pairs]


def _phases(window: Window, side: int) -> list[Walk]:
    """Places of the result that lie a stride apart are an ordinary convolution with some taps."""
    kernel, stride, dilation, before, *_ = window
    shared, walks = math.gcd(stride, dilation), list[Walk]()
    for phase in range(min(stride, side)):
        taps = [k for k in range(kernel) if (phase + before - k * dilation) % stride == 0]
        last = max(taps, default=phase)
        start = (phase + before - last * dilation) // stride * bool(taps)
        moves = start, len(range(phase, side, stride)), 1, len(taps), dilation // shared
        if walks and walks[-1][:5] == moves and walks[-1].first_tap + walks[-1].phases == last:
            walks[-1] = walks[-1]._replace(phases=walks[-1].phases + 1)
        else:
            walks.append(Walk(*moves, last, -stride // shared, phase))
    return walks


def walked(image: View, walks: Sequence[Walk]) -> View:
    """With two axes in place of each side: the places of the window, and its taps."""
    first = len(image.axes) - len(walks)
    for walk in walks:
        if not 0 <= walk.start < walk.end <= image.shape[first]:
            raise Unviewable
        image = image.stepped(
            first, walk.start, (walk.places, walk.stride), (walk.taps, walk.dilation)
        )
    return image


def depth_as_channels(node: Node, image: View) -> View:
    """A 3-D convolution's image as 2-D ones, each with the channels of all planes that it meets."""
    (walk,), *_ = walks_of(node)
    return walked(image.transposed((0, 1, 3, 4, 2)), [walk]).grouped([0, 4], [5, 1], [2], [3])


def factors(image: View, filters: View, walks: Sequence[Walk]) -> tuple[View, View]:
    """The left and the right operand, of (n, channels, ...) and (groups, made, taken, ...)."""
    (batch, _, *sides), (groups, made, taken, *kernel) = image.shape, filters.shape
    inner = View(image.axes[1:2]).reshaped((groups, taken)).run(1)  # It is summed first.
    image = walked(image.reshaped((batch, groups, taken // inner, inner, *sides)), walks)
    filters = filters.reshaped((groups, made, taken // inner, inner, *kernel))
    for walk in walks:
        filters = filters.stepped(4, walk.first_tap, (walk.phases, 1), (walk.taps, walk.tap_step))
    places, taps = range(4, len(image.axes), 2), range(5, len(image.axes), 2)
    terms = 2, *taps, 3
    return image.grouped([1], [0, *places], terms), filters.grouped([0], terms, [*places, 1])


def frame_of_image(node: Node, groups: int, walks: Sequence[Walk] = ()) -> Frame:
    """The batch is the groups, and the columns are the channels of one, in each of the phases."""
    letters, shape = image_layout(node), node.outputs[0].shape
    at, usual = letters.index("C"), "GCN" + spatial(len(shape) - 2)
    shape = (*shape[:at], groups, shape[at] // groups, *shape[at + 1 :])
    order = permutation(letters.replace("C", "GC"), usual)
    if node.op not in TRANSPOSED:
        return framed(shape, order[:1], order[2:], order[1:2])

    def frame(view: View) -> View:
        view = view.reshaped(shape).transposed(order)
        for walk, stride in zip(walks, node.attrs["strides"], strict=True):
            view = view.stepped(3, walk.first_phase, (walk.places, stride), (walk.phases, 1))
        axes = range(len(view.axes))
        return view.grouped([0], [2, *axes[3::2]], [*axes[4::2], 1])

    return frame
