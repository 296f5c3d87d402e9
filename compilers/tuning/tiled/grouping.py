"""Which nodes of a simplified graph go into which kernel."""

from __future__ import annotations

import collections
import contextlib
import heapq
import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from relay_gym.compilers.kernels.stages import REDUCTIONS
from relay_gym.compilers.kernels.views import Unviewable
from relay_gym.compilers.tuning.tiled.describing import (
    MATRIX_PRODUCTS,
    POOLS,
    RESHAPES,
    VIEWS,
    Call,
    Chain,
    Memory,
    describe,
    image_layout,
    is_depthwise,
)
from relay_gym.compilers.tuning.tiled.simplifying import is_ordinary
from relay_gym.graph.ir import Graph, Node, Value

ELEMENTWISE = (
    *("add", "subtract", "multiply", "divide", "maximum", "minimum"),
    *("abs", "sqrt", "log", "exp", "erf", "tanh", "sigmoid"),
)
FUSIONS = ("epilogues", "views", "norms", "attention", "pools", "depthwise", "fast_math")
_ANCHORS = (*MATRIX_PRODUCTS, "nn.conv2d", *POOLS, "concatenate")
_LONGEST_CHAIN = 40
_MOST_PARTS = 32

Group = tuple[Chain, ...]
"""The nodes of one kernel. Only the last has a result that others use."""


class Grouping(NamedTuple):
    graph: Graph
    groups: tuple[Group, ...]
    """In the order in which they run."""
    views: Mapping[int, Node]
    fast_math: bool

    def call(self, group: Group, layouts: Mapping[int, int]) -> Call:
        return describe(group, Memory(self.views, layouts), self.fast_math)


def group_nodes(graph: Graph, uses: Collection[str]) -> Grouping:
    """`uses` are those of `FUSIONS` that may be made."""
    grouper = _Grouper(graph, uses)
    ordinary = [node for node in graph.nodes if is_ordinary(node)]
    anchors = [node for node in ordinary if node.op in _ANCHORS and len(node.inputs) <= _MOST_PARTS]
    others = [node for node in ordinary if node.op in ELEMENTWISE or _reduces_rows(node)]
    groups = [group for node in anchors + others if (group := grouper.start_at(node))]
    groups.sort(key=lambda group: group[-1].result.id)
    return Grouping(graph, tuple(groups), grouper.views, "fast_math" in uses)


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

    def start_at(self, node: Node) -> Group | None:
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

    def _extended(self, group: Group, node: Node) -> Group | None:
        for chain in reversed(list(self._chains(node, is_first=not group))):
            made = {_id(member) for each in (*group, chain) for member in each.nodes}
            views = {id_: maker for id_, maker in self.views.items() if id_ not in made}
            with contextlib.suppress(Unviewable):
                describe((*group, chain), Memory(views, {}), False)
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
