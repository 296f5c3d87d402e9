"""Unknown sizes: named dimensions of inputs, which a compiler learns only when the program runs.

A graph always has whole numbers in its shapes. `Value.symbols` marks those that could have been
others, so every type rule and the reference serve symbolic programs as they are.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping

import numpy as np

from relay_gym.core.errors import TypeCheckError, UsageError, unknown, whole_number
from relay_gym.graph.builder import GraphBuilder, free_attrs
from relay_gym.graph.ir import Graph, Value

DEFAULT_SIZE = 2
MAX_SYMBOLS = 32


def checked_dims(dims: Mapping[str, int] | None, names: Collection[str] | None) -> dict[str, int]:
    """The user's sizes, each for one of `names` if those are known yet."""
    if not isinstance(dims, Mapping | None):
        raise UsageError(f"dims must be a dict such as {{'batch': 4}}, not {dims!r:.60}")
    for name in dims or {}:
        if names is not None and name not in names:
            raise unknown("dimension", name, names or ["none, as all its sizes are known"])
    return {name: whole_number(f"the size {name}", n, 1) for name, n in (dims or {}).items()}


def resized(graph: Graph, dims: Mapping[str, int]) -> Graph:
    """The same program with other sizes for some symbols, or a `TypeCheckError`.

    Values keep their ids and their ranks. An input's data is repeated or cut to fit.
    """
    builder, dims = GraphBuilder(), checked_dims(dims, graph.dims)
    for value in graph.values:
        if value.kind != "result":
            builder.adopt(_with_sizes(value, dims))
        elif value.id == len(builder.values):
            node = graph.producers[value.id]
            operands = [builder.values[operand.id] for operand in node.inputs]
            results = builder.add(node.op, *operands, **free_attrs(node))
            if [len(v.shape) for v in results] != [len(v.shape) for v in node.outputs]:
                raise TypeCheckError(f"the rank that {node.op} gives depends on the size")
    return builder.build(builder.values[value.id] for value in graph.outputs)


def sized_for(graph: Graph, inputs: object) -> Graph:
    """The graph at the sizes that some arrays, by the names of their inputs, give its symbols."""
    if not graph.dims or not isinstance(inputs, Mapping):
        return graph
    dims: dict[str, int] = {}
    for value in graph.inputs:
        with contextlib.suppress(KeyError, ValueError):  # `bind` names what is wrong with it.
            dims |= dict(zip(value.symbols, np.shape(inputs[value.name]), strict=True))
    dims.pop("", None)
    return graph if dims.items() <= graph.dims.items() else resized(graph, dims)


def both_sizes(graph: Graph) -> tuple[Graph, ...]:
    """The graph, and the same program with another size for each of its symbols.

    A symbol for which no nearby size is well-typed is fixed by the program itself, and loses its
    mark. A graph with no symbols left comes alone.
    """
    if len(graph.dims) > MAX_SYMBOLS:
        raise UsageError(f"a program is limited to {MAX_SYMBOLS} unknown sizes")
    other = graph
    for names in [list(graph.dims), *([name] for name in graph.dims)]:
        if names and all(other.dims[name] == graph.dims[name] for name in names):
            other = _moved(other, names)
    fixed = [name for name, size in graph.dims.items() if other.dims[name] == size]
    first = static(graph, fixed)
    return (first, static(other, fixed)) if first.dims else (first,)


def static(graph: Graph, names: Collection[str] | None = None) -> Graph:
    """The graph with these symbols, or by default all, fixed at their present sizes."""
    fixed = graph.dims if names is None else names
    if not fixed:
        return graph
    return graph.with_values(
        marked(value, ["" if name in fixed else name for name in value.symbols])
        for value in graph.inputs
    )


def varying(graph: Graph) -> dict[int, tuple[str, ...]]:
    """By id, the symbols that each result would need in order to become an input."""
    first, *others = both_sizes(graph)
    if not others:
        return {}
    names = {(size, others[0].dims[name]): name for name, size in first.dims.items()}

    def symbol(size: int, other: int) -> str:
        return "" if size == other else names.get((size, other), f"{size} or {other}")

    pairs = zip(first.values, others[0].values, strict=True)
    return {a.id: tuple(map(symbol, a.shape, b.shape)) for a, b in pairs if a.shape != b.shape}


def marked(value: Value, symbols: Collection[str]) -> Value:
    """The input with a name for each unknown dimension, and "" for each of the others."""
    return value._replace(symbols=tuple(symbols) if any(symbols) else ())


def _moved(graph: Graph, names: Collection[str]) -> Graph:
    """Doubling keeps a size divisible. No size becomes 1, which broadcasts."""
    for factor, step in ((1, 1), (2, 0), (1, -1)):
        dims = {name: factor * graph.dims[name] + step for name in names}
        if min(dims.values()) > 1:
            with contextlib.suppress(TypeCheckError):
                return resized(graph, dims)
    return graph


def _with_sizes(value: Value, dims: Mapping[str, int]) -> Value:
    if not value.symbols:
        return value
    shape = tuple(map(dims.get, value.symbols, value.shape))
    data = None if value.data is None else np.resize(value.data, shape)
    return value._replace(shape=shape, data=data)
