"""Build a graph one operation at a time. Every operation is type-checked as it is added."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from relay_gym.core.errors import TypeCheckError, UsageError, unknown, whole_number
from relay_gym.graph.ir import DTYPES, Array, Attrs, Graph, Kind, Node, TensorType, Value
from relay_gym.graph.operators import OPERATORS, get_operator
from relay_gym.graph.operators.registry import MAX_RANK


class GraphBuilder:
    """Grows a graph, from nothing or from the values and nodes of `start`.

    >>> builder = GraphBuilder()
    >>> x = builder.input("x", (2, 3))
    >>> builder.build([builder.call("nn.softmax", x, axis=0)])
    <Graph of 1 operators -> Tensor[(2, 3), float32]>
    """

    def __init__(self, start: Graph | None = None) -> None:
        self.values: list[Value] = list(start.values) if start else []
        self.nodes: list[Node] = list(start.nodes) if start else []
        self.producers: dict[int, Node] = dict(start.producers) if start else {}
        self._kept = start.outputs if start else ()
        self._inherited = len(self.nodes)
        self._names = {value.name for value in self.values}
        self._dims = dict(start.dims) if start else {}

    def input(
        self, name: str, shape: Iterable[int], dtype: str = "float32", symbols: Sequence[str] = ()
    ) -> Value:
        """A value that each run supplies.

        With `symbols` such as `("batch", "")`, the compiler is not told the named sizes.
        """
        shape, symbols = tuple(shape), tuple(symbols) if any(symbols) else ()
        if symbols and (len(symbols) != len(shape) or {*map(type, symbols)} != {str}):
            raise UsageError(f"the symbols of {name} must be one string for each dimension")
        return self._leaf("input", name, shape, dtype, None, symbols)

    def parameter(
        self, name: str, shape: Iterable[int], dtype: str = "float32", data: ArrayLike | None = None
    ) -> Value:
        """A weight. Without `data`, a run that does not supply it gets seeded stand-in values."""
        return self._leaf("parameter", name, shape, dtype, data)

    def constant(self, data: ArrayLike, dtype: str | None = None) -> Value:
        """A value that is part of the program. Python numbers get 32 bits, as in Relay."""
        array = np.asarray(data)
        if dtype is None and not isinstance(data, np.ndarray | np.generic):
            dtype = {"f": "float32", "i": "int32"}.get(array.dtype.kind)
        return self._leaf("constant", "", array.shape, dtype or array.dtype.name, array)

    def add(self, op: str, /, *operands: Value, **attrs: Any) -> tuple[Value, ...]:
        """Append an operation and return all its results."""
        for value in operands:
            known = isinstance(value, Value) and value.id < len(self.values)
            if not known or self.values[value.id] != value:
                raise UsageError(f"{op}: the operand {value!r:.80} is not a value of this graph")
        return self.append(op, operands, *get_operator(op).check(operands, attrs))

    def call(self, op: str, /, *operands: Value, **attrs: Any) -> Value:
        """Append an operation and return its first result."""
        return self.add(op, *operands, **attrs)[0]

    def append(
        self, op: str, operands: Sequence[Value], attrs: Mapping[str, Any], types: list[TensorType]
    ) -> tuple[Value, ...]:
        """Append an operation whose attributes and result types are taken on trust."""
        results = tuple([Value(i, *type_) for i, type_ in enumerate(types, len(self.values))])
        self.values += results
        self.nodes.append(Node(op, tuple(operands), Attrs(attrs), results))
        for result in results:
            self.producers[result.id] = self.nodes[-1]
        return results

    def adopt(self, leaf: Value) -> Value:
        """Add an input, parameter or constant like one of another graph, sharing its data."""
        for symbol, size in zip(leaf.symbols, leaf.shape, strict=False):
            if symbol and self._dims.setdefault(symbol, size) != size:
                raise TypeCheckError(f"{symbol} is both {self._dims[symbol]} and {size}")
        name = leaf.name
        while name and name in self._names:
            name += "_"
        self._names.add(name)
        if leaf.id != len(self.values) or name != leaf.name:
            leaf = leaf._replace(id=len(self.values), name=name)
        self.values.append(leaf)
        return leaf

    def extend(
        self,
        graph: Graph,
        inputs: Sequence[Value] = (),
        rewrite: Callable[[Node, Sequence[Value]], Value | None] = lambda node, operands: None,
    ) -> list[Value]:
        """Append another graph, with these values for its first inputs, and return its outputs.

        `rewrite(node, operands)` may append something else in place of a node, and return its
        result. It is not asked about a node of which a result after the first is used.
        """
        known = {theirs.id: ours for theirs, ours in zip(graph.inputs, inputs, strict=False)}
        leaves = [value for value in graph.values if value.kind != "result"]
        known |= {value.id: self.adopt(value) for value in leaves if value.id not in known}
        used = {v.id for node in graph.nodes for v in node.inputs} | {v.id for v in graph.outputs}
        for node in graph.nodes:
            operands, ids = [known[v.id] for v in node.inputs], [v.id for v in node.outputs]
            if used.isdisjoint(ids[1:]) and (made := rewrite(node, operands)):
                known[ids[0]] = made
            else:
                results = self.append(node.op, operands, node.attrs, [v.type for v in node.outputs])
                known.update(zip(ids, results, strict=True))
        return [known[value.id] for value in graph.outputs]

    def build(self, outputs: Iterable[Value] | None = None) -> Graph:
        """The graph so far.

        By default its outputs are the new results that nothing uses, after those outputs of the
        starting graph that nothing new uses.
        """
        if outputs is None:
            new = self.nodes[self._inherited :]
            used = {value.id for node in new for value in node.inputs}
            results = [value for node in new for value in main_results(node)]
            outputs = [value for value in (*self._kept, *results) if value.id not in used]
        return Graph(tuple(self.values), tuple(self.nodes), tuple(outputs))

    def copy(self) -> GraphBuilder:
        twin = copy.copy(self)
        twin.values, twin.nodes = self.values.copy(), self.nodes.copy()
        twin.producers, twin._names = self.producers.copy(), self._names.copy()
        twin._dims = self._dims.copy()
        return twin

    def _leaf(
        self,
        kind: Kind,
        name: str,
        shape: Iterable[int],
        dtype: str,
        data: ArrayLike | None,
        symbols: tuple[str, ...] = (),
    ) -> Value:
        if kind != "constant" and (not name or name in self._names):
            raise UsageError(f"each {kind} needs a name of its own, not {name!r}")
        if dtype not in DTYPES:
            raise TypeCheckError(str(unknown("dtype", dtype, DTYPES)))
        dims = tuple(whole_number(f"a dimension of {name or 'a constant'}", d, 1) for d in shape)
        if len(dims) > MAX_RANK:
            raise TypeCheckError(f"{name} has rank {len(dims)}, and the limit is {MAX_RANK}")
        array: Array | None = None
        if data is not None:
            array = np.array(data, dtype, order="C")
            array.flags.writeable = False
            if array.shape != dims:
                raise TypeCheckError(f"the data of {name} has the shape {array.shape}, not {dims}")
        return self.adopt(Value(len(self.values), dims, str(dtype), kind, name, array, symbols))


def main_results(node: Node) -> tuple[Value, ...]:
    """A node's results without its by-products, such as a batch norm's running statistics."""
    return node.outputs[:1] if OPERATORS[node.op].by_products else node.outputs


def free_attrs(node: Node) -> dict[str, Any]:
    """A node's attributes without those that merely repeat its operands' shapes."""
    implied = get_operator(node.op).implied
    repeated = implied(*node.inputs, **node.attrs) if implied else {}
    return {name: value for name, value in node.attrs.items() if name not in repeated}
