"""The topology-first baseline of Luo et al., "Graph-based Fuzz Testing for Deep Learning
Inference Engines" (ICSE 2021).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from relay_gym.core.errors import UsageError, look_up
from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.choices import Choices, Scope
from relay_gym.graph.construction import Vocabulary
from relay_gym.graph.generators.base import Generator, Sample, T
from relay_gym.graph.ir import DTYPES, FLOATS, NUMBERS, Shape, Value
from relay_gym.graph.operators import Operator

Edges = list[tuple[int, int]]


def _residual_network(nodes: int, random: Callable[[], float]) -> Edges:
    """A chain, in which each node adds a forward edge with probability 0.5."""
    edges = [(node, node + 1) for node in range(nodes - 1)]
    for node in range(nodes - 2):
        if random() < 0.5:
            edges.append((node, node + 2 + int(random() * (nodes - node - 2))))
    return edges


def _watts_strogatz(nodes: int, random: Callable[[], float]) -> Edges:
    """A ring (k=2) whose edges are rewired with probability 0.5, and then directed by index."""
    import networkx  # It is slow to import, and only this topology needs it.

    if nodes < 3:
        return _residual_network(nodes, random)
    ring = networkx.watts_strogatz_graph(nodes, 2, 0.5, seed=int(random() * 2**32))
    return sorted((min(edge), max(edge)) for edge in ring.edges)


TOPOLOGIES = {"ws": _watts_strogatz, "rn": _residual_network}
_JOINS = {
    "add": NUMBERS,
    "subtract": NUMBERS,
    "multiply": DTYPES,
    "divide": NUMBERS,
    "maximum": DTYPES,
    "minimum": DTYPES,
    "power": FLOATS,
}


class GraphFuzzGenerator(Generator):
    """Draws a topology of `max_ops` nodes, and then an operator for each node by its in-degree.

    Reshapes, pads and slices are added wherever shapes do not fit, so a graph has more than
    `max_ops` operations. It has a single dtype.
    """

    def __init__(self, vocabulary: Vocabulary, max_ops: int, seed: int, model: str = "ws") -> None:
        super().__init__(vocabulary, max_ops, seed)
        self._topology = look_up("topology model", model, TOPOLOGIES)

    def __next__(self) -> Sample:
        builder, bounds = GraphBuilder(), self.vocabulary.bounds
        sources: list[list[int]] = [[] for _ in range(self.max_ops)]
        for producer, consumer in self._topology(self.max_ops, self.random):
            sources[consumer].append(producer)
        scope = Scope(bounds, (), 0)
        data = builder.adopt(
            self._run(scope.input(self.vocabulary.input_ranks, self.pick(bounds.dtypes)))
        )
        results: list[Value] = []
        for nodes in sources:
            operands = [results[node] for node in nodes] or [data]
            result = (self._single if len(operands) == 1 else self._join)(builder, *operands)
            same = result.dtype == data.dtype
            results.append(result if same else builder.call("cast", result, dtype=data.dtype))
        return Sample(builder.build())

    def _single(self, builder: GraphBuilder, x: Value) -> Value:
        """Any operator, with new weights for its other operands."""
        operators = [op for op in self.vocabulary.operators if self._ranks(op, x.dtype)]
        if not operators:
            raise UsageError(f"no operator of the set takes {x.dtype}")
        operator = self.pick(operators)
        if not operator.generates(len(x.shape), x.dtype, self.vocabulary.bounds.rank):
            shape = _with_rank(x.shape, self.pick(self._ranks(operator, x.dtype)))
            x = builder.call("reshape", x, newshape=shape)
        assert operator.choices is not None
        scope = Scope(self.vocabulary.bounds, (), len(builder.values))
        operands, attrs = self._run(operator.choices(scope, x))
        for value in scope.new_values:
            builder.adopt(value)
        return builder.call(operator.name, *operands, **attrs)

    def _join(self, builder: GraphBuilder, first: Value, *others: Value) -> Value:
        """A binary operator for two operands, or a concatenation for any number."""
        shape = list(first.shape or (1,))
        joins = [name for name in _JOINS if name in self.vocabulary.index and len(others) == 1]
        joins = [name for name in joins if first.dtype in _JOINS[name]]
        name = self.pick([*joins, "concatenate"])
        while name == "concatenate" and max(shape) > 1 and self._too_large(shape, len(others) + 1):
            shape[shape.index(max(shape))] //= 2
        operands = [_mended(builder, value, tuple(shape)) for value in (first, *others)]
        attrs = {"axis": self.pick(range(len(shape)))} if name == "concatenate" else {}
        return builder.call(name, *operands, **attrs)

    def _too_large(self, shape: Sequence[int], count: int) -> bool:
        return math.prod(shape) * count > self.vocabulary.bounds.size

    def _ranks(self, operator: Operator, dtype: str) -> list[int]:
        ranks = self.vocabulary.input_ranks
        return [rank for rank in ranks if operator.generates(rank, dtype, ranks[-1])]

    def _run(self, choices: Choices[T]) -> T:
        """Take every choice at random."""
        try:
            choice = next(choices)
            while True:
                choice = choices.send(self.pick(choice.options))
        except StopIteration as stop:
            result: T = stop.value
            return result


def _with_rank(shape: Shape, rank: int) -> Shape:
    """Leading dimensions are merged, or ones are put in front."""
    merged = max(len(shape) - rank + 1, 0)
    return (*[1] * (rank - len(shape) - (not merged)), math.prod(shape[:merged]), *shape[merged:])


def _mended(builder: GraphBuilder, x: Value, shape: Shape) -> Value:
    """`x` reshaped, sliced and padded, as far as needed, to `shape`."""
    if len(x.shape) != len(shape):
        x = builder.call("reshape", x, newshape=_with_rank(x.shape, len(shape)))
    if (kept := tuple(map(min, x.shape, shape))) != x.shape:
        x = builder.call("strided_slice", x, begin=[0] * len(kept), end=kept)
    if kept != shape:
        widths = [(0, wanted - dim) for wanted, dim in zip(shape, kept, strict=True)]
        x = builder.call("nn.pad", x, builder.constant(np.zeros((), x.dtype)), pad_width=widths)
    return x
