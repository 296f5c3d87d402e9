"""GenCoG's measures of a run of graphs: operator coverage, vertex diversity and edge diversity."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable

from relay_gym.graph.ir import Graph, Node
from relay_gym.graph.operators import Operator


def configuration(node: Node) -> Hashable:
    """The shapes of an operation's data operands, and its attributes other than floats."""
    # As in GenCoG, the further operands of a neural-network operator count as weights.
    data = node.inputs[:1] if node.op.startswith("nn.") else node.inputs
    attrs = [value for value in node.attrs.values() if type(value) is not float]
    return (*[value.shape for value in data], *attrs)


def pairs(graph: Graph) -> set[tuple[str, str]]:
    """The graph's (producer, consumer) pairs of operators."""
    producers = graph.producers
    return {(producers[v.id].op, n.op) for n in graph.nodes for v in n.inputs if v.id in producers}


class Diversity:
    """The measures over the graphs added so far. Operators outside the set are left out."""

    def __init__(self, operators: Iterable[Operator]) -> None:
        self.uses: Counter[str] = Counter()
        self._sizes = {operator.name: operator.configurations for operator in operators}
        self._configurations: dict[str, set[Hashable]] = {name: set() for name in self._sizes}
        self._pairs: set[tuple[str, str]] = set()

    def add(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.op in self._sizes:
                self.uses[node.op] += 1
                self._configurations[node.op].add(configuration(node))
        self._pairs.update(pair for pair in pairs(graph) if all(op in self._sizes for op in pair))

    @property
    def op_coverage(self) -> float:
        """The share of the operators that were used."""
        return len(self.uses) / len(self._sizes)

    @property
    def vertex_diversity(self) -> float:
        """The mean over operators of min(1, distinct configurations / nominal configurations)."""
        shares = [min(1, len(self._configurations[op]) / size) for op, size in self._sizes.items()]
        return sum(shares) / len(shares)

    @property
    def edge_diversity(self) -> float:
        """Distinct producer-consumer pairs over the square of the operator count."""
        return len(self._pairs) / len(self._sizes) ** 2
