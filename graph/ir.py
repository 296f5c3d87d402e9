"""The immutable typed graph."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, NoReturn

from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]
Kind = Literal["input", "parameter", "constant", "result"]

FLOATS = ("float16", "float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
NUMBERS = FLOATS + INTEGERS
DTYPES = (*NUMBERS, "bool")


class TensorType(NamedTuple):
    """A static shape and an element type, named as in NumPy."""

    shape: Shape
    dtype: str

    def __str__(self) -> str:
        return f"Tensor[({', '.join(map(str, self.shape))}), {self.dtype}]"


class Attrs(dict[str, Any]):
    """An operation's attributes: complete, in declared order, and read-only."""

    __slots__ = ()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("attributes are read-only")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type[Attrs], tuple[Mapping[str, Any]]]:
        return Attrs, (dict(self),)


class Value(NamedTuple):
    """One tensor of a graph. `id` is its position in `Graph.values`.

    An input gets its data at each run. A parameter is a weight: it has a name, by which a run
    may replace it, and may carry `data`. A constant's `data` is part of the program. A result
    comes from a node.

    If some of an input's sizes are unknown to the compiler, `symbols` has a name for each such
    dimension and "" for the others. `shape` then holds the sizes that they have for now.
    """

    id: int
    shape: Shape
    dtype: str
    kind: Kind = "result"
    name: str = ""
    data: Array | None = None
    symbols: tuple[str, ...] = ()

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Value) and self[:5] == other[:5]

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self[:5])

    def __repr__(self) -> str:
        return f"<{self.kind} %{self.name or self.id}: {self.type}>"


class Node(NamedTuple):
    """One use of an operator."""

    op: str
    inputs: tuple[Value, ...]
    attrs: Attrs
    outputs: tuple[Value, ...]

    @property
    def dtype(self) -> str:
        """That of its first operand, or of its result if it has none."""
        return (self.inputs or self.outputs)[0].dtype


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A well-typed program. `GraphBuilder` makes one; nodes stand in the order of execution.

    Graphs are equal when their `structural_hash` is.
    """

    values: tuple[Value, ...] = ()
    nodes: tuple[Node, ...] = ()
    outputs: tuple[Value, ...] = ()

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(value for value in self.values if value.kind == "input")

    @cached_property
    def parameters(self) -> tuple[Value, ...]:
        return tuple(value for value in self.values if value.kind == "parameter")

    @cached_property
    def constants(self) -> tuple[Value, ...]:
        return tuple(value for value in self.values if value.kind == "constant")

    @cached_property
    def dims(self) -> Mapping[str, int]:
        """The present size of each symbol."""
        pairs = (zip(value.symbols, value.shape, strict=False) for value in self.inputs)
        return {name: size for each in pairs for name, size in each if name}

    @cached_property
    def producers(self) -> Mapping[int, Node]:
        """The node that makes each result, by the result's id."""
        return {value.id: node for node in self.nodes for value in node.outputs}

    def with_values(self, values: Iterable[Value]) -> Graph:
        """The graph with each of these in place of the value with its id, unchecked."""
        new = list(self.values)
        for value in values:
            new[value.id] = value

        def renewed(old: Iterable[Value]) -> tuple[Value, ...]:
            return tuple(new[value.id] for value in old)

        nodes = (
            n._replace(inputs=renewed(n.inputs), outputs=renewed(n.outputs)) for n in self.nodes
        )
        return replace(self, values=tuple(new), nodes=tuple(nodes), outputs=renewed(self.outputs))

    def needed_for(self, outputs: Iterable[Value]) -> Graph:
        """The graph with these outputs, and only the operations that lead to them.

        All values stay, so that each keeps its id.
        """
        outputs, nodes = tuple(outputs), []
        needed = {value.id for value in outputs}
        for node in reversed(self.nodes):
            if any(value.id in needed for value in node.outputs):
                nodes.append(node)
                needed.update(value.id for value in node.inputs)
        return Graph(self.values, tuple(reversed(nodes)), outputs)

    @cached_property
    def structural_hash(self) -> str:
        """The same in every process, and blind to names and to the data of parameters."""
        arguments = self.inputs + self.parameters
        results = [value for node in self.nodes for value in node.outputs]
        label: dict[int, object] = {v.id: i for i, v in enumerate([*arguments, *results])}
        label.update((value.id, _data_hash(value)) for value in self.constants)
        structure = (
            [(value.kind, value.shape, value.dtype) for value in arguments],
            [(n.op, [label[v.id] for v in n.inputs], sorted(n.attrs.items())) for n in self.nodes],
            [label[value.id] for value in self.outputs],
        )
        numbers = {name: number for number, name in enumerate(self.dims)}
        symbols = [[numbers.get(name) for name in value.symbols] for value in self.inputs]
        return _hash(repr((structure, symbols) if numbers else structure).encode())

    @cached_property
    def content_hash(self) -> str:
        """`structural_hash` together with the names and the data of parameters."""
        arguments = [(v.name, _data_hash(v), *v.symbols) for v in self.inputs + self.parameters]
        return _hash(repr((self.structural_hash, arguments)).encode())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.structural_hash == other.structural_hash

    def __hash__(self) -> int:
        return hash(self.structural_hash)

    def __deepcopy__(self, memo: object) -> Graph:
        return self

    def __repr__(self) -> str:
        outputs = ", ".join(str(value.type) for value in self.outputs)
        return f"<Graph of {len(self.nodes)} operators -> {outputs}>"


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _data_hash(value: Value) -> tuple[Shape, str, str]:
    return value.shape, value.dtype, "" if value.data is None else _hash(value.data.tobytes())
