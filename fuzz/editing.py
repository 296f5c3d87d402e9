"""Graphs like another one, with parts of it left out or changed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from relay_gym.core.errors import TypeCheckError
from relay_gym.graph.builder import GraphBuilder, free_attrs, main_results
from relay_gym.graph.ir import Graph, Shape, Value
from relay_gym.graph.sizes import marked, varying


def edited(
    graph: Graph,
    *,
    cut: Collection[int] = (),
    bypass: Mapping[int, Value] | None = None,
    attrs: Mapping[int, Mapping[str, Any]] | None = None,
    leaf: Callable[[Value], Value] = lambda value: value,
) -> Graph:
    """The graph with its types inferred anew, or a `TypeCheckError`. Nodes go by position.

    A node that is `cut` leaves new inputs in place of its results, and one that has a `bypass`
    leaves that operand. `attrs` replaces attributes, and `leaf` each input, weight and constant.
    What loses its last use becomes an output. A new input's sizes stay unknown if they were.
    """
    builder, bypass, attrs = GraphBuilder(), bypass or {}, attrs or {}
    new: dict[int, Value] = {}
    same_as: dict[int, Value] = {}
    symbols = varying(graph) if cut else {}

    def translated(value: Value) -> Value:
        value = same_as.get(value.id, value)
        if value.id not in new:
            if value.kind == "result":
                value = marked(as_input(value), symbols.get(value.id, ()))
            new[value.id] = builder.adopt(leaf(value))
        return new[value.id]

    for position, node in enumerate(graph.nodes):
        if position in bypass:
            same_as[node.outputs[0].id] = same_as.get(bypass[position].id, bypass[position])
        elif position not in cut:
            given = {**free_attrs(node), **attrs.get(position, {})}
            results = builder.add(node.op, *map(translated, node.inputs), **given)
            if len(results) < len(node.outputs):
                raise TypeCheckError(f"{node.op} has lost a result")
            new.update(zip((value.id for value in node.outputs), results, strict=False))
    used = {value.id for node in builder.nodes for value in node.inputs}
    kept = [new.get(same_as.get(value.id, value).id) for value in graph.outputs]
    loose = [v for node in builder.nodes for v in main_results(node) if v.id not in used]
    return builder.build(dict.fromkeys([*(v for v in kept if v and v.kind == "result"), *loose]))


def as_input(value: Value) -> Value:
    """An input of the value's type. It keeps a name, from which its random data follows."""
    return value._replace(kind="input", name=value.name or f"v{value.id}", data=None)


@np.errstate(all="ignore")
def with_dtype(leaf: Value, dtype: str) -> Value:
    return leaf._replace(dtype=dtype, data=None if leaf.data is None else leaf.data.astype(dtype))


def with_shape(leaf: Value, shape: Shape) -> Value:
    data = None if leaf.data is None else np.resize(leaf.data, shape)
    return leaf._replace(shape=shape, data=data)
