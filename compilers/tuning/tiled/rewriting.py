"""A graph whose groups of nodes have become calls of tiled kernels."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from relay_gym.compilers.backends.plans import CHANNELS_LAST, Machine
from relay_gym.compilers.kernels.panels import Panels, constant_panels
from relay_gym.compilers.kernels.stages import OPERATOR, Rows, Tiling
from relay_gym.compilers.kernels.views import Unviewable
from relay_gym.compilers.tuning.tiled.convolving import (
    CONVOLUTIONS,
    POOLS,
    image_layout,
    input_layout,
)
from relay_gym.compilers.tuning.tiled.describing import Call, Group, describe
from relay_gym.compilers.tuning.tiled.expressions import is_anchor
from relay_gym.compilers.tuning.tiled.memory import Memory
from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.ir import Array, Graph, Node, Value

LAYOUTS = (CHANNELS_LAST, 8, 16, 32)


class Grouping(NamedTuple):
    graph: Graph
    groups: tuple[Group, ...]
    """In the order in which they run."""
    views: Mapping[int, Node]
    """Those that belong to no group, and that kernels read through."""
    fast_math: bool

    def call(self, group: Group, layouts: Mapping[int, int]) -> Call:
        return describe(group, Memory(self.views, layouts), self.fast_math)


def _likes_channels_last(call: Call, images: Sequence[Value]) -> bool:
    """Whether a convolution's columns are the result's channels, or else those of an image are."""
    shape, stages = call.result.shape, call.kernel.stages
    if all(isinstance(stage, Rows) for stage in stages):
        joins = len(stages) > 1  # A concatenation may have more channels.
        return any(x.shape[:2] == shape[:2] or (joins and x.shape[2:] == shape[2:]) for x in images)
    return stages[-1].formula.target.view.innermost(2)[1] == math.prod(shape[2:]) > 1


class Partition:
    """The kernels that a graph's outputs need, and the nodes that are left to TVM."""

    def __init__(self, grouping: Grouping) -> None:
        self.grouping, graph = grouping, grouping.graph
        groups = {group.result.id: group for group in grouping.groups}
        self.groups: dict[int, Group] = {}
        self.plain: dict[int, Call] = {}
        """By the id of its result, the call of each kernel where no image is blocked."""
        self.rest: list[Node] = []
        needed = {value.id for value in graph.outputs}
        self._seen_by_tvm = set(needed)
        for node in reversed(graph.nodes):
            if needed.isdisjoint(value.id for value in node.outputs):
                continue
            if group := groups.get(id_ := node.outputs[0].id):
                self.groups[id_], self.plain[id_] = group, grouping.call(group, {})
                needed.update(value.id for value in self.plain[id_].arguments)
            else:
                self.rest.append(node)
                self._seen_by_tvm.update(value.id for value in node.inputs)
                needed.update(value.id for value in node.inputs)
        self.plain = dict(sorted(self.plain.items()))
        self.keys = {id_: call.kernel.key for id_, call in self.plain.items()}

    @functools.cached_property
    def possible_layouts(self) -> dict[int, list[int]]:
        """For each channel-first image that only goes from kernel to kernel."""
        readers = collections.defaultdict(set)
        for id_, call in self.plain.items():
            for value in call.arguments:
                readers[value.id].add(id_)
        nodes = (node for group in self.groups.values() for node in group.nodes.values())
        convolutions = (node for node in nodes if node.op in CONVOLUTIONS and is_anchor(node))
        padded = {(n.inputs[0].id, "pad") for n in convolutions if input_layout(n)[1] == "C"}
        images, possible = set(), collections.defaultdict(list)
        for id_, call in self.plain.items():
            group, result = self.groups[id_], call.result
            sources = [value for value in call.arguments if value.id in images]
            if group.framer:
                nodes = (n for n in group.nodes.values() if n.op in ("nn.conv2d", *POOLS))
                is_image = [bool(sources), *(image_layout(node) == "NCHW" for node in nodes)][-1]
            else:
                is_image = _likes_channels_last(call, sources) or (id_, group.name) in padded
            if not is_image or len(result.shape) not in ((4,) if group.framer else (3, 4, 5)):
                continue
            images.add(id_)
            if id_ in self._seen_by_tvm or result.shape[1] in (1, result.size // result.shape[0]):
                continue
            for layout in LAYOUTS:
                with contextlib.suppress(Unviewable):
                    for each in (id_, *readers[id_]):
                        self.grouping.call(self.groups[each], {id_: layout})
                    possible[id_].append(layout)
        return dict(possible)

    def calls(self, layouts: Mapping[str, int]) -> dict[int, Call]:
        """With these layouts for the results of the kernels that have these keys in `plain`."""
        wanted = ((id_, layouts.get(self.keys[id_], 0)) for id_ in self.possible_layouts)
        chosen = {id_: layout for id_, layout in wanted if layout in self.possible_layouts[id_]}
        calls = dict(self.plain)
        try:
            for id_, call in self.plain.items():
                if any(value.id in chosen for value in (call.result, *call.arguments)):
                    calls[id_] = self.grouping.call(self.groups[id_], chosen)
        except Unviewable:  # Layouts that are possible one by one may cut the channels at odds.
            return self.plain
        return calls

    def rewritten(
        self,
        calls: Mapping[int, Call],
        tilings: Mapping[str, Tiling],
        machine: Machine,
        pack: Callable[[Panels, Value], Array],
    ) -> Graph:
        """It has the same arguments and outputs, and only the constants that it still needs."""
        graph, builder = self.grouping.graph, GraphBuilder()
        known = {value.id: builder.adopt(value) for value in graph.inputs + graph.parameters}

        def new(value: Value) -> Value:
            return known.get(value.id) or known.setdefault(value.id, builder.adopt(value))

        steps: dict[int, Node | Call] = {**{n.outputs[0].id: n for n in self.rest}, **calls}
        for _, step in sorted(steps.items()):
            if isinstance(step, Node):
                types = [value.type for value in step.outputs]
                results = builder.append(step.op, [*map(new, step.inputs)], step.attrs, types)
                known.update(zip((value.id for value in step.outputs), results, strict=True))
                continue
            tiling = tilings.get(step.kernel.key, Tiling())
            operands = list(step.arguments)
            for position, panels in constant_panels(step.kernel, tiling).items():
                data = pack(panels, operands[position - 1])
                operands[position - 1] = Value(
                    -1, data.shape, data.dtype.name, "constant", data=data
                )
            taken = [builder.adopt(v) if v.id < 0 else new(v) for v in operands]
            attrs: dict[str, object] = {"kernel": step.kernel, "tiling": tiling, "machine": machine}
            attrs |= step.result.type._asdict()
            (known[step.result.id],) = builder.append(OPERATOR, taken, attrs, [step.result.type])
        return builder.build([new(value) for value in graph.outputs])
