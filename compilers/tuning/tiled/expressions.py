"""From a value and the nodes that are computed for it, to a formula with one flat loop."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Mapping

from relay_gym.compilers.kernels.stages import (
    ELEMENTWISE,
    REDUCTIONS,
    SCANS,
    SCATTER,
    STAGED,
    Formula,
    Operand,
    Step,
)
from relay_gym.compilers.kernels.views import Unviewable, View
from relay_gym.compilers.tuning.tiled.convolving import (
    CONVOLUTIONS,
    POOLS,
    is_depthwise,
    walked,
    walks_of,
)
from relay_gym.compilers.tuning.tiled.frames import framed
from relay_gym.compilers.tuning.tiled.memory import RESHAPES, VIEWS, Memory, viewed
from relay_gym.graph.ir import Node, Shape, Value

MATRIX_PRODUCTS = ("nn.dense", "nn.matmul", "nn.batch_matmul", "matmul")
LOOKUPS = ("take", "gather")
WINDOWED = ("nn.max_pool3d", "nn.avg_pool3d")
"""Without padding these are reductions of a view, and so is a depthwise `nn.conv3d`."""

Fit = Callable[[View], View]
"""From any view of a value's elements, to the flat view of those that the loop meets."""

_MOST_STEPS = 400
_COMBINED_BY = {"add": "add", "mean": "add", "mul": "multiply", "min": "minimum", "max": "maximum"}


def transposes(node: Node) -> tuple[bool, bool]:
    """Whether one of `MATRIX_PRODUCTS` takes each of its operands transposed."""
    a = node.attrs
    return a.get("transpose_a", False), a.get("transpose_b", node.op == "nn.dense")


def is_anchor(node: Node) -> bool:
    """Whether it has loops of its own, with which a formula goes on."""
    return node.op in (*MATRIX_PRODUCTS, *CONVOLUTIONS, *POOLS) and not _is_windowed(node)


def reduces(node: Node) -> bool:
    return node.op in REDUCTIONS or node.op in SCANS or _is_windowed(node)


def _is_windowed(node: Node) -> bool:
    return node.op in WINDOWED or (node.op == "nn.conv3d" and is_depthwise(node))


def group_shapes(node: Node) -> tuple[Shape, Shape]:
    """Of a node that `reduces`: the shape of its terms, and the same with 1 along each group."""
    x, result = node.inputs[0].shape, node.outputs[0].shape
    if node.op in SCANS:
        return x, tuple(1 if i == node.attrs["axis"] else n for i, n in enumerate(x))
    if node.op in REDUCTIONS:
        return x, result
    terms = (*x[:2], *(n for (walk,) in walks_of(node) for n in (walk.places, walk.taps)))
    return terms, (*x[:2], *(n for side in result[2:] for n in (side, 1)))


class Arguments:
    """The tensors of one kernel, its result first, and the nodes that it computes by their ids."""

    def __init__(self, result: Value, nodes: Mapping[int, Node], memory: Memory) -> None:
        self.values, self.nodes, self.memory = [result], nodes, memory
        self.visits: dict[int, int] = collections.Counter()
        """How many elements of each of the nodes it computes."""
        self.staged: Mapping[int, View] = {}
        """Where an earlier stage has put a padded tensor."""

    def take(self, holder: Value, view: View) -> Operand:
        """Each use of a tensor is an argument of its own, since a constant may be packed for it."""
        self.values.append(holder)
        return Operand(len(self.values) - 1, view)


class Expression:
    """The loop runs over the results of its `anchors`, or else over the terms of its reductions.

    `groups` has no stride along what is reduced, and `fit` is that of the value.
    """

    def __init__(self, value: Value, arguments: Arguments) -> None:
        self.value, self.arguments, self.nodes = value, arguments, arguments.nodes
        found = self._reached()
        self.anchors = [node for node in found if is_anchor(node)]
        self.padding = next((node for node in found if node.op == "nn.pad"), None)
        self.reductions = [node for node in found if reduces(node)]
        cores = {node.outputs[0].id for node in self.anchors + self.reductions}
        cores |= {node.inputs[0].id for node in self.reductions if node.op in REDUCTIONS}
        self.fit = ordered = self._in_order_of(cores) if cores else View.flat
        self.size, self.groups = value.size, View.plain([value.size])
        if self.reductions:
            terms, totals = group_shapes(self.reductions[0])
            self.size, self.groups = math.prod(terms), _groups(self.reductions[0])
            if value.size == math.prod(totals):
                self.fit = lambda view: ordered(view).reshaped(totals).broadcast(terms).flat()
            elif value.size != self.size:
                raise Unviewable
        if len(self.reductions) > 1 and any(node.op in SCANS for node in self.reductions):
            raise Unviewable
        windows = (node for node in self.reductions if _is_windowed(node))
        if self.padding and self.padding.outputs[0] not in (node.inputs[0] for node in windows):
            raise Unviewable
        self._steps: list[Step] = []
        self._known: dict[tuple[int, View], int] = {}
        self._handed: Mapping[int, Operand] = {}

    def formula(self, target: Operand, handed: Mapping[int, Operand]) -> Formula:
        """An anchor is loaded if it is in `handed`, and is otherwise the stage's own."""
        self._handed = handed
        if self._position(self.value, self.fit, self.value.size) != len(self._steps) - 1:
            raise Unviewable
        return Formula(tuple(self._steps), target._replace(view=self.fit(target.view)))

    def scattering(self, node: Node, target: Operand) -> Formula:
        """The formula that puts a scatter's updates into the target, which holds its data."""
        (_, indices, updates), axis, dtype = node.inputs, node.attrs["axis"], node.dtype
        if self.anchors or self.reductions or self.padding:
            raise Unviewable
        index, new = (self._position(x, View.flat, x.size) for x in (indices, updates))
        view, axes = target.view.reshaped(self.value.shape), range(len(indices.shape))
        for other in set(axes) - {axis}:
            view = view.sliced(other, range(indices.shape[other]))
        target = target._replace(view=view.looked_up(axis, index, [indices.shape[axis]]).flat())
        if (how := node.attrs["reduction"]) != "update":
            old = self._add(Step("load", (index,), source=target, dtype=dtype))
            new = self._add(Step(_COMBINED_BY[how], (old, new), dtype=dtype))
        if how == "mean":
            half = self._add(Step("number", number=0.5, dtype=dtype))
            new = self._add(Step("multiply", (new, half), dtype=dtype))
        self._add(Step(SCATTER, (new,), dtype=dtype))
        frame = framed(indices.shape, axes[:axis], [axis], axes[axis + 1 :])
        return Formula(tuple(self._steps), target).viewed(frame)

    def _reached(self) -> list[Node]:
        found, waiting = {}, [self.value]
        while waiting:
            if (id_ := waiting.pop().id) in self.nodes and id_ not in found:
                found[id_] = node = self.nodes[id_]
                waiting += () if is_anchor(node) or node.op == "nn.pad" else node.inputs
        return [found[id_] for id_ in sorted(found)]

    def _in_order_of(self, cores: set[int]) -> Fit:
        """A transposition on the way from a core to the value is undone in the target."""
        waiting: list[tuple[Value, Fit]] = [(self.value, View.flat)]
        seen = set()
        while waiting and waiting[-1][0].id not in cores:
            value, fit = waiting.pop()
            if (node := self.nodes.get(value.id)) and value.id not in seen:
                seen.add(value.id)
                alike = (x for x in node.inputs if x.size == value.size and node.op not in LOOKUPS)
                waiting += [(x, _through(node, x, fit)) for x in alike]
        if not waiting:
            return View.flat
        (digits,) = waiting[-1][1](View.plain([self.value.size])).axes
        order = sorted(range(len(digits)), key=lambda i: -digits[i][1])
        return lambda view: view.reshaped([extent for extent, _ in digits]).grouped(order)

    def _position(self, value: Value, fit: Fit, count: int) -> int:
        """That of the step which gives a value, where it is needed `count` times."""
        node = self.nodes.get(value.id)
        if staged := self.arguments.staged.get(value.id):
            return self._add(Step("load", source=Operand(STAGED, fit(staged)), dtype=value.dtype))
        if node and node.op in VIEWS:
            return self._position(node.inputs[0], _through(node, node.inputs[0], fit), count)
        holder, view = (
            (value, View.plain([value.size])) if node else self.arguments.memory.find(value)
        )
        if (key := (value.id, view := fit(view))) not in self._known:
            if len(self._steps) > _MOST_STEPS:
                raise Unviewable
            self._known[key] = (
                self._compute(node, fit, view, count) if node else self._load(holder, view)
            )
            self.arguments.visits[value.id] += count
        return self._known[key]

    def _load(self, holder: Value, view: View) -> int:
        """A NaN and a negative zero are no "number", since kernels are told apart by equality."""
        if holder.kind == "constant" and holder.size == 1 and holder.data is not None:
            number = holder.data.item()
            if number == number and str(number) != "-0.0":
                return self._add(Step("number", number=number, dtype=holder.dtype))
        indices = tuple(position for position, _ in view.lookups)
        return self._add(
            Step("load", indices, 0.0, self.arguments.take(holder, view), holder.dtype)
        )

    def _compute(self, node: Node, fit: Fit, view: View, count: int) -> int:
        result, dtype = node.outputs[0], node.outputs[0].dtype
        if node.op in ELEMENTWISE:
            operands = [self._position(x, _through(node, x, fit), count) for x in node.inputs]
            return self._add(Step(node.op, tuple(operands), dtype=dtype))
        if node.op in LOOKUPS:
            return self._look_up(node, fit, count)
        is_whole = is_anchor(node) or node.op in SCANS
        if view != (View.plain([self.size]) if is_whole else self.groups):
            raise Unviewable
        if is_anchor(node):
            source = self._handed.get(result.id)
            return self._add(Step("load" if source else "own", source=source, dtype=dtype))
        if not reduces(node) or _groups(node) != self.groups:
            raise Unviewable
        if _is_windowed(node):
            return self._window(node)
        return self._add(
            Step(node.op, (self._position(node.inputs[0], View.flat, self.size),), dtype=dtype)
        )

    def _look_up(self, node: Node, fit: Fit, count: int) -> int:
        (table, indices), shape, axis = node.inputs, node.outputs[0].shape, node.attrs["axis"]
        if node.op == "take":
            found, spread = indices.shape, (*indices.shape, *[1] * len(table.shape[axis + 1 :]))
        else:
            found, spread = shape[axis : axis + 1], shape
        index = self._position(indices, lambda v: fit(v.reshaped(spread).broadcast(shape)), count)
        return self._position(
            table, lambda v: fit(v.reshaped(table.shape).looked_up(axis, index, found)), count
        )

    def _window(self, node: Node) -> int:
        (x, *weights), (terms, _), dtype = node.inputs, group_shapes(node), node.dtype
        walks = [walk for (walk,) in walks_of(node)]
        term = self._position(x, lambda v: walked(v.reshaped(x.shape), walks).flat(), self.size)
        taps = (x.shape[1], *(n for walk in walks for n in (1, walk.taps)))
        for weight in weights:
            factor = self._position(
                weight, lambda v: v.reshaped(taps).broadcast(terms).flat(), self.size
            )
            term = self._add(Step("multiply", (term, factor), dtype=dtype))
        if math.prod(taps[1:]) == 1:  # A stage with no groups must have no reduction.
            return term
        total = self._add(Step("max" if "max" in node.op else "sum", (term,), dtype=dtype))
        if "avg" not in node.op:
            return total
        count = self._add(Step("number", number=math.prod(taps[1:]), dtype=dtype))
        return self._add(Step("divide", (total, count), dtype=dtype))

    def _add(self, step: Step) -> int:
        self._steps.append(step)
        return len(self._steps) - 1


def _groups(node: Node) -> View:
    terms, totals = group_shapes(node)
    return View.plain(totals).broadcast(terms).flat()


def _through(node: Node, operand: Value, fit: Fit) -> Fit:
    """The fit of an operand of a view or of an elementwise operator, from that of its result."""
    result = node.outputs[0]
    if node.op in VIEWS and node.op not in RESHAPES:
        return lambda view: fit(viewed(node, result, view.reshaped(operand.shape)))
    if operand.size == result.size:
        return fit
    return lambda view: fit(view.reshaped(operand.shape).broadcast(result.shape))
