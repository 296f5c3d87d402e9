"""From some nodes of a graph to the kernel that computes them, given their operands' layouts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from relay_gym.compilers.kernels.panels import word_type
from relay_gym.compilers.kernels.stages import (
    SCATTER,
    STAGED,
    Formula,
    Fused,
    Operand,
    Product,
    Rows,
    Stage,
    Step,
)
from relay_gym.compilers.kernels.views import Unviewable, View
from relay_gym.compilers.tuning.tiled.anchors import LARGEST_TENSOR, MOST_STAGES, begin
from relay_gym.compilers.tuning.tiled.expressions import MATRIX_PRODUCTS, Arguments, Expression
from relay_gym.compilers.tuning.tiled.frames import Frame, best_loops
from relay_gym.compilers.tuning.tiled.masks import mask_of
from relay_gym.compilers.tuning.tiled.memory import RESHAPES, VIEWS, Memory
from relay_gym.graph.ir import Node, Value

PARTS = ("concatenate", "nn.pad", SCATTER)
"""These fill their result part by part."""


class Group(NamedTuple):
    """What one kernel computes. Only the result of the last node is stored."""

    name: str
    result: Value
    nodes: Mapping[int, Node]
    """By the ids of their results."""
    framer: Callable[[Memory, Value, Formula], Frame] | None = None
    """Optimize-v1 frames a formula alone by rules of its own, and skips nothing behind a mask."""


class Call(NamedTuple):
    kernel: Fused
    arguments: tuple[Value, ...]
    result: Value
    visits: Mapping[int, int]
    """How many elements of each value it computes, by id."""


def describe(group: Group, memory: Memory, fast_math: bool) -> Call:
    """Raises `Unviewable` if no kernel can compute this group from this memory."""
    describer = _Describer(group, memory)
    describer.store(group.result, Operand(0, memory.find(group.result)[1]))
    values, stages = describer.arguments.values, describer.stages
    if max(value.size for value in values) > LARGEST_TENSOR or len(stages) > MOST_STAGES:
        raise Unviewable
    sizes, dtypes = [value.size for value in values], [value.dtype for value in values]
    for stage in stages:
        if isinstance(stage, Product) and stage.word > 1:
            for i, _ in stage.left, stage.right:
                sizes[i], dtypes[i] = sizes[i] // stage.word, word_type(dtypes[i], stage.word)
    if fast_math and not group.framer and list(map(type, stages)) == [Product, Rows, Product]:
        stages[1] = _masked(*stages)  # type: ignore[arg-type]
    constant = tuple(value.kind == "constant" for value in values)
    kernel = Fused(tuple(stages), tuple(sizes), tuple(dtypes), constant, fast_math)
    return Call(kernel, tuple(values[1:]), group.result, describer.arguments.visits)


def _masked(first: Product, rows: Rows, last: Product) -> Rows:
    is_between = first.formula.target in rows.formula.loads and last.left == rows.formula.target
    is_one_run = len(last.right.view.axes[1]) == 1
    return rows._replace(mask=mask_of(rows.formula)) if is_between and is_one_run else rows


class _Describer:
    def __init__(self, group: Group, memory: Memory) -> None:
        self.group, self.nodes, self.is_v1 = group, group.nodes, bool(group.framer)
        self.arguments = Arguments(group.result, group.nodes, memory)
        own = {id_: node for id_, node in group.nodes.items() if node.op in VIEWS}
        self.through = memory if group.framer else memory._replace(views=own)
        """In which products find their operands."""
        self.stages: list[Stage] = []
        self.handed: dict[int, Operand] = {}
        self.begun: set[int] = set()

    def store(self, value: Value, target: Operand, planes: int = 1) -> None:
        """Append the stages that put a value in its place, which may be a part of a tensor."""
        source = value
        while (node := self.nodes.get(source.id)) and node.op in RESHAPES:
            source = node.inputs[0]
        if not node or node.op not in PARTS:
            expression = Expression(value, self.arguments)
            if expression.anchors or self.group.framer:
                self._compute(expression, target)
            else:
                planes = self._pad_for(expression) if expression.padding else planes
                self.stages.append(
                    best_loops(expression.formula(target, {}), expression.groups, planes)
                )
            return
        self.arguments.visits[source.id] += source.size
        for part, place in _parts(node, target.view.reshaped(source.shape)):
            if part.shape == place.shape:
                self.store(part, target._replace(view=place), planes)
                continue
            filling = Expression(part, self.arguments).formula(Operand(0, View(())), {})
            if filling.loads:
                raise Unviewable
            filling = filling._replace(target=target._replace(view=place.flat()))
            self.stages.append(best_loops(filling, View.plain([math.prod(place.shape)]), planes))
        if node.op == SCATTER:
            formula = Expression(source, self.arguments).scattering(node, target)
            self.stages.append(Rows(formula, down=True))
        if not all(isinstance(stage, Rows) for stage in self.stages):
            raise Unviewable

    def _pad_for(self, expression: Expression) -> int:
        """Append the stages of the padded copy that windows read, and return its planes."""
        assert expression.padding
        (padded,), widths = expression.padding.outputs, expression.padding.attrs["pad_width"]
        inputs = (x.id for node in self.nodes.values() for x in node.inputs)
        is_last = any(id_ in self.arguments.memory.layouts for id_ in inputs)
        view = View.blocked(padded.shape, padded.shape[1]) if is_last else View.plain(padded.shape)
        is_whole = expression.value == self.group.result and not self.stages
        if any(map(any, widths[:2])) or len(expression.reductions) > 1 or not is_whole:
            raise Unviewable
        size = padded.size // (planes := math.prod(padded.shape[: 2 - is_last]))
        self.store(padded, Operand(STAGED, view), planes)
        for stage in self.stages:  # Each has to fill the planes in their order.
            assert isinstance(stage, Rows)
            filled = stage.formula.target.view
            first, _ = filled.reshaped((planes, math.prod(filled.shape) // planes)).axes
            if stage.down or stage.across > 1 or first != View.plain((planes, size)).axes[0]:
                raise Unviewable
        self.arguments.staged = {padded.id: view}
        return planes

    def _compute(self, expression: Expression, target: Operand, frame: Frame | None = None) -> None:
        """With `frame`, the stages must have that one."""
        anchors, flat = expression.anchors, View.plain([expression.size])
        begun = [self._begin(node) for node in anchors]
        is_alone = len(anchors) == 1 and not expression.reductions and target.argument == 0
        frames = [*(each for parts in begun for each, _ in parts), *[frame] * bool(frame)]
        if expression.padding or any(node.outputs[0].size != expression.size for node in anchors):
            raise Unviewable
        if not is_alone:
            are_matrices = all(node.op in MATRIX_PRODUCTS for node in anchors)
            is_plain = len(anchors) == 1 and anchors[0].op == "nn.conv2d"
            differ = len({each(flat) for each in frames if each}) > 1
            if differ or not (are_matrices or (is_plain and isinstance(begun[0][0][1], Product))):
                raise Unviewable
        own = begun.pop() if begun and not expression.reductions else []
        handed = {}
        for node, ((its_frame, stage),) in zip(anchors, begun, strict=False):
            (result,) = node.outputs
            sums = self._hand_on(result, its_frame)
            self.stages.append(
                stage._replace(formula=Formula((Step("own", dtype=result.dtype),), sums))
            )
            handed[result.id] = sums._replace(view=flat)
        formula = expression.formula(target, handed)
        for its_frame, stage in own:
            self.stages.append(_finished(stage, _in_frame(formula, its_frame)))
        if not own:
            memory, framer = self.arguments.memory, self.group.framer
            frame = frames[0] if frames else framer and framer(memory, expression.value, formula)
            assert frame
            groups = frame(expression.groups)
            across = groups.shape[2] if expression.reductions else 1
            is_grouped = [not stride for axis in groups.axes for _, stride in axis]
            if across > 1 and (any(is_grouped[:-1]) or groups.axes[2] != ((across, 0),)):
                raise Unviewable
            if expression.reductions and across == 1:
                raise Unviewable
            self.stages.append(Rows(_in_frame(formula, frame), across))

    def _hand_on(self, value: Value, frame: Frame) -> Operand:
        view = View.plain(frame(View.plain([value.size])).shape)
        self.handed[value.id] = Operand(STAGED - 1 - len(self.handed), view)
        return self.handed[value.id]

    def computed(self, value: Value, frame: Frame) -> Operand | None:
        source = value
        while node := self.through.views.get(source.id):
            source = node.inputs[0]
        if source.id not in self.nodes:
            return None
        if value.id not in self.handed:
            expression, flat = Expression(value, self.arguments), View.plain([value.size])
            if expression.fit(flat) != flat:
                raise Unviewable
            self._compute(expression, self._hand_on(value, frame)._replace(view=flat), frame)
            self.handed[value.id] = self.stages[-1].formula.target
        return self.handed[value.id]

    def take(self, value: Value, shaping: Callable[[View], View] = lambda view: view) -> Operand:
        holder, view = self.through.find(value)
        if holder.id in self.nodes:
            raise Unviewable
        return self.arguments.take(holder, shaping(view))

    def view_of(self, value: Value) -> View:
        return self.through.find(value)[1]

    def _begin(self, node: Node) -> list[tuple[Frame, Stage]]:
        if node.outputs[0].id in self.begun:
            raise Unviewable
        self.begun.add(node.outputs[0].id)
        return begin(node, self)


def _parts(node: Node, whole: View) -> list[tuple[Value, View]]:
    """Each operand with its place in the result. That of a padding's number is any of its slabs."""
    if node.op == SCATTER:
        return [(node.inputs[0], whole)]
    if node.op == "concatenate":
        axis = node.attrs["axis"] % len(whole.axes)
        ends = itertools.accumulate(part.shape[axis] for part in node.inputs)
        return [
            (part, whole.sliced(axis, range(end - part.shape[axis], end)))
            for part, end in zip(node.inputs, ends, strict=True)
        ]
    (x, number), slabs = node.inputs, []
    for axis, (before, _) in enumerate(node.attrs["pad_width"]):
        inside = range(before, before + x.shape[axis])
        edges = range(inside.start), range(inside.stop, whole.shape[axis])
        slabs += [(number, whole.sliced(axis, edge)) for edge in edges if edge]
        whole = whole.sliced(axis, inside)
    return [(x, whole), *slabs]


def _in_frame(formula: Formula, frame: Frame) -> Formula:
    """What is handed from stage to stage lies in the order of the frame."""
    formula = formula.viewed(frame)

    def placed(operand: Operand) -> Operand:
        return (
            operand._replace(view=View.plain(operand.view.shape))
            if operand.argument < 0
            else operand
        )

    steps = (step._replace(source=step.source and placed(step.source)) for step in formula.steps)
    return Formula(tuple(steps), placed(formula.target))


def _finished(stage: Stage, formula: Formula) -> Stage:
    """A phase of a transposed convolution that meets no tap is a formula of zeros."""
    if isinstance(stage, Rows):
        steps = (step._replace(op="number") if step.op == "own" else step for step in formula.steps)
        formula = formula._replace(steps=tuple(steps))
    return stage._replace(formula=formula)
