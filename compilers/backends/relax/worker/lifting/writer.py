"""What a lifting rule writes with."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from relay_gym.compilers.runtime.worker.protocol import Unsupported
from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.ir import Array, Graph, Node, Value
from relay_gym.graph.reference import evaluate

Rule = Callable[..., Any]
"""Takes a `Writer`, the operands of a Relax call, and its attributes by keyword.

A tensor is a `Value`, a tuple or a shape is a list, and a scalar is a Python number.
"""

_MOST_FOLDED = 1 << 12


class Writer:
    """Grows a graph. With `folding`, small operations on constants become constants."""

    def __init__(self, folding: bool) -> None:
        self.builder = GraphBuilder()
        self.folding = folding
        self.dtype = ""
        """What Relax infers for the result of the call that is being lifted."""

    def __call__(self, op: str, /, *operands: Value | float, **attrs: Any) -> Value:
        """The first result of an operation. A number gets the dtype of the last tensor."""
        return self.all(op, *operands, **attrs)[0]

    def all(self, op: str, /, *operands: Value | float, **attrs: Any) -> list[Value]:
        """Every result of an operation."""
        dtypes = [x.dtype for x in operands if isinstance(x, Value)]
        values = [x if isinstance(x, Value) else self.constant(x, dtypes[-1]) for x in operands]
        results = self.builder.add(op, *values, **attrs)
        if (
            self.folding
            and all(value.kind == "constant" for value in values)
            and sum(value.size for value in results) <= _MOST_FOLDED
        ):
            return [self.constant(data) for data in evaluate(self.needed_for(results))]
        return list(results)

    def constant(self, data: ArrayLike, dtype: str | None = None) -> Value:
        if 0 in np.shape(data):
            raise Unsupported("a graph cannot hold a tensor without elements")
        with np.errstate(over="ignore"):
            return self.builder.constant(data, dtype)

    def reshape(self, x: Value, shape: Iterable[int]) -> Value:
        """`x` itself, if it has that shape already."""
        shape = tuple(shape)
        return x if shape == x.shape else self("reshape", x, newshape=shape, allowzero=0 in shape)

    def broadcast(self, x: Value, shape: Iterable[int]) -> Value:
        shape = tuple(shape)
        return x if shape == x.shape else self("broadcast_to", x, shape=shape)

    def cast(self, x: Value, dtype: str | None) -> Value:
        return x if dtype in (None, x.dtype) else self("cast", x, dtype=dtype)

    def along(self, weight: Value, axes: Sequence[int], x: Value) -> Value:
        """A weight that spans some axes of `x`, shaped to broadcast against it."""
        if weight.size == 1:
            return self.reshape(weight, ())
        axes = [axis % len(x.shape) for axis in axes]
        shape = [dim if axis in axes else 1 for axis, dim in enumerate(x.shape)]
        return self.reshape(weight, shape[min(axes) :])

    def known(self, value: Value, what: str) -> Array:
        """The data of a value that follows from constants alone."""
        needed = self.needed_for([value])
        if needed.inputs or needed.parameters:
            raise Unsupported(f"{what} depends on the data, and a graph needs it in advance")
        return evaluate(needed)[0]

    def sizes(self, shape: Value | list[int]) -> list[int]:
        """A shape, which may be given as a tensor."""
        if isinstance(shape, list):
            return shape
        return [int(size) for size in self.known(shape, "a shape").ravel()]

    def finish(self, outputs: Sequence[Value]) -> Graph:
        """The graph with all its arguments. Dead code stays, unless `folding`."""
        arguments = [value for value in self.builder.values if value.name]
        nodes = self._ancestors(outputs) if self.folding else self.builder.nodes
        return _rebuilt(arguments, nodes, outputs)

    def needed_for(self, values: Sequence[Value]) -> Graph:
        """The graph that computes just these."""
        return _rebuilt([], self._ancestors(values), values)

    def _ancestors(self, values: Sequence[Value]) -> list[Node]:
        found: dict[int, Node] = {}
        waiting = list(values)
        while waiting:
            node = self.builder.producers.get(waiting.pop().id)
            if node is not None and node.outputs[0].id not in found:
                found[node.outputs[0].id] = node
                waiting += node.inputs
        return [found[key] for key in sorted(found)]


def _rebuilt(arguments: list[Value], nodes: Sequence[Node], outputs: Sequence[Value]) -> Graph:
    builder = GraphBuilder()
    new = {value.id: builder.adopt(value) for value in arguments}

    def translated(value: Value) -> Value:
        if value.id not in new:
            new[value.id] = builder.adopt(value)
        return new[value.id]

    for node in nodes:
        operands, types = [*map(translated, node.inputs)], [value.type for value in node.outputs]
        results = builder.append(node.op, operands, node.attrs, types)
        new.update(zip((value.id for value in node.outputs), results, strict=True))
    return builder.build([*map(translated, outputs)])


def twin(op: str, **renamed: str) -> Rule:
    """The rule for an operator with the same operands. `renamed` maps Relax's names to ours."""

    def rule(to: Writer, *operands: Value, **attrs: Any) -> Value | list[Value]:
        ours = {renamed.get(name, name): v for name, v in attrs.items()}
        results = to.all(op, *operands, **ours)
        return results[0] if len(results) == 1 else results

    return rule
