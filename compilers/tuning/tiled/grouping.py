"""Which nodes of a simplified graph go into which kernel in Optimize-v1.

Stored episodes name the decisions of these kernels in turn, so they and their frames must stay.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import heapq
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from relay_gym.compilers.kernels.stages import Formula
from relay_gym.compilers.kernels.views import Unviewable, View
from relay_gym.compilers.tuning.tiled.convolving import POOLS, image_layout, is_depthwise
from relay_gym.compilers.tuning.tiled.describing import Group, describe
from relay_gym.compilers.tuning.tiled.expressions import MATRIX_PRODUCTS
from relay_gym.compilers.tuning.tiled.frames import LONGEST_ROW, Frame, framed
from relay_gym.compilers.tuning.tiled.memory import RESHAPES, VIEWS, Memory
from relay_gym.compilers.tuning.tiled.rewriting import Grouping
from relay_gym.compilers.tuning.tiled.simplifying import is_ordinary
from relay_gym.graph.ir import Graph, Node, Shape, Value

REDUCTIONS = ("sum", "max")
ELEMENTWISE = (
    *("add", "subtract", "multiply", "divide", "maximum", "minimum"),
    *("abs", "sqrt", "log", "exp", "erf", "tanh", "sigmoid"),
)
FUSIONS = ("epilogues", "views", "norms", "attention", "pools", "depthwise", "fast_math")
_ANCHORS = (*MATRIX_PRODUCTS, "nn.conv2d", *POOLS, "concatenate")
_LONGEST_CHAIN = 40
_MOST_PARTS = 32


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


Chains = tuple[Chain, ...]


def group_nodes(graph: Graph, uses: Collection[str]) -> Grouping:
    """`uses` are those of `FUSIONS` that may be made."""
    grouper = _Grouper(graph, uses)
    ordinary = [node for node in graph.nodes if is_ordinary(node)]
    anchors = [node for node in ordinary if node.op in _ANCHORS and len(node.inputs) <= _MOST_PARTS]
    others = [node for node in ordinary if node.op in ELEMENTWISE or _reduces_rows(node)]
    groups = [_group(chains) for node in anchors + others if (chains := grouper.start_at(node))]
    groups.sort(key=lambda group: group.result.id)
    return Grouping(graph, tuple(groups), grouper.views, "fast_math" in uses)


def _group(chains: Chains) -> Group:
    name = "+".join(chain.nodes[0].op.removeprefix("nn.") for chain in chains)
    nodes = {_id(node): node for chain in chains for node in chain.nodes}
    return Group(name, chains[-1].result, nodes, functools.partial(_frame, chains[0]))


def _frame(chain: Chain, memory: Memory, value: Value, formula: Formula) -> Frame:
    """The columns are the channels of a blocked image, or else the longest contiguous run."""
    if chain.anchor:  # It is a concatenation, and the value is one of its parts.
        if chain.result.id in memory.layouts:
            return framed(value.shape, (), (0, 2, 3), (1,))
        return _longest_rows(value.shape, [x.view.reshaped(value.shape) for x in formula.operands])
    first = chain.members[0]
    shape = (first.inputs if first.op in REDUCTIONS else first.outputs)[0].shape
    axes, made = range(len(shape)), {node.outputs[0] for node in chain.members}
    outside = [v for node in chain.members for v in node.inputs if v not in made]
    if any(node.op in REDUCTIONS for node in chain.members):
        return framed(shape, (), axes[:-1], axes[-1:])
    if len(shape) == 4 and any(v.id in memory.layouts for v in (*outside, chain.result)):
        return framed(shape, (), (0, 2, 3), (1,))
    alike = (node for node in chain.members if node.outputs[0].shape == shape)
    operands = (value for node in alike for value in node.inputs if value in outside)
    return _longest_rows(shape, [memory.find(value)[1].broadcast(shape) for value in operands])


def _longest_rows(shape: Shape, views: Sequence[View]) -> Frame:
    """As many of the last axes make a row as all views step through evenly."""
    axes = range(len(shape))
    start = max((axis for axis in axes if shape[axis] > 1), default=0)
    while start and math.prod(shape[start - 1 :]) <= LONGEST_ROW:
        if any(len(view.grouped(axes[start - 1 :]).axes[0]) > 1 for view in views):
            break
        start -= 1
    return framed(shape, (), axes[:start], axes[start:])


def _reduces_rows(node: Node) -> bool:
    if node.op not in REDUCTIONS or node.inputs[0].shape[-1:] <= (1,):
        return False
    return node.outputs[0].shape == (*node.inputs[0].shape[:-1], 1)


def _suits_winograd(node: Node) -> bool:
    """That method gains more than a fused sweep, which rules it out."""
    a, weight = node.attrs, node.inputs[1]
    is_plain = (a["kernel_size"], a["strides"], a["dilation"]) == ((3, 3), (1, 1), (1, 1))
    return is_plain and weight.kind == "constant" and weight.size >= 9 * 16 * a["channels"]


def _id(node: Node) -> int:
    return node.outputs[0].id


class _Grouper:
    def __init__(self, graph: Graph, uses: Collection[str]) -> None:
        self.graph, self.uses = graph, uses
        self.taken: set[int] = set()
        self.users: dict[int, set[int]] = collections.defaultdict(set)
        """For each value, the first results of the nodes that use it. -1 is the caller."""
        self.views: dict[int, Node] = {}
        for value in graph.outputs:
            self.users[value.id].add(-1)
        for node in graph.nodes:
            for value in node.inputs:
                self.users[value.id].add(_id(node))
            if "views" in uses and node.op in VIEWS and is_ordinary(node):
                for value in node.outputs:
                    with contextlib.suppress(Unviewable):
                        Memory(collections.ChainMap({value.id: node}, self.views), {}).find(value)
                        self.views[value.id] = node

    def start_at(self, node: Node) -> Chains | None:
        """The largest kernel that starts with a node."""
        if _id(node) in self.taken or not (group := self._extended((), node)):
            return None
        if follower := self._follower(group[0]):
            group = self._extended(group, follower) or group
        for chain in group:
            for member in chain.nodes:
                self.taken.add(_id(member))
                self.views.pop(_id(member), None)
        return group

    def _extended(self, group: Chains, node: Node) -> Chains | None:
        for chain in reversed(list(self._chains(node, is_first=not group))):
            made = {_id(member) for each in (*group, chain) for member in each.nodes}
            views = {id_: maker for id_, maker in self.views.items() if id_ not in made}
            with contextlib.suppress(Unviewable):
                describe(_group((*group, chain)), Memory(views, {}), False)
                return (*group, chain)
        return None

    def _follower(self, chain: Chain) -> Node | None:
        """The one user of a chain's result, if it can go on while that is in the cache."""
        anchor, users = chain.anchor, self.users[chain.result.id]
        if not anchor or len(users) != 1 or min(users) < 0 or min(users) in self.taken:
            return None
        node = self.graph.producers[min(users)]
        if not is_ordinary(node) or chain.result in node.inputs[1:]:
            return None
        if node.op in MATRIX_PRODUCTS:
            attends = any(map(_reduces_rows, chain.members)) and node.inputs[1].kind != "constant"
            return node if attends and "attention" in self.uses else None
        if anchor.op != "nn.conv2d" or anchor.attrs["groups"] > 1 or _suits_winograd(anchor):
            return None
        use = "pools" if node.op in POOLS else "depthwise" if is_depthwise(node) else ""
        letters = node.attrs.get("data_layout") or node.attrs.get("layout")
        fits = letters == image_layout(anchor) and chain.result.shape == anchor.outputs[0].shape
        return node if use in self.uses and fits else None

    def _chains(self, first: Node, is_first: bool) -> Iterator[Chain]:
        """Ever longer chains from a node, each with one result that is used outside it."""
        anchor = first if first.op in _ANCHORS else None
        shape = (first.inputs if first.op in REDUCTIONS else first.outputs)[0].shape
        grows = not anchor or ("epilogues" in self.uses and anchor.op != "concatenate")
        reduces = not anchor or (is_first and anchor.op in MATRIX_PRODUCTS and "norms" in self.uses)
        size, row = math.prod(shape), shape[-1] if shape and reduces else 0
        nodes: list[Node] = []
        made: set[int] = set()
        waiting = [_id(first)]
        while waiting and len(nodes) < (_LONGEST_CHAIN if grows else 1):
            if (id_ := heapq.heappop(waiting)) in made:
                continue
            if id_ < 0 or id_ in self.taken:
                return
            node = self.graph.producers[id_]
            if nodes and not _joins(node, [v for v in node.inputs if v.id in made], size, row):
                return
            nodes.append(node)
            made.add(id_)
            if not set(waiting) - made and node.outputs[0].size == size:
                yield Chain(anchor, tuple(nodes[bool(anchor) :]))
            for user in self.users[id_]:
                heapq.heappush(waiting, user)


def _joins(node: Node, inside: list[Value], size: int, row: int) -> bool:
    """Whether a node keeps each element in its place, or works on the one number of each row."""
    shape = node.outputs[0].shape
    if not is_ordinary(node):
        return False
    if node.op in RESHAPES:
        return inside[0].size == size
    if _reduces_rows(node):
        return inside[0].size == size and inside[0].shape[-1] == row
    if node.op not in ELEMENTWISE:
        return False
    if math.prod(shape) != size:
        return all(value.shape == shape and value.size < size for value in inside)
    for_rows = (*shape[:-1], 1) if shape[-1:] == (row,) else None
    return all(value.size == size or value.shape == for_rows for value in inside)
