"""From some nodes of a graph to the kernel that computes them, given their operands' layouts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from relay_gym.compilers.backends.plans import CHANNELS_LAST
from relay_gym.compilers.kernels.stages import (
    STAGED,
    Formula,
    Fused,
    Image,
    Operand,
    Product,
    Rows,
    Stage,
    Step,
    Sweep,
)
from relay_gym.compilers.kernels.views import Unviewable, View, merged
from relay_gym.compilers.tuning.tiled.simplifying import number_of
from relay_gym.graph.ir import Node, Shape, Value
from relay_gym.graph.operators.indexing import slice_ranges
from relay_gym.graph.operators.windows import permutation, windows

RESHAPES = ("reshape", "squeeze", "expand_dims", "nn.batch_flatten")
VIEWS = (*RESHAPES, "transpose", "strided_slice", "split", "broadcast_to")
MATRIX_PRODUCTS = ("nn.dense", "nn.matmul", "nn.batch_matmul", "matmul")
POOLS = ("nn.max_pool2d", "nn.avg_pool2d")

_LONGEST_ROW = 4096
_MOST_EDGE_TAPS = 256
_LARGEST_TENSOR = 1 << 28
"""Indices have 32 bits."""


class Chain(NamedTuple):
    """The nodes of one stage: a product, a pool or a concatenation, and then elementwise ones."""

    anchor: Node | None
    members: tuple[Node, ...]

    @property
    def nodes(self) -> tuple[Node, ...]:
        return (self.anchor, *self.members) if self.anchor else self.members

    @property
    def result(self) -> Value:
        return self.nodes[-1].outputs[0]


class Call(NamedTuple):
    kernel: Fused
    arguments: tuple[Value, ...]
    result: Value


class Memory(NamedTuple):
    """How the values of a graph are stored."""

    views: Mapping[int, Node]
    """The makers of those that are only views of another, by id."""
    layouts: Mapping[int, int]
    """The channel blocks of some images, by id, as in `Plan.channels`."""

    def find(self, value: Value) -> tuple[Value, View]:
        """The tensor that holds a value, and where in it."""
        if node := self.views.get(value.id):
            holder, view = self.find(node.inputs[0])
            return holder, _viewed(node, value, view)
        if block := self.layouts.get(value.id):
            channels = value.shape[1] if block == CHANNELS_LAST else block
            return value, View.blocked(value.shape, channels)
        return value, View.plain(value.shape)


def describe(chains: Sequence[Chain], memory: Memory, fast_math: bool) -> Call:
    """Raises `Unviewable` if no kernel can compute these chains from this memory."""
    return _Describer(memory).call(chains, fast_math)


def is_depthwise(node: Node) -> bool:
    if node.op != "nn.conv2d":
        return False
    channels = node.inputs[0].shape[node.attrs["data_layout"].index("C")]
    return bool(1 < node.attrs["groups"] == node.attrs["channels"] == channels)


def image_layout(node: Node) -> str:
    """The letters of the result of a convolution or a pool."""
    a = node.attrs
    return str(a["out_layout"] or a.get("data_layout") or a["layout"])


def _viewed(node: Node, result: Value, view: View) -> View:
    a, shape = node.attrs, node.inputs[0].shape
    if node.op in RESHAPES:
        return view.reshaped(result.shape)
    if node.op == "broadcast_to":
        return view.broadcast(result.shape)
    if node.op == "transpose":
        return view.transposed(a["axes"] or range(len(shape))[::-1])
    if node.op == "split":
        axis = a["axis"] % len(shape)
        start = sum(part.shape[axis] for part in node.outputs[: node.outputs.index(result)])
        if sum(part.shape[axis] for part in node.outputs) != shape[axis]:
            raise Unviewable
        return view.sliced(axis, range(start, start + result.shape[axis]))
    for axis, taken in enumerate(slice_ranges(shape, **a)):
        view = view.sliced(axis, taken)
    return view


class _Frame(NamedTuple):
    """How the axes of a stage's result make its batch, its rows and its columns."""

    shape: Shape
    groups: tuple[Sequence[int], Sequence[int], Sequence[int]]

    def fit(self, view: View) -> View:
        return view.reshaped(self.shape).grouped(*self.groups)

    @property
    def extents(self) -> Shape:
        return self.fit(View.plain(self.shape)).shape


class _Describer:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.arguments: list[Value] = []
        self.handed: dict[int, Operand] = {}

    def call(self, chains: Sequence[Chain], fast_math: bool) -> Call:
        self.result = result = chains[-1].result
        self.arguments.append(result)
        stages = [stage for chain in chains for stage in self._stages(chain)]
        result, *arguments = self.arguments
        sizes = tuple(value.size for value in self.arguments)
        if max(sizes) > _LARGEST_TENSOR:
            raise Unviewable
        constant = tuple(value.kind == "constant" for value in self.arguments)
        return Call(Fused(tuple(stages), sizes, constant, fast_math), tuple(arguments), result)

    def _stages(self, chain: Chain) -> list[Stage]:
        node = chain.anchor
        if node is None:
            return [Rows(self._formula(chain, self._frame_of_rows(chain)))]
        if node.op == "concatenate":
            return self._concatenation(node)
        if node.op in MATRIX_PRODUCTS:
            return self._matrix_product(node, chain)
        return [(self._convolution if _mixes_channels(node) else self._sweep)(node, chain)]

    def _take(self, value: Value, shaping: Callable[[View], View]) -> Operand:
        """Each use of a tensor is an argument of its own, since a constant may be packed for it."""
        holder, view = self.memory.find(value)
        self.arguments.append(holder)
        return Operand(len(self.arguments) - 1, shaping(view))

    def _hand_on(self, value: Value, frame: _Frame) -> Operand:
        self.handed[value.id] = Operand(STAGED - 1 - len(self.handed), View.plain(frame.extents))
        return self.handed[value.id]

    def _formula(self, chain: Chain, frame: _Frame, own: Step | None = None) -> Formula:
        steps = [own or Step("own")] if chain.anchor else []
        known: dict[object, int] = {chain.anchor.outputs[0].id: 0} if chain.anchor else {}

        def position(value: Value, shape: Shape) -> int:
            if value.id not in known and (value.id, shape) not in known:
                if (number := number_of(value)) is not None and math.isfinite(number):
                    steps.append(Step("number", number=number))
                else:
                    source = self._take(value, lambda view: frame.fit(view.broadcast(shape)))
                    steps.append(Step("load", source=source))
                known[value.id, shape] = len(steps) - 1
            return known[value.id if value.id in known else (value.id, shape)]

        for node in chain.members:
            shape = node.outputs[0].shape
            if math.prod(shape) < math.prod(frame.shape):  # It has one number for each row.
                shape = (*shape[:-1], frame.extents[2])
            operands = tuple(position(value, shape) for value in node.inputs)
            if node.op not in RESHAPES:
                steps.append(Step(node.op, operands))
            known[node.outputs[0].id] = operands[0] if node.op in RESHAPES else len(steps) - 1
        if chain.result != self.result:
            return Formula(tuple(steps), self._hand_on(chain.result, frame))
        return Formula(tuple(steps), Operand(0, frame.fit(self.memory.find(self.result)[1])))

    def _frame_of_rows(self, chain: Chain) -> _Frame:
        """The columns are the channels of a blocked image, or else the longest contiguous run."""
        first = chain.members[0]
        reduces = any(node.op in ("sum", "max") for node in chain.members)
        shape = (first.inputs if first.op in ("sum", "max") else first.outputs)[0].shape
        axes, made = range(len(shape)), {node.outputs[0] for node in chain.members}
        outside = [v for node in chain.members for v in node.inputs if v not in made]
        if reduces:
            return _Frame(shape, ((), axes[:-1], axes[-1:]))
        if len(shape) == 4 and any(v.id in self.memory.layouts for v in (*outside, chain.result)):
            return _Frame(shape, ((), (0, 2, 3), (1,)))
        alike = (node for node in chain.members if node.outputs[0].shape == shape)
        operands = (value for node in alike for value in node.inputs if value in outside)
        views = [self.memory.find(value)[1].broadcast(shape) for value in operands]
        return _longest_rows(shape, views)

    def _concatenation(self, node: Node) -> list[Stage]:
        whole, stages = self.memory.find(self.result)[1], []
        axis = node.attrs["axis"] % len(self.result.shape)
        ends = itertools.accumulate(part.shape[axis] for part in node.inputs)
        for part, end in zip(node.inputs, ends, strict=True):
            target = whole.sliced(axis, range(end - part.shape[axis], end))
            if self.result.id in self.memory.layouts:
                frame = _Frame(part.shape, ((), (0, 2, 3), (1,)))
            else:
                frame = _longest_rows(part.shape, [target, self.memory.find(part)[1]])
            steps = (Step("load", source=self._take(part, frame.fit)),)
            stages.append(Rows(Formula(steps, Operand(0, frame.fit(target)))))
        return list(stages)

    def _matrix_product(self, node: Node, chain: Chain) -> list[Stage]:
        (x, y), shape = node.inputs, node.outputs[0].shape
        if min(len(x.shape), len(y.shape)) < 2:
            raise Unviewable
        axes, stack = range(len(shape)), shape[:-2]
        shared = math.prod(y.shape[:-2]) == 1  # Then the whole stack is one tall matrix.
        frame = _Frame(
            shape, ((), axes[:-1], axes[-1:]) if shared else (axes[:-2], axes[-2:-1], axes[-1:])
        )

        def matrices(view: View, transpose: bool) -> View:
            view = view.broadcast((*stack, *view.shape[-2:]))
            return view.transposed((*axes[:-2], -1, -2)) if transpose else view

        flip_x = node.attrs.get("transpose_a", False)
        flip_y = node.attrs.get("transpose_b", node.op == "nn.dense")
        left = self.handed.get(x.id) or self._take(
            x, lambda view: matrices(view, flip_x).grouped(*frame.groups)
        )
        if x.id in self.handed and (flip_x or left.view.shape != (*frame.extents[:2], x.shape[-1])):
            raise Unviewable
        right = self._take(y, lambda v: matrices(v, flip_y).grouped(frame.groups[0], [-2], [-1]))
        if not any(member.op in ("sum", "max") for member in chain.members):
            return [Product(left, right, self._formula(chain, frame))]
        sums = self._hand_on(node.outputs[0], frame)
        rows = Rows(self._formula(chain, frame, Step("load", source=sums)))
        return [Product(left, right, Formula((Step("own"),), sums)), rows]

    def _image(self, node: Node, kernel: Shape) -> Image:
        (x, *_), a = node.inputs, node.attrs
        layout = a.get("data_layout") or a["layout"]
        if sorted(layout) != sorted("NCHW"):
            raise Unviewable
        order = permutation(layout, "NCHW")
        if handed := self.handed.get(x.id):
            source = handed._replace(view=View.plain(x.shape).transposed(order))
        else:
            source = self._take(x, lambda view: view.transposed(order))
        down, across = windows(kernel, **a)
        sides = (node.outputs[0].shape[image_layout(node).index(letter)] for letter in "HW")
        return Image(source, down, across, *sides)

    def _convolution(self, node: Node, chain: Chain) -> Stage:
        a, weight = node.attrs, node.inputs[1]
        image, groups = self._image(node, a["kernel_size"]), a["groups"]
        source, padded, staged = image.source, image.padded_shape, None
        view, channels = source.view, padded[1] // groups
        if (
            padded != view.shape
            or max(map(len, view.axes[2:])) > 1
            or (groups > 1 and len(view.axes[1]) > 1)
        ):
            staged = View.blocked(padded, padded[1]) if view.run(1) > 1 else View.plain(padded)
            source, view = Operand(STAGED, staged), staged
        if math.prod(padded) > _LARGEST_TENSOR:
            raise Unviewable
        by_group = View(view.axes[1:2]).reshaped((groups, channels))
        inner = by_group.run(1)  # The sum takes first what lies side by side.
        split = View(by_group.axes[1:]).reshaped((channels // inner, inner))
        steps = [view.innermost(2)[1], view.innermost(3)[1]]
        moves = list(
            zip((image.down, image.across), (image.height, image.width), steps, strict=True)
        )
        pixels = [(count, window.stride * step) for window, count, step in moves]
        taps = [(window.kernel, window.dilation * step) for window, _, step in moves]
        rows, terms = (
            merged([*view.axes[0], *pixels]),
            merged([*split.axes[0], *taps, *split.axes[1]]),
        )
        left = source._replace(view=View((by_group.axes[0], rows, terms), view.offset))

        taken = self._take(weight, lambda v: v.transposed(permutation(a["kernel_layout"], "OIHW")))
        if taken.view.shape[:2] != (a["channels"], channels):
            raise Unviewable
        filters = taken.view.reshaped(
            (groups, a["channels"] // groups, channels // inner, inner, *a["kernel_size"])
        )
        right = taken._replace(view=filters.grouped([0], [2, 4, 5, 3], [1]))
        is_plain = all(window[:3] == (3, 1, 1) for window in (image.down, image.across))
        winograd = is_plain and groups == 1 and weight.kind == "constant"
        formula = self._formula(chain, _frame_of_image(node, groups))
        return Product(left, right, formula, image, staged, taken.view if winograd else None)

    def _sweep(self, node: Node, chain: Chain) -> Stage:
        a = node.attrs
        image = self._image(node, a.get("pool_size") or a["kernel_size"])
        sides = zip((image.down, image.across), image.source.view.shape[2:], strict=True)
        overhangs = a.get("ceil_mode", False)
        meets = all(window.always_meets_data(side, overhangs) for window, side in sides)
        across = image.across
        edge_taps = (across.before + across.after + overhangs) * across.kernel
        if not meets or edge_taps > _MOST_EDGE_TAPS or len(image.source.view.axes[3]) > 1:
            raise Unviewable
        if node.op == "nn.conv2d":
            order = permutation(a["kernel_layout"], "OIHW")
            right = self._take(
                node.inputs[1], lambda v: v.transposed(order).grouped([], [2, 3], [0, 1])
            )
            return Sweep("weighted", image, self._formula(chain, _frame_of_image(node, 1)), right)
        formula = self._formula(chain, _frame_of_image(node, 1))
        if node.op == "nn.max_pool2d":
            return Sweep("max", image, formula)
        if overhangs and a["count_include_pad"]:
            raise Unviewable
        return Sweep("padded mean" if a["count_include_pad"] else "mean", image, formula)


def _mixes_channels(node: Node) -> bool:
    return node.op == "nn.conv2d" and not is_depthwise(node)


def _frame_of_image(node: Node, groups: int) -> _Frame:
    letters, shape = image_layout(node), node.outputs[0].shape
    at = letters.index("C")
    letters = letters.replace("C", "GC")
    shape = (*shape[:at], groups, shape[at] // groups, *shape[at + 1 :])
    return _Frame(shape, ([at], [letters.index(letter) for letter in "NHW"], [at + 1]))


def _longest_rows(shape: Shape, views: Sequence[View]) -> _Frame:
    """As many of the last axes make a row as all views step through evenly."""
    axes = range(len(shape))
    start = max((axis for axis in axes if shape[axis] > 1), default=0)
    while start and math.prod(shape[start - 1 :]) <= _LONGEST_ROW:
        if any(len(view.grouped(axes[start - 1 :]).axes[0]) > 1 for view in views):
            break
        start -= 1
    return _Frame(shape, ((), axes[:start], axes[start:]))
