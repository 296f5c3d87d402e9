"""Which nodes go into which kernel in Optimize-v2, decided edge by edge from the outputs back.

A value is stored, or else every kernel that reads it computes it: it is fused into its one reader,
or recomputed by several. A view is read in place wherever that is possible.
"""

from __future__ import annotations

import collections
import dataclasses
import heapq
from collections.abc import Mapping
from typing import NamedTuple

from relay_gym.compilers.kernels.stages import ELEMENTWISE, Sweep
from relay_gym.compilers.kernels.views import Unviewable
from relay_gym.compilers.tuning.tiled.describing import PARTS, Call, Group, describe
from relay_gym.compilers.tuning.tiled.expressions import LOOKUPS, is_anchor, reduces
from relay_gym.compilers.tuning.tiled.memory import VIEWS, Memory
from relay_gym.compilers.tuning.tiled.primitives import is_primitive
from relay_gym.graph.ir import Graph, Node, Value

STORE, FUSE, RECOMPUTE = "store", "fuse", "recompute"

_MOST_NODES = 96
_MOST_READERS = 6
_PLAIN = Memory({}, {})


class Reader(NamedTuple):
    """A kernel as it is so far."""

    group: Group
    call: Call


class Edge(NamedTuple):
    """A value that may be stored or not."""

    node: Node
    position: int
    """Of the node in its graph."""
    before: tuple[Reader, ...]
    after: tuple[Reader, ...]
    """The kernels that read it, if it is stored and if it is not."""

    @property
    def value(self) -> Value:
        return self.node.outputs[0]

    @property
    def key(self) -> str:
        return f"%{self.position}"

    @property
    def name(self) -> str:
        return self.node.op.removeprefix("nn.")

    @property
    def sizes(self) -> str:
        return "x".join(map(str, self.value.shape))

    @property
    def choice(self) -> str:
        """The one besides storing."""
        return RECOMPUTE if self.after[1:] else FUSE

    @property
    def visits(self) -> int:
        """How many elements of it the readers would compute."""
        return sum(reader.call.visits[self.value.id] for reader in self.after)


class Flow:
    """What follows from a graph alone."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.users: dict[int, set[int]] = collections.defaultdict(set)
        """For each value, the first results of the nodes that use it. -1 is the caller."""
        self.follows_anchor: set[int] = set()
        for value in graph.outputs:
            self.users[value.id].add(-1)
        for node in graph.nodes:
            for value in node.inputs:
                self.users[value.id].add(_id(node))
            if is_anchor(node) or any(x.id in self.follows_anchor for x in node.inputs):
                self.follows_anchor.add(_id(node))

    def chain(self, node: Node) -> dict[int, Node]:
        """The node, with those that lead from anchors to it and to nothing else."""
        found, waiting = dict[int, Node](), [-_id(node)]
        while waiting and len(found) < _MOST_NODES:
            id_ = -heapq.heappop(waiting)
            if id_ in found or (found and not self.users[id_] <= found.keys()):
                continue
            if is_primitive(each := self.graph.producers[id_]):
                found[id_] = each
                for value in () if is_anchor(each) else each.inputs:
                    if value.id in self.follows_anchor:
                        heapq.heappush(waiting, -value.id)
        return found if any(map(is_anchor, found.values())) else {_id(node): node}


@dataclasses.dataclass(frozen=True)
class Fusion:
    """The decisions so far, about all nodes from `position` on."""

    flow: Flow
    position: int
    kernels: Mapping[int, Reader]
    """By the id of the value that each stores."""
    homes: Mapping[int, tuple[int, ...]]
    """For each node, the kernels that compute it. It has none if it is left to TVM."""
    edge: Edge | None = None
    """The one that is to be decided, until all are."""

    @staticmethod
    def start(graph: Graph) -> Fusion:
        return Fusion(Flow(graph), len(graph.nodes), {}, {-1: ()}).after(STORE)

    def after(self, choice: str) -> Fusion:
        """At the next edge that has a choice."""
        kernels, homes, position, edge = (
            dict(self.kernels),
            dict(self.homes),
            self.position,
            self.edge,
        )

        def inline(readers: tuple[Reader, ...]) -> None:
            for reader in readers:
                for id_ in reader.group.nodes.keys() - kernels[reader.group.result.id].group.nodes:
                    homes[id_] = tuple(each.group.result.id for each in readers)
                kernels[reader.group.result.id] = reader

        def store(node: Node) -> None:
            alone = is_primitive(node) and joined(Group("", node.outputs[0], {}), {_id(node): node})
            homes[_id(node)] = (_id(node),) if alone else ()
            kernels.update({_id(node): alone} if alone else {})

        if edge:
            store(edge.node) if choice == STORE else inline(edge.after)
        while position:
            node = self.flow.graph.nodes[position := position - 1]
            if _id(node) in homes:
                continue
            if not (edge := self._edge(position, kernels, homes)):
                store(node)
            elif node.op in VIEWS:
                inline(edge.after)
            else:
                return Fusion(self.flow, position, kernels, homes, edge)
        return Fusion(self.flow, 0, kernels, homes)

    def _edge(
        self, position: int, kernels: Mapping[int, Reader], homes: Mapping[int, tuple[int, ...]]
    ) -> Edge | None:
        """A sweep can take in a convolution only together with all that lies between them."""
        node = self.flow.graph.nodes[position]
        places = [homes[user] for user in self.flow.users[_id(node)]]
        before = tuple(kernels[id_] for id_ in sorted({id_ for each in places for id_ in each}))
        is_few = len(before) <= _MOST_READERS or node.op in VIEWS
        if not (is_primitive(node) and all(places) and is_few):
            return None
        nodes = {_id(node): node}
        if isinstance(before[0].call.kernel.stages[0], Sweep) and node.op in ELEMENTWISE:
            is_image = any(
                is_anchor(n) and node.outputs[0] in n.inputs for n in before[0].group.nodes.values()
            )
            nodes = self.flow.chain(node) if is_image else nodes
        after = tuple(filter(None, (joined(reader.group, nodes) for reader in before)))
        return Edge(node, position, before, after) if len(after) == len(before) else None


def joined(group: Group, nodes: Mapping[int, Node]) -> Reader | None:
    """The kernel that also computes these nodes, if there is one."""
    nodes = dict(sorted({**group.nodes, **nodes}.items()))
    main = [
        n.op for n in nodes.values() if is_anchor(n) or reduces(n) or n.op in (*PARTS, *LOOKUPS)
    ]
    names = dict.fromkeys(op.removeprefix("nn.") for op in main or [nodes[group.result.id].op])
    group = Group("+".join(names), group.result, nodes)
    try:
        return Reader(group, describe(group, _PLAIN, False)) if len(nodes) <= _MOST_NODES else None
    except Unviewable:
        return None


def _id(node: Node) -> int:
    return node.outputs[0].id
